"""Selects the cheapest decoding settings that keep the quality of a tuned reranking system.

A difference of 0.2 BLEU is below the noise of a dev set, so a shortcut is not judged by its metric.
It is judged by its *regret*: how much lower the translations that it selects score under the tuned
weights. The metric's loss for a unit of regret is measured where both are large, by comparing the
tuned system with the first hypothesis of each list.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..decoding.builder import build_pipeline
from ..decoding.config import CHANNEL, NUMBERS, DecodingConfig
from ..decoding.ensemble import Ensemble
from ..decoding.features import Candidates, Feature, Values
from ..decoding.numbers import mark_unpenalized
from ..decoding.pipeline import DecodingPipeline, NBestLists
from ..evaluation.statistics import METRICS
from ..io.lines import sample_evenly
from .dev_set import DevSet
from .mert import NBestFeatures

MAX_SENTENCES = 250
CHANNEL_VOCABULARIES = 4000, 2000, 1000, 500
BEAM_MARGINS = 9.0, 7.0, 5.5, 4.5, 4.0, 3.3, 2.5
KEPT_FRACTIONS = 0.85, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.15, 0.1  # of all candidates
# The fraction of the allowed loss that may be spent after each kind of shortcut, in order.
VOCABULARY_BUDGET, SEARCH_BUDGET, MARGIN_BUDGET = 0.4, 0.6, 0.75


class _CachedFeature(Feature):
    """Computes ``feature`` once for each pair of a source and a target."""

    def __init__(self, feature: Feature, values: dict[Hashable, float]) -> None:
        self.name, self._feature, self._values = feature.name, feature, values

    def compute(self, candidates: Candidates) -> Values:
        texts = candidates.given_source_texts
        keys = list(zip(texts or map(tuple, candidates.sources), candidates.targets))
        if new := [i for i, key in enumerate(keys) if key not in self._values]:
            sources, targets = (
                [x[i] for i in new] for x in (candidates.sources, candidates.targets)
            )
            subset = Candidates(
                candidates.ensemble, sources, targets, None, texts and [texts[i] for i in new]
            )
            self._values.update(zip((keys[i] for i in new), self._feature.compute(subset)))
        return [self._values[key] for key in keys]


class CachingDecoder:
    """Decodes ``dev`` under configs with the same models, repeating no search and no feature."""

    def __init__(self, ensemble: Ensemble, dev: DevSet) -> None:
        self.ensemble, self.dev = ensemble, dev
        self._values: dict[Hashable, dict[Hashable, float]] = {}
        self._lists: dict[Hashable, NBestLists] = {}

    def build_pipeline(self, config: DecodingConfig) -> DecodingPipeline:
        pipeline = build_pipeline(self.ensemble, config)
        features = dict(pipeline.features)
        for name in features.keys() - {NUMBERS}:
            key = name, name == CHANNEL and config.channel_vocabulary
            features[name] = _CachedFeature(features[name], self._values.setdefault(key, {}))
        return dataclasses.replace(pipeline, features=features)

    def generate_nbest(self, config: DecodingConfig) -> NBestLists:
        """Return the lists without the hypotheses that lose a number, which cannot win."""
        key = *config.search_weights.values(), config.beam_margin
        if key not in self._lists:
            pipeline = build_pipeline(self.ensemble, config)
            nbest = pipeline.generate_nbest(self.dev.sources, texts=self.dev.source_texts)
            self._lists[key] = [list(itertools.compress(x, mark_unpenalized(x))) for x in nbest]
        return self._lists[key]

    def compute_features(self, config: DecodingConfig, names: Iterable[str]) -> dict[str, Any]:
        """Return the features ``names`` of all hypotheses of :meth:`generate_nbest`."""
        return self.build_pipeline(config).compute_nbest_features(
            self.dev.sources, self.generate_nbest(config), names, self.dev.source_texts
        )

    def translate(self, config: DecodingConfig) -> list[tuple[int, ...]]:
        nbest, pipeline = self.generate_nbest(config), self.build_pipeline(config)
        nbest = pipeline.rerank(self.dev.sources, nbest, self.dev.source_texts)
        return [max(row, key=lambda hypothesis: hypothesis.total).ids for row in nbest]

    def score_translations(self, config: DecodingConfig, reference: DecodingConfig) -> float:
        """Return the mean score under ``reference`` of the translations that ``config`` selects."""
        sources, targets, texts = self.dev.sources, self.translate(config), self.dev.source_texts
        weights = {name: weight for name, weight in reference.rerank_weights.items() if weight}
        candidates = Candidates(self.ensemble, sources, targets, None, texts)
        features = self.build_pipeline(reference).compute_features(candidates, weights)
        return float(sum(weights[name] * values.mean() for name, values in features.items()))

    def select_sample(self, max_count: int) -> CachingDecoder:
        """Return a decoder for evenly spaced, non-empty sentences, with what is known of them."""
        rows = sample_evenly([i for i, source in enumerate(self.dev.sources) if source], max_count)
        sources, texts = self.dev.sources, self.dev.source_texts
        dev = self.dev._replace(
            sources=[sources[i] for i in rows], source_texts=texts and [texts[i] for i in rows]
        )
        sample = CachingDecoder(self.ensemble, dev)
        sample._values = self._values
        sample._lists = {key: [nbest[i] for i in rows] for key, nbest in self._lists.items()}
        return sample


def compute_loss_rate(table: NBestFeatures, weights: np.ndarray, metric: str) -> float:
    """Return the loss of ``metric`` for a unit of mean regret under ``weights``."""
    best, first = table.find_best_candidates(weights), table.indices[:, 0]
    regret = ((table.matrix[best] - table.matrix[first]) @ weights).mean()
    best_score, first_score = (METRICS[metric](table.statistics[x].sum(0)) for x in (best, first))
    return float((best_score - first_score) / regret) if regret > 0 else 0.0


def select_shortcuts(
    decoder: CachingDecoder, tuned: DecodingConfig, max_regret: float
) -> DecodingConfig:
    """Return ``tuned`` with the shortcuts whose mean regret together is at most ``max_regret``."""
    decoder, config = decoder.select_sample(MAX_SENTENCES), tuned
    best_score = decoder.score_translations(tuned, tuned)

    def apply_changes(changes: Iterable[dict[str, Any]], budget: float) -> DecodingConfig:
        """Return ``config`` with the last affordable one of ``changes``, whose regrets ascend."""
        candidates = [config, *(dataclasses.replace(config, **change) for change in changes)]

        def compute_regret(candidate: DecodingConfig) -> float:
            return best_score - decoder.score_translations(candidate, tuned)

        return candidates[bisect.bisect(candidates, budget * max_regret, 1, key=compute_regret) - 1]

    if channel := build_pipeline(decoder.ensemble, tuned).channel:
        sizes = [x for x in CHANNEL_VOCABULARIES if 2 * x <= channel.reducible_vocabulary_size]
        config = apply_changes(({"channel_vocabulary": x} for x in sizes), VOCABULARY_BUDGET)
    config = apply_changes(_list_search_changes(config), SEARCH_BUDGET)
    if config.beam_margin is None and decoder.ensemble.device.type == "cpu":  # it has no CUDA graph
        config = apply_changes(({"beam_margin": x} for x in BEAM_MARGINS), MARGIN_BUDGET)
    rerank_only = build_pipeline(decoder.ensemble, config).rerank_only_features
    names = sorted(set(rerank_only) & set(config.rerank_names), key=lambda x: (x != CHANNEL, x))
    for index, name in enumerate(names):
        budget = MARGIN_BUDGET + (1 - MARGIN_BUDGET) * 4.0 ** (index + 1 - len(names))
        filters = _fit_filters(decoder, config, names[index:])
        existing = config.rerank_filters or {}
        config = apply_changes(({"rerank_filters": existing | {name: x}} for x in filters), budget)
    return config


def _list_search_changes(config: DecodingConfig) -> Iterator[dict[str, Any]]:
    """Yield the settings of a search without the internal LM, and then of one without any LM."""
    weights = config.rerank_weights
    rerank_lm_weight = tuple(weights[lm.name] for lm in config.lms)
    change = {"ilm_weight": 0.0, "rerank_ilm_weight": None, "rerank_lm_weight": rerank_lm_weight}
    if config.ilm_weight:
        yield change
    if any(config.search_weights.get(lm.name) for lm in config.lms):
        yield change | {"shallow_weight": (0.0,) * len(config.lms)}


def _fit_filters(
    decoder: CachingDecoder, config: DecodingConfig, unknown_names: Sequence[str]
) -> list[dict[str, float]]:
    """Return ever stricter filters that predict the final score without ``unknown_names``."""
    features = decoder.compute_features(config, config.rerank_names)
    counts = np.array(list(map(len, decoder.generate_nbest(config))))
    starts = counts.cumsum() - counts
    names = [name for name in features if name not in unknown_names]
    totals = sum(config.rerank_weights[name] * values for name, values in features.items())
    matrix = np.column_stack([*(features[name] for name in names), totals])
    matrix -= np.repeat(np.add.reduceat(matrix, starts) / counts[:, None], counts, 0)
    weights = np.linalg.lstsq(matrix[:, :-1], matrix[:, -1])[0]
    predictions = matrix[:, :-1] @ weights
    gaps = np.repeat(np.maximum.reduceat(predictions, starts), counts) - predictions
    scaled = (weights / margin for margin in np.quantile(gaps, KEPT_FRACTIONS) if margin > 0)
    return [dict(zip(names, x.round(4).tolist())) for x in scaled if np.abs(x).max() < 1000]
