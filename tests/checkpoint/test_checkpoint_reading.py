import argparse
import os
import zipfile

import numpy as np
import pytest
import torch
import toy

from fairseq_dynfusion.checkpoint.files import read_checkpoint
from fairseq_dynfusion.errors import InputError

STATE = {
    "model": {"weight": torch.arange(600.0).half()},
    "cfg": {"model": argparse.Namespace(arch="lstm")},
    "extra_state": {"best": np.float64(3.5), "counts": np.arange(3)},
}


class PickledMkdirCall:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture(params=["zip", "legacy"])
def save_checkpoint(request, tmp_path):
    def write_checkpoint(state):
        torch.save(state, tmp_path / "c.pt", _use_new_zipfile_serialization="zip" in request.param)
        return tmp_path / "c.pt"

    return write_checkpoint


def test_types_stored_by_fairseq_are_loaded(save_checkpoint):
    state = read_checkpoint(save_checkpoint(STATE))
    assert state["model"]["weight"].tolist() == list(range(600))
    assert state["cfg"]["model"].arch == "lstm"
    assert state["extra_state"]["best"] == 3.5


def rewrite_legacy_module_names(path):
    """Replace the module names in the pickle at ``path`` by those of fairseq 0.7 and NumPy 1."""
    content = path.read_bytes().replace(b"fairseq.logging.meters", b"fairseq.meters")
    path.write_bytes(content.replace(b"numpy._core.multiarray", b"numpy.core.multiarray"))


@pytest.mark.parametrize("save_checkpoint", ["legacy"], indirect=True)
def test_legacy_meters_and_arrays_are_loaded(save_checkpoint):
    from fairseq.logging import meters

    loss = meters.AverageMeter()
    loss.update(2.5)
    old = [loss, meters.StopwatchMeter(), meters.TimeMeter(), np.arange(4), np.float64(1.5)]
    rewrite_legacy_module_names(path := save_checkpoint({**STATE, "extra_state": old}))
    loss, _, _, counts, score = read_checkpoint(path)["extra_state"]
    assert (loss.avg, counts.tolist(), score) == (2.5, [0, 1, 2, 3], 1.5)


def test_fairseq_generate_loads_fairseq_07_checkpoint(toy_data, tmp_path):
    from commands import run_command
    from fairseq.logging import meters

    data, sizes = toy_data / "translation", ("encoder_embed", "decoder_embed", "decoder_out_embed")
    flags = " ".join(f"--{name.replace('_', '-')}-dim 8" for name in sizes)
    model, _, cfg = toy.build_model(data, f"--arch lstm {flags}")
    state = read_checkpoint(new := toy.save_checkpoint(model, cfg, tmp_path / "new.pt"))
    del state["cfg"]
    state["args"] = argparse.Namespace(
        arch="lstm",
        task="translation",
        data=[str(data)],
        criterion="cross_entropy",
        **{f"{name}_dim": 8 for name in sizes},
    )
    state["extra_state"].update(train_meters={"loss": meters.AverageMeter()}, best=np.float64(3))
    torch.save(state, old := tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    rewrite_legacy_module_names(old)
    actual, expected = (
        run_command("fairseq-generate", data, "--max-len-b 4 --path", p) for p in (old, new)
    )
    assert actual.get_fields("H") == expected.get_fields("H") != []


def test_pickled_call_is_rejected_without_execution(save_checkpoint, tmp_path):
    path = save_checkpoint({**STATE, "task_state": PickledMkdirCall(tmp_path / "marker")})
    with pytest.raises(InputError, match=r"c\.pt holds a Python object \(\w+\.mkdir\)"):
        read_checkpoint(path)
    assert not (tmp_path / "marker").exists()


def test_truncation_at_any_offset_is_reported(save_checkpoint):
    path = save_checkpoint(STATE)
    content = path.read_bytes()
    for size in range(0, len(content), 13):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"c\.pt is truncated"):
            read_checkpoint(path)


def test_non_checkpoint_errors_name_the_cause(tmp_path):
    (tmp_path / "dict.txt").write_text("cat 1\n")
    torch.save(STATE["model"], tmp_path / "weights.pt")
    with zipfile.ZipFile(tmp_path / "script.pt", "w") as program:  # torch 2.16 writes none
        for name in ("data.pkl", "constants.pkl"):
            program.writestr(f"script/{name}", b"")
    for name, message in [
        ("script.pt", "TorchScript"),
        ("absent.pt", "does not exist"),
        (".", "is a directory"),
        ("dict.txt", "not a fairseq checkpoint"),
        ("weights.pt", "not a fairseq checkpoint"),
    ]:
        with pytest.raises(InputError, match=message):
            read_checkpoint(tmp_path / name)
