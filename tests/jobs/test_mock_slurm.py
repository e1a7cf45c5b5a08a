"""The Slurm executor against mock commands, which run each batch script as a local process."""

import os
import re
import subprocess
import sys

import pytest
from job_tools import make_shell_job, mock_worker

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.jobs import slurm
from fairseq_dynfusion.jobs.config import ExecutorConfig
from fairseq_dynfusion.jobs.scheduler import create_executor, run_jobs

FAILURE = "sbatch: error: Batch job submission failed: "
POLICY_VIOLATION = (
    f"{FAILURE}Job violates accounting/QOS policy "
    "(job submit limit, user's size and/or time limits)"
)
TIMEOUT = f"{FAILURE}Socket timed out on send/recv operation"
# The Nth sbatch call fails with the text of `reject.N` before queueing its job, or of `timeout.N`
# after. Jobs stay in the queue, and run only if `run-jobs` exists.
MOCK_COMMANDS = {
    "sbatch": """
        echo >>calls; job_id=$(wc -l <calls)
        [ ! -e reject.$job_id ] || { cat reject.$job_id >&2; exit 1; }
        cp "$1" $job_id.sh; echo "$job_id $1" >>queue
        if [ -e run-jobs ]; then SLURM_JOB_ID=$job_id bash $job_id.sh &>$job_id.log & fi
        [ ! -e timeout.$job_id ] || { cat timeout.$job_id >&2; exit 1; }
        echo "Submitted batch job $job_id"
    """,
    "srun": 'while [[ $1 == -* ]]; do [[ $1 != --output ]] || shift; shift; done; exec "$@"',
    "squeue": 'echo "$*" >>squeue.log; [ ! -e error ] || { cat error >&2; exit 1; }; cat queue',
    "scancel": 'echo "$*" >>scancel.log',
}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """The directory of the mock commands and their state."""
    directory = tmp_path / "cluster"
    directory.mkdir()
    for name, script in MOCK_COMMANDS.items():
        (directory / name).write_text(f'#!/usr/bin/env bash\ncd "$(dirname "$0")"\n{script}\n')
        (directory / name).chmod(0o755)
    (directory / "queue").touch()
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "SQUEUE_INTERVAL", 0.1)
    monkeypatch.setattr(slurm, "RETRY_DELAY", 0.1)
    mock_worker(monkeypatch)
    return directory


def create_slurm_executor(cluster, **options):
    config = ExecutorConfig(executor="slurm", slurm=options)
    return create_executor(config, cluster.parent / "my work")


def read_queued_jobs(cluster):
    return re.findall(r"my work/(\w+)/slurm", (cluster / "queue").read_text())


@pytest.mark.parametrize(
    "file_name, message",
    [
        ("reject.2", f"sbatch: error: AssocMaxSubmitJobLimit\n{POLICY_VIOLATION}"),
        ("reject.2", TIMEOUT),
        ("timeout.2", TIMEOUT),
    ],
)
def test_transient_sbatch_failure_runs_each_job_once(cluster, capsys, file_name, message):
    (cluster / file_name).write_text(message)
    (cluster / "run-jobs").touch()
    executor = create_slurm_executor(cluster)
    run_jobs([make_shell_job(name, "echo $0 >>runs") for name in "ab"], executor)
    assert sorted((executor.work_directory / "runs").read_text().split()) == ["a", "b"]
    assert read_queued_jobs(cluster) == ["a", "b"] and not (cluster / "scancel.log").exists()
    assert "will be retried" in capsys.readouterr().err


@pytest.mark.parametrize(
    "message",
    [
        f"{FAILURE}Invalid partition name specified",
        f"sbatch: error: QOSMaxWallDurationPerJobLimit\n{POLICY_VIOLATION}",
    ],
)
def test_permanent_rejection_is_raised_after_running_jobs_finish(cluster, message):
    (cluster / "reject.2").write_text(message)
    (cluster / "run-jobs").touch()
    executor, jobs = create_slurm_executor(cluster), [make_shell_job(name, ":") for name in "ab"]
    with pytest.raises(InputError, match=f"sbatch rejected b: {re.escape(message)}"):
        run_jobs(jobs, executor)
    assert jobs[0].is_done(executor.work_directory) and not (cluster / "scancel.log").exists()
    assert [path.name for path in (executor.work_directory / "b/slurm").iterdir()] == ["task.pkl"]


def test_user_sbatch_options_override_generated_ones(cluster):
    options = {"cpus-per-task": "9", "job-name": "custom", "time": "2:00:00", "partition": "long"}
    options |= {"gres": "gpu:a100:1", "mem-per-cpu": "2G", "no-requeue": ""}
    executor = create_slurm_executor(cluster, partition="short", memory="8G", sbatch=options)
    executor.start(make_shell_job("a", ":", gpu_count=1), None)
    script = (cluster / "1.sh").read_text()
    actual = re.findall(r"^#SBATCH --([\w-]+)=?(.*)", script, re.MULTILINE)
    assert len(actual) == len(dict(actual)) and options.items() <= dict(actual).items()
    assert not {"gpus-per-node", "mem", "requeue"} & dict(actual).keys()
    assert re.search(r"^srun .* --cpus-per-task=9 ", script, re.MULTILINE)


def test_queued_job_is_adopted_and_cancelled_on_the_configured_cluster(cluster):
    job, options = make_shell_job("a", ":"), {"clusters": "remote", "job-name": "custom"}
    first, second = (create_slurm_executor(cluster, sbatch=options).start(job, None) for _ in "12")
    assert first.job_id == second.job_id == "1" and read_queued_jobs(cluster) == ["a"]
    second.terminate()
    for name in ("squeue.log", "scancel.log"):
        assert "--clusters=remote" in (cluster / name).read_text().split()


def test_job_is_not_resubmitted_while_squeue_fails(cluster):
    job = make_shell_job("a", ":")
    create_slurm_executor(cluster).start(job, None)
    (cluster / "error").write_text("slurm_load_jobs error: Unable to contact slurm controller")
    assert create_slurm_executor(cluster).start(job, None) is None
    (cluster / "error").write_text("squeue: error: No cluster 'x' known by database.")
    with pytest.raises(InputError, match="No cluster 'x'"):
        create_slurm_executor(cluster).start(job, None)
    assert read_queued_jobs(cluster) == ["a"]


def test_killed_pool_worker_fails_a_job_that_ignores_sigterm():
    program = """
import multiprocessing, os, signal, time
from fairseq_dynfusion.io.parallel import parallel_map

signal.signal(signal.SIGTERM, signal.SIG_IGN)
barrier = multiprocessing.get_context("fork").Barrier(2)

def kill_or_sleep(index):
    barrier.wait()
    os.kill(os.getpid(), signal.SIGKILL) if index else time.sleep(600)

list(parallel_map(kill_or_sleep, range(2), 2))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert b"a worker process was killed" in result.stderr
