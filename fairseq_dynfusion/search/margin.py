"""Beam pruning by score margin (Freitag and Al-Onaizan, 2017), with a width for each sentence.

A candidate is dropped if its score is more than the margin below the best of its sentence. A
finished hypothesis competes as if it had continued at its mean score per token. Its own sum would
favor short translations, and this rule makes the search independent of ``lenpen``.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..nn.row_layout import RowLayout
from ..nn.tensor_tree import SharedNode, TensorTree, select_rows
from ..nn.vocabulary_subset import VocabularySubset
from .beam import BLOCK_SIZE, Beam, StepRecord, advance_beam


class _SharedState(SharedNode):
    def __init__(self, tree: TensorTree) -> None:
        self.tree = tree


class _IndirectState(NamedTuple):
    """The state of a pruned beam. Reordering it copies indices, and none of the models' state."""

    shared: _SharedState
    rows: Tensor  # (B * W,) the row of ``shared`` for each slot of the beam


def gather_active_rows(beam: Beam) -> tuple[Beam, RowLayout]:
    """Return ``beam`` with the tokens and states of only its N hypotheses with finite scores."""
    is_active = beam.scores > -math.inf
    width = int(is_active.sum(1).max())  # active hypotheses come first in their sentence
    layout = RowLayout(is_active[:, :width].flatten().nonzero()[:, 0], width)
    state, tokens = beam.state, beam.tokens[is_active.flatten()]
    if isinstance(state, _IndirectState):
        state = select_rows(state.shared.tree, state.rows[is_active.flatten()])
    return beam._replace(tokens=tokens, state=state, scores=beam.scores[:, :width]), layout


def extend_within_margin(
    beam: Beam,
    log_probs: Tensor,
    attention: Tensor | None,
    *,
    layout: RowLayout,
    margin: float,
    length: int,
    beam_size: int,
    eos: int,
    columns: VocabularySubset,
) -> tuple[Beam, StepRecord]:
    """The counterpart of :func:`.extend_beam` for the N rows of :func:`gather_active_rows`.

    ``length`` is that of the candidates. Dropped hypotheses get a score of ``-inf``.
    """
    batch_size = len(beam.scores)
    scores, parents, tokens = _find_candidates(
        log_probs, beam.scores, layout, beam.best_finished_mean * length, margin, 2 * beam_size
    )
    tokens = columns.to_token_ids(tokens)
    rows = layout.group_rows(torch.arange(len(log_probs), device=scores.device), batch_size)
    if attention is not None:
        attention = layout.group_rows(attention, batch_size).flatten(0, 1)
    beam = beam._replace(state=_IndirectState(_SharedState(beam.state), rows.flatten()))
    beam, record = advance_beam(beam, scores, parents, tokens, attention, eos)

    finished_mean = scores.masked_fill(tokens != eos, -math.inf)[:, :beam_size].amax(1) / length
    is_complete = (beam.finished_count >= beam_size) | (beam.scores[:, 0] == -math.inf)
    return beam._replace(
        scores=beam.scores.masked_fill(is_complete[:, None], -math.inf),
        finished_count=beam.finished_count.masked_fill(is_complete, beam_size),
        best_finished_mean=beam.best_finished_mean.maximum(finished_mean),
    ), record


def _find_candidates(
    log_probs: Tensor, scores: Tensor, layout: RowLayout, finished: Tensor, margin: float, k: int
) -> tuple[Tensor, ...]:
    """Like :func:`.find_best_candidates`, with ``-inf`` beyond ``margin`` of the best score.

    ``finished`` (B,) competes for the best score. Only blocks within the margin are read again.
    """
    assert layout.slots is not None
    slots, size = layout.slots.cpu().numpy(), log_probs.size(1)
    sentences, row_scores = slots // layout.width, scores.cpu().numpy().ravel()[slots, None]
    block_size = min(BLOCK_SIZE, size)
    maxima = log_probs.unfold(1, block_size, block_size).amax(2)
    if remainder := size % block_size:
        maxima = torch.cat([maxima, log_probs[:, -remainder:].amax(1, keepdim=True)], 1)
    block_totals = maxima.cpu().numpy() + row_scores
    best = finished.cpu().numpy().copy()
    np.fmax.at(best, sentences, block_totals.max(1))
    thresholds = np.maximum(best - margin, np.finfo(np.float32).min)
    rows, blocks, ranks = _rank_entries(block_totals, sentences, thresholds, k)
    last = rows[ranks == k - 1], blocks[ranks == k - 1]
    thresholds[sentences[last[0]]] = block_totals[last]  # k candidates are at least this good

    starts = np.minimum(blocks * block_size, size - block_size)
    indices = torch.as_tensor(np.stack([rows, starts]), device=log_probs.device)
    totals = log_probs.unfold(1, block_size, 1)[*indices].cpu().numpy() + row_scores[rows]
    totals[starts < blocks * block_size, : block_size - remainder] = -np.inf  # the previous block's
    entries, offsets, ranks = _rank_entries(totals, sentences[rows], thresholds, k)

    rows = rows[entries]
    best_totals = np.full((len(scores), k), -np.inf, totals.dtype)
    parents, tokens = np.zeros((2, len(scores), k), np.int64)
    cells = sentences[rows], ranks
    best_totals[cells] = totals[entries, offsets]
    parents[cells], tokens[cells] = slots[rows] % layout.width, starts[entries] + offsets
    return tuple(torch.as_tensor(x, device=scores.device) for x in (best_totals, parents, tokens))


def _rank_entries(
    values: np.ndarray, sentences: np.ndarray, thresholds: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row, column and rank of each sentence's ``k`` best ``values`` (R, X).

    ``sentences`` (R,) is sorted. A value below the ``thresholds`` entry of its sentence is skipped.
    """
    indices = np.flatnonzero(values >= thresholds[sentences, None])
    groups = sentences[indices // values.shape[1]]
    indices = indices[np.lexsort((-values.ravel()[indices], groups))]
    ranks = np.arange(len(groups)) - np.searchsorted(groups, groups)
    rows, columns = np.divmod(indices[ranks < k], values.shape[1])
    return rows, columns, ranks[ranks < k]
