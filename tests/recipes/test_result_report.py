"""Tables and the data file, from results with known scores."""

import gzip
import json
import re
import shutil

import pytest
import sacrebleu
from recipe_tools import ROOT, run_dynfusion

from fairseq_dynfusion.io import files

REFERENCES = [f"secret w{n} is in the sentence of w{n + 1} ." for n in range(30)]
SCRAMBLED = [" ".join(reversed(line.split())) for line in REFERENCES]


def write_result(directory, system, hypotheses, bleu, seed=1, vocabulary="bpe", **changes):
    metric_names = "perplexity", "dev_bleu", "bleu", "ribes", "length_ratio"
    result = {
        **{"direction": "en-ja", "vocabulary": vocabulary, "system": system, "seed": seed},
        **{"title": system.upper(), "order": len(system)},
        "figures": {**dict.fromkeys(metric_names, bleu), "wrong_lm_perplexity": None, "epochs": 3},
        "decoding": {"beam": 5, "lenpen": 1, "shallow_weight": 0, "ilm_weight": 0},
        "commands": {"model": f"fairseq-train --lr 1 --seed {seed}"},
        **{"hypotheses": hypotheses, "references": REFERENCES, **changes},
    }
    directory.mkdir(exist_ok=True)
    (directory / f"{vocabulary}.{system}.{seed}.json").write_text(json.dumps({"result": result}))


def parse_summary(*arguments):
    text = run_dynfusion("report", *arguments).stdout.split("summary")[1]
    return {row[0]: row[1:] for row in map(str.split, text.splitlines()) if row}


def parse_table(name, *arguments):
    """Return the rows of table ``name`` as dicts keyed by column title, and its notes."""
    text = run_dynfusion("report", *arguments, "--format", "markdown").stdout
    cells, notes = text.replace("\\", "").split(f", {name}\n\n")[1].split("\n\n")[:2]
    header, _, *rows = ([x.strip() for x in line.split("|")[1:-1]] for line in cells.splitlines())
    return [dict(zip(header, row)) for row in rows], notes


def test_summary_averages_seeds_and_marks_significant_gains(tmp_path):
    write_result(tmp_path, "none", SCRAMBLED, 10)
    write_result(tmp_path, "none", SCRAMBLED, 13, seed=2)
    write_result(tmp_path, "prenorm", SCRAMBLED, 12)
    write_result(tmp_path, "dynamic", REFERENCES, 20)
    write_result(tmp_path, "dynamic", REFERENCES, 30, vocabulary="bpe+word")
    assert "10.00, 13.00" in run_dynfusion("report", tmp_path).stdout
    table = parse_summary(tmp_path)
    assert table["NONE"] == ["11.50", "11.50", "N/A", "N/A"]
    assert table["PRENORM"] == ["12.00", "12.00", "N/A", "N/A"]
    assert table["DYNAMIC"] == ["20.00*†", "20.00*†", "30.00*†", "30.00*†"]


def test_data_file_accumulates_scores_and_drops_stale_p_values(tmp_path):
    data = tmp_path / "figures.data"
    write_result(tmp_path / "first", "none", SCRAMBLED, 10)
    write_result(tmp_path / "first", "gated", REFERENCES, 20)
    write_result(tmp_path / "second", "cold", REFERENCES, 15)
    write_result(tmp_path / "third", "none", REFERENCES, 20)
    parse_summary(tmp_path / "first", "--data", data)
    table = parse_summary(tmp_path / "second", "--data", data)
    assert (table["GATED"][0], table["COLD"][0]) == ("20.00*", "15.00")
    assert "secret" not in data.read_text()
    assert parse_summary(tmp_path / "third", "--data", data)["GATED"][0] == "20.00"


def test_page_changes_only_between_markers(tmp_path):
    write_result(tmp_path, "none", SCRAMBLED, 10, title=r"a|b \1 <!-- end -->")
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- details en-ja -->\nold\n<!-- end -->\nafter\n")
    for _ in range(2):
        run_dynfusion("report", tmp_path, "--page", page)
        text = page.read_text()
        assert re.fullmatch(
            r"before\n<!-- details en-ja -->\n.*\n<!-- end -->\nafter\n", text, re.S
        )
        assert "old" not in text and text.count(r"| a\|b \\1 \<!-- end --\> |") == 1
    page.write_text("<!-- summary en-ja -->\nmy prose\n" + text)
    assert "lacks a marker" in run_dynfusion("report", tmp_path, "--page", page, check=False).stderr
    assert "my prose" in page.read_text()


def test_results_with_different_settings_or_test_sets_are_rejected(tmp_path):
    write_result(tmp_path, "none", SCRAMBLED, 10)
    write_result(
        tmp_path, "none", SCRAMBLED, 10, seed=2, commands={"model": "fairseq-train --lr 2 --seed 2"}
    )
    assert "different settings" in run_dynfusion("report", tmp_path, check=False).stderr
    write_result(tmp_path, "none", SCRAMBLED, 10, seed=2, references=SCRAMBLED)
    assert "different test sets" in run_dynfusion("report", tmp_path, check=False).stderr


def test_data_file_rejects_rows_of_another_test_set(tmp_path):
    data = tmp_path / "figures.data"
    write_result(tmp_path / "first", "none", SCRAMBLED, 10)
    write_result(tmp_path / "second", "none", REFERENCES, 20, references=SCRAMBLED)
    parse_summary(tmp_path / "first", "--data", data)
    before = data.read_bytes()
    output = run_dynfusion("report", tmp_path / "second", "--data", data, check=False)
    assert "another test set" in output.stderr and data.read_bytes() == before


