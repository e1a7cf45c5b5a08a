"""Paragraphs and subtitles in ``TextTranslator`` and ``dynfusion translate``."""

import itertools
import json
from pathlib import Path

import pytest
from commands import get_error_message, run_command

from fairseq_dynfusion import TextTranslator

SAMPLE = Path(__file__).parents[1] / "stored" / "format-1"
MODEL, DATA = SAMPLE / "dynamic.pt", SAMPLE / "data"
SOURCES, TRANSLATIONS = (
    path.read_text(encoding="utf-8").splitlines()
    for path in (DATA / "raw/test.en", SAMPLE / "dynamic.ja")
)
COMMAND = "dynfusion", "translate --cpu", ["--model", MODEL, "--data", DATA]


@pytest.fixture(scope="module")
def translator():
    return TextTranslator(MODEL, DATA, cpu=True)


def test_paragraph_beyond_the_line_limit_is_translated_in_full(translator):
    paragraph = " ".join(SOURCES * 13)
    assert len(paragraph) > 5000
    assert translator.translate([paragraph, " "]) == ["".join(TRANSLATIONS * 13), ""]


def test_nbest_of_a_line_has_the_best_combinations(translator):
    combinations = itertools.product(*translator.nbest(SOURCES[:2], 3))
    expected = sorted(((x.score + y.score) / 2, x.text + y.text) for x, y in combinations)[::-1]
    (actual,) = translator.nbest([" ".join(SOURCES[:2])], 3)
    assert [x.text for x in actual] == [text for _, text in expected[:3]]
    assert [x.score for x in actual] == pytest.approx([x for x, _ in expected[:3]], abs=1e-4)


def test_json_scores_of_a_line_are_sums_over_its_sentences():
    lines = [*SOURCES[:2], " ".join(SOURCES[:2])]
    output = run_command(*COMMAND, "--json", stdin="\n".join(lines)).stdout
    first, second, both = map(json.loads, output.splitlines())
    for name in ("total", "translator", "lm", "tokens"):
        assert both[name] == pytest.approx(first[name] + second[name], abs=1e-3)


def test_flags_give_the_model_each_line_unchanged(translator):
    line = f"<b>{SOURCES[0]}</b> {SOURCES[1]}"
    ((best, *_),) = translator.get_pipeline().translate([translator.encode(line)])
    output = run_command(*COMMAND, "--no-split-sentences --no-keep-literals", stdin=line)
    assert output.stdout == translator.decode(best.ids) + "\n"


def test_subtitles_are_detected(translator):
    template = "1\n00:00:01,000 --> 00:00:02,000\n<i>{}</i>\n\n"
    content, expected = template.format(SOURCES[1]), template.format(TRANSLATIONS[1])
    assert run_command(*COMMAND, stdin=content).stdout == expected
    assert translator.translate_subtitles(content) == expected
    assert len(run_command(*COMMAND, "--format text", stdin=content).stdout.splitlines()) == 4
    assert "is subtitles" in get_error_message(*COMMAND, "--json", stdin=content)
