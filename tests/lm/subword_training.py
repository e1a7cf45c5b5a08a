"""Trains and decodes the toy language with subwords, using the real commands."""

import pytest
import toy
from commands import run_command


def train_on_subwords(directory, subword, flags):
    """Train for one short epoch; return the data directory, the checkpoint and the log."""
    toy.write_corpus(directory, (("train", 80), ("valid", 4), ("test", 6)))
    splits = [f"--{split}={directory / split}" for split in ("train", "valid", "test")]
    options = f"--source-lang src --target-lang tgt --workers 1 --pretokenized --subword {subword}"
    run_command("dynfusion", "prepare", options, splits, "--out", directory / "data")
    data = directory / "data" / "translation"
    model = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} {flags}"
    recipe = "--criterion fusion_cross_entropy --optimizer adam --lr 0.02 --weight-decay 0.1"
    trained = run_command(
        "fairseq-train", data, model, recipe, "--batch-size 20 --max-epoch 1 --save-dir", directory
    )
    return data, directory / "checkpoint_last.pt", trained.log


def assert_search_equals_rescoring(data, *arguments):
    generated = run_command(
        "fairseq-generate", data, *arguments, "--beam 3 --min-len 4 --max-len-b 9"
    )
    for side, lines in (
        ("src", [line for (line,) in generated.get_fields("S")]),
        ("tgt", generated.hypotheses),
    ):
        (data / f"hypotheses.src-tgt.{side}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    rescoring = "--score-reference --gen-subset hypotheses --dataset-impl raw"
    rescored = run_command("fairseq-generate", data, *arguments, rescoring)
    assert len(generated.scores) == 6
    assert rescored.scores == pytest.approx(generated.scores, abs=1e-4)
