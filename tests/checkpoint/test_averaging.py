import argparse

import pytest
import torch

from fairseq_dynfusion.averaging import average_checkpoints
from fairseq_dynfusion.checkpoint.files import read_checkpoint
from fairseq_dynfusion.cli import main
from fairseq_dynfusion.errors import InputError

LM_WEIGHT = torch.rand(50, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def save_checkpoint(tmp_path):
    def write_checkpoint(epoch, value=0.0, stored="lm", seed=1, config=dict, weights=()):
        tied = torch.full((2,), float(value))
        model = {
            "embed": tied,
            "output": tied,
            "half": torch.tensor(60000 + 32.0 * epoch).half(),
            "decoder.lm.weight": LM_WEIGHT,
            "uninitialized": torch.tensor([float("nan"), -0.0]),
            "table": torch.tensor([200 + epoch], dtype=torch.uint8),
            "note": "text",
            **dict(weights),
        }
        cfg = {"model": config(stored=stored), "common": {"seed": seed}}
        path = tmp_path / f"checkpoint{epoch}.pt"
        torch.save({"model": model, "cfg": cfg, "last_optimizer_state": {"sum": LM_WEIGHT}}, path)
        return path

    return write_checkpoint


def test_weights_are_averaged_and_identical_tensors_stay_exact(save_checkpoint, tmp_path):
    average_checkpoints(
        [save_checkpoint(1, 1), save_checkpoint(2, 7), save_checkpoint(3, 1)], tmp_path / "mean.pt"
    )
    state = read_checkpoint(tmp_path / "mean.pt")
    model = state["model"]
    assert model["embed"].tolist() == model["output"].tolist() == [3, 3]
    assert model["half"].item() == 60064 and model["half"].dtype == torch.half
    assert torch.equal(model["decoder.lm.weight"], LM_WEIGHT)
    assert str(model["uninitialized"].tolist()) == "[nan, -0.0]"
    assert model["table"].tolist() == [203] and model["note"] == "text"
    assert "last_optimizer_state" not in state


def test_last_selects_epochs_in_numeric_order(save_checkpoint, tmp_path):
    for epoch in (2, 9, 10):
        save_checkpoint(epoch, epoch)
    for other in ("checkpoint_best.pt", "checkpoint_11_500.pt", "checkpoint11.pt.tmp"):
        (tmp_path / other).touch()
    assert main(["average", str(tmp_path), "--last", "2", "--out", str(tmp_path / "mean.pt")]) == 0
    assert read_checkpoint(tmp_path / "mean.pt")["model"]["embed"].tolist() == [9.5, 9.5]
    for last, message in [(4, "has 3 epoch checkpoints"), (0, "at least 1"), (None, "--last N")]:
        with pytest.raises(InputError, match=message):
            average_checkpoints([tmp_path], tmp_path / "other.pt", last=last)


@pytest.mark.parametrize(
    "change, reason",
    [
        ({"stored": "other"}, "LMs or dictionaries differ"),
        ({"stored": "other", "config": argparse.Namespace}, "LMs or dictionaries differ"),
        ({"weights": {"gate": LM_WEIGHT}}, "only one has gate"),
        (
            {"weights": {"embed": LM_WEIGHT}},
            r"embed is torch.float32 \[2\] against torch.float32 \[50\]",
        ),
        ({"weights": {"decoder.lm.weight": LM_WEIGHT + 1e-6}}, "frozen LMs differ"),
    ],
)
def test_mismatched_models_are_rejected_with_paths(save_checkpoint, tmp_path, change, reason):
    with pytest.raises(InputError, match=f"checkpoint1.pt and .*checkpoint2.pt .*{reason}"):
        average_checkpoints(
            [save_checkpoint(1), save_checkpoint(2, **change)], tmp_path / "mean.pt"
        )
    assert not (tmp_path / "mean.pt").exists()


def test_different_seeds_log_warning(save_checkpoint, tmp_path, caplog):
    average_checkpoints([save_checkpoint(1), save_checkpoint(2, seed=2)], tmp_path / "mean.pt")
    assert "different seeds" in caplog.text


def test_existing_output_requires_overwrite(save_checkpoint, tmp_path):
    out = tmp_path / "mean.pt"
    out.write_text("existing")
    with pytest.raises(InputError, match="--overwrite"):
        average_checkpoints([save_checkpoint(1)], out)
    assert out.read_text() == "existing"
    average_checkpoints([save_checkpoint(1, 5)], out, overwrite=True)
    assert read_checkpoint(out)["model"]["embed"].tolist() == [5, 5]
