"""Minimum error rate training: feature weights for fixed n-best lists."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..io.parallel import track_progress
from .selection import SEED, Selection, TrialResults, compute_objective, select_point, sum_blocks

ROUNDS = 4
POINTS_PER_ROUND = 400
ELITE_COUNT = 40  # the best points of a round, around which the next round is sampled
MIN_BASE_WEIGHT = 0.01
_MAX_BATCH_SCORES = 1 << 23


class NBestFeatures:
    """The ``features`` and the (C, COLUMNS) sufficient ``statistics`` of C candidates.

    ``counts`` has the number of consecutive candidates of each sentence. The first feature is the
    base score, whose weight is 1.
    """

    def __init__(
        self, features: Mapping[str, np.ndarray], statistics: np.ndarray, counts: Sequence[int]
    ) -> None:
        self.names, self.matrix = list(features), np.column_stack(list(features.values()))
        self.statistics = statistics
        sizes = np.array(counts)[:, None]
        # (N, K) candidate indices of each sentence; a shorter list repeats to fill its row.
        self.indices = sizes.cumsum()[:, None] - sizes + np.arange(sizes.max()) % sizes

    def find_best_candidates(self, weights: np.ndarray) -> np.ndarray:
        """(F, ...) weights -> (N, ...): the index of each sentence's first best candidate."""
        best = (self.matrix @ weights)[self.indices].argmax(1)
        return np.take_along_axis(self.indices, best.reshape(len(best), -1), 1).reshape(best.shape)

    def sum_statistics(self, weights: np.ndarray) -> np.ndarray:
        """(T, F) weights -> (T, blocks, COLUMNS) statistics of the candidates that they choose."""
        values_per_point = self.indices.size + self.statistics.shape[1] * len(self.indices)
        batch_size = max(_MAX_BATCH_SCORES // values_per_point, 1)
        parts = np.array_split(weights, -(-len(weights) // batch_size))
        blocks = [sum_blocks(self.statistics[self.find_best_candidates(x.T)]) for x in parts]
        return np.concatenate(blocks, 1).swapaxes(0, 1)


def fit_weights(
    nbest: NBestFeatures,
    previous: Selection,
    baseline: np.ndarray,
    metric: str,
    fixed: Mapping[str, float],
) -> Selection:
    """:func:`.select_point` for (F,) weights in the order of ``nbest.names``, the first being 1.

    ``fixed`` has the weights that are not tuned. Directions are sampled at random, each round
    around the best of the previous one (the cross-entropy method).
    """
    basis = np.eye(len(nbest.names))
    basis[0] += [fixed.get(name, 0.0) for name in nbest.names]  # they scale with the base score
    deviations = (nbest.matrix @ basis.T)[nbest.indices].std(1).mean(0)
    varies = deviations > 1e-9  # a feature that is constant within each list keeps a weight of 0
    free = [i for i, name in enumerate(nbest.names) if not i or (name not in fixed and varies[i])]
    basis = basis[free] / np.where(varies, deviations, 1)[free, None]

    rng, points, statistics = np.random.default_rng(SEED), [], []
    mean, covariance = np.zeros(len(free)), np.eye(len(free))
    for _ in track_progress(range(ROUNDS), "tuning", ROUNDS, " rounds"):
        points.append(
            _normalize_points(rng.multivariate_normal(mean, covariance, POINTS_PER_ROUND))
        )
        statistics.append(nbest.sum_statistics(points[-1] @ basis))
        objectives = compute_objective(statistics[-1].sum(1), baseline.sum(0), metric)
        elite = points[-1][np.argsort(-objectives)[:ELITE_COUNT]]
        mean = elite.mean(0)
        covariance = 2 * np.atleast_2d(np.cov(elite.T)) + 1e-4 * np.eye(len(free))

    def evaluate_point(point: np.ndarray) -> np.ndarray:
        return nbest.sum_statistics(point[None] @ basis)[0]

    trials = TrialResults(np.concatenate(points), np.concatenate(statistics), evaluate_point)
    selection = select_point(trials, previous, baseline, metric)
    if selection.point is None:
        return selection
    weights = selection.point @ basis
    return selection._replace(point=weights / weights[0])


def _normalize_points(points: np.ndarray) -> np.ndarray:
    """Scale to unit length, which changes no ranking, with a positive weight on the base score."""
    points = points / np.linalg.norm(points, axis=1, keepdims=True)
    points[:, 0] = np.maximum(np.abs(points[:, 0]), MIN_BASE_WEIGHT)
    return points
