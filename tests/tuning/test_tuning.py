"""``dynfusion tune``: its metrics against real decoding, and the cost of its search."""

import dataclasses
import json
import math
import shutil
import sys

import pytest
import sacrebleu
import toy
from commands import run_command
from prepared_toy import (
    BASELINE_FLAGS,
    get_partially_trained_models,
    prepare_japanese_data,
    prepare_toy_data,
    read_raw_lines,
    run_generate,
    save_untrained_model,
)

from fairseq_dynfusion import InputError, TextTranslator, tune
from fairseq_dynfusion.tuning.grid import WEIGHTS, search_grid


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    return get_partially_trained_models(tmp_path_factory.getbasetemp())


def compute_bleu(hypotheses, references):
    return sacrebleu.corpus_bleu(hypotheses, [references], tokenize="none")


def test_one_search_matches_fairseq_for_each_length_penalty(system):
    result = tune(system.gated, system.data, up_to="lenpen", lenpens=[-2, 1, 3], cpu=True)
    assert result.searches == 1 and len({trial.length_ratio for trial in result.trials}) == 3
    for trial in result.trials:
        output = run_generate(
            system.data, system.gated, f"--gen-subset valid --lenpen={trial.lenpen}"
        )
        expected = compute_bleu(output.hypotheses, read_raw_lines(system.data, "valid.tgt"))
        assert (trial.bleu, trial.length_ratio) == pytest.approx((expected.score, expected.ratio))


def test_lm_weight_and_length_penalty_are_tuned_jointly(system):
    options = {"shallow_lm": system.lm, "beam": 20, "max_length": 12, "cpu": True}
    grids = {"shallow_weights": [1], "lenpens": [0, 2]}
    result = tune(system.plain, system.data, up_to="shallow", **grids, **options)
    ratios = {(t.shallow_weight, t.lenpen): t.length_ratio for t in result.trials}
    assert ratios[1, 0] < min(ratios[0, 0], ratios[1, 2])  # the LM deletes, the penalty restores


def test_saved_settings_apply_in_translate_and_fairseq_generate(system, tmp_path):
    source, reference, saved = (
        system.data / "raw" / "valid.src",
        tmp_path / "ref",
        tmp_path / "json",
    )
    hidden = {"shallow_lm": system.lm, "shallow_weight": 0.7, "ilm_weight": 0.5, "lenpen": 1.4}
    wanted = TextTranslator(system.plain, system.data, **hidden).translate(
        read_raw_lines(system.data, "valid.src")
    )
    reference.write_text("\n".join(wanted))
    common = ["--model", system.plain, "--data", system.data, "--input", source]
    grids = "--shallow-weights 0.7 --ilm-weights 0.2 0.5 --exhaustive --json"
    files = ["--ref", reference, "--shallow-lm", system.lm, "--output", saved]
    result = json.loads(run_command("dynfusion", "tune", common, grids, files).stdout)
    assert result == json.loads(saved.read_text())
    assert result["searches"] == 6 and result["best"]["bleu"] == pytest.approx(100)
    assert result["stages"]["lenpen"]["shallow_weight"] == 0
    assert result["stages"]["shallow"]["bleu"] < 99

    assert (
        run_command("dynfusion", "translate", common, ["--settings", saved]).stdout.splitlines()
        == wanted
    )
    theirs = run_generate(system.data, system.plain, "--gen-subset valid", result["fairseq_flags"])
    assert theirs.hypotheses == wanted


def test_table_reports_lm_perplexity_and_oov_rate(system, tmp_path):
    lm = toy.save_lm(tmp_path, toy.WORDS[1:])
    sources, references = (
        read_raw_lines(system.data, "valid.src"),
        read_raw_lines(system.data, "valid.tgt"),
    )
    scores = TextTranslator(system.plain, system.data, shallow_lm=lm).score(sources, references)
    perplexity = math.exp(-sum(s.shallow_lm for s in scores) / sum(s.tokens for s in scores))
    words = " ".join(references).split()
    flags = ["--model", system.plain, "--data", system.data, "--shallow-lm", lm]
    table = run_command("dynfusion", "tune --cpu --tune shallow", flags).stdout
    assert f"perplexity {perplexity:.2f} " in table
    assert f"OOV rate {words.count(toy.WORDS[0]) / len(words):.2%} " in table


