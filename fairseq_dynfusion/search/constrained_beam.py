"""One step of beam search under lexical constraints.

A hypothesis either generates a free token or enters the trie of its sentence's constraints, which
it leaves only at the end of a variant. It can finish only after all its constraints, and is forced
into them before the length limit.

A model that has never seen a term gives it a low probability everywhere, and prefers its own
translation. So attention decides where a constraint starts (as in Hasler et al., 2018), and the
constraint's further tokens cost nothing. These placement scores are part of a hypothesis's score.
"""

import math
from typing import NamedTuple

import torch
from fairseq.data import Dictionary
from torch import Tensor

from ..nn.tensor_tree import select_rows, tree_map
from ..nn.vocabulary_subset import VocabularySubset
from .beam import Beam, StepRecord, advance_beam, find_best_candidates
from .constraints import NO_TOKEN, ROOT, BatchConstraints, build_constraint_table
from .history import NBestTensors

VERBATIM_TOKENS = "verbatim_tokens"  # the key of a hypothesis's verbatim tokens, by position

# Placement scores, in nats.
MIN_START_SCORE = -6.0  # the floor of the log-probability of the default variant's first token
MIN_BRANCH_SCORE = -3.0  # the same for its later tokens, against those of other variants
ATTENTION_WEIGHT = 2.0  # of the log of the attention on the constraint's source positions
MIN_ATTENTION = 0.05
APPEND_PENALTY = 8.0  # for starting a constraint in place of </s>, rather than looping
# These rank the candidates of a step, and do not enter their scores.
PENDING_PENALTY = 3.0  # for each constraint that has not started
BANK_PENALTY = 1.0  # for each better candidate with as many pending constraints


class _Progress(NamedTuple):
    nodes: Tensor  # (B, W) the current trie node; the root after a free token
    pending_counts: Tensor  # (B, W, C) the repetitions that have not started
    is_suffix: Tensor  # (B, W, N) whether the hypothesis ends with the path to each node


class _Candidates(NamedTuple):
    """(B, M) extensions of the active hypotheses."""

    scores: Tensor
    parents: Tensor
    tokens: Tensor
    nodes: Tensor
    pending_count: Tensor


