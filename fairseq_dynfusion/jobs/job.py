"""A job and its state on disk.

A job's directory holds its ``command``, its ``log``, a ``lock`` and, after it has succeeded, a
``done`` marker with its duration in seconds.
"""

from __future__ import annotations

import fcntl
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from ..errors import InputError

COMMAND_FILE, DONE_FILE, LOG_FILE = "command", "done", "log"


class Command(NamedTuple):
    """``argv`` starts with ``fairseq-train``, ``dynfusion`` or ``python -m MODULE``."""

    argv: Sequence[str]
    stdout: str | None = None  # redirects standard output to this file

    def __str__(self) -> str:
        return shlex.join(self.argv) + (f" > {shlex.quote(self.stdout)}" if self.stdout else "")


@dataclass(frozen=True, eq=False)
class Job:
    """Commands that run in order in one process. ``directory`` is in the work directory."""

    directory: str
    commands: Sequence[Command]
    dependencies: Sequence[Job] = ()
    kind: str = ""  # jobs of one kind are expected to have the same duration
    gpu_count: int = 0
    has_priority: bool = False  # started first: it is short, or many jobs depend on it
    input_digest: str = ""  # if set, a run with another digest does not count as done
    cwd: str = "."  # of the commands; absolute, or relative to the work directory

    @property
    def script(self) -> str:
        comment = f" # inputs: {self.input_digest}" if self.input_digest else ""
        return " &&\n".join(map(str, self.commands)) + comment

    def read_script(self, work_directory: Path) -> str:
        """Return the script of the job's most recent run, or "" if it has never started."""
        path = work_directory / self.directory / COMMAND_FILE
        return path.read_text(encoding="utf-8").rstrip("\n") if path.exists() else ""

    def is_done(self, work_directory: Path) -> bool:
        if self.input_digest and not self.read_script(work_directory).endswith(self.input_digest):
            return False
        return (work_directory / self.directory / DONE_FILE).exists()

    def read_duration(self, work_directory: Path) -> float:
        """Return a finished job's duration in seconds; from file times if ``done`` is empty."""
        done, command = (work_directory / self.directory / x for x in (DONE_FILE, COMMAND_FILE))
        return float(done.read_bytes() or max(done.stat().st_mtime - command.stat().st_mtime, 0))


class SubmissionError(InputError):
    """An executor cannot start a job, and retrying would not help."""


class Process(Protocol):
    def has_exited(self) -> bool: ...

    def terminate(self) -> None: ...


class Executor(Protocol):
    work_directory: Path
    capacity: int  # maximum number of concurrent jobs

    def start(self, job: Job, lock: IO[bytes]) -> Process | None:
        """Start ``job``, or return None if the scheduler should retry later."""


def sort_topologically(
    jobs: Iterable[Job], predicate: Callable[[Job], bool] = lambda job: True
) -> list[Job]:
    """Return ``jobs`` and their transitive dependencies, each once and after its dependencies.

    The traversal skips a job for which ``predicate`` is false, and does not descend into it.
    """
    visited: dict[str, Job] = {}

    def visit(job: Job) -> None:
        if job.directory not in visited and predicate(job):
            for dependency in job.dependencies:
                visit(dependency)
            visited[job.directory] = job

    for job in jobs:
        visit(job)
    return list(visited.values())


def find_unfinished(jobs: Iterable[Job], work_directory: Path) -> list[Job]:
    """Return the jobs that must still run to complete ``jobs``, in topological order."""
    return sort_topologically(jobs, lambda job: not job.is_done(work_directory))


def try_lock(path: Path) -> IO[bytes] | None:
    """Return ``path`` open and locked, or None if it is already locked.

    A child process can inherit the lock, which lasts until every holder has closed the file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError:
        pass  # the file system does not support flock; a single invocation still works
    return file
