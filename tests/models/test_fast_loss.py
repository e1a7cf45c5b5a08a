"""``fusion_cross_entropy`` and its gradients against fairseq's criterion and finite differences."""

import copy
import math

import pytest
import torch
import toy
from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
    label_smoothed_nll_loss,
)
from fairseq.trainer import Trainer

from fairseq_dynfusion.fusion import FUSIONS
from fairseq_dynfusion.nn import loss, matmul
from fairseq_dynfusion.nn.dropout import Dropout
from fairseq_dynfusion.nn.precision import has_bf16

ARCH = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --dropout 0.2"
ARCHITECTURE_FLAGS = [
    "--attention additive --encoder-layers 2 --decoder-layers 2",
    "--attention none --reverse-source --encoder-hidden-size 10 --decoder-hidden-size 20",
    "--share-decoder-input-output-embed --decoder-hidden-size 24",
]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    data = toy.write_dictionaries(tmp_path_factory.mktemp("loss"))
    lm = toy.save_lm(data / "lm", toy.WORDS[::-1])
    model, _, cfg = toy.build_model(data, f"{ARCH} --fusion none")
    baseline = toy.save_checkpoint(model, cfg, data / "baseline.pt")

    def build(flags):
        init_flag = f"--init-from {baseline}" * ("deep" in flags)
        return toy.build_model(data, f"{ARCH} --fusion-lm {lm} {flags} {init_flag}")[:2]

    return build


def compute_fused_loss(model, sample):
    torch.manual_seed(0)
    return model(**sample["net_input"], target=sample["target"], label_smoothing=0.1)


def compute_fairseq_loss(model, sample):
    torch.manual_seed(0)
    log_probs = model.get_normalized_probs(model(**sample["net_input"]), True).flatten(0, 1)
    return label_smoothed_nll_loss(log_probs, sample["target"].flatten(), 0.1, ignore_index=1)


def compute_gradients(model, value):
    return torch.autograd.grad(value, [p for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize(
    "flags", [f"--fusion {name}" for name in ["none", *FUSIONS]] + ARCHITECTURE_FLAGS
)
def test_loss_and_gradients_with_dropout_and_several_chunks(build, flags, monkeypatch):
    monkeypatch.setitem(loss.MAX_LOGITS_PER_CHUNK, "cpu", 1)
    model, task = build(flags)
    model.double().train()
    sample = toy.build_batch(task, [(1 + i % 5, 1 + i % 9) for i in range(100)])
    (actual, sums), (expected, nll) = (
        compute_fused_loss(model, sample),
        compute_fairseq_loss(model, sample),
    )
    torch.testing.assert_close((actual, sums["nll_loss"]), (expected, nll))
    grads = compute_gradients(model, 3 * actual)
    torch.testing.assert_close(grads, compute_gradients(model, 3 * expected))

    trainable = [p for p in model.parameters() if p.requires_grad]
    for parameter, grad in zip(trainable, grads):
        direction, perturbed_losses = torch.randn_like(parameter), []
        for step in (1e-6, -2e-6, 1e-6):
            parameter.data.add_(direction, alpha=step)
            with torch.no_grad():
                perturbed_losses.append(3 * float(compute_fairseq_loss(model, sample)[0]))
        derivative = (perturbed_losses[0] - perturbed_losses[1]) / 2e-6
        assert float((grad * direction).sum()) == pytest.approx(derivative, rel=1e-4, abs=1e-4)


def test_language_model_loss(tmp_path):
    flags = (
        "--task language_modeling --arch fusion_lstm_lm --decoder-embed-dim 8 --decoder-layers 2"
    )
    model, task, _ = toy.build_model(toy.write_dictionaries(tmp_path), flags)
    sample = toy.build_batch(task)
    sample["net_input"] = {"src_tokens": sample["net_input"]["prev_output_tokens"]}
    actual, expected = (
        f(model.double().train(), sample)[0] for f in (compute_fused_loss, compute_fairseq_loss)
    )
    torch.testing.assert_close(
        (actual, compute_gradients(model, actual)), (expected, compute_gradients(model, expected))
    )


@pytest.mark.parametrize("fusion", ["dynamic", "gated", "cold"])
@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-4), ("bf16", 0.08)])
def test_onednn_and_bf16_approximate_float64(build, fusion, precision, tolerance, monkeypatch):
    if precision == "bf16" and not has_bf16(torch.device("cpu")):
        pytest.skip("this CPU has no bf16 arithmetic")
    monkeypatch.setattr(matmul, "SMALL_MATRIX", 1)
    monkeypatch.setattr(matmul, "PREFER_ONEDNN", matmul.HAS_ONEDNN)
    model, task = build(f"--fusion {fusion} --precision {precision}")
    sample = toy.build_batch(task, [(1 + i % 5, 1 + i % 9) for i in range(30)])
    actual = compute_fused_loss(model, sample)[0]
    actual_grads = compute_gradients(model, actual)
    expected = compute_fairseq_loss(model.double(), sample)[0]
    assert actual.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    for grad, expected_grad in zip(actual_grads, compute_gradients(model, expected)):
        assert grad.dtype == torch.float32
        assert (grad - expected_grad).norm() < tolerance * expected_grad.norm()