class ConstraintTracker:
    """Extends the beam of one batch, and tracks each hypothesis's progress through its trie.

    ``steps`` are those between the forced prefix and the forced ``</s>``.
    """

    def __init__(
        self,
        constraints: BatchConstraints,
        source: Tensor,
        vocabulary: Dictionary,
        columns: VocabularySubset,
        steps: range,
    ) -> None:
        self.vocabulary, self.columns, self.steps = vocabulary, columns, steps
        table, self.verbatim_tokens = build_constraint_table(
            constraints.sentences, source.size(1), len(vocabulary)
        )
        self.max_reserve = int((table.max_lengths * table.repetitions).sum(1).max())
        self.has_word_starts = bool(constraints.boundaries.joins_previous.any())
        self.table, self.boundaries = tree_map(
            lambda tensor: tensor.to(source.device), (table, constraints.boundaries)
        )
        self.progress = _Progress(
            torch.full_like(source[:, :1], ROOT),
            self.table.repetitions[:, None],
            torch.zeros_like(self.table.is_final[:, None]),
        )

    def select_sentences(self, sentences: Tensor) -> None:
        self.table, self.progress = select_rows((self.table, self.progress), sentences)

    def extend_beam(
        self, beam: Beam, log_probs: Tensor, attention: Tensor | None, beam_size: int, step: int
    ) -> tuple[Beam, StepRecord]:
        """The counterpart of :func:`.extend_beam`. It overwrites ``log_probs``."""
        table, progress, shape = self.table, self.progress, beam.scores.shape
        log_probs = log_probs.unflatten(0, shape)
        span_attention = None  # (B, W, C)
        if attention is not None:
            span_attention = attention.unflatten(0, shape) @ table.source_masks
        reserve = (progress.pending_counts * table.max_lengths[:, None]).sum(2)
        # The number of free tokens that still fit before the pending constraints.
        slack = (self.steps.stop - step - reserve).masked_fill(reserve == 0, self.steps.stop + 2)
        at_word_start = ~self.boundaries.joins_next[beam.tokens].view(shape)
        is_first = table.parents == ROOT
        is_next = (
            torch.where(  # (B, W, N): whether a node's token would complete its path
                is_first[:, None],
                (at_word_start | (slack == 0))[:, :, None],
                _gather_by_node(progress.is_suffix, table.parents),
            )
            & (table.tokens != NO_TOKEN)[:, None]
        )

        count = 2 * beam_size
        constrained = self._extend_in_trie(beam, log_probs, span_attention, is_next, step, count)
        self._mask_free_tokens(log_probs, is_next, slack, step)
        free = self._extend_freely(beam, log_probs, slack, count)
        best = _select_best(tree_map(lambda *x: torch.cat(x, 1), free, constrained), count)
        beam, record = advance_beam(beam, *best[:3], attention, self.vocabulary.eos())
        active = record.links[:, 2, :beam_size]
        self._update_progress(tree_map(lambda x: x.gather(1, active), best), is_next)
        return beam._replace(tokens=self._to_model_tokens(beam.tokens)), record

    def restore_verbatim_tokens(self, nbest: NBestTensors) -> None:
        """Replace the IDs beyond the vocabulary with ``<unk>``, and add ``VERBATIM_TOKENS``."""
        size = len(self.vocabulary)
        for hypothesis in (x for row in nbest for x in row) if self.verbatim_tokens else ():
            tokens = enumerate(hypothesis["tokens"].tolist())
            hypothesis[VERBATIM_TOKENS] = {
                position: self.verbatim_tokens[i - size] for position, i in tokens if i >= size
            }
            hypothesis["tokens"] = self._to_model_tokens(hypothesis["tokens"])

    def _extend_in_trie(
        self,
        beam: Beam,
        log_probs: Tensor,
        span_attention: Tensor | None,
        is_next: Tensor,
        step: int,
        count: int,
    ) -> _Candidates:
        """Return the ``count`` best candidates that start or continue a constraint."""
        table, (nodes, pending_counts, _) = self.table, self.progress
        token_scores = _gather_by_node(log_probs, self._get_node_columns())
        is_first, is_final = (table.parents == ROOT)[:, None], table.is_final.gather(1, nodes)

        floors = torch.where(is_first, MIN_START_SCORE, MIN_BRANCH_SCORE)
        # A finite floor for the other variants too, so that no mask can leave one unfinished.
        token_scores = token_scores.maximum(floors.masked_fill(~table.is_default[:, None], -1e3))

        start_scores = token_scores.clone()
        if span_attention is not None:
            log_attention = (span_attention + MIN_ATTENTION).log().clamp(max=0)
            start_scores += ATTENTION_WEIGHT * _gather_by_node(log_attention, table.constraints)
        append_scores = log_probs[:, :, self.vocabulary.eos(), None] - APPEND_PENALTY
        start_scores = start_scores.maximum(
            append_scores.where(table.is_default[:, None], -math.inf)
        )
        starts = is_next & is_first & (is_final | (nodes == ROOT))[:, :, None]
        starts &= _gather_by_node(pending_counts > 0, table.constraints) & (step in self.steps)
        if step > self.steps.start:
            starts &= ~table.is_initial_only[:, None]

        # The best branch is free, unless the variant could end here.
        is_child = (table.parents[:, None] == nodes[:, :, None]) & ~is_first
        scores = token_scores.masked_fill(~is_child, -math.inf)
        scores -= scores.amax(2).masked_fill(is_final | (nodes == ROOT), 0)[:, :, None].nan_to_num()

        scores = (torch.where(starts, start_scores, scores) + beam.scores[:, :, None]).flatten(1)
        pending_count = (pending_counts.sum(2, keepdim=True) - starts.long()).flatten(1)
        best = (scores - PENDING_PENALTY * pending_count).topk(min(count, scores.size(1))).indices
        parents, nodes = best // table.tokens.size(1), best % table.tokens.size(1)
        tokens = table.tokens.gather(1, nodes).clamp(min=0)
        return _Candidates(
            scores.gather(1, best), parents, tokens, nodes, pending_count.gather(1, best)
        )

    def _mask_free_tokens(
        self, log_probs: Tensor, is_next: Tensor, slack: Tensor, step: int
    ) -> None:
        """Forbid an early ``</s>``, a repeated constraint, and words that merge with one."""
        table, progress = self.table, self.progress
        if step in self.steps:  # <s> is dropped from the text, so it would hide a word boundary
            log_probs[:, :, self.vocabulary.bos()] = -math.inf
        is_pending = progress.pending_counts.any(2)
        log_probs[:, :, self.vocabulary.eos()].masked_fill_(is_pending, -math.inf)
        repeats = torch.where(is_next & table.is_final[:, None], -math.inf, 0.0).to(log_probs)
        log_probs.scatter_add_(2, self._get_node_columns()[:, None].expand_as(repeats), repeats)
        joins_next, joins_previous = map(self.columns.gather_columns, self.boundaries)
        if step + self.max_reserve + 1 >= self.steps.stop:
            log_probs.masked_fill_((slack == 1)[:, :, None] & joins_next, -math.inf)
        if self.has_word_starts:
            rows = table.is_final.gather(1, progress.nodes).nonzero(as_tuple=True)
            log_probs[rows] = log_probs[rows].masked_fill(joins_previous, -math.inf)

    def _extend_freely(
        self, beam: Beam, log_probs: Tensor, slack: Tensor, count: int
    ) -> _Candidates:
        """Return the ``count`` best candidates outside the trie."""
        nodes, pending_counts, _ = self.progress
        is_free = (self.table.is_final.gather(1, nodes) | (nodes == ROOT)) & (slack > 0)
        scores = beam.scores.masked_fill(~is_free, -math.inf)
        pending_count = pending_counts.sum(2)
        keys, parents, columns = find_best_candidates(
            log_probs.flatten(0, 1), scores - PENDING_PENALTY * pending_count, count
        )
        pending_count, tokens = pending_count.gather(1, parents), self.columns.to_token_ids(columns)
        scores = keys + PENDING_PENALTY * pending_count
        return _Candidates(scores, parents, tokens, torch.full_like(tokens, ROOT), pending_count)

    def _update_progress(self, active: _Candidates, is_next: Tensor) -> None:
        table, nodes = self.table, active.nodes
        rows = torch.arange(len(nodes), device=nodes.device)[:, None], active.parents
        starts = (table.parents.gather(1, nodes) == ROOT) & (nodes != ROOT)
        pending_counts = self.progress.pending_counts[rows].scatter_add(
            2, table.constraints.gather(1, nodes)[:, :, None], -starts.long()[:, :, None]
        )
        is_suffix = is_next[rows] & (active.tokens[:, :, None] == table.tokens[:, None])
        self.progress = _Progress(nodes, pending_counts, is_suffix)

    def _get_node_columns(self) -> Tensor:
        """(B, N) the column of each node's token in the log-probabilities."""
        return self.columns.to_columns(self._to_model_tokens(self.table.tokens.clamp(min=0)))

    def _to_model_tokens(self, tokens: Tensor) -> Tensor:
        return tokens.masked_fill(tokens >= len(self.vocabulary), self.vocabulary.unk())


def _gather_by_node(values: Tensor, indices: Tensor) -> Tensor:
    """(B, W, X) ``values`` at (B, N) ``indices`` -> (B, W, N)."""
    return values.gather(2, indices[:, None].expand(-1, values.size(1), -1))


def _select_best(candidates: _Candidates, count: int) -> _Candidates:
    """Rank ``candidates`` so that the beam has hypotheses at several levels of progress.

    This is a soft form of dynamic beam allocation (Post and Vilar, 2018), whose banks are the
    candidates with equally many pending constraints.
    """
    banks = candidates.pending_count
    keys = candidates.scores - PENDING_PENALTY * banks
    is_better = (banks[:, None] == banks[:, :, None]) & (keys[:, None] > keys[:, :, None])
    best = (keys - BANK_PENALTY * is_better.sum(2)).topk(count).indices
    return tree_map(lambda field: field.gather(1, best), candidates)
