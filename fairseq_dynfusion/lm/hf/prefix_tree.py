"""Scores token sequences as prefix trees, so that a causal LM reads each shared prefix once.

A row of a batch holds one tree in depth-first order. A node attends to its ancestors alone, and its
position is its depth. The subtree of node ``j`` is therefore the index range ``[j, ends[j])``.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...nn.precision import log_softmax

type TokenSequence = tuple[int, ...]  # the first token is only read, and the last only predicted

MAX_TREE_NODES = 128  # attention is quadratic in this, and each tree repeats the path to its root


class PrefixTree:
    """Holds ``sequences``, which must be added in sorted order."""

    def __init__(self) -> None:
        self.sequences: list[TokenSequence] = []
        self.paths: list[list[int]] = []  # for each sequence, the nodes that predict its tokens
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self.ends: list[int] = []

    def count_new_nodes(self, sequence: TokenSequence) -> int:
        previous = self.sequences[-1] if self.sequences else ()
        return len(sequence) - 1 - len(os.path.commonprefix([previous[:-1], sequence[:-1]]))

    def add_sequence(self, sequence: TokenSequence) -> None:
        depth = len(sequence) - 1 - self.count_new_nodes(sequence)
        path, first_new_node = self.paths[-1][:depth] if depth else [], len(self.tokens)
        self.tokens += sequence[depth:-1]
        self.depths += range(depth, len(sequence) - 1)
        self.ends += [0] * (len(self.tokens) - first_new_node)
        path += range(first_new_node, len(self.tokens))
        for node in path:
            self.ends[node] = len(self.tokens)
        self.sequences.append(sequence)
        self.paths.append(path)


def pack_trees(sequences: Iterable[TokenSequence], max_depth: int) -> list[PrefixTree]:
    """Pack ``sequences`` into trees. One of over ``max_depth`` inputs gets its own tree."""
    trees, chains = [PrefixTree()], []
    for sequence in sorted(sequences, key=lambda sequence: sequence[:-1]):
        if len(sequence) - 1 > max_depth:
            chains.append(PrefixTree())
            chains[-1].add_sequence(sequence)
            continue
        if len(trees[-1].tokens) + trees[-1].count_new_nodes(sequence) > MAX_TREE_NODES:
            trees.append(PrefixTree())
        trees[-1].add_sequence(sequence)
    return [tree for tree in (*trees, *chains) if tree.sequences]


def batch_trees(trees: Sequence[PrefixTree], max_nodes: int) -> Iterator[list[PrefixTree]]:
    """Group ``trees`` by size, with at most ``max_nodes`` nodes and padding, or else one tree.

    Trees of one sequence are batched separately, since they need no tree attention mask.
    """
    for is_chain in (False, True):
        remaining = [tree for tree in trees if (len(tree.sequences) == 1) == is_chain]
        remaining.sort(key=lambda tree: len(tree.tokens))
        while remaining:
            count = max(max_nodes // len(remaining[-1].tokens), 1)
            yield remaining[-count:]
            del remaining[-count:]


def score_trees(model: Any, trees: Sequence[PrefixTree]) -> Tensor:
    """Return the (N,) log-probabilities of the N sequences of ``trees``, in order."""
    logits = compute_tree_logits(model, trees)
    entries = [
        (row * logits.size(1) + node, token)
        for row, tree in enumerate(trees)
        for sequence, path in zip(tree.sequences, tree.paths)
        for node, token in zip(path, sequence[1:])
    ]
    nodes, tokens = torch.tensor(entries, device=logits.device).unbind(1)
    token_scores = log_softmax(logits.flatten(0, 1))[nodes, tokens].double()
    lengths = nodes.new_tensor([len(path) for tree in trees for path in tree.paths])
    totals = token_scores.cumsum(0)[lengths.cumsum(0) - 1]
    return totals.diff(prepend=totals.new_zeros(1))


def compute_tree_logits(model: Any, trees: Sequence[PrefixTree]) -> Tensor:
    """Return the (B, T, V) logits of transformers' ``model`` at the nodes of B ``trees``."""
    embedding, size = model.get_input_embeddings().weight, max(len(tree.tokens) for tree in trees)

    def pad_rows(rows: Iterable[list[int]]) -> Tensor:
        padded = [row + [0] * (size - len(row)) for row in rows]
        return torch.tensor(padded, device=embedding.device)

    tokens = pad_rows(tree.tokens for tree in trees)
    inputs = {"attention_mask": torch.ones_like(tokens)}
    if any(len(tree.sequences) > 1 for tree in trees):
        keys = torch.arange(size, device=tokens.device)
        queries, ends = keys[:, None], pad_rows(tree.ends for tree in trees)[:, None, None]
        is_visible = (keys == queries) | ((keys < queries) & (queries < ends))  # (B, 1, T, T)
        mask = embedding.new_full(is_visible.shape, torch.finfo(embedding.dtype).min)
        inputs["attention_mask"] = mask.masked_fill_(is_visible, 0)
        inputs["position_ids"] = pad_rows(tree.depths for tree in trees)
    return model(input_ids=tokens, use_cache=False, **inputs).logits
