"""Selects among evaluated weights in a way that generalizes to unseen text.

The best point on a dev set is mostly noise. So the dev set is resampled, and the selection is the
mean of the points that win the resamples without losing chrF. Five-fold cross-validation of that
procedure estimates the gain.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..evaluation.bootstrap import compute_confidence_interval, resample
from ..evaluation.statistics import METRICS, chrf, compute_length_ratio

MAX_BLOCKS = 100  # consecutive sentences are summed into blocks, which are resampled
RESAMPLES = 200
FOLDS = 5
SEED = 1
_EPSILON = 1e-9


class Selection(NamedTuple):
    """A point and its (blocks, COLUMNS) sufficient statistics."""

    point: np.ndarray | None  # None if the previous selection stands
    statistics: np.ndarray
    held_out: np.ndarray  # of each block, under a selection that was made without it


@dataclass(frozen=True)
class Gain:
    """The cross-validated gain, with its 95% interval. Other documents than dev's can gain less."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class TrialResults:
    """T evaluated points, in a space where Euclidean distance is meaningful.

    ``evaluate`` returns the statistics of any other point. Without it, one of the T is selected.
    """

    points: np.ndarray  # (T, D)
    statistics: np.ndarray  # (T, blocks, COLUMNS)
    evaluate: Callable[[np.ndarray], np.ndarray] | None = None


def validate_metric(metric: str) -> None:
    if metric not in METRICS:
        raise InputError(f"--metric is {metric!r}; choose from {', '.join(METRICS)}.")


def sum_blocks(rows: np.ndarray) -> np.ndarray:
    """(sentences, ...) statistics -> (blocks, ...). Neighbors, which share a topic, share one."""
    count = min(len(rows), MAX_BLOCKS)
    return np.add.reduceat(rows, np.arange(count) * len(rows) // count)


def compute_objective(totals: np.ndarray, baseline: np.ndarray, metric: str) -> np.ndarray:
    """The ``metric`` of ``totals``, less twice any chrF that they lose against ``baseline``."""
    return METRICS[metric](totals) - 2 * np.maximum(chrf(baseline) - chrf(totals), 0)


def select_point(
    trials: TrialResults, previous: Selection, baseline: np.ndarray, metric: str
) -> Selection:
    """Select a point that beats ``previous`` on held-out blocks, with the chrF of ``baseline``."""
    blocks, rng = np.arange(len(baseline)), np.random.default_rng(SEED)
    references = previous.statistics, baseline
    point, statistics = _select_on_blocks(trials, *references, metric, blocks, rng)
    held_out = previous.held_out.copy()
    for fold in range(min(FOLDS, len(blocks)) if point is not None else 0):
        in_fold = blocks % FOLDS == fold
        fold_point, rows = _select_on_blocks(trials, *references, metric, blocks[~in_fold], rng)
        if fold_point is not None:
            held_out[in_fold] = rows[in_fold]
    if METRICS[metric](held_out.sum(0)) <= METRICS[metric](previous.held_out.sum(0)):
        return previous._replace(point=None)
    return Selection(point, statistics, held_out)


def estimate_gain(selection: Selection, baseline: np.ndarray) -> dict[str, Gain]:
    """The held-out gain of ``selection`` over ``baseline``, in BLEU and chrF."""
    system, base = resample([selection.held_out, baseline], samples=1000)
    gains = {}
    for name in ("bleu", "chrf"):
        mean = METRICS[name](selection.held_out.sum(0)) - METRICS[name](baseline.sum(0))
        gains[name] = Gain(float(mean), *compute_confidence_interval(system[name], base[name]))
    return gains


def compute_metrics(totals: np.ndarray) -> dict[str, float]:
    """Each metric and the length ratio of a corpus, from its summed statistics."""
    functions = {**METRICS, "length_ratio": compute_length_ratio}
    return {name: float(function(totals)) for name, function in functions.items()}


def _select_on_blocks(
    trials: TrialResults,
    previous: np.ndarray,
    baseline: np.ndarray,
    metric: str,
    blocks: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray | None, np.ndarray]:
    """Select a point from ``blocks`` alone. Return it with its statistics on all blocks."""
    score = METRICS[metric]

    def keeps_chrf(totals: np.ndarray, minimum: np.ndarray) -> np.ndarray:
        return chrf(totals) >= chrf(minimum) - _EPSILON

    def is_better(rows: np.ndarray) -> np.ndarray:
        totals, before, minimum = (x[..., blocks, :].sum(-2) for x in (rows, previous, baseline))
        return (score(totals) > score(before) + _EPSILON) & keeps_chrf(totals, minimum)

    better = np.flatnonzero(is_better(trials.statistics))
    if not len(better):
        return None, previous
    counts = rng.multinomial(len(blocks), np.ones(len(blocks)) / len(blocks), RESAMPLES)
    totals = counts.astype(float) @ trials.statistics[:, blocks]  # (T, RESAMPLES, COLUMNS)
    scores = np.where(keeps_chrf(totals, counts @ baseline[blocks]), score(totals), -1.0)
    centroid = trials.points[scores.argmax(0)[scores.max(0) >= 0]].mean(0)
    if trials.evaluate and is_better(statistics := trials.evaluate(centroid)):
        return centroid, statistics
    nearest = better[np.square(trials.points[better] - centroid).sum(1).argmin()]
    return trials.points[nearest], trials.statistics[nearest]
