"""Decoding under one config: generate n-best lists, compute their features, and rerank them."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..glossary.matching import Glossary
from ..models.language_tags import LanguageTags
from ..search.beam_search import BeamSearch, SearchConfig
from ..search.constrained_beam import VERBATIM_TOKENS
from ..search.constraints import BatchConstraints, Constraint, select_fitting_constraints
from ..search.history import NBestTensors
from ..search.shortlist import Shortlist
from .batching import TokenIds, batch_by_length, validate_lengths
from .channel import ChannelModel
from .config import CHANNEL, FUSED_LM, LENGTH, LENGTH_STEP, NUMBERS, TRANSLATOR, DecodingConfig
from .ensemble import Ensemble
from .features import Candidates, ChannelFeature, Feature, NumberFeature, TextLMFeature
from .numbers import NumberKeeper, mark_unpenalized
from .shallow_fusion import ShallowFusionModel
from .teacher_forcing import get_max_lengths, score_as_search, score_without_lm, sum_token_scores
from .terms import TermEncoder

logger = logging.getLogger(__name__)

MAX_BATCH_ROWS = {"cpu": 640, "cuda": 2560}  # sentences times beam size
MAX_ATTENTION_VALUES = 2**25  # beam size * source length * steps, for one sentence


class Hypothesis(NamedTuple):
    ids: tuple[int, ...]  # without </s> and language tags
    total: float  # the weighted sum of its features
    alignment: list[int] | None = None  # for each token, the source position with most attention
    tag_count: int = 0  # the language tags before it, which count towards its length

    @staticmethod
    def from_tensors(
        tensors: dict[str, Any], tags: LanguageTags, lenpen: float = 0.0, source_length: int = 0
    ) -> Hypothesis:
        """Convert fairseq's form, whose score was normalized by ``lenpen``.

        With ``source_length``, the alignment is read from the (S, T) attention.
        """
        tokens, tag_count = tensors["tokens"].tolist(), len(tags.prefix)
        for position, token in tensors.get(VERBATIM_TOKENS, {}).items():
            tokens[position] = token
        attention, alignment = tensors["attention"], None
        if source_length and attention is not None and attention.numel():
            untagged = attention[len(tags.source_prefix) :][:source_length]
            alignment = untagged[:, tag_count:-1].argmax(0).tolist()
        total = tensors["score"].item() * len(tokens) ** lenpen
        return Hypothesis(tuple(tokens[tag_count:-1]), total, alignment, tag_count)

    @property
    def length(self) -> int:
        return self.tag_count + len(self.ids) + 1

    def normalize_score(self, lenpen: float) -> float:
        """The score by which hypotheses are ranked."""
        return self.total / self.length**lenpen


type NBestLists = list[list[Hypothesis]]  # the hypotheses of each source
type SourceTexts = Sequence[str] | None  # the raw text of each source, if it is available


class Scores(NamedTuple):
    """Natural logarithms, summed over a sentence's ``tokens``, which include ``</s>``."""

    total: float  # as in the search: with fusion and shallow fusion
    translator: float  # without any LM
    lm: float | None  # the fused LM, if it predicts the translator's tokens
    shallow_lm: float | tuple[float, ...] | None  # each shallow_lm
    tokens: int
    channel: float | None = None  # of the source, given this translation


