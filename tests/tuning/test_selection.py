"""The selection of weights, on simulated lists where the truth is known."""

import numpy as np

from fairseq_dynfusion.evaluation import statistics
from fairseq_dynfusion.tuning.mert import NBestFeatures, fit_weights
from fairseq_dynfusion.tuning.selection import (
    Selection,
    TrialResults,
    estimate_gain,
    select_point,
    sum_blocks,
)

WORDS = 20


def build_statistics(bleu, chrf):
    """The statistics of sentences that match these shares of their word and character n-grams."""
    table = np.zeros((*bleu.shape, statistics.COLUMN_COUNT))
    table[..., :2] = table[..., statistics.NGRAMS] = table[..., statistics.CHRF] = WORDS
    table[..., statistics.MATCHES] = WORDS * bleu[..., None]
    table[..., statistics.CHRF][..., 2::3] = WORDS * chrf[..., None]
    table[..., statistics.SENTENCES] = 1
    return table


def build_lists(matrix, sufficient_statistics, counts):
    return NBestFeatures(
        {f"f{i}": x for i, x in enumerate(matrix.T)}, sufficient_statistics, counts
    )


def simulate_lists(seed, signal, sentences=300, size=8):
    """The second feature tells ``signal`` of a candidate's quality; the others are noise."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(sentences, size, 5))
    features[..., 0] = -np.sort(-features[..., 0])
    noise = rng.normal(size=(sentences, size))
    quality = (0.4 + 0.02 * features[..., 0] + signal * features[..., 1] + 0.08 * noise).ravel()
    return build_lists(
        features.reshape(-1, 5), build_statistics(quality, quality), [size] * sentences
    )


def tune_weights(lists):
    baseline = sum_blocks(lists.statistics[lists.indices[:, 0]])
    selection = fit_weights(lists, Selection(None, baseline, baseline), baseline, "bleu", {})
    return selection.point, estimate_gain(selection, baseline)["bleu"]


def measure_true_gain(weights, signal):
    unseen = simulate_lists(99, signal, sentences=5_000)
    chosen = unseen.find_best_candidates(weights), unseen.indices[:, 0]
    after, before = (statistics.bleu(unseen.statistics[x].sum(0)) for x in chosen)
    return after - before


def test_confidence_interval_covers_true_gain():
    weights, gain = tune_weights(simulate_lists(0, signal=0.04))
    actual, ideal = (
        measure_true_gain(weights, 0.04),
        measure_true_gain(np.array([1, 2, 0, 0, 0]), 0.04),
    )
    assert 0 < gain.low < actual < gain.high and actual > 0.9 * ideal


def test_noise_is_not_reported_as_a_gain():
    for seed in range(2):
        weights, gain = tune_weights(simulate_lists(seed, signal=0))
        assert gain.low <= 0
        assert weights is None or measure_true_gain(weights, 0) > -0.5


def test_point_that_loses_chrf_is_not_selected():
    noise = np.random.default_rng(0).normal(0.4, 0.05, 100)
    base, kept, traded = (
        build_statistics(noise + a, noise + b) for a, b in ((0, 0), (0.01, 0), (0.05, -0.01))
    )
    trials = TrialResults(np.arange(3.0)[:, None], np.stack([base, kept, traded]))
    assert select_point(trials, Selection(None, base, base), base, "bleu").point == [1]


def test_true_weights_are_recovered_at_any_feature_scale():
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 12, 300)
    scales, hidden = np.array([1000, 1, 0.001, 1]), np.array([0.5, -1, 2, 0])
    features = np.c_[rng.normal(size=(counts.sum(), 3)), np.ones(counts.sum())]
    quality = 0.5 + 0.03 * features @ hidden
    actual = (
        tune_weights(build_lists(features * scales, build_statistics(quality, quality), counts))[0]
        * scales
    )
    assert actual[3] == 0
    assert actual @ hidden / np.linalg.norm(actual) / np.linalg.norm(hidden) > 0.99


def test_optimal_list_keeps_its_order():
    features = np.random.default_rng(0).normal(size=(40, 3))
    quality = np.tile([0.5, 0.4, 0.3, 0.2], 10)
    assert (
        tune_weights(build_lists(features, build_statistics(quality, quality), [4] * 10))[0] is None
    )
