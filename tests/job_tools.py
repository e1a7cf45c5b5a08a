"""Jobs whose command is one shell line, for tests of the scheduler and the executors."""

import time

from fairseq_dynfusion.jobs import worker
from fairseq_dynfusion.jobs.job import Command, Job


def make_shell_job(name, script, *dependencies, **options):
    return Job(name, [Command([script])], dependencies, **options)


def mock_worker(monkeypatch):
    """Run each job's script with ``sh``, with the job's directory as ``$0``."""

    def build_command(job, work_directory):
        return ["sh", "-ec", f"{job.commands[0].argv[0]}; echo 1 >$0/done", job.directory]

    monkeypatch.setattr(worker, "build_command", build_command)


def wait_until(predicate, timeout=60):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.05)
