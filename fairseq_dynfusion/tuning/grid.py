"""Local search on a grid of the search weights. Each point costs a beam search of the dev set."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

STAGES = ("lenpen", "shallow", "ilm")  # each tunes what it names and all before it
LENPENS = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0, 1.2, 1.4, 1.6, 2.0, 2.5, 3.0)
WEIGHTS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1.0)

type Point = tuple[float, ...]  # the weight of each LM, and last that of the internal LM


def search_grid(
    evaluate: Callable[[Point], float],
    grids: Sequence[Sequence[float]],
    start: Point,
    exhaustive: bool = False,
) -> Point:
    """Hill-climb from ``start``; a tie does not move. ``evaluate`` should cache its results."""
    axes = [sorted(set(grid)) for grid in grids]
    if exhaustive:
        return max([start, *itertools.product(*axes)], key=evaluate)
    best = start
    while True:
        indices = np.array([axis.index(value) for axis, value in zip(axes, best)])
        neighbors = (
            tuple(axis[i] for axis, i in zip(axes, neighbor))
            for neighbor in indices + _build_offsets(len(axes))
            if all(0 <= i < len(axis) for axis, i in zip(axes, neighbor))
        )
        score = evaluate(best)
        better = next((point for point in neighbors if evaluate(point) > score), None)
        if better is None:
            return best
        best = better


def _build_offsets(size: int) -> np.ndarray:
    """The index offsets of a point's neighbors.

    Subtracting one LM allows a higher weight on another, so the best weights lie on diagonals that
    steps along one axis would miss. The double steps skip over noise.
    """
    axes = np.eye(size, dtype=int)
    *lms, internal = axes
    swaps = [a - b for a, b in itertools.permutations(lms, 2)]
    diagonals = np.array([*(lm + internal for lm in lms), *swaps])
    return np.concatenate([diagonals, axes[::-1], -axes, -diagonals[: len(lms)], 2 * diagonals])
