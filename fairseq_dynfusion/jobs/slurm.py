"""Run jobs on a Slurm cluster through submitit."""

from __future__ import annotations

import getpass
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ..errors import InputError
from . import worker
from .config import ExecutorConfig
from .job import LOG_FILE, Job, SubmissionError
from .progress import print_event

DEFAULT_CAPACITY = 64
SQUEUE_INTERVAL = 10.0  # seconds
RETRY_DELAY = 20.0  # seconds without submissions after a transient sbatch failure

# A submit limit, or a controller that is busy or unreachable. Slurm says "job submit limit" for any
# policy violation, including the permanent ones that _JOB_SIZE_ERROR matches.
_TRANSIENT_ERROR = re.compile(
    r"submit ?(job|limit)|timed out|temporar|try again|unable to contact|connect|communication"
    r"|zero bytes|unexpected m|standby|inactive or drain",
    re.IGNORECASE,
)
_JOB_SIZE_ERROR = re.compile(r"Max\w+Per(Job|Node)|QOSMin")
# Each generated sbatch option is omitted if the user sets one that conflicts with it.
_CONFLICTING_OPTIONS = {
    "gpus_per_node": r"gpus(_per_task|_per_socket)?=|gres=.*gpu",
    "cpus_per_task": r"cpus_per_gpu=",
    "mem": r"mem_per_[cg]pu=",
    "requeue": r"no_requeue=",
}


class SlurmExecutor:
    """Submits jobs with ``sbatch``. Nodes must share ``work_directory`` and this interpreter."""

    def __init__(self, work_directory: Path, config: ExecutorConfig) -> None:
        if missing := [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]:
            raise InputError(
                f"executor=slurm requires {missing[0]}, which is not on PATH; run this on the "
                "cluster's login node, or set executor=local."
            )
        self.work_directory, self.config = work_directory, config.slurm
        self.capacity = config.jobs or DEFAULT_CAPACITY
        sbatch = self.config.sbatch
        self._user_options = {key.replace("-", "_"): value or True for key, value in sbatch.items()}
        clusters = sbatch.get("clusters") or sbatch.get("cluster")
        self._cluster_flags = [f"--clusters={clusters}"] if clusters else []
        self.queue: dict[str, str] = {}  # job ID -> path of the batch script
        self.queue_time = -math.inf  # start of the last successful squeue call
        self._squeue_time, self._squeue_error = -math.inf, ""
        self._retry_time = -math.inf
        # A job's earlier submission, if there was one, shows in any listing after this time.
        self._visible_times: dict[str, float] = {}
        self._last_warning = ""

    def start(self, job: Job, lock: IO[bytes]) -> SlurmProcess | None:
        if time.monotonic() < self._retry_time:
            return None
        directory = self.work_directory / job.directory / "slurm"
        if directory.exists():  # a killed invocation or a timed-out sbatch may have queued the job
            visible_time = self._visible_times.setdefault(job.directory, time.monotonic())
            self.refresh_queue()
            if self._squeue_error and not _is_transient(self._squeue_error):
                raise SubmissionError(f"squeue failed: {self._squeue_error}\nCheck the slurm keys.")
            if self.queue_time < visible_time or job.is_done(self.work_directory):
                return None
            for job_id, script_path in self.queue.items():
                if script_path.startswith(f"{directory}/"):
                    return SlurmProcess(self, job, job_id)
        return self._submit(job, directory)

    def refresh_queue(self) -> None:
        """Update ``queue`` at most once per ``SQUEUE_INTERVAL``; keep it if squeue fails."""
        if (now := time.monotonic()) < self._squeue_time + SQUEUE_INTERVAL:
            return
        flags = ["--all", "--noheader", "--format=%i %o", "-u", getpass.getuser()]
        result = subprocess.run(
            ["squeue", *flags, *self._cluster_flags], capture_output=True, encoding="utf-8"
        )
        self._squeue_time = now
        self._squeue_error = result.stderr.strip() if result.returncode else ""
        if result.returncode:
            self._warn(f"squeue failed and will be retried: {self._squeue_error}")
        else:
            self.queue = dict(re.findall(r"^(\d+) (.*)", result.stdout, re.MULTILINE))
            self.queue_time = now

    def cancel_job(self, job: Job, job_id: str) -> None:
        flags = ["--quiet", "--signal=KILL", *self._cluster_flags]
        if self._cluster_flags:  # another cluster may use the same job ID
            flags.append(f"--name={self._build_options(job)['job_name']}")
        subprocess.run(["scancel", *flags, job_id])

    def _build_options(self, job: Job) -> dict[str, Any]:
        """Return the sbatch options of ``job``. Those in ``slurm.sbatch`` take precedence."""
        options = {
            **self.config.model_dump(include={"partition", "account", "qos", "constraint"}),
            "job_name": job.directory,
            "mem": self.config.memory,
            "ntasks_per_node": 1,
            "cpus_per_task": self.config.cpus,
            "gpus_per_node": job.gpu_count or None,
            "requeue": True,
        }
        for name, pattern in _CONFLICTING_OPTIONS.items():
            if any(re.match(pattern, f"{k}={value}") for k, value in self._user_options.items()):
                del options[name]
        return {name: x for name, x in (options | self._user_options).items() if x is not None}

    def _submit(self, job: Job, directory: Path) -> SlurmProcess | None:
        import submitit
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        options = self._build_options(job)
        cpu_count = options.get("cpus_per_task")
        environment = worker.build_environment(cpu_count or options["cpus_per_gpu"])
        command = worker.build_command(job, self.work_directory)
        task = SlurmTask(job, self.work_directory, command, environment)
        # submitit compares the run time with this limit to tell a timeout from a preemption. With
        # 0, each warning signal counts as a timeout.
        minutes = 0 if "time" in options else self.config.minutes

        # submitit stores the task under the job ID only after sbatch has returned that ID. The
        # script therefore installs its own copy, and runs even if sbatch timed out.
        directory.mkdir(parents=True, exist_ok=True)
        submission = task.checkpoint()
        submission.set_timeout(minutes, self.config.requeues)
        submission.dump(directory / "task.pkl")
        prefix = shlex.quote(str(directory))
        task_path = f"{prefix}/${{SLURM_JOB_ID}}_submitted.pkl"
        install_task = f"[ -e {task_path} ] || cp {prefix}/task.pkl {task_path}"

        executor = submitit.SlurmExecutor(directory, max_num_timeout=self.config.requeues)
        executor.update_parameters(
            time=minutes,
            setup=[install_task, *self.config.setup.splitlines()],
            stderr_to_stdout=True,
            srun_args=[f"--cpus-per-task={cpu_count}"] if cpu_count else [],
            additional_parameters=options,
        )
        try:
            return SlurmProcess(self, job, str(executor.submit(task).job_id))
        except (FailedJobError, FailedSubmissionError) as error:
            message = str(error).strip()
        for path in directory.iterdir():  # submitit's temporary files of the failed attempt
            if re.fullmatch(r"[0-9a-f]{32}\.pkl|\.submission_file_\w+\.sh", path.name):
                path.unlink()
        if not _is_transient(message):
            raise SubmissionError(
                f"sbatch rejected {job.directory}: {message}\nCheck the slurm keys, and set "
                "gpus_per_job=0 if the nodes have no GPU."
            )
        self._warn(f"sbatch failed and will be retried every {RETRY_DELAY:.0f} s: {message}")
        self._retry_time = self._visible_times[job.directory] = time.monotonic() + RETRY_DELAY
        return None

    def _warn(self, message: str) -> None:
        if message != self._last_warning:
            print_event(message)
        self._last_warning = message


