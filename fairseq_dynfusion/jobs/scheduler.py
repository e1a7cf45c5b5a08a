"""Run a graph of jobs concurrently, skipping those that are done."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from .config import ExecutorConfig
from .job import Executor, Job, Process, SubmissionError, find_unfinished, try_lock
from .local import LocalExecutor
from .progress import ProgressReporter, print_event
from .slurm import SlurmExecutor

POLL_INTERVAL = 0.05  # seconds


def create_executor(config: ExecutorConfig, work_directory: Path) -> Executor:
    executor_class = SlurmExecutor if config.executor == "slurm" else LocalExecutor
    return executor_class(work_directory.resolve(), config)


def run_jobs(
    targets: Sequence[Job], executor: Executor, on_done: Callable[[Job], None] = lambda job: None
) -> None:
    """Run ``targets`` and their unfinished dependencies, and call ``on_done`` after each success.

    A failed job blocks only its dependents. A job that another invocation has locked is awaited.
    A ``SubmissionError`` is raised after the other jobs have finished; any other exception,
    including ``KeyboardInterrupt``, terminates the running jobs.
    """
    work_directory = executor.work_directory
    progress = ProgressReporter(work_directory, targets, executor.capacity)
    queue = sorted(find_unfinished(targets, work_directory), key=lambda job: not job.has_priority)
    pending = {job.directory: job for job in queue}
    running: dict[Job, tuple[Process, IO[bytes]]] = {}
    submission_errors: list[SubmissionError] = []

    def dequeue_job(job: Job) -> None:
        del pending[job.directory]
        if job.is_done(work_directory):
            on_done(job)

    def start_job(job: Job) -> None:
        if (lock := try_lock(work_directory / job.directory / "lock")) is None:
            return
        try:
            if not job.is_done(work_directory) and (process := executor.start(job, lock)):
                running[job] = process, lock
                progress.report_start(job)
        except SubmissionError as error:
            print_event(f"REJECTED {error}")
            submission_errors.append(error)
            dequeue_job(job)
        finally:
            if job not in running:
                lock.close()

    try:
        while pending:
            for job, (process, lock) in list(running.items()):
                if process.has_exited():
                    del running[job]
                    lock.close()
                    progress.report_exit(job)
                    dequeue_job(job)
            for job in list(pending.values()):
                if job in running or any(other.directory in pending for other in job.dependencies):
                    continue
                if len(running) >= executor.capacity:
                    break
                is_blocked = not all(other.is_done(work_directory) for other in job.dependencies)
                if is_blocked or job.is_done(work_directory):
                    dequeue_job(job)
                else:
                    start_job(job)
            if pending:
                progress.report_status(list(pending.values()))
                time.sleep(POLL_INTERVAL)
    finally:
        for process, lock in running.values():
            process.terminate()
            lock.close()
    if submission_errors:
        raise submission_errors[0]
