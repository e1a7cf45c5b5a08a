"""``--precision int8`` against float64 and fp32."""

import os
import subprocess
import sys

import pytest
import torch
import toy

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.nn import int8
from fairseq_dynfusion.nn.int8 import Int8Matmul, detect_max_int8_weight
from fairseq_dynfusion.nn.matmul import WeightCache, linear
from fairseq_dynfusion.nn.precision import use_full_precision, use_precision

pytestmark = pytest.mark.skipif(
    not detect_max_int8_weight(), reason="torch has no int8 matmul on this machine"
)

EMBED_DIM_FLAGS = "--encoder-embed-dim 256 --decoder-embed-dim 256"
WORDS = [f"w{i}" for i in range(300)]
TRANSFORMER = "--encoder-layers 1 --decoder-layers 1 --encoder-ffn-embed-dim 256"


@pytest.mark.parametrize("kernel", ["default", "oneDNN"])
def test_int8_matmul_is_accurate_and_independent_of_scale_and_batch(kernel, monkeypatch):
    if kernel == "oneDNN":
        monkeypatch.setattr(int8, "_prefers_fbgemm", lambda: False)
    torch.manual_seed(0)
    matrix, bias = torch.randn(300, 256) * torch.logspace(-2, 2, 300)[:, None], torch.randn(300)
    x, matmul = torch.randn(37, 256) * torch.logspace(-20, 5, 37)[:, None], Int8Matmul(matrix)
    expected = x.double() @ matrix.double().T
    assert ((matmul(x) - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.03
    assert torch.equal(matmul(x)[2:3], matmul(x[2:3]))
    assert torch.allclose(matmul(torch.zeros(1, 256), bias)[0], bias)

    x[0], x[1, 1:] = -x[0].abs(), -1e20 * x[1, 1:].abs()  # no positive value, and at most one
    expected = x.double().relu() @ matrix.double().T
    errors = (matmul(x, relu=True) - expected).norm(dim=1)
    assert (errors <= 0.03 * expected.norm(dim=1)).all()


def test_cpu_without_vnni_does_not_overflow():
    code = "import runpy, sys, torch; ones = torch.ones(64, 512)\n"
    code += "print(runpy.run_path(sys.argv[1])['Int8Matmul'](ones)(ones).mean().round().item())"
    command = [sys.executable, "-c", code, sys.modules[Int8Matmul.__module__].__file__]
    avx2 = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.check_output(command, env=avx2, text=True).strip() == "512.0"


@pytest.mark.parametrize(
    "flags",
    ["dynamic_fusion_lstm --fusion dynamic", f"fusion_transformer --fusion gated {TRANSFORMER}"],
    ids=["lstm", "transformer"],
)
def test_scoring_and_search_approximate_fp32(flags, tmp_path):
    lm = toy.save_lm(tmp_path / "lm", WORDS)
    data = toy.write_dictionaries(tmp_path, WORDS)
    model, task, cfg = toy.build_model(
        data, f"--arch {flags} {EMBED_DIM_FLAGS} --fusion-lm {lm}", init_std=0.1
    )
    model.prepare_for_inference_(cfg)
    sample, results = toy.build_batch(task), []
    for model.decoder.precision in ("fp32", "int8"):
        generator = toy.build_generator(task, [model], max_len_b=2)
        best = [beam[0]["score"] for beam in generator.generate([model], sample)]
        results.append((toy.compute_log_probs(model, sample), torch.stack(best)))
    for expected, quantized in zip(*results):
        assert 1e-5 < (quantized - expected).abs().mean() < 0.05


@pytest.mark.parametrize("addend_shape", [(1024,), (37, 1024)])
@torch.no_grad()
def test_packed_matrix_accepts_any_row_count(addend_shape):
    x, weight, addend = torch.randn(37, 1024), torch.randn(1024, 1024), torch.randn(addend_shape)
    with WeightCache(pack=True).activate():
        assert torch.allclose(linear(x, weight, addend), x @ weight.T + addend, atol=1e-3)


@torch.no_grad()
def test_precisions_share_one_cache_and_full_precision_stays_exact():
    torch.manual_seed(0)
    x, weight = torch.randn(3, 256), torch.randn(300, 256)
    expected = x @ weight.T
    with WeightCache(pack=True).activate():
        for precision in ("bf16", "int8", "fp32"):
            with use_precision(precision, weight):
                assert torch.allclose(linear(x, weight).float(), expected, atol=1.5)
                with use_full_precision(x.device):
                    assert torch.allclose(linear(x, weight), expected, atol=1e-3)


@pytest.mark.parametrize(
    "flags",
    ["dynamic_fusion_lstm --fusion none", "fusion_lstm_lm --task language_modeling"],
)
def test_int8_training_is_rejected(flags, tmp_path):
    with pytest.raises(InputError, match="int8 has no gradients"):
        toy.build_model(toy.write_dictionaries(tmp_path), f"--arch {flags} --precision int8")
