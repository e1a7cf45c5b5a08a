"""``dynfusion rerank``: selects among another system's translations with translators and LMs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..decoding.config import CHANNEL, LENGTH
from ..decoding.model_loader import Paths
from ..errors import InputError
from ..inference.settings_file import get_direction, validate_tuning_target
from ..io.files import read_json
from ..io.lines import PathLike
from ..preparing.corpus import read_side
from .dev_set import compute_statistics, read_raw_set
from .mert import NBestFeatures, fit_weights
from .rescoring import LIST_SCORE, Rescorer
from .selection import Gain, Selection, compute_metrics, estimate_gain, sum_blocks, validate_metric


class RankedCandidate(NamedTuple):
    text: str  # detokenized
    score: float  # the weighted sum of the features
    features: dict[str, float]


@dataclass
class RerankerWeights:
    """``dataclasses.asdict`` gives the JSON of ``dynfusion rerank``."""

    weights: dict[str, float]
    scorers: dict[str, str]  # the file behind each model's and LM's feature
    metric: str
    before: dict[str, float]  # the dev set's scores with each list's first candidate
    after: dict[str, float]
    expected_gain: dict[str, Gain]  # cross-validated
    sentences: int
    candidates: int
    signatures: dict[str, str]
    tuned_for: dict[str, str]  # each translator's fingerprint
    direction: dict[str, str]


class Reranker(Rescorer):
    """Loads translators and LMs once, tunes their weights on one list, and reranks others."""

    def tune(
        self,
        nbest: PathLike,
        source: PathLike | None = None,
        references: Paths | None = None,
        *,
        metric: str = "bleu",
        channel_weight: float | None = None,
        form: str | None = None,
        encoding: str = "utf-8",
        workers: int | None = None,
    ) -> RerankerWeights:
        """``nbest`` translates the raw file ``source``, by default the directory's valid set.

        The list's own score has the weight 1, and a given ``channel_weight`` is not tuned.
        """
        validate_metric(metric)
        fixed = {} if channel_weight is None else {CHANNEL: channel_weight}
        if fixed and not (CHANNEL in self.scorers and math.isfinite(fixed[CHANNEL])):
            raise InputError("--channel-weight must be finite, and requires --channel-model.")
        dev = read_raw_set(self.data, source, references, encoding)
        texts, features, counts = self.rescore(nbest, dev.sources, form, encoding)
        outputs = list(zip(np.repeat(range(len(counts)), counts).tolist(), texts))
        statistics = compute_statistics(dev.evaluator, outputs, str, workers)
        table = NBestFeatures(features, statistics, counts)
        baseline = sum_blocks(statistics[table.indices[:, 0]])
        selection = fit_weights(table, Selection(None, baseline, baseline), baseline, metric, fixed)
        weights = np.eye(len(features))[0] if selection.point is None else selection.point
        return RerankerWeights(
            weights=dict(zip(table.names, weights.tolist())),
            scorers=self.scorers,
            metric=metric,
            before=compute_metrics(baseline.sum(0)),
            after=compute_metrics(selection.statistics.sum(0)),
            expected_gain=estimate_gain(selection, baseline),
            sentences=len(counts),
            candidates=len(texts),
            signatures=dev.evaluator.signatures,
            tuned_for=self.fingerprints,
            direction=get_direction(self.ensemble),
        )

    def rerank(
        self,
        nbest: PathLike,
        source: PathLike | None,
        weights: Mapping[str, float] | PathLike,
        *,
        form: str | None = None,
        encoding: str = "utf-8",
    ) -> list[list[RankedCandidate]]:
        """Return each sentence's candidates, best first. LMs alone need no ``source``.

        ``weights`` are those of :meth:`tune`, or a file of ``dynfusion rerank --save-weights``.
        """
        weights = weights if isinstance(weights, Mapping) else self._load_weights(weights)
        self._validate_weights(weights)
        sources = None
        if source is not None:
            sources = read_side(source, self.data.languages, 0, encoding, normalize=False)
        texts, features, counts = self.rescore(nbest, sources, form, encoding)
        matrix = np.column_stack(list(features.values()))
        scores = matrix @ [weights.get(name, 0.0) for name in features]
        candidates = (
            RankedCandidate(text, score, dict(zip(features, row)))
            for text, score, row in zip(texts, scores.tolist(), matrix.tolist())
        )
        return [sorted(itertools.islice(candidates, n), key=lambda c: -c.score) for n in counts]

    def _load_weights(self, path: PathLike) -> dict[str, float]:
        """Read ``path``. Raise ``InputError`` if the model order differs from that at tuning."""
        weights = read_json(path, "weights", "dynfusion rerank")
        tuned = {n: str(file) for n, file in read_json(path, "scorers", "dynfusion rerank").items()}
        for name, file in self.scorers.items():
            if file in tuned.values() and tuned.get(name) != file:
                order = " ".join(tuned.values())
                raise InputError(f"{path} was tuned for {order}; give them in that order.")
        validate_tuning_target(path, get_direction(self.ensemble), self.fingerprints)
        return weights

    def _validate_weights(self, weights: Mapping[str, float]) -> None:
        """A feature without a file of its own may lack a weight, which is then 0."""
        if not {LIST_SCORE, LENGTH, *self.scorers} <= weights.keys() <= set(self.feature_names):
            raise InputError(
                f"the weights are for {', '.join(weights)}, but the features here are "
                f"{', '.join(self.feature_names)}; give the models and LMs that were tuned."
            )
        for name, value in weights.items():
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if not is_number or not math.isfinite(value):
                raise InputError(f"the weight of {name} is {value!r}; give a finite number.")
