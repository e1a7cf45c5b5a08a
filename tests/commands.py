"""Runs the real commands, each in a fork of a server process that has only imported them."""

import importlib
import logging
import math
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import fairseq  # noqa: F401
import quick_configs  # noqa: F401

import fairseq_dynfusion
from fairseq_dynfusion.checkpoint.files import read_checkpoint
from fairseq_dynfusion.jobs import worker

USER_DIR = Path(fairseq_dynfusion.__file__).parent
MODEL_COMMANDS = ("train", "validate", "generate", "interactive", "eval-lm")
TRAINING_FLAGS = (
    "--optimizer adam --lr 0.02 --batch-size 40 --no-epoch-checkpoints --log-format json"
)

# A fork of the test process could not use CUDA or autograd after a test had used them.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORKSERVER_CONTEXT.set_forkserver_preload(["pytest", "fork_server", __name__])


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    log: str  # stdout and stderr

    def get_fields(self, kind):
        """Return the fields of fairseq-generate's lines of a `kind`, such as "H", by sample id."""
        matches = re.findall(rf"^{kind}-(\d+)\t(.*)$", self.stdout, re.MULTILINE)
        return [text.split("\t") for _, text in sorted(matches, key=lambda pair: int(pair[0]))]

    def get_logged_values(self, name):
        """Return every value of the metric `name`, such as "valid_ppl", in the JSON log lines."""
        return re.findall(rf'"{name}": "?([^",}}]+)', self.log)

    @property
    def hypotheses(self):
        return [text for _, text in self.get_fields("H")]

    @property
    def scores(self):
        """Hypothesis scores in nats; fairseq prints bits."""
        return [float(score) * math.log(2) for score, _ in self.get_fields("H")]


def run_command(command, *arguments, stdin="", check=True, gpu=False, environment=None):
    """Run `command`. String `arguments` are split at spaces; paths and list items are not.

    fairseq's model commands also get `--user-dir` and are limited to one device. `environment`
    holds additional variables.
    """
    argv = [command]
    for argument in arguments:
        if isinstance(argument, str):
            argv += argument.split()
        else:
            argv += map(str, argument if isinstance(argument, list) else [argument])
    if command.removeprefix("fairseq-") in MODEL_COMMANDS:
        argv += ["--user-dir", str(USER_DIR), "--num-workers", "0"]
        argv += ["--distributed-world-size", "1"] if gpu else ["--cpu"]
    with tempfile.TemporaryDirectory() as directory:
        stream_paths = [Path(directory, name) for name in ("in", "out", "err")]
        stream_paths[0].write_bytes(stdin if isinstance(stdin, bytes) else stdin.encode())
        child = FORKSERVER_CONTEXT.Process(
            target=_run_in_child, args=(argv, stream_paths, os.environ | (environment or {}))
        )
        child.start()
        child.join()
        stdout, stderr = (stream.read_text(encoding="utf-8") for stream in stream_paths[1:])
    assert not check or child.exitcode == 0, f"{' '.join(argv)}\n{stdout[-3000:]}\n{stderr[-3000:]}"
    return CommandResult(child.exitcode, stdout, stdout + stderr)


def get_error_message(command, *arguments, **options):
    """Run a command that must fail, and return the last line of its output."""
    output = run_command(command, *arguments, check=False, **options)
    assert output.exit_code != 0, output.log[-3000:]
    return output.log.strip().splitlines()[-1]


def train_translator(data, directory, flags, *extra_arguments, **options):
    """Train a small LSTM translator and return the path of its last checkpoint."""
    model = "--arch dynamic_fusion_lstm --encoder-embed-dim 32 --decoder-embed-dim 32 --clip-norm 1"
    run_command(
        "fairseq-train",
        data,
        model,
        TRAINING_FLAGS,
        flags,
        *extra_arguments,
        "--save-dir",
        directory,
        **options,
    )
    return directory / "checkpoint_last.pt"


def load_weights(checkpoint):
    return read_checkpoint(checkpoint)["model"]


def build_override_arguments(**settings):
    """Return the `--model-overrides` arguments for `settings`."""
    literals = {
        key: str(value) if isinstance(value, Path) else value for key, value in settings.items()
    }
    return ["--model-overrides", repr(literals)]


def run_forked_job(encoded_job, directory, log, blocked_modules):
    os.chdir(directory)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.modules.update(dict.fromkeys(blocked_modules))
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    worker.run_job(encoded_job)


def _run_in_child(argv, stream_paths, environment):
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    for descriptor, (path, name) in enumerate(zip(stream_paths, ("stdin", "stdout", "stderr"))):
        file = open(path, "w" if descriptor else "r", encoding="utf-8")  # noqa: SIM115
        os.dup2(file.fileno(), descriptor)
        setattr(sys, name, file)
    logging.getLogger().handlers.clear()
    sys.argv = argv
    if "MOCK_CUDA" in environment and "--cpu" not in argv:
        importlib.import_module("mock_cuda").install()
    if argv[0] == "dynfusion":
        sys.exit(importlib.import_module("fairseq_dynfusion.cli").main())
    logging.basicConfig(level="INFO", stream=sys.stdout, format="%(name)s | %(message)s")
    name = argv[0].removeprefix("fairseq-").replace("-", "_")
    importlib.import_module(f"fairseq_cli.{name}").cli_main()
