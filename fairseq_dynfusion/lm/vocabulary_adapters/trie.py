"""A prefix trie over an LM's words, whose edges are target subwords."""

import os

import numpy as np
import torch
from torch import Tensor, nn

from ...nn.precision import get_accumulation_dtype

ROOT = 0  # the empty prefix
UNKNOWN_PREFIX = 1  # any prefix that matches no word


class WordTrie(nn.Module):
    """A trie built from ``words`` and ``subwords``, which map strings with boundary markers to ids.

    A word that is itself a subword is *unsplit*: neither BPE nor SentencePiece segments it. All
    others are *split* words. In sorted order, the split words with a given prefix form a contiguous
    range, whose probability is the difference of two cumulative sums.
    """

    word_ids: Tensor  # (nodes,) id of the word that equals the prefix, or unk
    is_unsplit: Tensor  # (nodes,) True where that word is unsplit
    ranges: Tensor  # (2, nodes) begin and end of the range of split words with the prefix
    edge_offsets: Tensor  # (nodes + 1,)
    keys: Tensor  # (edges + 1,) parent * V + subword, ascending
    edge_children: Tensor  # (edges + 1,) child nodes
    split_word_ids: Tensor  # unk (the base of the cumulative sum), then the sorted split words
    unsplit_word_ids: Tensor  # (V,) id of the word that equals each subword, or unk
    initial_ranges: Tensor  # (2, V) range of the split words that start with each subword
    is_subword_used: Tensor  # (V,) True for a subword that occurs in some word

    def __init__(
        self, words: dict[str, int], subwords: dict[str, int], vocabulary_size: int, unk: int
    ) -> None:
        super().__init__()
        self.vocabulary_size, self.unk = vocabulary_size, unk
        word_ids, ranges, edges, split_word_ids = _build_trie_arrays(words, subwords, unk)
        parents, labels, children = edges[:, np.argsort(edges[0] * vocabulary_size + edges[1])]
        edge_offsets = np.searchsorted(parents, np.arange(len(word_ids) + 1))
        self.max_edge_count = int(np.diff(edge_offsets)[UNKNOWN_PREFIX:].max())
        initial_nodes = np.full(vocabulary_size, UNKNOWN_PREFIX)
        initial_nodes[labels[parents == ROOT]] = children[parents == ROOT]
        tables = {
            "word_ids": word_ids,
            "is_unsplit": ~np.isin(word_ids, split_word_ids),
            "ranges": ranges,
            "edge_offsets": edge_offsets,
            # The last key is a sentinel that is greater than every query.
            "keys": np.append(parents * vocabulary_size + labels, len(word_ids) * vocabulary_size),
            "edge_children": np.append(children, UNKNOWN_PREFIX),
            "split_word_ids": split_word_ids,
            "unsplit_word_ids": word_ids[initial_nodes],
            "initial_ranges": ranges[:, initial_nodes],
            "is_subword_used": np.bincount(labels, minlength=vocabulary_size) > 0,
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.from_numpy(table).contiguous(), persistent=False)

    def get_children(self, nodes: Tensor, subwords: Tensor) -> Tensor:
        """Return the children of (N,) ``nodes`` along the edges labeled ``subwords``."""
        keys = nodes * self.vocabulary_size + subwords
        edges = torch.searchsorted(self.keys, keys)
        return self.edge_children[edges].masked_fill_(self.keys[edges] != keys, UNKNOWN_PREFIX)

    def compute_word_probs(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return word probabilities for ``logits`` and their cumulative sums over split words."""
        probs = logits.softmax(1, dtype=get_accumulation_dtype(logits))
        # In fp32, a rare word's probability would be lost to rounding in the cumulative sum.
        return probs, _gather_columns(probs, self.split_word_ids).cumsum(1, dtype=torch.float64)

    def compute_initial_mass(self, probs: Tensor, cdf: Tensor) -> Tensor:
        """Return the (N, V) probability of the words that start with each subword."""
        begin, end = self.initial_ranges
        mass = _gather_columns(cdf, end).sub_(_gather_columns(cdf, begin))
        mass = mass.to(probs.dtype).clamp_(min=0)
        is_word = (self.unsplit_word_ids != self.unk).to(probs.dtype)
        return mass.addcmul_(_gather_columns(probs, self.unsplit_word_ids), is_word)

    def compute_prefix_mass(self, probs: Tensor, cdf: Tensor, nodes: Tensor) -> Tensor:
        """Return the (N, 1) probability of the words that start with the prefixes at ``nodes``."""
        nodes = nodes[:, None]
        unsplit_mass = probs.gather(1, self.word_ids[nodes]) * self.is_unsplit[nodes]
        return self._compute_split_mass(cdf, nodes, probs.dtype).add_(unsplit_mass)

    def add_continuation_mass(self, total: Tensor, cdf: Tensor, nodes: Tensor) -> Tensor:
        """Add to ``total`` (N, V) the probability of the words that continue with each subword."""
        ranks = torch.arange(self.max_edge_count, device=nodes.device)
        edges = self.edge_offsets[nodes, None] + ranks
        is_padding = (edges >= self.edge_offsets[nodes + 1, None]) | (nodes == ROOT)[:, None]
        edges.masked_fill_(is_padding, len(self.keys) - 1)  # the sentinel has an empty range
        mass = self._compute_split_mass(cdf, self.edge_children[edges], total.dtype)
        # Padding edges add 0 to distinct columns, because a GPU serializes colliding additions.
        columns = torch.where(is_padding, ranks, self.keys[edges] % self.vocabulary_size)
        return total.scatter_add_(1, columns, mass)

    def _compute_split_mass(self, cdf: Tensor, nodes: Tensor, dtype: torch.dtype) -> Tensor:
        begin, end = self.ranges[:, nodes]
        return cdf.gather(1, end).sub_(cdf.gather(1, begin)).to(dtype).clamp_(min=0)


def _gather_columns(matrix: Tensor, indices: Tensor) -> Tensor:
    return matrix.gather(1, indices.expand(len(matrix), -1))


def _build_trie_arrays(
    words: dict[str, int], subwords: dict[str, int], unk: int
) -> tuple[np.ndarray, ...]:
    """Return each node's word id and range, the (parent, subword, child) edges, and split words."""
    max_subword_length = max(map(len, subwords), default=0)
    word_ids, begin, end, split_word_ids = [unk, unk], [0, 0], [0, 0], [unk]
    edges: list[int] = []
    path, previous = [ROOT], ""
    for word in sorted(words):
        del path[len(os.path.commonprefix([previous, word])) + 1 :]
        for length in range(len(path), len(word) + 1):
            node = len(word_ids)
            for start in range(max(length - max_subword_length, 0), length):
                subword = subwords.get(word[start:length])
                if subword is not None:
                    edges += path[start], subword, node
            path.append(node)
            word_ids.append(unk)
            begin.append(len(split_word_ids) - 1)
            end.append(len(split_word_ids) - 1)
        word_ids[path[-1]] = words[word]
        if word not in subwords:
            for node in path:
                end[node] = len(split_word_ids)
            split_word_ids.append(words[word])
        previous = word
    table = np.array(edges, dtype=np.int64).reshape(-1, 3).T
    return np.array(word_ids), np.array([begin, end]), table, np.array(split_word_ids)
