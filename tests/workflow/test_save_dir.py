"""fairseq-train with the plugin's models: exact resumption and the handling of --save-dir."""

import os
import shutil

import pytest
import torch
from commands import get_error_message, load_weights, run_command

from fairseq_dynfusion.checkpoint.files import read_checkpoint
from fairseq_dynfusion.checkpoint.save_dir import SaveDir, get_update_count

# Two updates per epoch. The learning rate is too high, so it decays and --patience ends the run.
FLAGS = """--task language_modeling --criterion fusion_cross_entropy --arch fusion_lstm_lm
--decoder-embed-dim 8 --dropout 0.2 --optimizer adam --lr 0.5 --batch-size 200 --max-epoch 40
--lr-scheduler reduce_lr_on_plateau --lr-shrink 0.9 --lr-patience 1 --patience 4
--save-interval-updates 3 --save-dir"""
LAST, BEST = "checkpoint_last.pt", "checkpoint_best.pt"


@pytest.fixture(scope="module")
def train(toy_data):
    return lambda directory, *arguments, runner=run_command: runner(
        "fairseq-train", toy_data / "lm", FLAGS, directory, *arguments
    )


@pytest.fixture(scope="module")
def finished_directory(train, tmp_path_factory):
    train(directory := tmp_path_factory.mktemp("finished"))
    last = read_checkpoint(directory / LAST)
    assert (
        last["last_optimizer_state"]["param_groups"][0]["lr"] < 0.5 and get_update_count(last) < 80
    )
    return directory


def read_checkpoint_bytes(directory):
    return {path.name: path.read_bytes() for path in directory.glob("checkpoint*")}


def assert_same_weights(actual, expected):
    torch.testing.assert_close(load_weights(actual), load_weights(expected), rtol=0, atol=0)


@pytest.mark.parametrize("checkpoint_index", [1, 2, 3])
def test_training_resumes_exactly_mid_epoch_and_at_epoch_end(
    train, finished_directory, tmp_path, checkpoint_index
):
    shutil.copy(SaveDir(finished_directory).list_checkpoints()[checkpoint_index], tmp_path / LAST)
    train(tmp_path, "--write-checkpoints-asynchronously --keep-last-epochs 1")
    assert_same_weights(tmp_path / LAST, finished_directory / LAST)


def test_finished_run_is_not_modified(train, finished_directory):
    before = read_checkpoint_bytes(finished_directory)
    assert "already ended at --patience 4" in train(finished_directory).log
    assert read_checkpoint_bytes(finished_directory) == before


def test_truncated_checkpoints_of_previous_release_are_restored(
    train, finished_directory, tmp_path
):
    for path in finished_directory.glob("checkpoint*"):
        state = read_checkpoint(path)
        del state["extra_state"]["recipe"]
        torch.save(state, tmp_path / path.name)
    for name in (LAST, BEST):
        os.truncate(tmp_path / name, 3000)
    intact_files = {
        name: x for name, x in read_checkpoint_bytes(tmp_path).items() if name not in (LAST, BEST)
    }
    updates = get_update_count(read_checkpoint(finished_directory / LAST))
    train(tmp_path, f"--max-update {updates + 1}")
    assert get_update_count(read_checkpoint(tmp_path / LAST)) == updates + 1
    assert_same_weights(tmp_path / BEST, finished_directory / BEST)
    assert intact_files.items() <= read_checkpoint_bytes(tmp_path).items()


def test_damaged_last_checkpoint_without_fallback_is_rejected(train, finished_directory, tmp_path):
    (tmp_path / LAST).write_bytes((finished_directory / LAST).read_bytes()[:3000])
    assert "truncated or damaged" in train(tmp_path, runner=get_error_message)
    assert list(read_checkpoint_bytes(tmp_path)) == [LAST]


def test_concurrent_run_requires_different_suffix(train, finished_directory, tmp_path):
    with SaveDir(tmp_path).lock_directory():
        assert "another run is working in" in train(tmp_path, runner=get_error_message)
        for epochs in (3, 40):
            train(tmp_path, f"--checkpoint-suffix=-b --no-last-checkpoints --max-epoch {epochs}")
    assert_same_weights(tmp_path / "checkpoint_best-b.pt", finished_directory / BEST)
    assert set(read_checkpoint_bytes(tmp_path)) == {
        name.replace(".pt", "-b.pt")
        for name in read_checkpoint_bytes(finished_directory)
        if name != LAST
    }


@pytest.mark.parametrize("flag", ["--restore-file", "--finetune-from-model"])
def test_finished_run_initializes_new_run(train, finished_directory, tmp_path, flag):
    train(tmp_path, flag, finished_directory / LAST, "--no-epoch-checkpoints")
    assert not torch.equal(
        *(
            load_weights(f / LAST)["decoder.network.output.bias"]
            for f in (tmp_path, finished_directory)
        )
    )


def test_conflicting_or_missing_restore_file_is_rejected(train, finished_directory, tmp_path):
    other = shutil.copy(finished_directory / BEST, tmp_path / "other.pt")
    assert "would overwrite" in train(
        finished_directory, "--restore-file", other, runner=get_error_message
    )
    assert "does not exist" in train(
        tmp_path / "new", "--restore-file no.pt", runner=get_error_message
    )


def test_symlink_target_is_not_overwritten(train, finished_directory, tmp_path):
    before = read_checkpoint_bytes(finished_directory)
    for name in (LAST, BEST):
        (tmp_path / name).symlink_to(finished_directory / name)
    train(tmp_path, "--reset-optimizer --reset-dataloader --max-epoch 1")
    assert (
        get_update_count(read_checkpoint(tmp_path / LAST)) == 2
        and read_checkpoint_bytes(finished_directory) == before
    )
