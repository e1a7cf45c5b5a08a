"""Helpers that run recipe commands and write test corpora."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from fairseq_dynfusion import cli

ROOT = Path(__file__).resolve().parents[2]


class CapturedOutput(NamedTuple):
    stdout: str
    stderr: str


def run_subprocess(*command):
    """Run ``command`` on one CPU thread, with this interpreter's ``dynfusion`` on PATH."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONUTF8": "1", "CUDA_VISIBLE_DEVICES": ""}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    process = subprocess.run(command, env=env, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def run_dynfusion(*arguments, check=True, **overrides):
    """Run ``dynfusion`` in this process, with ``overrides`` as KEY=VALUE arguments."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = cli.main(
            [*map(str, arguments), *(f"{k}={value}" for k, value in overrides.items())]
        )
    assert (status == 0) == check, stdout.getvalue() + stderr.getvalue()
    return CapturedOutput(stdout.getvalue(), stderr.getvalue())


def read_result(work, name, directory="results"):
    return json.loads((work / directory / f"{name}.json").read_bytes())["result"]


def read_lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def write_lines(path, rows, end="\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(row + end for row in rows).encode())


def write_aspec(directory, pairs, sizes, train="train-{}.txt", end="\n"):
    """Write (en, ja) ``pairs`` as ASPEC. ``sizes`` counts three training files, dev and test."""
    remaining_pairs = iter(pairs)
    names = [f"train/{train.format(n)}" for n in (1, 2, 3)] + ["dev/dev.txt", "test/test.txt"]
    for name, size in zip(names, sizes):
        start = "0.5 ||| " * name.startswith("train") + "B-94A0894379"
        rows = (
            f"{start} ||| {n} ||| {ja} ||| {en}"
            for n, (en, ja) in zip(range(size), remaining_pairs)
        )
        write_lines(directory / name, rows, end)


def write_plain(directory, prefix="", pairs=tuple((f"sentence {n}", f"文{n}") for n in range(9))):
    for split, rows in (("train", pairs[:5]), ("dev", pairs[5:7]), ("test", pairs[7:])):
        for lang, side in zip(("en", "ja"), zip(*rows)):
            write_lines(directory / f"{prefix}{split}.{lang}", side)
    return directory