def _is_transient(message: str) -> bool:
    return bool(_TRANSIENT_ERROR.search(message)) and not _JOB_SIZE_ERROR.search(message)


class SlurmProcess:
    """Tracks the queue rather than the exit status, since Slurm may requeue a job that exited."""

    def __init__(self, executor: SlurmExecutor, job: Job, job_id: str) -> None:
        self.executor, self.job, self.job_id = executor, job, job_id
        self.last_seen_time = time.monotonic()

    def has_exited(self) -> bool:
        executor = self.executor
        if self.job.is_done(executor.work_directory):
            return True
        executor.refresh_queue()
        if self.job_id in executor.queue:
            self.last_seen_time = executor.queue_time
        # On a network file system, ``done`` may appear after the job has left the queue.
        return executor.queue_time > self.last_seen_time + 3 * SQUEUE_INTERVAL

    def terminate(self) -> None:
        self.executor.cancel_job(self.job, self.job_id)


@dataclass
class SlurmTask:
    """The callable that submitit runs on the node. A requeued job reruns it and resumes."""

    job: Job
    work_directory: Path
    command: list[str]
    environment: dict[str, str]

    def __call__(self) -> None:
        if self.job.is_done(self.work_directory):
            return
        with open(self.work_directory / self.job.directory / LOG_FILE, "ab") as log:
            subprocess.run(
                self.command,
                cwd=self.work_directory / self.job.cwd,
                env={**os.environ, **self.environment},
                stdout=log,
                stderr=log,
                preexec_fn=_ignore_warning_signals,
                check=True,
            )

    def checkpoint(self) -> Any:
        """Return the submission that submitit requeues after a preemption or a timeout."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def _ignore_warning_signals() -> None:
    """Slurm signals every process of a job. The worker's exit would be taken for a failure."""
    for signal_number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(signal_number, signal.SIG_IGN)
