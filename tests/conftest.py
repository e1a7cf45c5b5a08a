"""Toy data and models, trained once per session with the real commands, and shared patches."""

import gc
import subprocess
import sys
import types

import pytest
import toy
from commands import (
    FORKSERVER_CONTEXT,
    TRAINING_FLAGS,
    run_command,
    run_forked_job,
    train_translator,
)
from shared_artifacts import create_once, get_shared_directory


def pytest_collection_finish():
    gc.freeze()  # later collections skip the imported libraries and the collected tests


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """A directory with text/ and its binarized translation/ and lm/, whose token ids differ."""

    def preprocess_corpus(directory):
        text = directory / "text"
        toy.write_corpus(text)
        splits = [f"--{split}pref={text / split}" for split in ("train", "valid", "test")]
        flags = "-s src -t tgt --destdir"
        run_command("fairseq-preprocess", flags, directory / "translation", splits)
        splits = [f"--trainpref={text / 'mono.tgt'}", f"--validpref={text / 'valid.tgt'}"]
        run_command("fairseq-preprocess", "--only-source --destdir", directory / "lm", splits)

    shared_directory = get_shared_directory(tmp_path_factory.getbasetemp())
    return create_once(shared_directory / "toy", preprocess_corpus)


@pytest.fixture(scope="session")
def toy_lm(toy_data):
    flags = "--task language_modeling --sample-break-mode eos --criterion fusion_cross_entropy "
    flags += f"--arch fusion_lstm_lm --decoder-embed-dim 16 --max-epoch 2 {TRAINING_FLAGS}"
    directory = create_once(
        toy_data / "lm-run",
        lambda path: run_command("fairseq-train", toy_data / "lm", flags, "--save-dir", path),
    )
    return directory / "checkpoint_last.pt"


@pytest.fixture(scope="session")
def toy_model(toy_data, toy_lm):
    """`toy_model(fusion)` returns a checkpoint that translates the toy language accurately."""

    def train_model(fusion):
        flags = f"--criterion fusion_cross_entropy --max-epoch 25 --fusion {fusion} "
        flags += "--lr-scheduler polynomial_decay --total-num-update 250 "
        flags += "--validate-interval 25 --save-interval 25 --fusion-lm"
        directory = create_once(
            toy_data / f"{fusion}-run",
            lambda path: train_translator(toy_data / "translation", path, flags, toy_lm),
        )
        return directory / "checkpoint_last.pt"

    return train_model


@pytest.fixture
def forked_jobs(monkeypatch):
    """Run jobs in forks with torch preloaded, blocking the modules that this process blocks."""

    def start(command, cwd, stdout, **_):
        blocked_modules = [name for name, module in sys.modules.copy().items() if module is None]
        child = FORKSERVER_CONTEXT.Process(
            target=run_forked_job, args=(command[-2], cwd, stdout.name, blocked_modules)
        )
        child.start()
        return types.SimpleNamespace(
            poll=lambda: child.exitcode,
            terminate=child.terminate,
            communicate=child.join,
            stdin=None,
        )

    mock_subprocess = types.SimpleNamespace(**{**vars(subprocess), "Popen": start})
    monkeypatch.setattr("fairseq_dynfusion.jobs.local.subprocess", mock_subprocess)


class TrainingCommands(list):
    """The arguments of each training job, and the `executor` config and `result` of the last."""

    executor = result = None


@pytest.fixture
def training_commands(monkeypatch):
    """Run the training jobs of `adapt` in the fork server, which saves each one's imports."""
    commands = TrainingCommands()

    def run_training(arguments, output_directory, config):
        commands.append(arguments)
        commands.executor = config
        commands.result = run_command("fairseq-train", [*arguments, "--save-dir", output_directory])
        (output_directory / "done").touch()
        return output_directory / "checkpoint_best.pt"

    monkeypatch.setattr("fairseq_dynfusion.adapting.training.run_training", run_training)
    return commands


@pytest.fixture
def small_blocks(monkeypatch):
    """Make toy n-gram models span many blocks, sorted runs and temporary files."""
    monkeypatch.setattr("fairseq_dynfusion.io.disk_arrays.BLOCK_SIZE", 16)
    monkeypatch.setattr("fairseq_dynfusion.io.disk_arrays.MAX_SPOOLED_BYTES", 64)
    monkeypatch.setattr("fairseq_dynfusion.ngram.counting.ENCODING_BUFFER_SIZE", 16)
    monkeypatch.setattr("fairseq_dynfusion.ngram.writing.BLOCK_SIZE", 16)
    monkeypatch.setattr("fairseq_dynfusion.lm.arpa.parser.CHUNK_BYTES", 50)


@pytest.fixture(params=["one block", "many blocks"])
def any_block_size(request):
    if request.param == "many blocks":
        request.getfixturevalue("small_blocks")


@pytest.fixture
def real_model(monkeypatch):
    """The name of a small pretrained LM, which is downloaded once."""
    hub = pytest.importorskip("huggingface_hub", reason="the hf extra is not installed")
    # epoll overflows on the very large timeouts that some environments set.
    monkeypatch.setattr(hub.constants, "HF_HUB_ETAG_TIMEOUT", 600)
    name = "distilbert/distilgpt2"
    try:
        hub.hf_hub_download(name, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return name
