"""One step of beam search, by fairseq's rules and without synchronizing with the GPU."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..nn.tensor_tree import TensorTree, select_rows
from ..nn.vocabulary_subset import FULL_VOCABULARY, VocabularySubset

BLOCK_SIZE = 64
FREE_TOKENS = 3  # further tokens that early stopping assumes to cost nothing


class Beam(NamedTuple):
    """B sentences with W active hypotheses each: one at the start, then the beam size K."""

    tokens: Tensor  # (B * W,) the last token of each
    state: TensorTree  # B * W rows
    scores: Tensor  # (B, W) summed log-probabilities
    finished_count: Tensor  # (B,)
    best_finished_score: Tensor  # (B,) maintained only for early stopping
    best_finished_mean: Tensor  # (B,) score per token, maintained only with a margin

    def select_sentences(self, sentences: Tensor) -> Beam:
        size = self.scores.size(1)
        rows = (sentences[:, None] * size + torch.arange(size, device=sentences.device)).flatten()
        by_sentence = self[2:]
        return Beam(
            *select_rows((self.tokens, self.state), rows), *select_rows(by_sentence, sentences)
        )


class StepRecord(NamedTuple):
    """The 2K best candidates of a step, best first, for :class:`.History`."""

    scores: Tensor  # (B, 2K)
    links: Tensor  # (B, 3, 2K): their tokens, their parents, and their order in the next beam
    attention: Tensor | None  # (B, W, S), of the parents


def extend_beam(
    beam: Beam,
    log_probs: Tensor,
    attention: Tensor | None,
    beam_size: int,
    eos: int,
    columns: VocabularySubset = FULL_VOCABULARY,
) -> tuple[Beam, StepRecord]:
    """Extend ``beam`` with its 2K best candidates under ``log_probs`` (B * W, C)."""
    scores, parents, tokens = find_best_candidates(log_probs, beam.scores, 2 * beam_size)
    return advance_beam(beam, scores, parents, columns.to_token_ids(tokens), attention, eos)


def advance_beam(
    beam: Beam, scores: Tensor, parents: Tensor, tokens: Tensor, attention: Tensor | None, eos: int
) -> tuple[Beam, StepRecord]:
    """Apply (B, 2K) ranked candidates.

    An ``eos`` among the first K finishes a hypothesis, and the first K others continue.
    """
    (batch_size, active_count), beam_size = beam.scores.shape, scores.size(1) // 2
    is_finished = (tokens == eos) & (scores > -math.inf)
    order = is_finished.byte().argsort(dim=1, stable=True)
    active = order[:, :beam_size]
    offsets = torch.arange(0, batch_size * active_count, active_count, device=scores.device)
    extended = Beam(
        tokens.gather(1, active).flatten(),
        select_rows(beam.state, (parents.gather(1, active) + offsets[:, None]).flatten()),
        scores.gather(1, active),
        beam.finished_count + is_finished[:, :beam_size].sum(1),
        beam.best_finished_score,
        beam.best_finished_mean,
    )
    attention = None if attention is None else attention.unflatten(0, (batch_size, active_count))
    return extended, StepRecord(scores, torch.stack([tokens, parents, order], 1), attention)


def stop_hopeless_sentences(
    beam: Beam, record: StepRecord, length: int, lenpen: float, eos: int
) -> Beam:
    """Finish each sentence whose active hypotheses, of ``length``, cannot beat a finished one.

    The bound assumes ``FREE_TOKENS`` more tokens at no cost. It is exact for a ``lenpen`` of 0,
    unless an LM with a negative weight lets scores rise.
    """
    size = beam.scores.size(1)
    finished = record.scores[:, :size].masked_fill(record.links[:, 0, :size] != eos, -math.inf)
    best = torch.maximum(beam.best_finished_score, finished.amax(1) / length**lenpen)
    bound = beam.scores.amax(1) / max((length + 1) ** lenpen, (length + FREE_TOKENS) ** lenpen)
    is_hopeless = bound < best
    return beam._replace(
        scores=beam.scores.masked_fill(is_hopeless[:, None], -math.inf),
        finished_count=beam.finished_count.masked_fill(is_hopeless, size),
        best_finished_score=best,
    )


def find_best_candidates(
    log_probs: Tensor, scores: Tensor, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The ``k`` best of ``scores`` (B, W) + ``log_probs`` (B * W, V): totals, parents and tokens.

    ``topk`` over a whole vocabulary is slow, and a maximum is fast. The best ``k`` entries lie in
    the ``k`` blocks with the largest maxima, or in the remainder, so only those are sorted.
    """
    (batch_size, active_count), size = scores.shape, log_probs.size(1)
    log_probs = log_probs.view(batch_size, active_count, size)
    block_count = size // BLOCK_SIZE
    if block_count <= k:
        totals = (log_probs + scores[:, :, None]).flatten(1)
        if (missing_count := k - totals.size(1)) > 0:  # the first step over a tiny vocabulary
            totals = pad(totals, (0, missing_count), value=-math.inf)
        totals, indices = totals.topk(k)
        return totals, indices // size % active_count, indices % size

    covered = block_count * BLOCK_SIZE
    maxima = log_probs[:, :, :covered].unflatten(2, (block_count, BLOCK_SIZE)).amax(3)
    blocks = (maxima + scores[:, :, None]).flatten(1).topk(k, sorted=False).indices
    starts = blocks * BLOCK_SIZE + blocks // block_count * (size - covered)
    indices = (starts[:, :, None] + torch.arange(BLOCK_SIZE, device=scores.device)).flatten(1)
    if covered < size:
        offsets = torch.arange(0, active_count * size, size, device=scores.device)
        remainder = offsets[:, None] + torch.arange(covered, size, device=scores.device)
        indices = torch.cat([indices, remainder.flatten().expand(batch_size, -1)], 1)
    parents = indices // size
    totals, best = (log_probs.flatten(1).gather(1, indices) + scores.gather(1, parents)).topk(k)
    return totals, parents.gather(1, best), indices.gather(1, best) % size
