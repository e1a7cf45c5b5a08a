"""Every LM kind and vocabulary adapter on a GPU, compared with the same model on CPU."""

import copy

import combinations
import pytest
import tiny_arpa
import tiny_hf
import torch
import toy
from fairseq import utils

from fairseq_dynfusion.adapting.lm_fine_tuning import fine_tune_lm
from fairseq_dynfusion.lm.hf.text_model import PretrainedTextModel

CASES = [case for case in combinations.VALID_COMBINATIONS if case[0] in ("gated", "dynamic")]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    torch.backends.cudnn.allow_tf32 = False
    return combinations.ModelBuilder(tmp_path_factory.mktemp("cuda-lms"))


def train_and_search(model, task, sample):
    loss, _ = model.train()(**sample["net_input"], target=sample["target"])
    grads = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
    nbest_lists = toy.build_generator(task, [model.eval()], beam=3).generate([model], sample)
    return loss, grads, [sentence[0]["score"] for sentence in nbest_lists]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_loss_gradients_and_search_match_cpu(build, case):
    model, task, _ = build(*case)
    gpu_model = copy.deepcopy(model).cuda()
    for seed in (0, 1):
        sample = toy.build_batch(task, seed=seed)
        expected = train_and_search(model, task, sample)
        actual = train_and_search(gpu_model, task, utils.move_to_cuda(sample))
        torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3, check_device=False)

    gpu_model.decoder.precision = "bf16"
    for low_precision_model in (gpu_model, copy.deepcopy(model).cuda().half()):
        loss, _, scores = train_and_search(low_precision_model, task, utils.move_to_cuda(sample))
        assert float(loss) == pytest.approx(float(expected[0]), rel=0.03)
        assert torch.stack(scores).isfinite().all()


def test_text_lms_match_cpu(build, tmp_path):
    model, task, _ = build("none", "lstm", "words")
    pretrained = tiny_hf.save_model(tmp_path / "hf", init_std=0.2)
    arpa = tiny_arpa.write_arpa(tmp_path / "lm.arpa", combinations.TARGET_VOCABULARIES["bpe"])
    pairs, scores = ([[4], [5]], [[4, 5, 6], [4, 5, 7, 8]]), []
    for member, precision in ((model, "fp32"), (copy.deepcopy(model).cuda(), "bf16")):
        overrides = {"shallow_lm": [pretrained, str(arpa)], "precision": precision}
        pipeline = toy.build_generator(task, [member], overrides).pipeline
        scores.append([x for row in pipeline.score(*pairs) for x in row.shallow_lm])
    assert scores[1] == pytest.approx(scores[0], rel=0.01)


def test_lm_fine_tuning_matches_cpu(tmp_path):
    pytest.importorskip("peft", reason="the hf extra is not installed")
    name = tiny_hf.save_model(tmp_path / "hf", init_std=0.2).removeprefix("hf:")
    texts, summaries = [target for _, target in toy.generate_pairs(40, seed=3)], []
    for index, (device, precision) in enumerate([("cpu", None), ("cuda", None), ("cuda", "bf16")]):
        lm = PretrainedTextModel(name, torch.device(device), precision)
        summaries.append(fine_tune_lm(lm, texts, texts[:5], 400, tmp_path / str(index)))
    assert summaries[1] == pytest.approx(summaries[0], rel=0.005)
    assert summaries[2] == pytest.approx(summaries[0], rel=0.02)
    assert all(x["perplexity"] < x["original_perplexity"] for x in summaries)
