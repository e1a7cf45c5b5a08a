"""Runs a subset of tests/cuda on the mock CUDA device, which needs a separate process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TESTS_DIRECTORY = Path(__file__).parent
SELECTED_TESTS = [
    "test_cuda_launches.py",
    "test_cuda_optimizer.py",
    "test_cuda_graphs.py::test_replay_handles_new_batches_shapes_and_weights[--precision bf16]",
    "test_cuda_graphs.py::test_dropout_is_seeded_and_gradient_uses_same_mask",
    "test_cuda_graphs.py::test_validation_reuses_graphs_after_weight_updates",
    "test_cuda_graphs.py::test_changing_decoding_weights_reuses_graph",
    "test_cuda_graphs.py::test_uncapturable_function_runs_eagerly",
    "test_cuda_graphs.py::test_out_of_memory_disables_graphs",
    "test_cuda_graphs.py::test_mismatching_replay_is_never_used",
    "test_cuda_model_kinds.py::test_translate[lstm-channel]",
    "test_cuda_model_kinds.py::test_translate[lightconv-shortlist]",
]


@pytest.mark.skipif(
    torch.__version__ < (2, 13) or torch.cuda.is_available(),
    reason="the mock CUDA device needs torch 2.13 or later, and no real GPU",
)
def test_cuda_code_paths_pass_on_mock_device():
    node_ids = [f"{TESTS_DIRECTORY}/cuda/{name}" for name in SELECTED_TESTS]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "mock_cuda", *node_ids],
        env={**os.environ, "PYTHONPATH": str(TESTS_DIRECTORY)},
        capture_output=True,
        text=True,
    )
    passed = re.search(r"(\d+) passed", result.stdout)
    assert result.returncode == 0 and int(passed[1]) > len(SELECTED_TESTS), (
        result.stdout[-5000:] + result.stderr
    )
