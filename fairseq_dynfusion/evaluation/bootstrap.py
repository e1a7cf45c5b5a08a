"""Paired bootstrap resampling (Koehn, 2004) for every metric."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..errors import InputError, validate_range
from .statistics import COLUMN_COUNT, METRICS

DEFAULT_SAMPLE_COUNT = 10_000
MAX_SAMPLES = 1_000_000  # 240 MB of statistics per system
DEFAULT_SEED = 12345

_MAX_DRAWS_PER_BLOCK = 1 << 20
_TIE_TOLERANCE = 1e-9  # equal RIBES sums may differ by rounding error


def resample(
    systems: Sequence[np.ndarray], samples: int = DEFAULT_SAMPLE_COUNT, seed: int = DEFAULT_SEED
) -> list[dict[str, np.ndarray]]:
    """Score all `systems` on the same resampled test sets. Each result has shape (samples,).

    The result is indexed ``[system][metric]``. A system is an array of sufficient statistics, (N,
    columns), or (runs, N, columns) for several runs, whose scores are averaged per resample.
    """
    validate_range("samples", samples, 1, MAX_SAMPLES)
    if seed < 0:
        raise InputError(f"--seed {seed} is negative; use 0 or more.")
    runs = [system.reshape(-1, *system.shape[-2:]) for system in systems]
    table = np.hstack([run for system in runs for run in system])  # (N, all runs * COLUMNS)
    sums = np.vstack(
        [counts @ table for counts in _sample_sentence_counts(len(table), samples, seed)]
    )
    run_ends = np.cumsum([len(system) for system in runs])
    return [
        {name: metric(system).mean(axis=1) for name, metric in METRICS.items()}
        for system in np.split(sums.reshape(samples, -1, COLUMN_COUNT), run_ends[:-1], axis=1)
    ]


def compute_p_value(system: np.ndarray, baseline: np.ndarray) -> float:
    """Return the one-sided p-value: the ratio of resamples where `system` does not beat `baseline`.

    Add-one smoothing keeps the result above 0.
    """
    loss_or_tie_count = np.count_nonzero(system <= baseline + _TIE_TOLERANCE)
    return float(loss_or_tie_count + 1) / (len(system) + 1)


def compute_confidence_interval(system: np.ndarray, baseline: np.ndarray) -> tuple[float, float]:
    """Return the 95% percentile confidence interval of the gain of `system` over `baseline`."""
    low, high = np.percentile(system - baseline, [2.5, 97.5])
    return float(low), float(high)


def _sample_sentence_counts(sentence_count: int, samples: int, seed: int) -> Iterator[np.ndarray]:
    """Yield how often each resample draws each sentence, in blocks of (block_size, N)."""
    generator = np.random.default_rng(seed)
    block_size = max(1, _MAX_DRAWS_PER_BLOCK // sentence_count)
    for start in range(0, samples, block_size):
        draws = generator.integers(
            sentence_count, size=(min(block_size, samples - start), sentence_count)
        )
        yield np.array(
            [np.bincount(row, minlength=sentence_count) for row in draws], dtype=np.float64
        )
