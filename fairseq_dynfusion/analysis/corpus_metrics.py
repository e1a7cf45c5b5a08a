"""Corpus metrics that show whether a model uses its LM."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..decoding.batching import TokenIds
from ..decoding.pipeline import DecodingPipeline
from ..models.fused_decoder import FusedDecoder
from .lm_effect import LMEffect, compute_lm_effects

INTERNAL_LM = "internal LM"


@dataclass(frozen=True)
class CorpusMetrics:
    """Means are per reference token, including ``</s>``. A metric that does not apply is None."""

    model: str
    fusion: str
    lm: str | None  # the fused LM
    sentences: int
    tokens: int
    perplexity: float | None = None
    wrong_lm_perplexity: float | None = None  # the LM reads another sentence
    without_lm_perplexity: float | None = None  # the LM term is omitted
    lm_perplexity: float | None = None  # the LM alone
    lm_share: float | None = None  # probability mass that the LM term moves
    changed: float | None = None  # ratio of steps where the LM term changes the top token
    corrected: float | None = None  # ratio of steps where it changes it to the reference token
    spoilt: float | None = None  # ratio of steps where it changes it from the reference token
    gate: float | None = None
    word_attention_mass: float | None = None
    translator_norm: float | None = None  # Frobenius norms of the halves of W in W [s; c]
    lm_norm: float | None = None
    norm_ratio: float | None = None
    decoding_lms: dict[str, float] | None = None  # weight of each LM added at decoding


def compute_corpus_metrics(
    name: str, pipeline: DecodingPipeline, sources: Sequence[TokenIds], targets: Sequence[TokenIds]
) -> CorpusMetrics:
    """Force-decode ``targets``. The wrong LM reads the target at an offset of half the corpus."""
    offset = len(targets) // 2
    wrong_targets = [*targets[offset:], *targets[:offset]]
    sums: dict[str, Any] = defaultdict(float)
    for batch, effect in compute_lm_effects(pipeline, sources, targets):
        batch_wrong_targets = [wrong_targets[i] for i in batch] if offset else None
        for key, values in _compute_token_metrics(effect, batch_wrong_targets).items():
            if values is not None:
                sums[key] += values.sum(dtype=torch.float64)
    token_count = sum(len(target) + 1 for target in targets)
    means: dict[str, Any] = {}
    for key, total in sums.items():
        mean = total / token_count
        means[key] = float((-mean).exp() if key.endswith("perplexity") else mean)
    if len(pipeline.models) == 1:
        means.update(_compute_frobenius_norms(pipeline.models[0].decoder))
    model = next((model for model in pipeline.models if model.decoder.lm), pipeline.models[0])
    weights: dict[str, float] = defaultdict(float)
    for _, source, _, weight in pipeline.config.lms:
        weights[str(source or model.lm_source)] += weight
    weights[INTERNAL_LM] = -pipeline.config.ilm_weight
    means["decoding_lms"] = {source: weight for source, weight in weights.items() if weight} or None
    return CorpusMetrics(
        name, model.fusion_method, model.lm_source, len(targets), token_count, **means
    )


def _compute_token_metrics(
    effect: LMEffect, wrong_targets: Sequence[TokenIds] | None
) -> dict[str, Tensor | None]:
    """Return (N,) values by metric name. For a perplexity, they are log-probabilities."""
    lm, gather = effect.main_lm, effect.gather_targets
    metrics: dict[str, Tensor | None] = {"perplexity": gather(effect.with_lm)}
    if not effect.has_lm:
        return metrics
    if lm and wrong_targets:
        metrics["wrong_lm_perplexity"] = gather(effect.compute_wrong_lm_log_probs(wrong_targets))
    if lm and lm.adapter.predicts_target:
        metrics["lm_perplexity"] = gather(lm.log_probs)
    best, best_without_lm = effect.with_lm.argmax(1), effect.without_lm.argmax(1)
    changed = best != best_without_lm
    return metrics | {
        "without_lm_perplexity": gather(effect.without_lm),
        "lm_share": effect.compute_lm_share(),
        "changed": changed,
        "corrected": changed & (best == effect.tokens),
        "spoilt": changed & (best_without_lm == effect.tokens),
        "gate": effect.compute_gate(),
        "word_attention_mass": effect.compute_word_attention_mass(),
    }


@torch.no_grad()
def _compute_frobenius_norms(decoder: FusedDecoder) -> dict[str, float]:
    """Return the norms of section 6.4.2 of the thesis, if the logits are ``W [s; c]``."""
    fusion = decoder.fusion
    if fusion is None or (matrix := fusion.inspect_output_matrix()) is None:
        return {}
    # Without the LM the logits are linear in s, so the identity matrix extracts that half of W.
    identity = torch.eye(decoder.translator.state_size).to(matrix)
    halves = fusion.compute_logits_without_lm(decoder.build_fusion_inputs(identity, ())), matrix
    translator_norm, lm_norm = (float(half.double().norm()) for half in halves)
    ratio = {"norm_ratio": translator_norm / lm_norm} if lm_norm else {}
    return {"translator_norm": translator_norm, "lm_norm": lm_norm, **ratio}
