"""Multi-head attention for one decoding step, in which each of N hypotheses has one query.

A batched matmul of such small matrices reaches a tenth of a CPU's peak rate. So on a CPU, keys and
values are read by index with sparse kernels, which also spend nothing on other hypotheses' rows.
An instance holds the indices of one step, which all layers share.
"""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .kv_cache import KVCache
from .row_layout import RowLayout
from .tensor_tree import TensorTree

type DropoutFunction = Callable[[Tensor], Tensor]

with warnings.catch_warnings(action="ignore"):  # torch calls CSR a beta feature, at its first use
    torch.zeros(1, 1).to_sparse_csr()


class StepSelfAttention:
    """Attention to each hypothesis's entries of ``cache``, whose newest step is still unwritten."""

    def __init__(self, cache: KVCache) -> None:
        self.store, self.entries = cache.store, cache.entries
        layer, (row_count, length) = self.store.layers[0], self.entries.shape
        _, capacity, head_count, _ = layer.shape
        self.mask = layer.new_zeros(row_count, 1, length)
        self.mask.masked_fill_(~cache.visible[:, None], -math.inf)
        self.pattern = None  # of the (query, key) pairs, with the mask as its values
        if _uses_sparse_kernels(layer):
            self.indices = self.entries[:, None] * head_count + torch.arange(head_count)[:, None]
            self.pattern = torch.sparse_csr_tensor(
                torch.arange(0, self.indices.numel() + 1, length),
                self.indices.flatten(),
                self.mask.expand_as(self.indices).contiguous().flatten(),
                (row_count * head_count, capacity * head_count),
                check_invariants=False,
            )

    def attend(self, layer_index: int, qkv: Tensor, dropout: DropoutFunction) -> Tensor:
        """Store the keys and values of ``qkv`` (N, 3 * H), and return the (N, H) contexts."""
        qkv = qkv.view(len(qkv), 3, *self.store.layers[0].shape[2:]).transpose(0, 1)
        keys, values = self.store.write(layer_index, qkv[1:])
        queries, scale = qkv[0], qkv.size(3) ** -0.5  # (N, heads, head_dim)
        if self.pattern is None:
            keys, values = (x[self.entries].transpose(1, 2) for x in (keys, values))
            scores = queries[:, :, None] * scale @ keys.mT + self.mask[:, None]
            return (dropout(scores.softmax(-1)) @ values).flatten(1)
        pairs = queries.flatten(0, 1), keys.flatten(0, 1).T
        scores = torch.sparse.sampled_addmm(self.pattern, *pairs, alpha=scale).values()
        weights = dropout(scores.view_as(self.indices).softmax(-1))
        return _sum_weighted_rows(values, self.indices, weights).flatten(1)


class StepCrossAttention:
    """Attention to the source of each of ``row_count`` hypotheses.

    ``memory`` is each layer's keys (B, heads, head_dim, S) and values (B, heads, S, head_dim), and
    the additive (B, 1, 1, S) mask.
    """

    def __init__(self, memory: TensorTree, layout: RowLayout, row_count: int) -> None:
        (self.layers, self.mask), self.layout = memory, layout
        batch_size, head_count, head_dim, length = self.layers[0][0].shape
        self.is_sparse = _uses_sparse_kernels(self.layers[0][0])
        if self.is_sparse:
            sentences = layout.get_sentence_indices(row_count, batch_size)
            self.mask = self.mask[sentences, 0]
            self.key_indices, self.value_indices = (
                torch.arange(batch_size * head_count * size)
                .view(batch_size, head_count, size)
                .index_select(0, sentences)
                for size in (head_dim, length)
            )

    def attend(
        self, layer_index: int, queries: Tensor, dropout: DropoutFunction
    ) -> tuple[Tensor, Tensor]:
        """Map ``queries`` (N, H) to contexts (N, H) and attention weights (N, heads, S)."""
        (keys, values), layout = self.layers[layer_index], self.layout
        queries, scale = queries.view(-1, *keys.shape[1:3]), keys.size(2) ** -0.5
        if self.is_sparse:
            scores = _sum_weighted_rows(keys, self.key_indices, queries)
            weights = torch.add(self.mask, scores, alpha=scale).softmax(-1)
            context = _sum_weighted_rows(values, self.value_indices, dropout(weights))
            return context.flatten(1), weights
        scores = layout.group_rows(queries * scale, len(keys)).transpose(1, 2) @ keys
        weights = (scores + self.mask).softmax(-1)
        context = layout.ungroup_rows((dropout(weights) @ values).transpose(1, 2))
        return context.flatten(1), layout.ungroup_rows(weights.transpose(1, 2))


def _uses_sparse_kernels(like: Tensor) -> bool:
    return not like.is_cuda and like.dtype in (torch.float32, torch.float64)


def _sum_weighted_rows(table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Sum the rows (N, heads, K) ``indices`` of ``table`` (..., D) to (N, heads, D)."""
    bags, table = indices.flatten(0, 1), table.flatten(0, -2)
    sums = embedding_bag(bags, table, per_sample_weights=weights.flatten(0, 1), mode="sum")
    return sums.unflatten(0, indices.shape[:2])
