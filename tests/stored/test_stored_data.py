"""Files stored by earlier releases still load. Never regenerate them; see format-1/README."""

import json
import shutil
from pathlib import Path

import pytest
from commands import build_override_arguments, run_command

from fairseq_dynfusion import TextTranslator

SAMPLE = Path(__file__).with_name("format-1")
DATA = SAMPLE / "data"


def read_expected(name):
    """Return (score, subwords) for each test sentence, as fairseq-generate printed them."""
    lines = (SAMPLE / f"{name}.log").read_text(encoding="utf-8").splitlines()
    return [(pytest.approx(float(s), abs=1e-3), text) for s, text in (x.split("\t") for x in lines)]


def generate_hypotheses(model, *flags):
    output = run_command(
        "fairseq-generate", DATA / "translation", "--path", model, "--max-len-b 30", *flags
    )
    return [(float(score), text) for score, text in output.get_fields("H")]


@pytest.mark.parametrize("name", ["dynamic", "gated-arpa", "transformer"])
def test_checkpoint_reproduces_recorded_translations(name):
    assert generate_hypotheses(SAMPLE / f"{name}.pt") == read_expected(name)


def test_language_model_reproduces_recorded_scores():
    lm_overrides = build_override_arguments(shallow_lm=SAMPLE / "lm.pt", shallow_weight=0.3)
    assert generate_hypotheses(SAMPLE / "dynamic.pt", lm_overrides) == read_expected("dynamic+lm")


def test_prepared_directory_reproduces_recorded_text():
    source, expected = (
        path.read_text(encoding="utf-8").splitlines()
        for path in (DATA / "raw/test.en", SAMPLE / "dynamic.ja")
    )
    assert TextTranslator(SAMPLE / "dynamic.pt", DATA).translate(source) == expected


@pytest.mark.parametrize("name", ["adapted-1", "adapted-2"])
def test_adapted_directory_reproduces_recorded_translations(name):
    directory = SAMPLE.with_name(name)
    source, stored = (
        path.read_text(encoding="utf-8").splitlines()
        for path in (DATA / "raw/test.en", directory / "test.jsonl")
    )
    expected = [
        (x["text"], pytest.approx(x["score"] or 0, abs=1e-3), x.get("route"))
        for x in map(json.loads, stored)
    ]
    actual = TextTranslator(directory).nbest(source, 1)
    assert [(best.text, best.score, best.route) for (best,) in actual] == expected


def test_training_resumes(tmp_path):
    shutil.copy(SAMPLE / "dynamic.pt", tmp_path / "checkpoint_last.pt")
    flags = "--arch dynamic_fusion_lstm --encoder-embed-dim 16 --decoder-embed-dim 16 --lr 0.01 "
    flags += "--criterion fusion_cross_entropy --optimizer adam --batch-size 20 --log-format json"
    output = run_command(
        "fairseq-train", DATA / "translation", flags, "--max-epoch 41 --save-dir", tmp_path
    )
    (perplexity,) = output.get_logged_values("valid_ppl")
    assert float(perplexity) < 2
