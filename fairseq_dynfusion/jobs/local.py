"""Run jobs as child processes, which exit when their parent does."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ..io.parallel import count_available_cores
from . import worker
from .config import ExecutorConfig
from .job import LOG_FILE, Job, try_lock

TERMINATE_TIMEOUT = 10  # seconds between SIGTERM and SIGKILL


class LocalExecutor:
    """Runs one job per slot. All invocations in ``work_directory`` share the slots."""

    def __init__(self, work_directory: Path, config: ExecutorConfig) -> None:
        self.work_directory, self.config = work_directory, config
        self.capacity = config.jobs or max(len(config.gpus) // max(config.gpus_per_job, 1), 1)
        self._processes: dict[int, LocalProcess] = {}  # by slot index

    def start(self, job: Job, lock: IO[bytes]) -> LocalProcess | None:
        for index in range(self.capacity):
            if index in self._processes and not self._processes[index].has_exited():
                continue
            if slot := try_lock(self.work_directory / "slots" / str(index)):
                with slot, open(self.work_directory / job.directory / LOG_FILE, "ab") as log:
                    process = subprocess.Popen(
                        [*worker.build_command(job, self.work_directory), worker.EXIT_WITH_PARENT],
                        cwd=self.work_directory / job.cwd,
                        env=self._build_environment(index),
                        stdin=subprocess.PIPE,
                        stdout=log,
                        stderr=log,
                        pass_fds=(lock.fileno(), slot.fileno()),  # locked until the worker exits
                    )
                self._processes[index] = LocalProcess(process)
                return self._processes[index]
        return None

    def _build_environment(self, slot_index: int) -> dict[str, str]:
        thread_count = max(count_available_cores() // self.capacity, 1)
        environment = {**os.environ, **worker.build_environment(thread_count)}
        gpus, gpu_count = self.config.gpus, self.config.gpus_per_job
        if gpus or not gpu_count:
            indices = range(slot_index * gpu_count, (slot_index + 1) * gpu_count)
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[i % len(gpus)] for i in indices)
        return environment


@dataclass
class LocalProcess:
    process: subprocess.Popen[bytes]

    def has_exited(self) -> bool:
        if (has_exited := self.process.poll() is not None) and self.process.stdin:
            self.process.stdin.close()
        return has_exited

    def terminate(self) -> None:
        self.process.terminate()
        try:
            self.process.communicate(timeout=TERMINATE_TIMEOUT)
        except subprocess.TimeoutExpired:
            self.process.kill()
