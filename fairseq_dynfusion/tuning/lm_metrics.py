"""The perplexity and the OOV rate of a pipeline's LMs on the dev set's references."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..decoding.ensemble import Ensemble
from ..decoding.features import LMFeature, TextLMFeature
from ..decoding.pipeline import DecodingPipeline
from ..decoding.teacher_forcing import score_with_lm
from ..inference.text_translator import encode_tokens
from ..lm.vocabulary_adapters.base import VocabularyAdapter
from ..lm.vocabulary_adapters.token_matching import TokenMatchingAdapter
from ..text.escaping import UNKNOWN_TOKEN
from .dev_set import DevSet


@dataclass(frozen=True)
class LMMetrics:
    name: str
    role: str  # "fused" or "shallow"
    perplexity: float | None  # per token of the translator, if the LM predicts those
    oov_rate: float | None
    units: str  # of oov_rate: "tokens" or "words"


def evaluate_lms(pipeline: DecodingPipeline, dev: DevSet) -> list[LMMetrics]:
    """Return an entry for each distinct fused LM, and for each ``shallow_lm``."""
    lms = {(str(m.lm_source), "fused"): m.decoder.lm for m in pipeline.models if m.decoder.lm}
    for feature in pipeline.features.values():
        if isinstance(feature, LMFeature):
            lms[feature.source, "shallow"] = feature.lm
    return [
        LMMetrics(
            *key, _compute_perplexity(lm, pipeline.ensemble, dev), *_compute_oov_rate(lm, dev)
        )
        for key, lm in lms.items()
    ] + [
        LMMetrics(feature.source, "shallow", None, None, "tokens")
        for feature in pipeline.features.values()
        if isinstance(feature, TextLMFeature)
    ]


def _compute_perplexity(lm: VocabularyAdapter, ensemble: Ensemble, dev: DevSet) -> float | None:
    dictionary, max_length = ensemble.target_dictionary, lm.network.max_positions
    targets = [encode_tokens(x, dictionary) for x in dev.targets if 0 < len(x) < max_length]
    if not lm.predicts_target or not targets:
        return None
    total = score_with_lm(lm, targets, len(dictionary), ensemble.device).sum()
    return math.exp(-total / sum(len(target) + 1 for target in targets))


def _compute_oov_rate(lm: VocabularyAdapter, dev: DevSet) -> tuple[float | None, str]:
    if lm.network.spec["kind"] == "hf":  # its vocabulary is open
        return None, "tokens"
    reads_tokens = isinstance(lm, TokenMatchingAdapter)
    sentences = dev.targets if reads_tokens else map(dev.join_subwords, dev.targets)
    units = [unit for sentence in sentences for unit in sentence]
    oov_count = sum(unit == UNKNOWN_TOKEN or unit not in lm.network.index for unit in units)
    return oov_count / max(len(units), 1), "tokens" if reads_tokens else "words"
