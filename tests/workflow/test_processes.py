"""Distributed training, Hydra and plugin discovery, each in a new process."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import data_parallel_gradients
import pytest
import torch
import toy
from commands import TRAINING_FLAGS, USER_DIR, load_weights, run_command

from fairseq_dynfusion.fusion import FUSIONS


def run_python(*arguments, cwd=None):
    paths = [str(Path(toy.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    return process.stdout


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def train_in_two_forks(*arguments):
    """Run fairseq-train with torchrun's variables, but without its imports; return the logs."""
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}

    def run_rank(rank):
        environment = variables | {"WORLD_SIZE": "2", "RANK": rank, "LOCAL_RANK": rank}
        return run_command("fairseq-train", *arguments, environment=environment).log

    with ThreadPoolExecutor(2) as pool:
        return "".join(pool.map(run_rank, "01"))


def test_two_process_training_matches_gradient_accumulation(toy_data, toy_lm, tmp_path):
    flags = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} "
    flags += f"--criterion fusion_cross_entropy {TRAINING_FLAGS} "
    flags += f"--dropout 0 --weight-decay 0.1 --lr 0.002 --fusion gated --fusion-lm {toy_lm}"
    data, distributed_flags = (
        toy_data / "translation",
        "--distributed-backend gloo --ddp-backend legacy_ddp",
    )
    arguments = [data, *f"{flags} {distributed_flags}".split(), "--save-dir", tmp_path / "two"]
    assert "training on 2 devices" in train_in_two_forks(arguments, "--max-epoch 1")
    launcher = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 "
    launcher += f"--master-port {find_free_port()} -m fairseq_cli.train"
    arguments += ["--cpu", "--num-workers", 2, "--max-epoch", 2, "--user-dir", USER_DIR.name]
    log = run_python(*launcher.split(), *arguments, cwd=USER_DIR.parent)
    assert "training on 2 devices" in log and "Loaded checkpoint" in log
    run_command(
        "fairseq-train", data, flags, "--update-freq 2 --max-epoch 2 --save-dir", tmp_path / "one"
    )
    distributed_weights, accumulated_weights = (
        load_weights(tmp_path / name / "checkpoint_last.pt") for name in ("two", "one")
    )
    torch.testing.assert_close(distributed_weights, accumulated_weights, rtol=1e-3, atol=1e-4)
    for key, weight in load_weights(toy_lm).items():
        assert torch.equal(distributed_weights[key.replace("decoder.", "decoder.lm.")], weight)


