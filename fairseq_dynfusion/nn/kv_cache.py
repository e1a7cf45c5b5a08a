"""A KV cache shared by all hypotheses, so that reordering a beam copies no keys or values.

Each step appends one entry per hypothesis to a store, and a hypothesis holds the indices of its
ancestors' entries. When the store is full, the entries that no hypothesis holds are dropped.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .tensor_tree import SharedNode

MIN_SPARE_STEPS = 16


class KVStore(SharedNode):
    """Holds one (2, capacity, heads, head_dim) tensor of keys and values per layer.

    Each entry is written once, so every earlier ``KVCache`` on this store stays valid.
    """

    def __init__(self, layers: list[Tensor], length: int) -> None:
        self.layers, self.length, self.capacity = layers, length, layers[0].size(1)

    def write(self, layer_index: int, kv: Tensor) -> Tensor:
        """Write ``kv`` (2, N, heads, head_dim) to the newest entries, and return the layer."""
        layer = self.layers[layer_index]
        layer[:, self.length - kv.size(1) : self.length] = kv
        return layer


class KVCache(NamedTuple):
    """The attention state of N hypotheses after T steps. Its rows can be selected in any order."""

    store: KVStore
    entries: Tensor  # (N, T) increasing indices into the store
    visible: Tensor  # (N, T), False at the steps that a hypothesis skipped

    @staticmethod
    def create_empty(
        row_count: int, layer_count: int, head_count: int, head_dim: int, like: Tensor
    ) -> KVCache:
        store = KVStore([like.new_empty(2, 0, head_count, head_dim)] * layer_count, 0)
        entries = like.new_empty(row_count, 0, dtype=torch.long)
        return KVCache(store, entries, entries.bool())

    def append_step(self) -> KVCache:
        """Return a cache with one new entry per hypothesis, to be filled by ``KVStore.write``."""
        has_capacity = self.store.length + len(self.entries) <= self.store.capacity
        store, entries, visible = self if has_capacity else self._compact()
        new_entries = torch.arange(store.length, store.length + len(entries), device=entries.device)
        store.length += len(entries)
        entries = torch.cat([entries, new_entries[:, None]], 1)
        return KVCache(store, entries, pad(visible, (0, 1), value=True))

    def mask_last_step(self, row_mask: Tensor) -> KVCache:
        """Hide the newest entry from later steps in the rows where ``row_mask`` (N,) is True."""
        return self._replace(visible=torch.cat([self.visible[:, :-1], ~row_mask[:, None]], 1))

    def _compact(self) -> KVCache:
        """Copy the entries in use to a new store."""
        used, entries = self.entries.unique(return_inverse=True)
        capacity = len(used) + max(MIN_SPARE_STEPS * len(entries), len(used) // 2)
        layers = [old.new_empty(2, capacity, *old.shape[2:]) for old in self.store.layers]
        for old, new in zip(self.store.layers, layers):
            for kv_index in (0, 1):
                torch.index_select(old[kv_index], 0, used, out=new[kv_index, : len(used)])
        return KVCache(KVStore(layers, len(used)), entries, self.visible)
