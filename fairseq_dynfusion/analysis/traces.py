"""Per-step traces of a sentence's decoding."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..decoding.batching import TokenIds
from ..decoding.pipeline import DecodingPipeline
from ..nn.precision import softmax
from ..text.escaping import unescape
from .lm_effect import LMEffect, compute_lm_effects

TOP_K = 5  # as in table 6.7 of the thesis


class Candidate(NamedTuple):
    token: str
    weight: float


@dataclass(frozen=True)
class Step:
    """One target token, given its prefix. A field that does not apply to the model is None."""

    token: str
    probability: float
    best: Candidate  # the top token; beam search or a reference may select another
    source_attention: list[float] | None = None
    probability_without_lm: float | None = None
    best_without_lm: Candidate | None = None
    changed: bool = False  # whether ``best`` differs from ``best_without_lm``
    lm_top: list[Candidate] | None = None  # in the LM's own vocabulary
    gate: float | None = None
    word_attention: list[Candidate] | None = None  # equation 4.1.2
    word_attention_mass: float | None = None


@dataclass(frozen=True)
class Trace:
    line_number: int  # one-based
    source: str
    translation: str | None  # None if the steps follow the reference
    reference: str | None
    source_tokens: list[str]  # with </s>, as in Step.source_attention
    steps: list[Step]


def trace_steps(
    pipeline: DecodingPipeline, sources: Sequence[TokenIds], targets: Sequence[TokenIds]
) -> list[list[Step]]:
    """Return the steps of each of ``targets``, including the final ``</s>``."""
    steps_by_index: dict[int, list[Step]] = {}
    for batch, effect in compute_lm_effects(pipeline, sources, targets):
        fields = _compute_step_fields(effect)
        if (attention := effect.get_source_attention()) is not None:
            lengths = [len(sources[i]) + 1 for i in batch for _ in range(len(targets[i]) + 1)]
            fields["source_attention"] = [row[:n] for row, n in zip(attention.tolist(), lengths)]
        steps = (Step(**dict(zip(fields, row))) for row in zip(*fields.values()))
        for i in batch:
            steps_by_index[i] = list(itertools.islice(steps, len(targets[i]) + 1))
    return [steps_by_index[i] for i in range(len(targets))]


def rank_by_change(
    pipeline: DecodingPipeline, sources: Sequence[TokenIds], targets: Sequence[TokenIds]
) -> list[int]:
    """Return sentence indices by descending changed-step count, then by descending LM share."""
    changes: dict[int, tuple[float, float]] = {}
    for batch, effect in compute_lm_effects(pipeline, sources, targets):
        changed_masks = effect.find_changed_steps().split(effect.lengths)
        lm_shares = effect.compute_lm_share().split(effect.lengths)
        for i, changed, lm_share in zip(batch, changed_masks, lm_shares):
            changes[i] = float(changed.sum()), float(lm_share.sum())
    return sorted(range(len(targets)), key=changes.__getitem__, reverse=True)


def _compute_step_fields(effect: LMEffect) -> dict[str, Any]:
    """Return a list of N values for each field of ``Step`` that applies to the model."""
    vocabulary = effect.decoder.dictionary.symbols
    fields: dict[str, Any] = {
        "token": [unescape(vocabulary[i]) for i in effect.tokens.tolist()],
        "probability": effect.gather_targets(effect.with_lm).exp().tolist(),
        "best": [row[0] for row in _get_top_candidates(effect.with_lm.exp(), vocabulary, 1)],
    }
    if not effect.has_lm:
        return fields
    top_without_lm = _get_top_candidates(effect.without_lm.exp(), vocabulary, 1)
    fields.update(
        probability_without_lm=effect.gather_targets(effect.without_lm).exp().tolist(),
        best_without_lm=[row[0] for row in top_without_lm],
        changed=effect.find_changed_steps().tolist(),
    )
    if lm := effect.main_lm:
        fields["lm_top"] = _get_top_candidates(softmax(lm.logits), lm.adapter.network.symbols)
    if (gate := effect.compute_gate()) is not None:
        fields["gate"] = gate.tolist()
    if (mass := effect.compute_word_attention_mass()) is not None:
        fields["word_attention_mass"] = mass.tolist()
    if attention := effect.word_attention:
        words = attention.symbols or vocabulary
        fields["word_attention"] = _get_top_candidates(attention.weights, words)
    return fields


def _get_top_candidates(
    weights: Tensor, vocabulary: Sequence[str], k: int = TOP_K
) -> list[list[Candidate]]:
    values, indices = weights.topk(min(k, weights.size(1)))
    return [
        [Candidate(unescape(vocabulary[i]), weight) for i, weight in zip(*row)]
        for row in zip(indices.tolist(), values.tolist())
    ]
