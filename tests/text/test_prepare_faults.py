"""``prepare`` with killed processes, full disks and unrelated files in the output directory."""

import functools
import itertools
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys

import pytest
from raw_corpus import generate_sentences, snapshot_directory, write_file, write_pair

from fairseq_dynfusion import InputError, Settings, prepare
from fairseq_dynfusion.io.parallel import parallel_map
from fairseq_dynfusion.preparing.staging import stage_prepared_directory

FORK = multiprocessing.get_context("fork")
FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


@pytest.fixture
def run(tmp_path):
    """``run(out=...)`` prepares one small corpus."""
    return functools.partial(
        prepare,
        Settings("en", "ja", pretokenized=True),
        train=write_pair(tmp_path / "train", *generate_sentences(30)),
        valid=write_pair(tmp_path / "dev", *generate_sentences(3, seed=1)),
        mono=write_file(tmp_path / "mono", generate_sentences(200, seed=2)[1]),
    )


@pytest.fixture
def expected_snapshot(run, tmp_path):
    run(out=tmp_path / "reference")
    return snapshot_directory(tmp_path / "reference")


def run_in_subprocess(job):
    child = FORK.Process(target=job)
    child.start()
    child.join()
    return child.exitcode


def run_until_killed(step, job):
    """Kill ``job`` at its file operation number ``step``. Return False if it finishes first."""
    steps = itertools.count()

    def kill_at_step(event, _):
        if event in FILE_EVENTS and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    status = run_in_subprocess(lambda: (sys.addaudithook(kill_at_step), job()))
    assert status in (0, -signal.SIGKILL)
    return status != 0


def snapshot_published_files(directory):
    return {
        name: data
        for name, data in snapshot_directory(directory).items()
        if "dynfusion." not in name
    }


@pytest.mark.parametrize("replacing", [False, True])
def test_rerun_after_kill_matches_uninterrupted_run(replacing, run, expected_snapshot, tmp_path):
    out, rng, step = tmp_path / "out", random.Random(0), 0
    run(out=tmp_path / "old", mono=None)
    user_files = {"notes.txt": b"user data"}
    finished = [
        {**expected_snapshot, **user_files},
        {**snapshot_directory(tmp_path / "old"), **user_files},
    ]
    while True:
        shutil.rmtree(out, ignore_errors=True)
        if replacing:
            shutil.copytree(tmp_path / "old", out)
        write_file(out / "notes.txt", b"user data")
        if not run_until_killed(step, lambda: run(out=out, overwrite=replacing)):
            break
        has_manifest = (out / "manifest.json").exists()
        assert snapshot_published_files(out) in finished if has_manifest else not replacing
        assert not list(out.rglob(".*"))
        run(out=out, overwrite=has_manifest)
        assert snapshot_directory(out) == finished[0]
        step += rng.randint(1, 12 if replacing else 4)
    assert step > 50


@pytest.mark.parametrize("max_file_size", [0, 300, 1000, 1600])
def test_full_disk_preserves_existing_output(max_file_size, run, expected_snapshot, tmp_path):
    def run_with_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
        with pytest.raises(InputError, match="free disk space and run the same command again"):
            run(out=tmp_path / "new")
        with pytest.raises(InputError, match="free disk space"):
            run(out=tmp_path / "reference", overwrite=True)

    assert run_in_subprocess(run_with_full_disk) == 0
    assert (
        snapshot_directory(tmp_path / "reference") == expected_snapshot
        and not (tmp_path / "new").exists()
    )
    run(out=tmp_path / "new")
    assert snapshot_directory(tmp_path / "new") == expected_snapshot


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("name", ["lm/checkpoint_best.pt", "raw/test.hyp"])
def test_overwrite_preserves_files_that_prepare_did_not_write(name, finished, run, tmp_path):
    out = tmp_path / "out"
    if finished:
        run(out=out)
    write_file(out / name, b"user data")
    before = snapshot_directory(out)
    with pytest.raises(InputError, match="was not written by"):
        run(out=out, overwrite=True)
    assert snapshot_directory(out) == before


def test_file_created_during_the_run_is_preserved(tmp_path):
    with (
        pytest.raises(InputError, match="was not written by"),
        stage_prepared_directory(tmp_path, overwrite=False),
    ):
        write_file(tmp_path / "lm" / "model.pt", b"user data")
    assert snapshot_directory(tmp_path) == {"lm/model.pt": b"user data"}


def test_manifest_of_another_program_is_preserved(run, tmp_path):
    write_file(tmp_path / "out" / "manifest.json", b"[]")
    with pytest.raises(InputError, match="another program's"):
        run(out=tmp_path / "out", overwrite=True)
    assert snapshot_directory(tmp_path / "out") == {"manifest.json": b"[]"}


def test_concurrent_runs_cannot_share_a_directory(run, tmp_path):
    def start_second_run():
        with pytest.raises(InputError, match="another run is working in"):
            run(out=tmp_path / "out")

    with stage_prepared_directory(tmp_path / "out", overwrite=False) as build:
        assert run_in_subprocess(start_second_run) == 0
        write_file(build / "manifest.json", b"first")
    assert snapshot_directory(tmp_path / "out") == {"manifest.json": b"first"}


def test_killed_worker_is_reported():
    with pytest.raises(InputError, match="fewer --workers"):
        list(parallel_map(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(4), 2))
