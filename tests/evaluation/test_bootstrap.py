import random

import numpy as np
import pytest
from sacrebleu.metrics import BLEU, CHRF

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.evaluation.bootstrap import compute_p_value, resample
from fairseq_dynfusion.evaluation.comparison import compare
from fairseq_dynfusion.evaluation.metrics import Evaluator
from fairseq_dynfusion.evaluation.score_table import score_table

REFERENCE = [" ".join(f"w{i}.{j}" for j in range(8)) for i in range(40)]
EVALUATOR = Evaluator([REFERENCE], tokenized=True)


def corrupt_reference(rate, seed=0):
    generator = random.Random(seed)
    return [
        " ".join(word if generator.random() > rate else "x" for word in line.split())
        for line in REFERENCE
    ]


def test_resampled_scores_match_sacrebleu():
    hypotheses, bleu = corrupt_reference(0.3), BLEU(tokenize="none")
    (scores,) = resample([EVALUATOR.statistics(hypotheses)], samples=20, seed=7)
    expected = [
        bleu.corpus_score([hypotheses[i] for i in draw], [[REFERENCE[i] for i in draw]]).score
        for draw in np.random.default_rng(7).integers(40, size=(20, 40))
    ]
    assert scores["bleu"] == pytest.approx(expected)
    expected = [
        CHRF().corpus_score([hypotheses[i] for i in draw], [[REFERENCE[i] for i in draw]]).score
        for draw in np.random.default_rng(7).integers(40, size=(20, 40))
    ]
    assert scores["chrf"] == pytest.approx(expected)


def test_confidence_interval_matches_binomial_quantiles():
    # Each drawn sentence of the first 20 gains 100/40 RIBES. Binomial(40, 1/2) has its 2.5% and
    # 97.5% quantiles at 14 and 26.
    result = compare(EVALUATOR, {"base": ["x"] * 20 + REFERENCE[20:], "new": REFERENCE})
    assert result.systems[1].intervals["base"]["ribes"] == pytest.approx((35, 65))
    assert "+50.00 [+35.00, +65.00]" in score_table(result)


def test_p_value_equals_probability_of_not_drawing_the_improved_sentence():
    result = compare(EVALUATOR, {"base": ["x", *REFERENCE[1:]], "new": REFERENCE})
    probability = (39 / 40) ** 40
    expected = {"bleu": probability, "ribes": probability, "chrf": probability}
    assert result.systems[1].p_values["base"] == pytest.approx(expected, abs=0.015)


def test_equal_and_worse_systems_are_not_significant():
    systems = {
        "base": corrupt_reference(0.2),
        "same": corrupt_reference(0.2),
        "worse": corrupt_reference(0.7),
    }
    base, same, worse = compare(EVALUATOR, systems).systems
    assert base.p_values == {}
    assert same.p_values == worse.p_values == {"base": {"bleu": 1, "ribes": 1, "chrf": 1}}


def test_p_value_is_never_zero():
    assert compute_p_value(np.ones(99), np.zeros(99)) == 0.01


def test_runs_are_averaged_per_resample():
    runs = [EVALUATOR.statistics(corrupt_reference(rate)) for rate in (0.1, 0.5)]
    first, both, second = resample([runs[0], np.stack(runs), runs[1]], samples=50)
    for metric in ("bleu", "ribes"):
        assert both[metric] == pytest.approx((first[metric] + second[metric]) / 2)


def test_resamples_depend_only_on_seed():
    rows = EVALUATOR.statistics(corrupt_reference(0.3))
    single_system = resample([rows], seed=1)[0]["bleu"]
    assert np.array_equal(single_system, resample([rows, rows], seed=1)[1]["bleu"])
    assert not np.array_equal(single_system, resample([rows], seed=2)[0]["bleu"])


def test_each_baseline_has_a_significance_marker():
    systems = {
        "base": corrupt_reference(0.6),
        "simple": [corrupt_reference(0.3), corrupt_reference(0.3, 1)],
        "new": REFERENCE,
    }
    result = compare(EVALUATOR, systems, baselines=["base", "simple"])
    runs = [BLEU(tokenize="none").corpus_score(run, [REFERENCE]).score for run in systems["simple"]]
    assert result.systems[1].bleu == pytest.approx(np.mean(runs))
    table = score_table(result)
    assert f"{np.mean(runs):.2f}* " in table and "100.00*†" in table
    assert "† better than simple" in table


@pytest.mark.parametrize("options", [{"samples": 0}, {"seed": -1}, {"baselines": ["other"]}])
def test_invalid_options_are_rejected(options):
    with pytest.raises(InputError):
        compare(EVALUATOR, {"a": REFERENCE, "b": REFERENCE}, **options)
