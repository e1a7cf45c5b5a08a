"""Training that is killed, or runs out of disk space, resumes to the uninterrupted result."""

import importlib
import itertools
import json
import multiprocessing
import os
import resource
import shutil
import signal

import pytest
import torch

from fairseq_dynfusion.checkpoint.files import read_checkpoint

# The learning rate is too high, so it is reduced several times and --patience stops the run.
FLAGS = """--task language_modeling --sample-break-mode eos --criterion fusion_cross_entropy --cpu
--arch fusion_lstm_lm --decoder-embed-dim 8 --dropout 0.2 --optimizer adam --lr 0.5 --num-workers 0
--batch-size 200 --lr-scheduler reduce_lr_on_plateau --lr-shrink 0.9 --lr-patience 1 --patience 3
--max-epoch 40 --keep-last-epochs 2"""


def train(data, directory, inject_fault=lambda: None):
    def run_child():
        from fairseq_dynfusion.integration import training

        torch.set_num_threads(1)
        inject_fault()
        training.main([data / "lm", *FLAGS.split(), "--save-dir", directory])

    for module_name in ("fairseq_cli.train", "torch._dynamo"):
        importlib.import_module(module_name)  # once, before the forks

    process = multiprocessing.get_context("fork").Process(target=run_child)
    process.start()
    process.join()
    return process.exitcode


def kill_at_rename(rename_index):
    """Return a fault that sends SIGKILL at the ``rename_index``-th ``os.replace`` call."""
    counter, replace = itertools.count(1), os.replace

    def replace_or_kill(*paths):
        if next(counter) == rename_index:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(*paths)

    return lambda: setattr(os, "replace", replace_or_kill)


def read_outcome(directory):
    history = json.loads((directory / "training.json").read_text())["validations"]
    weights = [read_checkpoint(directory / f"checkpoint_{x}.pt")["model"] for x in ("best", "last")]
    values = [{name: tensor.tolist() for name, tensor in model.items()} for model in weights]
    return [(entry["epoch"], entry["perplexity"]) for entry in history], values


@pytest.fixture(scope="module")
def uninterrupted(toy_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    assert train(toy_data, directory) == 0
    last = read_checkpoint(directory / "checkpoint_last.pt")
    assert last["last_optimizer_state"]["param_groups"][0]["lr"] < 0.5
    assert len(read_outcome(directory)[0]) < 40
    return directory


def test_resume_is_exact_after_kill_at_each_save_stage(toy_data, uninterrupted, tmp_path):
    rename_indices = itertools.chain([1, 2, 3], itertools.cycle([4, 5, 6]))
    statuses = [train(toy_data, tmp_path, kill_at_rename(next(rename_indices)))]
    while statuses[-1] == -signal.SIGKILL and len(statuses) < 60:
        statuses.append(train(toy_data, tmp_path, kill_at_rename(next(rename_indices))))
    assert len(statuses) > 5 and statuses[-1] == 0
    assert read_outcome(tmp_path) == read_outcome(uninterrupted)


def test_full_disk_preserves_checkpoints(toy_data, uninterrupted, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    def read_checkpoint_bytes():
        return {path.name: path.read_bytes() for path in tmp_path.glob("checkpoint*.pt")}

    train(toy_data, tmp_path, kill_at_rename(7))
    before = read_checkpoint_bytes()
    assert (
        before
        and train(toy_data, tmp_path, limit_file_size) == 1
        and read_checkpoint_bytes() == before
    )
    assert train(toy_data, tmp_path) == 0
    assert read_outcome(tmp_path) == read_outcome(uninterrupted)


@pytest.mark.parametrize("damaged", ["last", "best"])
def test_truncated_checkpoint_is_replaced(toy_data, uninterrupted, tmp_path, damaged):
    shutil.copytree(uninterrupted, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / f"checkpoint_{damaged}.pt", 5000)
    assert train(toy_data, tmp_path) == 0
    assert read_outcome(tmp_path) == read_outcome(uninterrupted)