def test_logged_lm_statistics(build):
    (fused, task), (plain, _) = build("--fusion prenorm"), build("--fusion none")
    plain.load_state_dict(fused.state_dict(), strict=False)
    sample = toy.build_batch(task)
    token_mask = sample["target"] != 1
    with_lm, without_lm = (
        toy.compute_log_probs(model, sample)[token_mask] for model in (fused, plain)
    )
    lm_log_probs = (with_lm - without_lm).log_softmax(1)  # PreNorm is the product of the two
    sums = compute_fused_loss(fused, sample)[1]
    assert sums["lm_tokens"] == sample["ntokens"]
    lm_loss = -lm_log_probs.gather(1, sample["target"][token_mask][:, None]).sum()
    assert math.isclose(sums["lm_loss"], lm_loss, rel_tol=1e-4)
    total_variation = (with_lm.exp() - without_lm.exp()).clamp(min=0).sum()
    assert math.isclose(sums["lm_share"], total_variation, rel_tol=1e-4)


def test_loss_scale_prevents_fp16_gradient_underflow(tmp_path):
    """Dynamic Fusion multiplies two probabilities, so its gradients lie below fp16's range."""
    words = [f"w{i}" for i in range(4000)]
    data, lm = toy.write_dictionaries(tmp_path, words), toy.save_lm(tmp_path / "lm", words)
    flags = f"{ARCH} --dropout 0 --fusion-lm {lm} --criterion fusion_cross_entropy --cpu --fp16 "
    flags += "--fp16-init-scale 2048 --fp16-no-flatten-grads --optimizer sgd --lr 0"
    model, task, cfg = toy.build_model(data, flags, init_std=0)
    sample = toy.build_batch(task, [(3, 3)])

    def compute_gradient(criterion):
        trainer = Trainer(cfg, task, copy.deepcopy(model), criterion)
        trainer.train_step([sample])
        return trainer.get_model().decoder.fusion.output.weight.grad.double()

    actual = compute_gradient(task.build_criterion(cfg.criterion))
    expected = compute_gradient(LabelSmoothedCrossEntropyCriterion(task, False, 0.0))
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_dropout_rate_and_mean():
    torch.manual_seed(0)
    dropout, ones = Dropout(0.2), torch.ones(100_000, dtype=torch.bfloat16)
    dropped = dropout(ones)
    assert dropped.dtype == ones.dtype and dropped.unique().tolist() == [0, 1.25]
    assert float((dropped == 0).float().mean()) == pytest.approx(0.2, abs=0.005)
    assert torch.equal(dropout.eval()(ones), ones)
