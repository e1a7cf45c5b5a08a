"""The interface through which the beam search runs a model."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Protocol

from torch import Tensor

from ..nn.row_layout import RowLayout
from ..nn.tensor_tree import TensorTree
from ..nn.vocabulary_subset import VocabularySubset


class SearchModel(Protocol):
    """B sentences have N hypotheses, whose rows a ``layout`` assigns to them."""

    has_fixed_weights: bool  # False for a model that may still be training

    @property
    def is_graph_capturable(self) -> bool:
        """Whether a step keeps its shapes and never synchronizes with the GPU."""

    @property
    def cache_key(self) -> Hashable:
        """Changes with the active LMs, the precision or the weights' addresses."""

    def start_search(self, source: Tensor) -> tuple[TensorTree, TensorTree]:
        """(B, S) tokens -> the constant memory and the initial state, with B rows each."""

    def search_step(
        self,
        tokens: Tensor,
        state: TensorTree,
        memory: TensorTree,
        temperature: float,
        columns: VocabularySubset,
        layout: RowLayout,
    ) -> tuple[Tensor, Tensor | None, TensorTree]:
        """(N,) last tokens -> (N, C) next-token scores, (N, S) attention and the next state."""
