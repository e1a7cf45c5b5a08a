"""Run one ``fairseq-train`` command as a resumable job."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from .config import ExecutorConfig
from .job import LOG_FILE, Command, Job
from .progress import read_log_tail
from .scheduler import create_executor, run_jobs
from .worker import PACKAGE_DIRECTORY


def run_training(
    arguments: Sequence[str], output_directory: Path, config: ExecutorConfig | None = None
) -> Path:
    """Run ``fairseq-train`` with ``arguments``, and return the path of its best checkpoint.

    ``output_directory`` is the ``--save-dir``. An interrupted run in it resumes and a finished one
    is skipped, so its name must identify the arguments and their input files. ``config`` selects
    the executor (default: local). Relative paths in ``arguments`` refer to the current directory.
    """
    config, directory = config or ExecutorConfig(), output_directory.resolve()
    argv = ["fairseq-train", "--save-dir", str(directory), "--user-dir", str(PACKAGE_DIRECTORY)]
    argv += ["--distributed-world-size", str(max(config.gpus_per_job, 1)), *arguments]
    job = Job(directory.name, [Command(argv)], gpu_count=config.gpus_per_job, cwd=os.getcwd())
    run_jobs([job], create_executor(config, directory.parent))
    if not job.is_done(directory.parent):
        last_line = read_log_tail(directory).strip().rpartition("\n")[2]
        raise InputError(f"fairseq-train failed ({last_line}); see {directory / LOG_FILE}.")
    return output_directory / "checkpoint_best.pt"
