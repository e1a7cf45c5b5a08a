import json
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest

from fairseq_dynfusion.cli import main

ENGLISH = "The cat sat on the mat.\n"
JAPANESE = "ガイドがバスで学校まで行く。\n"
THREE_LINES = "a b c d\n\ne f g h\n"
LOG_HEADER = "2020-01-01 00:00:00 | INFO | fairseq_cli.generate | loading model(s)\n"


def format_log_entry(sentence_id, *candidates):
    lines = [f"S-{sentence_id}\tsource", f"T-{sentence_id}\t<<unk>>"]
    for rank, text in enumerate(candidates, 1):
        fields = f"{sentence_id}\t{-rank / 4}\t"
        lines += [f"H-{fields}pie@@ ces", f"D-{fields}{text}", f"P-{sentence_id}\t-0.1000"]
    return "\n".join(lines) + "\n"


@pytest.fixture
def score(tmp_path, monkeypatch, capsys):
    """A function that runs ``dynfusion score`` and returns its JSON output or error message."""
    monkeypatch.chdir(tmp_path)

    def run(hypothesis, reference, options="--lang en", encoding="utf-8"):
        Path("hyp").write_bytes(hypothesis.encode(encoding))
        Path("ref").write_bytes(reference.encode(encoding))
        status = main(["score", "--json", "--ref", "ref", "--hyp", "hyp", *options.split()])
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)

    return run


def assert_scores_are_100(result):
    (system,) = result["systems"]
    assert [system[key] for key in ("bleu", "ribes", "chrf")] == pytest.approx([100] * 3)


def test_japanese_is_segmented(score):
    result = score(JAPANESE, JAPANESE, "--lang ja")
    assert_scores_are_100(result)
    assert "ja-mecab" in result["signatures"]["bleu"]


@pytest.mark.parametrize("options", ["--lang en", "--lang tgt", "--lang ja --tokenized"])
def test_unsegmented_japanese_is_not_scored_as_one_word(score, options):
    assert "pass --lang ja" in score(JAPANESE, JAPANESE, options)


@pytest.mark.parametrize(
    "hypothesis, reference, options",
    [
        (ENGLISH, "\ufeff" + ENGLISH, "--lang en"),
        (JAPANESE, unicodedata.normalize("NFD", JAPANESE), "--lang ja"),
        ("The cat sat\ton the mat.\r\n", ENGLISH.strip(), "--lang en"),
        ("The cat\u2028sat on\rthe mat.\n", ENGLISH, "--lang en"),
        (ENGLISH.upper(), ENGLISH, "--lang en --lowercase"),
        ("猫 が 庭 に いる 。\n", "猫　が 庭 に いる 。\n", "--tokenized"),
        ("H-2 3 rockets were launched\n", "H-2 3 rockets were launched\n", "--lang en"),
    ],
)
def test_equivalent_sentences_score_100(score, hypothesis, reference, options):
    assert_scores_are_100(score(hypothesis, reference, options))


def test_line_of_100000_characters_is_scored(score):
    line = " ".join(f"w{i:04}x" for i in range(100_000 // 7 + 1)) + "\n"
    assert_scores_are_100(score(line, line, "--tokenized"))


def test_non_utf8_input_requires_encoding_option(score):
    assert "ref, line 1: not UTF-8" in score(JAPANESE, JAPANESE, "--lang ja", "cp932")
    assert_scores_are_100(score(JAPANESE, JAPANESE, "--lang ja --encoding cp932", "cp932"))


def test_any_reference_may_match(score):
    result = score(ENGLISH, "Something else.\n", "--lang en --ref hyp")
    assert_scores_are_100(result)
    assert all("nrefs:2" in signature for signature in result["signatures"].values())


def test_systems_are_named_and_tested_against_the_first(score):
    systems = score("x\n", ENGLISH, "ref ref --lang en --samples 99")["systems"]
    assert [system["name"] for system in systems] == ["hyp", "ref", "ref (3)"]
    assert systems[2]["p_values"] == {"hyp": {"bleu": 0.01, "ribes": 0.01, "chrf": 0.01}}
    assert score("x\n", ENGLISH, "--lang en --names mine")["systems"][0]["name"] == "mine"


@pytest.mark.parametrize("line_prefix", ["", "D"])
def test_log_is_sorted_and_best_candidates_are_scored(score, line_prefix):
    log = (
        LOG_HEADER
        + format_log_entry(2, "e f g h", "x")
        + format_log_entry(0, "a b c d", "y")
        + format_log_entry(1, "", "z")
    )
    log = "".join(line for line in log.splitlines(True) if line.startswith(line_prefix))
    assert score(log, THREE_LINES) == score(THREE_LINES, THREE_LINES)


def test_h_lines_are_used_without_d_lines(score):
    assert_scores_are_100(score("H-0\t-1e-05\ta b@@ c d e\n", "a bc d e\n"))


@pytest.mark.parametrize(
    "hypothesis, reference, options, message",
    [
        (ENGLISH, ENGLISH * 2, "", "hyp has 1 translations but ref has 2 lines"),
        (ENGLISH, ENGLISH * 2, "--ref hyp", "ref has 2 lines but hyp has 1 lines"),
        ("", "", "", "ref is empty"),
        (ENGLISH, ENGLISH, "--names a b", "2 names for 1 files"),
        (ENGLISH, format_log_entry(0, "a"), "", "ref is a fairseq log"),
        (LOG_HEADER, ENGLISH, "", "without --quiet"),
        (
            format_log_entry(0, "a") + format_log_entry(2, "b"),
            THREE_LINES,
            "",
            "starting at sentence 1",
        ),
        (format_log_entry(0, "a") + format_log_entry(1), THREE_LINES, "", "starting at sentence 1"),
        (
            format_log_entry(0, "a") + format_log_entry(1, "b"),
            THREE_LINES,
            "",
            "2 translations but ref has 3",
        ),
        (
            format_log_entry(0, "a") * 2,
            ENGLISH,
            "",
            "line 9: sentence 0 is translated a second time",
        ),
        ("D-0\t-1.0\ta\nD-1\t-1.0\tb\nD-0\t-1.0\ta\n", THREE_LINES, "", "line 3: sentence 0"),
        (format_log_entry(0, "a") + "D-1\tb\n", THREE_LINES, "", "line 6: no score"),
    ],
)
def test_errors_name_the_cause(score, hypothesis, reference, options, message):
    assert message in score(hypothesis, reference, f"--lang en {options}")


def test_lang_option_is_required(score):
    assert "--lang" in score(ENGLISH, ENGLISH, "")


def test_standard_input_is_scored_without_loading_torch(tmp_path):
    (tmp_path / "ref").write_text(ENGLISH)
    command = [sys.executable, "-X", "importtime", "-m", "fairseq_dynfusion", "score", "--hyp", "-"]
    command += ["--ref", tmp_path / "ref", "--lang", "en", "--format", "latex"]
    result = subprocess.run(command, input=ENGLISH, capture_output=True, text=True, check=True)
    assert "100.00" in result.stdout and r"\begin{tabular}" in result.stdout
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "sacrebleu" in imported and not imported & {"torch", "fairseq"}