@dataclass(frozen=True)
class DecodingPipeline:
    """The result of :func:`.build_pipeline`. It is immutable, so threads may share it."""

    ensemble: Ensemble
    config: DecodingConfig
    models: list[ShallowFusionModel]
    features: dict[str, Feature]
    shortlist: Shortlist | None = None
    terms: TermEncoder | None = None

    def translate(
        self, sources: Sequence[TokenIds], align: bool = False, texts: SourceTexts = None
    ) -> NBestLists:
        """Return each source's hypotheses, best first. ``align`` fills in their alignments."""
        nbest = self.generate_nbest(sources, align, texts)
        indices = [i for i, source in enumerate(sources) if source]
        reranked = self.rerank(
            [sources[i] for i in indices],
            [nbest[i] for i in indices],
            texts and [texts[i] for i in indices],
        )
        for i, hypotheses in zip(indices, reranked):
            kept = (hypothesis for hypothesis in hypotheses if hypothesis.total > -np.inf)
            nbest[i] = sorted(kept, key=lambda h: -h.normalize_score(self.config.lenpen))
        return nbest

    def generate_nbest(
        self, sources: Sequence[TokenIds], align: bool = False, texts: SourceTexts = None
    ) -> NBestLists:
        """Run beam search, without reranking. An empty source gets one empty hypothesis."""
        self.validate_source(max(sources, key=len, default=()))
        tags, device = self.ensemble.tags, self.ensemble.device
        constraints = self.build_constraints(sources, texts)
        keepers = self._build_number_keepers(sources, texts)
        align = align or bool(keepers)
        nbest = [[Hypothesis((), 0.0)] for _ in sources]
        pending = list(sources)  # a finished source is replaced with an empty one
        # A few looping sentences would keep each batch running. A second pass takes them together.
        for can_defer in (sum(map(bool, sources)) > self._batch_size, False):
            for indices in self._build_batches(pending, constraints):
                batch = [sources[i] for i in indices]
                with self.ensemble.lock_device():
                    results = self.search_batch(
                        *(tags.build_source_tokens(batch, device), tags.first_input, tags.prefix),
                        self.config.get_max_length(len(batch[0])),
                        constraints=[constraints[i] for i in indices],
                        keep_attention=align,
                        can_defer=can_defer,
                    )
                for i, result in zip(indices, results):
                    length = len(sources[i]) * align
                    nbest[i] = [Hypothesis.from_tensors(x, tags, 0.0, length) for x in result]
                    pending[i] = () if result else sources[i]
            if not any(pending):
                break
        for i, keeper in keepers.items():
            nbest[i] = keeper.revise_nbest(nbest[i])
        return nbest

    def _build_number_keepers(
        self, sources: Sequence[TokenIds], texts: SourceTexts
    ) -> dict[int, NumberKeeper]:
        """Return one for each index of a source with a digit. Token IDs alone may lack digits."""
        if not (texts and isinstance(feature := self.features.get(NUMBERS), NumberFeature)):
            return {}
        return {
            i: NumberKeeper(self, feature, source, text)
            for i, (source, text) in enumerate(zip(sources, texts))
            if source and any(map(str.isdecimal, text))
        }

    def build_constraints(
        self, sources: Sequence[TokenIds], texts: SourceTexts = None
    ) -> list[list[Constraint]]:
        """Return the constraints of each source's glossary terms."""
        if self.terms is None:
            return [[] for _ in sources]
        return [
            self.terms.build_constraints(text, len(source)) if source else []
            for source, text in zip(sources, texts or self.ensemble.detokenize(sources, 0))
        ]

    def follows_glossary(self, source_text: str, translation: str) -> bool:
        """Whether ``translation`` has every glossary term of ``source_text``."""
        if self.terms is None:
            return True
        counts = self.terms.glossary.count_terms(source_text, translation)
        return counts.used == counts.total

    def search_batch(
        self,
        source: Tensor,
        first_token: int,
        prefix: list[int],
        max_length: int,
        *,
        constraints: Sequence[Sequence[Constraint]] = (),
        keep_attention: bool = True,
        can_defer: bool = False,
        min_length: int = 1,
        temperature: float = 1.0,
        lenpen: float = 0.0,
    ) -> NBestTensors:
        """Run beam search on (B, S) tokens. ``lenpen`` normalizes the scores that it returns.

        ``constraints`` are those of :meth:`build_constraints`, for each row. With ``can_defer``,
        a few rows with very long translations may get no hypotheses.
        """
        config, vocabulary = self.config, self.ensemble.target_dictionary
        search_config = SearchConfig(
            beam_size=min(config.beam, len(vocabulary) - 1),
            min_length=min_length,
            max_length=min(max_length, self._max_lengths[1] + len(prefix)),
            unk_penalty=config.unkpen,
            temperature=temperature,
            early_stop_lenpen=config.lenpen if config.early_stop else None,
            margin=config.beam_margin,
            no_repeat_ngram_size=config.no_repeat_ngram_size,
            can_defer=can_defer,
            keep_attention=keep_attention,
        )
        search = BeamSearch(self.models, vocabulary, search_config, self.ensemble.search_cache)
        fitted = self._fit_constraints(constraints, source, search_config.max_length - len(prefix))
        with self.ensemble.lock_device():
            options = first_token, prefix, self._get_allowed_tokens(source), lenpen
            if not (fitted and self.terms):
                return search.run(source, *options)
            batch = BatchConstraints(list(fitted.values()), self.terms.boundaries)
            nbest = dict(zip(fitted, search.run(source[list(fitted)], *options, batch)))
            if rows := [row for row in range(len(source)) if row not in fitted]:
                nbest.update(zip(rows, search.run(source[rows], *options)))
        return [nbest[row] for row in range(len(source))]

    def compute_features(
        self, candidates: Candidates, names: Iterable[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Return the values of the features ``names``, by default all, for each candidate."""
        features = {}
        for name in self.features if names is None else names:
            with self.ensemble.lock_device():
                values = np.asarray(self.features[name].compute(candidates), dtype=float)
            if values.shape != (len(candidates.targets),) or not np.isfinite(values).all():
                raise InputError(f"the feature {name} must give one finite number a candidate.")
            features[name] = values
        return features

    def compute_nbest_features(
        self,
        sources: Sequence[TokenIds],
        nbest: NBestLists,
        names: Iterable[str],
        texts: SourceTexts = None,
    ) -> dict[str, np.ndarray]:
        """:meth:`compute_features` for the hypotheses of :meth:`generate_nbest`, in order.

        The translator is not run again: its feature is the search's total, less the weighted
        features ``names``. It therefore includes any term of the search that is not in ``names``.
        """
        indices = [i for i, hypotheses in enumerate(nbest) for _ in hypotheses]
        flat = [hypothesis for hypotheses in nbest for hypothesis in hypotheses]
        candidates = Candidates(
            self.ensemble,
            [sources[i] for i in indices],
            [hypothesis.ids for hypothesis in flat],
            given_source_texts=texts and [texts[i] for i in indices],
        )
        features = self.compute_features(candidates, names)
        remainder = np.array([hypothesis.total for hypothesis in flat])
        for name, values in features.items():
            remainder -= self.config.search_weights.get(name, 0.0) * values
        return {TRANSLATOR: remainder, **features}

    def rerank(
        self, sources: Sequence[TokenIds], nbest: NBestLists, texts: SourceTexts = None
    ) -> NBestLists:
        """Return the same hypotheses, in the same order, with totals under the rerank weights.

        One that ``rerank_filters`` removes has a total of minus infinity.
        """
        names, filters = self.config.rerank_names, self.config.rerank_filters or {}
        if not names or not sources:
            return nbest
        unfiltered = [name for name in names if name not in filters]
        features = self.compute_nbest_features(sources, nbest, unfiltered, texts)
        counts = np.array(list(map(len, nbest)))
        is_kept = np.ones(counts.sum(), bool)
        if filters:  # they are fitted without the hypotheses that lose a number, and may favor them
            is_kept = np.concatenate(list(map(mark_unpenalized, nbest)))
        for name, weights in filters.items():
            predictions = np.where(is_kept, _sum_features(features, weights), -np.inf)
            best = np.maximum.reduceat(predictions, counts.cumsum() - counts)
            is_kept = predictions >= np.repeat(best, counts) - 1
            flags = iter(is_kept)
            kept = [[h for h in hypotheses if next(flags)] for hypotheses in nbest]
            features[name] = np.zeros(len(is_kept))
            features[name][is_kept] = self.compute_nbest_features(sources, kept, [name], texts)[
                name
            ]
        weights = {name: self.config.rerank_weights[name] for name in features}
        totals = iter(np.where(is_kept, _sum_features(features, weights), -np.inf).tolist())
        return [[h._replace(total=next(totals)) for h in hypotheses] for hypotheses in nbest]

    def score(self, sources: Sequence[TokenIds], targets: Sequence[TokenIds]) -> list[Scores]:
        """Return the log-probabilities of each target, given the source of the same index."""
        if len(sources) != len(targets):
            raise InputError(
                f"there are {len(sources)} sources but {len(targets)} targets; give them in pairs."
            )
        scorers, batch_size = [score_as_search, score_without_lm], self.ensemble.batch_size
        with self.ensemble.lock_device():
            sums = sum_token_scores(self.models, sources, targets, scorers, batch_size)
        lm_names = [lm.name for lm in self.config.lms if lm.source]
        names = [name for name in (FUSED_LM, *lm_names, LENGTH, CHANNEL) if name in self.features]
        features = self.compute_features(Candidates(self.ensemble, sources, targets), names)
        scores = []
        for i, (total, translator) in enumerate(sums.T.tolist()):
            row = {name: float(values[i]) for name, values in features.items()}
            lms = tuple(row[name] for name in lm_names)
            shallow_lm = lms if len(lms) > 1 else next(iter(lms), None)
            lm, length, channel = row.get(FUSED_LM), int(row[LENGTH]), row.get(CHANNEL)
            scores.append(Scores(total, translator, lm, shallow_lm, length, channel))
        return scores

    @property
    def channel(self) -> ChannelModel | None:
        feature = self.features.get(CHANNEL)
        return feature.model if isinstance(feature, ChannelFeature) else None

    @property
    def rerank_only_features(self) -> list[str]:
        """The features that only a finished hypothesis has, other than its length."""
        excluded = {FUSED_LM, LENGTH, NUMBERS, *self.config.search_weights}
        return [name for name in self.features if name not in excluded] + self.text_lm_names

    @property
    def text_lm_names(self) -> list[str]:
        """The LMs that score finished texts. Their weights in the search are 0."""
        return [name for name, x in self.features.items() if isinstance(x, TextLMFeature)]

    def get_max_length(self, source: TokenIds) -> int:
        """The maximum token count of a translation of ``source``."""
        max_length = self.config.get_max_length(len(source)) - len(self.ensemble.tags.prefix)
        return min(max_length, self._max_lengths[1])

    def validate_source(self, source: TokenIds) -> None:
        """Reject a source that is too long for the models, or for the memory of its search."""
        validate_lengths([source], self._max_lengths[0])
        max_beam = MAX_ATTENTION_VALUES // (len(source) + 1) // max(self.get_max_length(source), 1)
        if self.config.beam > max_beam:
            raise InputError(
                f"a sentence of {len(source):,} tokens needs too much memory with --beam "
                f"{self.config.beam}; split it, or give a beam of at most {max_beam}."
            )

    @cached_property
    def phrase_encoder(self) -> TermEncoder:
        """``terms``, or else an encoder without a glossary, for other phrases."""
        data, vocabulary = self.ensemble.data, self.ensemble.target_dictionary
        return self.terms or TermEncoder(Glossary([], data.languages), data, vocabulary)

    @cached_property
    def _max_lengths(self) -> tuple[int, int]:
        return get_max_lengths(self.models)

    @property
    def _batch_size(self) -> int:
        max_rows = MAX_BATCH_ROWS[self.ensemble.device.type]
        return self.ensemble.batch_size or max(max_rows // self.config.beam, 1)

    def _build_batches(
        self, sources: Sequence[TokenIds], constraints: Sequence[Sequence[Constraint]]
    ) -> Iterator[list[int]]:
        """Yield the indices of the non-empty sources. Constrained ones are batched separately."""
        config, size = self.config, self._batch_size
        limits = size, size * (LENGTH_STEP + 1)
        for is_constrained in sorted(set(map(bool, constraints))):
            indices = [
                i for i, x in enumerate(sources) if x and bool(constraints[i]) == is_constrained
            ]
            lengths = [len(sources[i]) for i in indices]
            for rows in batch_by_length(lengths, *limits, "translating", config.get_max_length):
                yield [indices[row] for row in rows]

    def _fit_constraints(
        self, constraints: Sequence[Sequence[Constraint]], source: Tensor, max_length: int
    ) -> dict[int, list[Constraint]]:
        """Return by row the constraints that fit ``max_length``, positioned within ``source``."""
        if not any(constraints):
            return {}
        left_padding = (source == self.ensemble.source_dictionary.pad()).cumprod(1).sum(1)
        offsets = (left_padding + len(self.ensemble.tags.source_prefix)).tolist()
        fitted = [select_fitting_constraints(row, max_length) for row in constraints]
        if count := sum(actual != list(expected) for actual, expected in zip(fitted, constraints)):
            logger.warning("sentences whose glossary terms exceed the length limit: %d", count)
        return {
            row: [
                x._replace(source_positions=[i + offset for i in x.source_positions]) for x in kept
            ]
            for row, (kept, offset) in enumerate(zip(fitted, offsets))
            if kept
        }

    def _get_allowed_tokens(self, source: Tensor) -> Tensor | None:
        """The shortlist of a batch, with the tokens that its LMs favor; None allows all."""
        if self.shortlist is None:
            return None
        lms = [model.decoder.lm for model in self.models]
        if scorer := self.models[0].decoder.scorer:
            lms += [lm for lm, weight in zip(scorer.lms, scorer.weights) if weight > 0]
        favored = [self.ensemble.find_domain_tokens(lm) for lm in lms if lm and lm.predicts_target]
        return torch.cat([self.shortlist.get_allowed_tokens(source), *favored])


def _sum_features(features: Mapping[str, np.ndarray], weights: Mapping[str, float]) -> np.ndarray:
    return np.sum([weight * features[name] for name, weight in weights.items()], 0)
