"""Out-of-range options and allocation failures end every command with a one-line error."""

import errno
import runpy
import shutil
from pathlib import Path

import pytest
import torch

from fairseq_dynfusion.cli import main
from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.io.parallel import parallel_map
from fairseq_dynfusion.ngram.estimation import MAX_ORDER

LM_COMMAND = "lm --data data --mono mono.ja --out new.arpa"
TRANSLATE_COMMAND = "translate --model model.pt --data data"
UNALLOCATABLE_BYTES = 2**62  # exceeds the address space, so the allocation fails immediately


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1/data", tmp_path / "data")
    (tmp_path / "mono.ja").write_text("医者は魚を食べました。\n子供は詩を読みますか。\n", "utf-8")
    monkeypatch.chdir(tmp_path)


def get_error_line(command, capsys):
    assert main(command.split()) == 1
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "command, option",
    [
        (LM_COMMAND, "--order 0"),
        (LM_COMMAND, "--order 1000000"),
        ("adapt --model model.pt --data data --mono mono.ja --out adapted", "--order 1000000"),
        ("score --ref mono.ja --hyp mono.ja mono.ja --lang ja", f"--samples {10**12}"),
    ],
)
def test_out_of_range_option_is_rejected(command, option, capsys):
    assert f"{option} is out of range" in get_error_line(f"{command} {option}", capsys)
    assert not Path("new.arpa").exists()


def test_max_order_and_excess_workers_build_an_lm():
    assert main(f"{LM_COMMAND} --order {MAX_ORDER} --workers {10**30}".split()) == 0
    assert f"ngram {MAX_ORDER}=0\n" in Path("new.arpa").read_text("utf-8")


def allocate_bytes(_):
    bytearray(UNALLOCATABLE_BYTES)


def allocate_tensor(_):
    torch.empty(UNALLOCATABLE_BYTES, dtype=torch.uint8)


def allocate_in_worker(_):
    list(parallel_map(allocate_bytes, range(2), 2))


def allocate_in_loader(_):
    try:
        allocate_tensor(None)
    except RuntimeError:
        raise InputError("model.pt is truncated") from None


def raise_enomem(_):
    raise OSError(errno.ENOMEM, "fork failed")


@pytest.mark.parametrize(
    "run", [allocate_bytes, allocate_tensor, allocate_in_worker, allocate_in_loader, raise_enomem]
)
def test_cpu_allocation_failure_suggests_options_of_the_command(run, monkeypatch, capsys):
    monkeypatch.setattr("fairseq_dynfusion.cli.lm.run", run)
    line = get_error_line(LM_COMMAND, capsys)
    assert line.startswith("dynfusion lm: error: out of memory;")
    assert "--order" in line and "--beam" not in line


def test_cuda_allocation_failure_suggests_batch_size_and_cpu(monkeypatch, capsys):
    def run(_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr("fairseq_dynfusion.cli.translate.run", run)
    line = get_error_line(TRANSLATE_COMMAND, capsys)
    assert "out of GPU memory" in line and "--batch-size" in line and "--cpu" in line


def test_recipe_step_reports_allocation_failure(monkeypatch):
    monkeypatch.setattr("argparse.ArgumentParser.parse_args", lambda *_: allocate_bytes(None))
    with pytest.raises(SystemExit, match="error: out of memory"):
        runpy.run_module("fairseq_dynfusion.recipes.steps", run_name="__main__")


def test_other_runtime_error_propagates(monkeypatch):
    monkeypatch.setattr("fairseq_dynfusion.cli.lm.run", lambda _: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        main(LM_COMMAND.split())
