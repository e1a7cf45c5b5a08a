"""Report job events on standard error, and estimate the remaining time."""

import functools
import re
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from .job import LOG_FILE, Job, sort_topologically

LOG_TAIL_BYTES = 8000
TERMINAL_INTERVAL, FILE_INTERVAL = 1, 120  # seconds between status lines
_ERASE_LINE = "\r\x1b[K"


def print_event(message: str) -> None:
    prefix = _ERASE_LINE if sys.stderr.isatty() else ""
    print(f"{prefix}{time.strftime('%T')} {message}", file=sys.stderr, flush=True)


class ProgressReporter:
    """Prints one line per event, and a status line that is overwritten on a terminal."""

    def __init__(self, work_directory: Path, targets: Sequence[Job], capacity: int) -> None:
        self.work_directory, self.capacity = work_directory, capacity
        self.status_time = time.monotonic()
        self.start_times: dict[str, float] = {}
        self.first_samples: dict[str, tuple[float, float]] = {}  # (time, completed fraction)
        self.durations: dict[str, list[float]] = defaultdict(list)  # by job kind
        for job in sort_topologically(targets):
            if job.is_done(work_directory):
                self.durations[job.kind].append(job.read_duration(work_directory))

    def report_start(self, job: Job) -> None:
        self.start_times[job.directory] = time.monotonic()
        print_event(f"started  {job.directory}")

    def report_exit(self, job: Job) -> None:
        seconds = time.monotonic() - self.start_times.pop(job.directory)
        if job.is_done(self.work_directory):
            self.durations[job.kind].append(job.read_duration(self.work_directory))
            return print_event(f"finished {job.directory} ({format_duration(seconds)})")
        directory = self.work_directory / job.directory
        lines = [line[:600] for line in read_log_tail(directory).splitlines()[-5:]]
        if (directory / "slurm").exists():
            lines.append(f"Slurm's log is in {directory / 'slurm'}.")
        header = f"FAILED   {job.directory}; last lines of {directory / LOG_FILE}:"
        print_event("\n".join([header, *lines]))

    def report_status(self, unfinished: Sequence[Job]) -> None:
        is_terminal, now = sys.stderr.isatty(), time.monotonic()
        if now < self.status_time + (TERMINAL_INTERVAL if is_terminal else FILE_INTERVAL):
            return
        self.status_time, status = now, self.format_status(unfinished)
        if not is_terminal:
            return print_event(status)
        column_count = shutil.get_terminal_size().columns - 1
        print(_ERASE_LINE + status[:column_count], end="", file=sys.stderr, flush=True)

    def format_status(self, unfinished: Sequence[Job]) -> str:
        running = [job for job in unfinished if job.directory in self.start_times]
        fractions = {job.directory: self._read_completed_fraction(job) for job in running}
        names = [f"{name} {done:.0%}" if done else name for name, done in fractions.items()]
        count = f"{len(unfinished)} job{'s' * (len(unfinished) > 1)} to go"
        activity = ", ".join(names) or "waiting for another invocation or for Slurm"
        return f"{count}{self._format_remaining_time(unfinished, fractions)}: {activity}"

    def _format_remaining_time(self, unfinished: Sequence[Job], fractions: dict[str, float]) -> str:
        """Extrapolate a running training's speed; use the mean of their kind for other jobs."""
        now, remaining = time.monotonic(), {}
        expected = {kind: fmean(seconds) for kind, seconds in self.durations.items()}
        for job in unfinished:
            if fraction := fractions.get(job.directory):
                sample = self.first_samples.setdefault(job.directory, (now, fraction))
                first_time, first_fraction = sample
                if fraction <= first_fraction:
                    first_time, first_fraction = self.start_times[job.directory], 0
                duration = (now - first_time) / (fraction - first_fraction)
                remaining[job.directory] = duration * (1 - fraction)
                expected.setdefault(job.kind, duration)
        for job in unfinished:
            if job.directory not in remaining and job.kind in expected:
                elapsed = now - self.start_times.get(job.directory, now)
                remaining[job.directory] = max(expected[job.kind] - elapsed, 0)
        if not remaining:
            return ""
        jobs = {job.directory: job for job in unfinished}

        @functools.cache
        def compute_critical_path(name: str) -> float:
            names = (job.directory for job in jobs[name].dependencies if job.directory in jobs)
            return remaining.get(name, 0) + max(map(compute_critical_path, names), default=0)

        seconds = max(sum(remaining.values()) / self.capacity, *map(compute_critical_path, jobs))
        qualifier = "about" if len(remaining) == len(unfinished) else "over"
        return f", {qualifier} {format_duration(seconds)} left"

    def _read_completed_fraction(self, job: Job) -> float:
        """Return the logged fraction of ``--max-update`` or ``--max-epoch``, or 0 if unknown."""
        log, fractions = read_log_tail(self.work_directory / job.directory), [0.0]
        for flag, pattern in (
            ("--max-update", r"num_updates[ =](\d+)"),
            ("--max-epoch", r"end of epoch (\d+)"),
        ):
            limits, counts = re.findall(rf"{flag}[ =](\d+)", job.script), re.findall(pattern, log)
            if limits and counts and int(limits[-1]):
                fractions.append(min(int(counts[-1]) / int(limits[-1]), 1))
        return max(fractions)


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def read_log_tail(job_directory: Path) -> str:
    if not (path := job_directory / LOG_FILE).exists():
        return ""
    with open(path, "rb") as file:
        file.seek(max(path.stat().st_size - LOG_TAIL_BYTES, 0))
        return file.read().decode(errors="replace")
