"""Invariants of every combination of fusion method, LM type and vocabulary."""

import combinations
import pytest
import torch
import toy
from fairseq.checkpoint_utils import load_model_ensemble
from torch.testing import assert_close

from fairseq_dynfusion.errors import InputError

TOLERANCES = {"atol": 2e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return combinations.ModelBuilder(tmp_path_factory.mktemp("combinations"))


@pytest.mark.parametrize("case", combinations.VALID_COMBINATIONS, ids="-".join)
def test_valid_combination(build, case, tmp_path):
    model, task, cfg = build(*case)
    sample = toy.build_batch(task)
    assert_training_keeps_lm_frozen(model, sample)
    expected = toy.compute_log_probs(model.eval(), sample)
    assert_incremental_decoding_matches(expected, model, sample)
    assert_decoder_is_causal(expected, model, sample)
    assert_search_equals_rescoring(model, task, sample)
    (loaded,), _ = load_model_ensemble(
        [str(toy.save_checkpoint(model, cfg, tmp_path / "m.pt"))], task=task
    )
    assert torch.equal(toy.compute_log_probs(loaded.eval(), sample), expected)


@pytest.mark.parametrize(
    "case",
    [case for case in combinations.ALL_COMBINATIONS if case not in combinations.VALID_COMBINATIONS],
    ids="-".join,
)
def test_invalid_combination_is_rejected_with_alternatives(build, case):
    with pytest.raises(InputError, match="these methods: .*cold.*dynamic"):
        build(*case)


def assert_training_keeps_lm_frozen(model, sample):
    before = {key: weight.clone() for key, weight in model.state_dict().items()}
    loss, _ = model.train()(**sample["net_input"], target=sample["target"])
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1e-3, weight_decay=0.1).step()
    changed = [key for key, w in model.state_dict().items() if not torch.equal(w, before[key])]
    assert changed and not [key for key in changed if key.startswith("decoder.lm.")]
    assert not any(module.training for module in model.decoder.lm.modules())


@torch.no_grad()
def assert_incremental_decoding_matches(expected, model, sample):
    inputs, state = sample["net_input"], {}
    encoded = model.encode(inputs["src_tokens"])
    for t, token_mask in enumerate(sample["target"].T != 1):
        output = model.decoder(inputs["prev_output_tokens"][:, : t + 1], encoded, state)
        actual = model.get_normalized_probs(output, log_probs=True)[:, 0]
        assert_close(actual[token_mask], expected[token_mask, t], **TOLERANCES)


def assert_decoder_is_causal(expected, model, sample):
    tokens = sample["net_input"]["prev_output_tokens"].clone()
    tokens[:, 3:] = torch.tensor([9, 4, 12, 6])
    changed = {"net_input": {**sample["net_input"], "prev_output_tokens": tokens}}
    assert_close(toy.compute_log_probs(model, changed)[:, :3], expected[:, :3], **TOLERANCES)


def assert_search_equals_rescoring(model, task, sample):
    actual = toy.build_generator(task, [model], beam=3, min_len=3, max_len_b=6).generate(
        [model], sample
    )
    sources = [row for row in sample["net_input"]["src_tokens"] for _ in range(3)]
    hypotheses = [hypothesis for sentence in actual for hypothesis in sentence]
    rescoring_batch = toy.collate(sources, [hypothesis["tokens"] for hypothesis in hypotheses])
    scores = toy.compute_log_probs(model, rescoring_batch).gather(
        2, rescoring_batch["target"][:, :, None]
    )[:, :, 0]
    for hypothesis, row in zip(hypotheses, scores):
        assert_close(
            hypothesis["positional_scores"], row[: len(hypothesis["tokens"])], **TOLERANCES
        )
