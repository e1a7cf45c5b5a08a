"""Lexical constraints: token sequences that a translation must contain, and their tries."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

ROOT = 0  # the index of a trie's root
NO_TOKEN = -1  # the token of the root and of padding


class VerbatimToken(int):
    """A token outside the vocabulary: the ID of ``<unk>`` to a model, and ``text`` in the output.

    It equals only a verbatim token with the same text, so it is never mistaken for ``<unk>``.
    """

    text: str

    def __new__(cls, unk: int, text: str = "") -> Self:
        token = super().__new__(cls, unk)
        token.text = text
        return token

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VerbatimToken) and self.text == other.text

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.text)


class Constraint(NamedTuple):
    """A translation contains ``variants``, which are alternatives, ``repetitions`` times in all.

    The first variant is the default; another one is chosen only if the model predicts it.
    """

    variants: Sequence[Sequence[int]]
    source_positions: Sequence[int] = ()  # of the tokens that it translates, if they are known
    repetitions: int = 1
    initial_variants: Sequence[Sequence[int]] = ()  # allowed only at the start of a translation

    @property
    def max_length(self) -> int:
        return max(map(len, (*self.variants, *self.initial_variants)))


class WordBoundaries(NamedTuple):
    """(V,) masks of the tokens that form one word with the next or the previous token."""

    joins_next: Tensor
    joins_previous: Tensor


class BatchConstraints(NamedTuple):
    sentences: Sequence[Sequence[Constraint]]  # at least one constraint for each
    boundaries: WordBoundaries


class ConstraintTable(NamedTuple):
    """The C constraints of each of B sentences, and the N nodes of the trie of their variants."""

    tokens: Tensor  # (B, N) verbatim tokens have IDs beyond the vocabulary
    parents: Tensor  # (B, N)
    constraints: Tensor  # (B, N) the index of the constraint that a node belongs to
    is_final: Tensor  # (B, N) whether a variant ends at the node
    is_default: Tensor  # (B, N) whether the node is on the path of the first variant
    is_initial_only: Tensor  # (B, N)
    max_lengths: Tensor  # (B, C)
    repetitions: Tensor  # (B, C) 0 for padding
    source_masks: Tensor  # (B, S, C) 1 at the source positions of a constraint


def select_fitting_constraints(
    constraints: Sequence[Constraint], max_length: int
) -> list[Constraint]:
    """Keep as many of ``constraints``, in order, as a translation of ``max_length`` can hold."""
    selected = []
    for constraint in constraints:
        if repetitions := min(constraint.repetitions, max_length // constraint.max_length):
            selected.append(constraint._replace(repetitions=repetitions))
            max_length -= repetitions * constraint.max_length
    return selected


def build_constraint_table(
    sentences: Sequence[Sequence[Constraint]], source_length: int, vocabulary_size: int
) -> tuple[ConstraintTable, list[VerbatimToken]]:
    """Return the table, and the verbatim tokens in the order of their IDs."""
    verbatim_ids: dict[VerbatimToken, int] = {}
    tries = [_build_trie(constraints) for constraints in sentences]
    for node in (node for trie in tries for node in trie):
        if isinstance(token := node[0], VerbatimToken):
            node[0] = verbatim_ids.setdefault(token, vocabulary_size + len(verbatim_ids))
    nodes = pad_sequence(list(map(torch.tensor, tries)), batch_first=True, padding_value=NO_TOKEN)
    parents, indices, *flags = nodes[:, :, 1:].clamp(min=0).unbind(2)
    sizes = [torch.tensor([(x.max_length, x.repetitions) for x in row]) for row in sentences]
    max_lengths, repetitions = pad_sequence(sizes, batch_first=True).unbind(2)
    source_masks = torch.zeros(len(sentences), source_length, max_lengths.size(1))
    for row, constraints in enumerate(sentences):
        for index, constraint in enumerate(constraints):
            source_masks[row, list(constraint.source_positions), index] = 1
    fields = [nodes[:, :, 0], parents, indices, *(flag.bool() for flag in flags)]
    fields += [max_lengths, repetitions, source_masks]
    return ConstraintTable(*fields), list(verbatim_ids)


def _build_trie(constraints: Sequence[Constraint]) -> list[list[int]]:
    """Return the first six fields of :class:`ConstraintTable` for each node of one sentence."""
    nodes = [[NO_TOKEN, ROOT, 0, False, False, False]]
    for index, constraint in enumerate(constraints):
        children: dict[tuple[int, int], int] = {}
        for rank, variant in enumerate((*constraint.variants, *constraint.initial_variants)):
            node, flags = ROOT, (False, rank == 0, rank >= len(constraint.variants))
            for token in variant:
                if (node, token) not in children:
                    children[node, token] = len(nodes)
                    nodes.append([token, node, index, *flags])
                node = children[node, token]
            nodes[node][3] = True
    return nodes