def test_torch_ddp_averages_gradients_across_ranks(tmp_path):
    data, lm = toy.write_dictionaries(tmp_path), toy.save_lm(tmp_path / "lm")
    model, _, cfg = toy.build_model(
        data, f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --fusion none"
    )
    initial_checkpoint = toy.save_checkpoint(model, cfg, data / "start.pt")
    cases = [
        f"--fusion {name} --fusion-lm {lm} --init-from {initial_checkpoint}"
        for name in ["none", *FUSIONS]
    ]
    torch.multiprocessing.start_processes(
        data_parallel_gradients.save_gradients, (data, cases), 2, start_method="forkserver"
    )
    rank0_gradients, rank1_gradients = (torch.load(data / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(rank0_gradients, rank1_gradients, rtol=0, atol=0)
    expected = [data_parallel_gradients.compute_gradients(data, flags, [0, 1]) for flags in cases]
    torch.testing.assert_close(rank0_gradients, expected, rtol=1e-3, atol=1e-4)


def test_hydra_training_from_another_directory(toy_data, toy_lm, tmp_path):
    (tmp_path / "fused.yaml").write_text(f"""# @package _group_
common: {{user_dir: "{USER_DIR}", cpu: true}}
task: {{_name: translation, data: "{toy_data / "translation"}"}}
model:
  {{_name: dynamic_fusion_lstm, fusion: gated, fusion_lm: "{toy_lm}",
   encoder_embed_dim: 8, decoder_embed_dim: 8}}
criterion: {{_name: fusion_cross_entropy}}
optimizer: {{_name: adam}}
lr_scheduler: {{_name: fixed}}
optimization: {{max_update: 2, lr: [0.01]}}
dataset: {{batch_size: 40, num_workers: 0}}
distributed_training: {{distributed_world_size: 1}}
checkpoint: {{save_dir: "{tmp_path / "run"}"}}
""")
    config = ["--config-dir", tmp_path, "--config-name", "fused"]
    run_python("-m", "fairseq_cli.hydra_train", *config, cwd=tmp_path)
    checkpoint = tmp_path / "run" / "checkpoint_last.pt"
    output = run_command(
        "fairseq-generate", toy_data / "translation", "--max-len-b 3 --path", checkpoint
    )
    assert len(output.hypotheses) == 12 and f"the copy of {toy_lm}" in output.log


def test_hydra_requires_explicit_sample_break_mode(toy_data, tmp_path):
    (tmp_path / "lm.yaml").write_text(f"""# @package _group_
common: {{user_dir: "{USER_DIR}", cpu: true}}
task: {{_name: language_modeling, data: "{toy_data / "lm"}"}}
model: {{_name: fusion_lstm_lm, decoder_embed_dim: 8}}
criterion: {{_name: fusion_cross_entropy}}
dataset: {{batch_size: 40}}
distributed_training: {{distributed_world_size: 1}}
""")
    config = ["--config-dir", tmp_path, "--config-name", "lm"]
    with pytest.raises(AssertionError, match="Set task.sample_break_mode to eos") as failure:
        run_python("-m", "fairseq_cli.hydra_train", *config, cwd=tmp_path)
    assert "etype" not in str(failure.value)


def test_user_dir_accepts_already_imported_package(tmp_path):
    program = """
import argparse, fairseq_dynfusion, fairseq
fairseq.utils.import_user_module(argparse.Namespace(user_dir="fairseq_dynfusion"))
print("dynamic_fusion_lstm" in fairseq.models.ARCH_MODEL_REGISTRY)
"""
    assert run_python("-c", program, cwd=tmp_path).endswith("True\n")


def test_fairseq_is_patched_without_importing_plugin(tmp_path):
    program = """
import sys, fairseq
print(fairseq._dynfusion_patched, "fairseq_dynfusion" in sys.modules)
"""
    assert run_python("-c", program, cwd=tmp_path).endswith("True False\n")


def test_ngram_builder_does_not_import_torch(tmp_path):
    program = "import sys, fairseq_dynfusion.ngram.building; print('torch' in sys.modules)"
    assert run_python("-c", program, cwd=tmp_path) == "False\n"


def test_transformer_conversion_preserves_rng_state_and_skips_sympy_import(toy_data):
    program = """
import pathlib, sys, torch, toy
from fairseq_dynfusion.models.stock_conversion import convert_to_native_layers
model, task, _ = toy.build_model(pathlib.Path(sys.argv[1]), "--arch transformer_tiny")
before, had_sympy = torch.get_rng_state(), "sympy" in sys.modules
converted = convert_to_native_layers(model.eval(), task)
is_same = torch.equal(before, torch.get_rng_state())
print(converted is not None, is_same, had_sympy == ("sympy" in sys.modules))
"""
    stdout = run_python("-c", program, toy_data / "translation", cwd=Path(toy.__file__).parent)
    assert stdout.endswith("True True True\n")


def test_fairseq_import_sets_fork_and_restores_torchscript(tmp_path):
    program = """
import multiprocessing, torch
before = vars(torch.jit).get("script")
import fairseq
print(multiprocessing.get_start_method(), vars(torch.jit).get("script") is before)
"""
    assert run_python("-c", program, cwd=tmp_path).endswith("fork True\n")


@pytest.mark.parametrize("version_file", [None, "version.py", "version.txt"])
def test_unsupported_fairseq_is_unpatched_and_rejected(tmp_path, version_file):
    for package in ("fairseq", "fairseq_cli"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text('__version__ = "0.10.2"\n')
    if version_file:
        (tmp_path / "fairseq" / version_file).write_text('__version__ = "0.10.2"\n')
    program = """
import dataclasses, sys, fairseq_cli, fairseq
print(fairseq.__version__, dataclasses._process_class.__module__, "torch" in sys.modules)
try:
    import fairseq_dynfusion
except ImportError as error:
    print(error)
"""
    patch_status, error_message = run_python("-c", program, cwd=tmp_path).splitlines()
    assert patch_status == "0.10.2 dataclasses False"
    assert error_message.startswith("fairseq-dynfusion works with fairseq 0.12.2, and ")
    with pytest.raises(AssertionError, match="ImportError: fairseq-dynfusion works with"):
        run_python("-c", "import fairseq_dynfusion, fairseq", cwd=tmp_path)


def test_package_import_without_fairseq_patches_nothing(tmp_path):
    program = """
import dataclasses, importlib.machinery, sys, fairseq_dynfusion
finder = getattr(importlib.machinery.FileFinder, "find_module", dataclasses.field)
print(dataclasses._process_class.__module__, "compat" in finder.__module__)
print([name for name in ("torch", "numpy", "fairseq") if name in sys.modules])
"""
    assert run_python("-c", program, cwd=tmp_path) == "dataclasses False\n[]\n"