def test_binarized_set_scores_match_raw_text(system, tmp_path):
    directory = shutil.copytree(system.data / "translation", tmp_path / "bin")
    results = [
        tune(system.gated, data, up_to="shallow", cpu=True) for data in (system.data, directory)
    ]
    assert dataclasses.asdict(results[0]) == dataclasses.asdict(results[1])


@pytest.mark.parametrize("subword", ["bpe", "sentencepiece"])
def test_tokenized_scores_join_subwords(tmp_path_factory, tmp_path, subword):
    system = get_partially_trained_models(tmp_path_factory.getbasetemp(), subword)
    on_raw_text = tune(system.plain, system.data, up_to="lenpen").trials
    assert any(trial.bleu for trial in on_raw_text)
    assert tune(system.plain, system.data, tokenized=True, up_to="lenpen").trials == on_raw_text
    directory = shutil.copytree(system.data / "translation", tmp_path / "bin")
    assert tune(system.plain, directory, up_to="lenpen").trials == on_raw_text


def test_unk_does_not_match_reference_unk(tmp_path):
    data = prepare_toy_data(tmp_path, max_words=4)
    model = save_untrained_model(data, BASELINE_FLAGS, tmp_path / "model.pt")
    options = {"up_to": "lenpen", "max_length": 5, "unkpen": -100}  # nothing but <unk>
    assert tune(model, data, tokenized=True, **options).best.bleu == 0


def test_tokenized_tuning_needs_no_mecab(tmp_path, monkeypatch):
    model, data = prepare_japanese_data(tmp_path)
    for module in ("MeCab", "ipadic", "sacremoses"):
        monkeypatch.setitem(sys.modules, module, None)
    result = tune(model, data, tokenized=True, max_length=6, cpu=True)
    assert "tok:none" in result.signatures["bleu"]


def test_worker_count_does_not_change_results(system, monkeypatch):
    monkeypatch.setattr("fairseq_dynfusion.tuning.dev_set.OUTPUTS_PER_JOB", 7)
    one, two = (
        tune(system.plain, system.data, up_to="lenpen", workers=n, cpu=True) for n in (1, 2)
    )
    assert one == two


@pytest.mark.parametrize(
    ("peak", "most"),
    [((0, 0), 5), ((0.1, 0), 8), ((0.4, 0.3), 13), ((0.5, 0.5), 16), ((0, 0.2), 16)],
)
def test_local_search_follows_diagonal_in_few_evaluations(peak, most):
    tried = set()

    def measure(point):
        tried.add(point)
        x, y = (value - best for value, best in zip(point, peak))
        return -4 * (x - y) ** 2 - (x + y) ** 2

    start = search_grid(measure, (WEIGHTS, [0.0]), (0.0, 0.0))
    assert search_grid(measure, (WEIGHTS, WEIGHTS), start) == peak
    assert len(tried) <= most


@pytest.mark.parametrize(
    ("texts", "message"),
    [(("", ""), "is empty"), (("1\n", "ki\nku\n"), "line for line"), (("1\n", None), "give both")],
)
def test_invalid_dev_files_are_rejected(system, tmp_path, texts, message):
    paths = [None if text is None else tmp_path / str(i) for i, text in enumerate(texts)]
    for path, text in zip(filter(None, paths), texts):
        path.write_text(text)
    with pytest.raises(InputError, match=message):
        tune(system.plain, system.data, *paths)


def test_inapplicable_weights_are_rejected(system):
    with pytest.raises(InputError, match="--shallow-lm"):
        tune(system.plain, system.data, up_to="shallow")
    with pytest.raises(InputError, match="--ilm-weight is nan"):
        tune(system.plain, system.data, ilm_weights=[math.nan])


def test_model_that_never_emits_eos_is_rejected(system, tmp_path):
    model, _, cfg = toy.build_model(system.data / "translation", BASELINE_FLAGS, init_std=0)
    output = model.decoder.translator.output_weight.data.normal_(std=50)
    output[2] = 0  # of </s>, which thus never comes first
    with pytest.raises(InputError, match="never ends 20 of the 20"):
        tune(toy.save_checkpoint(model, cfg, tmp_path / "model.pt"), system.data, beam=1, cpu=True)
