"""The benchmark script."""

import importlib
import runpy
import sys

import sacrebleu
import torch
import toy
from commands import USER_DIR
from fairseq import checkpoint_utils

from fairseq_dynfusion import TextTranslator

SCRIPTS, STORED = USER_DIR.parent / "scripts", USER_DIR.parent / "tests/stored/format-1"


def test_systems_are_compared_with_plain_beam_search(tmp_path, monkeypatch, capsys):
    model, data, source = STORED / "dynamic.pt", STORED / "data", STORED / "data/raw/test.en"
    translator, lines = TextTranslator(model, data), source.read_text("utf-8").splitlines()
    references = translator.translate(lines)
    (tmp_path / "ref").write_text("\n".join(references) + "\n", "utf-8")
    arguments = ["systems", "max_length=2", "--model", model, "--data", data, "--input", source]
    monkeypatch.setattr(sys, "argv", ["", *map(str, arguments), "--ref", str(tmp_path / "ref")])
    monkeypatch.syspath_prepend(SCRIPTS)
    runpy.run_path(str(SCRIPTS / "benchmark.py"), run_name="__main__")
    plain, truncated = (
        [float(cell) for cell in row.split("|")[2:-1]]
        for row in capsys.readouterr().out.strip().splitlines()[-2:]
    )
    expected = sacrebleu.corpus_chrf(translator.translate(lines, max_length=2), [references])
    assert (plain[0], plain[1], plain[-1]) == (100, 100, 1)
    assert truncated[1] == round(expected.score, 2) < 100


def test_widened_transformer_has_the_base_shape_and_the_same_output(tmp_path, monkeypatch):
    flags = "--arch transformer --share-decoder-input-output-embed"
    for option in ("embed-dim 16", "ffn-embed-dim 32", "layers 2", "attention-heads 2"):
        flags += f" --encoder-{option} --decoder-{option}"
    flags += " --encoder-normalize-before --decoder-normalize-before"
    model, task, cfg = toy.build_model(toy.write_dictionaries(tmp_path), flags)
    monkeypatch.syspath_prepend(SCRIPTS)
    widening = importlib.import_module("benchmarking.widening")
    widening.widen_checkpoint(toy.save_checkpoint(model, cfg, tmp_path / "a"), tmp_path / "b")
    (widened,), _ = checkpoint_utils.load_model_ensemble([str(tmp_path / "b")], task=task)
    assert (len(widened.decoder.layers), *widened.decoder.layers[0].fc1.weight.shape) == (
        6,
        2048,
        512,
    )
    sample = toy.build_batch(task)
    expected, actual = (toy.compute_log_probs(x.eval(), sample) for x in (model, widened))
    assert torch.allclose(actual, expected, atol=1e-3)
