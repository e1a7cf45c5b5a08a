"""Compute corpus scores from sufficient statistics.

``Evaluator.statistics`` returns one row per sentence, and the sum of any rows represents those
sentences as a corpus. Each function maps `sums`, (..., columns), to scores, (...), so one call
scores any number of resamples or n-best selections.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

# The first ten columns are sacreBLEU's counts for BLEU. SENTENCES is 1 in every row.
HYPOTHESIS_WORDS, REFERENCE_WORDS = 0, 1
MATCHES, NGRAMS = slice(2, 6), slice(6, 10)
RIBES, SENTENCES = 10, 11
CHRF = slice(12, 30)  # per order: hypothesis, reference and matching character n-gram counts
COLUMN_COUNT = 30


def bleu(sums: np.ndarray) -> np.ndarray:
    """Return BLEU from 0 to 100, with sacreBLEU's default smoothing."""
    matches, ngrams = sums[..., MATCHES], sums[..., NGRAMS]
    unmatched = matches == 0
    smoothed = np.where(unmatched, 0.5 ** unmatched.cumsum(axis=-1), matches)
    log_precision = np.log(smoothed / np.maximum(ngrams, 1)).mean(axis=-1)
    inverse_length_ratio = sums[..., REFERENCE_WORDS] / np.maximum(sums[..., HYPOTHESIS_WORDS], 1)
    score = 100 * np.exp(log_precision + np.minimum(1 - inverse_length_ratio, 0))
    return np.where(matches.any(axis=-1) & ngrams.all(axis=-1), score, 0.0)


def ribes(sums: np.ndarray) -> np.ndarray:
    """Return the mean sentence RIBES, from 0 to 100."""
    return 100 * sums[..., RIBES] / sums[..., SENTENCES]


def chrf(sums: np.ndarray) -> np.ndarray:
    """Return chrF2 from 0 to 100. As in sacreBLEU, orders that either side lacks are skipped."""
    hypothesis, reference, matches = (sums[..., CHRF][..., column::3] for column in range(3))
    order_count = np.maximum(((hypothesis > 0) & (reference > 0)).sum(axis=-1), 1)
    precision = (matches / np.maximum(hypothesis, 1)).sum(axis=-1) / order_count
    recall = (matches / np.maximum(reference, 1)).sum(axis=-1) / order_count
    return 100 * (5 * precision * recall / np.maximum(4 * precision + recall, 1e-300))


def compute_length_ratio(sums: np.ndarray) -> np.ndarray:
    """Return hypothesis words per reference word, as counted for BLEU's brevity penalty."""
    return sums[..., HYPOTHESIS_WORDS] / np.maximum(sums[..., REFERENCE_WORDS], 1)


METRICS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "bleu": bleu,
    "ribes": ribes,
    "chrf": chrf,
}
