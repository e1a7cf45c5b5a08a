"""Jobs on a real Slurm: the private one of scripts/test_slurm.sh, never a shared cluster."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from job_tools import make_shell_job, mock_worker, wait_until
from recipe_tools import read_lines, read_result, run_dynfusion

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.jobs import slurm
from fairseq_dynfusion.jobs.config import ExecutorConfig
from fairseq_dynfusion.jobs.scheduler import create_executor, run_jobs

pytestmark = pytest.mark.skipif(
    "DYNFUSION_TEST_SLURM" not in os.environ,
    reason="no private Slurm is running; scripts/test_slurm.sh starts one for these tests",
)

# The first attempt waits to be stopped, and the next one succeeds.
SUCCEED_ON_SECOND_ATTEMPT = (
    "echo ${SLURM_RESTART_COUNT:-0} >>tries; [ $(wc -l <tries) = 2 ] || sleep 100"
)


@pytest.fixture(autouse=True)
def fast_polling(monkeypatch):
    monkeypatch.setattr(slurm, "SQUEUE_INTERVAL", 0.3)


@pytest.fixture
def work(tmp_path, monkeypatch):
    mock_worker(monkeypatch)
    (tmp_path / "my work").mkdir()
    return tmp_path / "my work"


def run_on_slurm(work, *jobs, **options):
    config = ExecutorConfig(executor="slurm", slurm={"cpus": 1, **options})
    run_jobs(jobs, create_executor(config, work))


def list_queued_ids():
    return subprocess.check_output(["squeue", "--noheader", "--format=%i"], text=True).split()


def test_job_gets_its_gpus_and_failure_blocks_only_dependents(work, capsys):
    good = make_shell_job(
        "good", "echo $SLURM_GPUS_ON_NODE $SLURM_JOB_PARTITION $X >got", gpu_count=2
    )
    bad = make_shell_job("bad", "cat nothing")
    after = make_shell_job("after", ":", bad)
    run_on_slurm(work, good, after, partition="high", setup="export X=set")
    assert read_lines(work / "got") == ["2 high set"]
    assert "cat: nothing" in capsys.readouterr().err and not (work / "after").exists()
    with pytest.raises(InputError, match="sbatch rejected more"):
        run_on_slurm(work, make_shell_job("more", ":", gpu_count=3))


@pytest.mark.parametrize("cause", ["preemption", "time limit"])
def test_preempted_or_timed_out_job_is_requeued(work, cause):
    job = make_shell_job("a", SUCCEED_ON_SECOND_ATTEMPT)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_on_slurm, work, job)
        wait_until((work / "tries").exists)
        if cause == "preemption":
            subprocess.run(["srun", "--partition=high", "--cpus-per-task=4", "true"], check=True)
        else:  # the warning that Slurm sends 90 seconds before the limit
            subprocess.run(["scancel", "--signal=USR2", *list_queued_ids()], check=True)
        running.result()
    assert job.is_done(work) and read_lines(work / "tries") == ["0", "1"]


def test_queued_job_is_adopted_and_can_be_cancelled(work):
    job = make_shell_job("a", "touch up; sleep 100")
    (work / "a").mkdir()
    config = ExecutorConfig(executor="slurm")
    first, second = (create_executor(config, work).start(job, None) for _ in range(2))
    wait_until((work / "up").exists)
    assert list_queued_ids() == [first.job_id] == [second.job_id] and not second.has_exited()
    second.terminate()
    wait_until(second.has_exited)
    assert not list_queued_ids()


def test_training_resumes_after_preemption(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    overrides = {
        "executor": "slurm",
        "gpus_per_job": 0,
        "systems": "none",
        "width": 16,
        "epochs": 30,
    }
    overrides.update(corpus_flags="--pairs 1000", tune_flags="--beam 2 --max-length 20")

    def preempt():
        wait_until(lambda: any(tmp_path.glob("models/*/checkpoint_last.pt")))
        subprocess.run(["srun", "--partition=high", "--cpus-per-task=4", "true"], check=True)

    with ThreadPoolExecutor() as pool:
        preemption = pool.submit(preempt)
        assert "Baseline" in run_dynfusion("run", "demo", "--work", tmp_path, **overrides).stdout
        preemption.result()
    (log,) = tmp_path.glob("models/*/log")
    assert log.read_text().count("+ fairseq-train") == 2 and "Loaded checkpoint" in log.read_text()
    epochs = [entry["epoch"] for entry in read_result(tmp_path, "en-ja.bpe.none.1")["validations"]]
    assert epochs == list(range(1, 31))