def test_gain_is_tested_against_retrained_baseline(tmp_path):
    write_result(tmp_path, "none", SCRAMBLED, 10)
    write_result(tmp_path, "gated-init", REFERENCES, 20)
    assert "§" not in run_dynfusion("report", tmp_path).stdout
    for control, marks, p in ((REFERENCES, "*", "1.0000"), (SCRAMBLED, "*§", "0.0001")):
        write_result(tmp_path, "none-init", control, 15)
        text = run_dynfusion("report", tmp_path).stdout
        details, *_, marked = (x.split() for x in text.splitlines() if x.startswith("GATED-INIT"))
        assert details[-5:-1] == ["0.0001", "0.0001", p, p] and marked[1] == f"20.00{marks}"


def test_seeds_are_averaged_when_only_one_was_tuned_to_use_its_lm(tmp_path):
    write_result(tmp_path, "none+shallow", SCRAMBLED, 10)
    commands = {"lm": "fairseq-train lm --seed 1", "model": "fairseq-train --lr 1 --seed 2"}
    write_result(tmp_path, "none+shallow", SCRAMBLED, 13, seed=2, commands=commands)
    assert parse_summary(tmp_path)["NONE+SHALLOW"] == ["11.50", "11.50"]


def test_each_recipe_baseline_has_p_value_columns(tmp_path):
    for system, text in (("none", SCRAMBLED), ("back", REFERENCES), ("channel", REFERENCES)):
        write_result(tmp_path, system, text, 10, baselines=["back", "none"])
    rows, notes = parse_table("details", tmp_path)
    assert (rows[-1]["p* (BLEU)"], rows[-1]["p† (BLEU)"]) == ("1.0000", "0.0001")
    assert "p* is against: BACK." in notes
    rows, _ = parse_table("details", tmp_path, "--baselines", "none")
    assert rows[-1]["p* (BLEU)"] == "0.0001" and "p† (BLEU)" not in rows[-1]
    output = run_dynfusion("report", tmp_path, "--baselines", "bak", check=False)
    assert "did you mean back?" in output.stderr


@pytest.mark.parametrize("tokenized", [False, True])
def test_gains_have_intervals_and_notes_name_tokenization_level(tmp_path, tokenized):
    raw = REFERENCES if tokenized else [line.replace(" .", ".") for line in REFERENCES]
    scoring = {"lang": "en", "tokenized": tokenized, "lowercase": False}
    scores = {}
    for system, correct_count in (("none", 10), ("gated", 20)):
        words, natural = (
            text[:correct_count] + SCRAMBLED[correct_count:] for text in (REFERENCES, raw)
        )
        scores[system] = sacrebleu.corpus_chrf(natural, [raw]).score
        figures = dict.fromkeys(("bleu", "ribes", "sacrebleu"), correct_count)
        figures.update(chrf=scores[system], epochs=1, train_seconds=90, sentences_per_second=7)
        texts = {"scoring": scoring, "hypotheses": natural, "references": raw}
        write_result(
            tmp_path,
            system,
            words,
            correct_count,
            figures=figures,
            natural=texts,
            device="an abacus",
        )
    rows, notes = parse_table("details", tmp_path)
    assert (rows[0]["Train min"], rows[0]["Sentences/s"]) == ("1.5", "7.0") and "abacus" in notes
    assert ("is pretokenized" in notes) == tokenized != ("on detokenized text" in notes)
    assert f"sacreBLEU: nrefs:1|case:mixed|eff:no|tok:{'none' if tokenized else '13a'}|" in notes
    assert "chrF: nrefs:1|case:mixed|eff:yes|nc:6|nw:0|" in notes
    (row,), _ = parse_table("gains", tmp_path)
    gain, low, high = map(float, re.findall(r"[+-][\d.]+", row["chrF"]))
    assert gain == pytest.approx(scores["gated"] - scores["none"], abs=0.01)
    # Ten sentences of 30 gain alike, so the interval is that of a binomial count: 5 to 15.
    assert (low / gain, high / gain) == pytest.approx((0.5, 1.5), abs=0.11)


def test_shell_pipeline_results_produce_stored_tables(tmp_path):
    stored = ROOT / "tests/recipes/stored"
    expected = (stored / "tables.txt").read_text(encoding="utf-8")
    shutil.copy(stored / "figures.json", tmp_path)
    for arguments in ([stored / "results"], ["--data", tmp_path / "figures.json"]):
        output = run_dynfusion("report", *arguments).stdout
        for title in ("Baseline", "Gated fusion"):
            old, new = (re.findall(f"^{title}  .*", text, re.M) for text in (expected, output))
            assert [old[0].split(), old[-1].split()] == [new[0].split(), new[-1].split()]


def test_corrupt_or_conflicting_results_are_rejected(tmp_path):
    write_result(tmp_path / "a", "none", SCRAMBLED, 10)
    write_result(tmp_path / "b", "none", REFERENCES, 20)
    assert "differ" in run_dynfusion("report", tmp_path / "a", tmp_path / "b", check=False).stderr
    (tmp_path / "a/other.json").write_text('{"result": {}}')
    assert 'other.json lacks "' in run_dynfusion("report", tmp_path / "a", check=False).stderr


@pytest.mark.parametrize("depth", [100, 5000, 1_000_000])
def test_deeply_nested_result_is_rejected(tmp_path, depth):
    (tmp_path / "deep.json").write_text('{"result": {"a": ' + "[" * depth + "]" * depth + "}}")
    assert "nested more than 50 levels" in run_dynfusion("report", tmp_path, check=False).stderr


def test_oversized_compressed_result_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 1000)
    (path := tmp_path / "result.json.gz").write_bytes(gzip.compress(b" " * 2000))
    assert "exceeds 1,000 bytes" in run_dynfusion("report", path, check=False).stderr
