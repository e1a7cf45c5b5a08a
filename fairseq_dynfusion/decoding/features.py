"""The named terms of a hypothesis's score."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..documents.numbers import Number, NumberReader, get_number_reader
from ..lm.vocabulary_adapters.base import VocabularyAdapter
from .batching import TokenIds
from .config import (
    CHANNEL,
    FUSED_LM,
    INTERNAL_LM,
    LENGTH,
    NUMBERS,
    TRANSLATOR,
    DecodingConfig,
    LMConfig,
)
from .ensemble import Ensemble
from .shallow_fusion import ShallowFusionModel
from .teacher_forcing import (
    TokenScorer,
    has_scoring_lm,
    score_fused_lm,
    score_internal_lm,
    score_translator,
    score_with_lm,
    sum_token_scores,
)
from .text_lm import TextLM

type Values = Sequence[float] | np.ndarray


@dataclass(frozen=True)
class Candidates:
    """N translations, each with its source. A source recurs for each entry of its n-best list."""

    ensemble: Ensemble
    sources: Sequence[TokenIds]
    targets: Sequence[TokenIds]
    given_texts: Sequence[str] | None = None  # the targets as text, if they were read as text
    given_source_texts: Sequence[str] | None = None  # the raw sources, if they are available

    @cached_property
    def source_texts(self) -> list[str]:
        """The raw sources, or else the detokenized ones, in which unknown tokens are lost."""
        return list(self.given_source_texts or self.ensemble.detokenize(self.sources, 0))

    @cached_property
    def target_texts(self) -> list[str]:
        """The detokenized translations."""
        return list(self.given_texts or self.ensemble.detokenize(self.targets, 1))


class FeatureContext(NamedTuple):
    ensemble: Ensemble
    config: DecodingConfig
    models: list[ShallowFusionModel]  # empty if ``rerank`` has no translator


class Feature:
    """One term of the score. Subclass it, and append the class to :data:`FEATURES`.

    A feature must keep no state between calls, since threads may share it.
    """

    name: str  # the key of its weight

    def __init__(self, context: FeatureContext) -> None:
        self.context = context

    @classmethod
    def build(cls, context: FeatureContext) -> Sequence[Feature]:
        """Return the instances for ``context``: none, if the feature does not apply."""
        return [cls(context)]

    def compute(self, candidates: Candidates) -> Values:
        """Return one finite number for each candidate."""
        raise NotImplementedError


class TeacherForcedFeature(Feature):
    """The sum of token scores over a translation."""

    score_tokens: TokenScorer

    @classmethod
    def build(cls, context: FeatureContext) -> Sequence[Feature]:
        return [cls(context)] if context.models else []

    def compute(self, candidates: Candidates) -> Values:
        pairs, scorers = (candidates.sources, candidates.targets), [self.score_tokens]
        return sum_token_scores(
            self.context.models, *pairs, scorers, candidates.ensemble.batch_size
        )[0]


class TranslatorFeature(TeacherForcedFeature):
    """``log P(target | source)``, with the fusion that the model was trained with."""

    name, score_tokens = TRANSLATOR, staticmethod(score_translator)


class InternalLMFeature(TeacherForcedFeature):
    """``log P(target)`` under the translator with an all-zero source."""

    name, score_tokens = INTERNAL_LM, staticmethod(score_internal_lm)


class FusedLMFeature(TeacherForcedFeature):
    """``log P(target)`` under the LM that the model was trained with."""

    name, score_tokens = FUSED_LM, staticmethod(score_fused_lm)

    @classmethod
    def build(cls, context: FeatureContext) -> Sequence[Feature]:
        return [cls(context)] if any(map(has_scoring_lm, context.models)) else []


class AddedLMFeature[LM](Feature):
    """``log P(target)`` under one ``shallow_lm``, if it loads as an ``lm_type``."""

    lm_type: type[LM]

    def __init__(self, context: FeatureContext, config: LMConfig, lm: LM) -> None:
        super().__init__(context)
        self.name, self.source, self.lm = config.name, str(config.source), lm

    @classmethod
    def build(cls, context: FeatureContext) -> Sequence[Feature]:
        load_lm = context.ensemble.load_shallow_lm
        return [
            cls(context, config, lm)
            for config in context.config.lms
            if config.source
            and isinstance(lm := load_lm(config.source, config.dictionary), cls.lm_type)
        ]


class LMFeature(AddedLMFeature[VocabularyAdapter]):
    """An LM that predicts the translator's tokens, and so can join the search."""

    lm_type = VocabularyAdapter

    def compute(self, candidates: Candidates) -> Values:
        ensemble = self.context.ensemble
        with ensemble.use_precision():
            vocabulary_size = len(ensemble.target_dictionary)
            return score_with_lm(self.lm, candidates.targets, vocabulary_size, ensemble.device)


class TextLMFeature(AddedLMFeature[TextLM]):
    """An LM with other tokens, which scores the detokenized text of finished translations."""

    lm_type = TextLM

    def compute(self, candidates: Candidates) -> Values:
        with self.context.ensemble.use_precision():
            return self.lm.score_texts(candidates.target_texts)


class ChannelFeature(Feature):
    """``log P(source | target)`` under ``channel_model``."""

    name = CHANNEL

    def __init__(self, context: FeatureContext) -> None:
        super().__init__(context)
        config = context.config
        self.model = context.ensemble.load_channel(str(config.channel_model), config.channel_data)

    @classmethod
    def build(cls, context: FeatureContext) -> Sequence[Feature]:
        return [cls(context)] if context.config.channel_model else []

    def compute(self, candidates: Candidates) -> Values:
        return self.model.score(
            candidates.sources, candidates.targets, self.context.config.channel_vocabulary
        )


class LengthFeature(Feature):
    """The token count, with ``</s>`` and any language tag, as fairseq counts it."""

    name = LENGTH

    def compute(self, candidates: Candidates) -> Values:
        extra_count = 1 + len(self.context.ensemble.tags.prefix)
        return [len(target) + extra_count for target in candidates.targets]


class NumberFeature(Feature):
    """Minus the count of the source's numbers that the translation drops or changes."""

    name = NUMBERS

    @classmethod
    def build(cls, context: FeatureContext) -> Sequence[Feature]:
        """A model whose target vocabulary has no digit cannot keep a number."""
        applies = context.models and context.config.keep_numbers
        return [cls(context)] if applies and context.ensemble.has_target_digits else []

    def compute(self, candidates: Candidates) -> Values:
        pairs = zip(candidates.source_texts, candidates.target_texts)
        return [-len(self.find_missing(source, target)) for source, target in pairs]

    def find_missing(self, source: str, target: str) -> list[Number]:
        source_reader, target_reader = self.readers
        return target_reader.find_missing(source_reader.find_numbers(source), target)

    @cached_property
    def readers(self) -> list[NumberReader]:
        """The reader of the source language, and that of the target language."""
        settings = self.context.ensemble.data.settings
        return [get_number_reader(settings.get_language_code(x)) for x in settings.languages]


BUILT_IN_FEATURES: tuple[type[Feature], ...] = (
    TranslatorFeature,
    FusedLMFeature,
    LMFeature,
    InternalLMFeature,
    ChannelFeature,
    TextLMFeature,
    LengthFeature,
    NumberFeature,
)
# The features whose weights are in DecodingConfig.feature_weights.
FEATURES: list[type[Feature]] = []
