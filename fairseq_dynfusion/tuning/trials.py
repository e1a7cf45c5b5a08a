"""Translates the dev set with given search weights, and scores it under every length penalty."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..decoding.builder import build_pipeline
from ..decoding.config import DecodingConfig
from ..decoding.ensemble import Ensemble
from ..decoding.pipeline import DecodingPipeline, NBestLists
from ..errors import InputError
from .dev_set import DevSet, compute_statistics
from .grid import Point
from .selection import TrialResults, compute_metrics, sum_blocks

type Output = tuple[int, tuple[int, ...]]  # a sentence index, and the token IDs of a translation

LENPEN_SCALE = 0.25  # the distance of a unit of length penalty, relative to that of a weight


@dataclass(frozen=True)
class Trial:
    shallow_weight: float | tuple[float, ...] | None
    ilm_weight: float
    lenpen: float
    bleu: float
    ribes: float
    chrf: float
    length_ratio: float

    @staticmethod
    def from_statistics(config: DecodingConfig, statistics: np.ndarray) -> Trial:
        """``statistics`` are those of the dev set under ``config``, in any number of rows."""
        weights = config.shallow_weight, config.ilm_weight, config.lenpen
        return Trial(*weights, **compute_metrics(statistics.sum(0)))


class TrialRunner:
    """Runs one search for each point, since the length penalty only ranks finished hypotheses.

    The statistics of a translation that recurs are computed once.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        config: DecodingConfig,
        dev: DevSet,
        lenpens: Sequence[float],
        workers: int | None,
    ) -> None:
        self.ensemble, self.config, self.dev, self.workers = ensemble, config, dev, workers
        self.lenpens = sorted(set(lenpens), key=lambda lenpen: abs(lenpen - 1))  # ties prefer 1
        self.statistics: dict[Point, np.ndarray] = {}  # (length penalties, blocks, COLUMNS)
        self._output_statistics: dict[Output, np.ndarray] = {}

    def evaluate_point(self, point: Point) -> np.ndarray:
        """Return ``statistics[point]``. Only the first call for a point searches."""
        if point not in self.statistics:
            pipeline = build_pipeline(self.ensemble, self.get_config(point))
            nbest = pipeline.generate_nbest(self.dev.sources, texts=self.dev.source_texts)
            if not self.statistics and self.config.max_length is None:
                self._validate_lengths(pipeline, nbest)
            outputs = [_select_outputs(nbest, lenpen) for lenpen in self.lenpens]
            self._score_new_outputs({output for row in outputs for output in row})
            self.statistics[point] = np.stack(list(map(self.score_outputs, outputs)))
        return self.statistics[point]

    def get_config(self, point: Point, lenpen: float = 1.0) -> DecodingConfig:
        return self.config.with_overrides(
            shallow_weight=point[:-1], ilm_weight=point[-1], lenpen=lenpen
        )

    def score_outputs(self, outputs: Sequence[Output]) -> np.ndarray:
        """The (blocks, COLUMNS) statistics of one translation of each sentence."""
        self._score_new_outputs(set(outputs))
        return sum_blocks(np.array([self._output_statistics[output] for output in outputs]))

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.dev.detokenize(self.ensemble.get_target_tokens(ids))

    def get_results(self) -> tuple[TrialResults, list[DecodingConfig]]:
        """Every point so far under every length penalty, and the config of each."""
        pairs = [(point, lenpen) for point in self.statistics for lenpen in self.lenpens]
        points = np.array([[*point, lenpen * LENPEN_SCALE] for point, lenpen in pairs])
        results = TrialResults(points, np.concatenate(list(self.statistics.values())))
        return results, [self.get_config(*pair) for pair in pairs]

    def _validate_lengths(self, pipeline: DecodingPipeline, nbest: NBestLists) -> None:
        """Reject a model that loops, which scores about 0 under any weights."""
        max_lengths = map(pipeline.get_max_length, self.dev.sources)
        count = sum(all(len(h.ids) >= limit for h in row) for row, limit in zip(nbest, max_lengths))
        if count > len(nbest) / 2:
            raise InputError(
                f"the model never ends {count} of the {len(nbest)} dev sentences, so weights "
                "cannot be compared. Train it for longer, check the dev set's language, or set a "
                "--max-length."
            )

    def _score_new_outputs(self, outputs: set[Output]) -> None:
        if new := list(outputs - self._output_statistics.keys()):
            rows = compute_statistics(self.dev.evaluator, new, self.detokenize, self.workers)
            self._output_statistics.update(zip(new, rows))


def _select_outputs(nbest: NBestLists, lenpen: float) -> list[Output]:
    best = (max(hypotheses, key=lambda h: h.normalize_score(lenpen)) for hypotheses in nbest)
    return list(enumerate(hypothesis.ids for hypothesis in best))
