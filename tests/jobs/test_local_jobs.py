"""Local jobs run once and within their slots, across invocations, failures and signals."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from job_tools import make_shell_job, mock_worker, wait_until

from fairseq_dynfusion.jobs.config import ExecutorConfig
from fairseq_dynfusion.jobs.job import try_lock
from fairseq_dynfusion.jobs.progress import ProgressReporter
from fairseq_dynfusion.jobs.scheduler import create_executor, run_jobs

LOG_EVENTS = 'echo "+ $0" >>events; sleep 0.2; echo "- $0" >>events'
# The real worker runs this module: it creates the file `started`, and never returns.
BLOCKING_MODULE = "import time\ndef main(argv):\n    open('started', 'w')\n    time.sleep(600)\n"
PARENT_PROGRAM = """
import sys
from fairseq_dynfusion import cli
from fairseq_dynfusion.jobs import job, worker

build_command = worker.build_command
commands = [job.Command(["python", "-m", "blocking_module"])]
worker.build_command = lambda x, work: build_command(job.Job(x.directory, commands), work)
sys.exit(cli.main())
"""


@pytest.fixture
def run_locally(tmp_path, monkeypatch):
    mock_worker(monkeypatch)
    return lambda targets, **options: run_jobs(
        targets, create_executor(ExecutorConfig(**options), tmp_path)
    )


def read_lines(path):
    return path.read_text().splitlines()


def test_concurrent_invocations_share_jobs_and_slots(tmp_path, run_locally):
    invocations = [[make_shell_job(x, LOG_EVENTS) for x in order] for order in ("abcde", "aedcb")]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda targets: run_locally(targets, jobs=2), invocations))
    events = read_lines(tmp_path / "events")
    assert sorted(events) == [f"{sign} {name}" for sign in "+-" for name in "abcde"]
    deltas = [1 if event[0] == "+" else -1 for event in events]
    assert max(sum(deltas[:n]) for n in range(len(deltas))) <= 2


@pytest.mark.parametrize("gpus_per_job, expected", [(1, ["4", "7"]), (2, ["1,2", "4,7"])])
def test_concurrent_jobs_get_separate_gpus(tmp_path, run_locally, gpus_per_job, expected):
    barrier = (
        "echo $CUDA_VISIBLE_DEVICES >>gpus; touch $0.up; until [ -e {}.up ]; do sleep .05; done"
    )
    jobs = [make_shell_job("a", barrier.format("b")), make_shell_job("b", barrier.format("a"))]
    run_locally(jobs, jobs=2, gpus="4 7 1 2", gpus_per_job=gpus_per_job)
    assert sorted(read_lines(tmp_path / "gpus")) == expected


def test_failure_blocks_only_dependents_and_is_retried_on_rerun(tmp_path, run_locally, capsys):
    base = make_shell_job("base", 'echo attempt >>attempts; cat fixed; echo "+ $0" >>events')
    jobs = [make_shell_job(name, LOG_EVENTS, base) for name in "xy"]
    jobs.append(make_shell_job("z", LOG_EVENTS))
    run_locally(jobs)
    assert "cat: fixed" in capsys.readouterr().err
    assert read_lines(tmp_path / "events") == ["+ z", "- z"]
    assert read_lines(tmp_path / "attempts") == ["attempt"]
    (tmp_path / "fixed").touch()
    run_locally(jobs)
    started = sorted(event for event in read_lines(tmp_path / "events") if "+" in event)
    assert started == ["+ base", "+ x", "+ y", "+ z"]


@pytest.mark.parametrize(
    "signal_number, exit_status", [(signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_jobs_exit_with_their_parent(tmp_path, signal_number, exit_status):
    def is_unlocked(name):
        if lock := try_lock(tmp_path / name):
            lock.close()
        return lock is not None

    (tmp_path / "blocking_module.py").write_text(BLOCKING_MODULE)
    arguments = "run", "demo", "--work", tmp_path, "until=prepare"
    process = subprocess.Popen(
        [sys.executable, "-c", PARENT_PROGRAM, *arguments],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
    )
    wait_until(lambda: (tmp_path / "started").exists() or process.poll() is not None)
    assert not is_unlocked("data/en-ja.bpe/lock")
    process.send_signal(signal_number)
    assert process.wait(60) == exit_status
    wait_until(lambda: is_unlocked("data/en-ja.bpe/lock") and is_unlocked("slots/0"))


def test_remaining_time_is_estimated_from_log_and_pending_jobs(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    first = make_shell_job("first", "fairseq-train --max-update 400", kind="translator")
    second = make_shell_job("second", "", first, kind="translator")
    test = make_shell_job("test", "", kind="test")
    progress = ProgressReporter(tmp_path, [], capacity=2)
    progress.report_start(first)
    assert progress.format_status([first, second]) == "2 jobs to go: first"
    clock[0] = 600
    (tmp_path / "first").mkdir()
    (tmp_path / "first/log").write_text("train_inner | epoch 001: loss=4, num_updates=100, lr=0\n")
    # 25% took 10 minutes, so 30 remain, followed by 40 for the dependent job.
    assert progress.format_status([first, second]) == "2 jobs to go, about 70 min left: first 25%"
    assert "over 70 min left" in progress.format_status([first, second, test])
