"""Scoring of a vocabulary subset: a shortlist in decoding, or a sample in training."""

from __future__ import annotations

import torch
from torch import Tensor

from .matmul import WeightCache, get_cached_transform, linear


class VocabularySubset:
    """The C token ``ids`` that one batch scores. ``ids=None`` selects the whole vocabulary.

    An instance caches the selected rows of each output matrix, so discard it when the weights
    change. ``requires_normalization`` is True if no later softmax cancels an LM's log-normalizer.
    """

    def __init__(self, ids: Tensor | None, requires_normalization: bool = False) -> None:
        self.ids, self.requires_normalization = ids, requires_normalization
        self._cache = WeightCache(pack=True)

    def gather_columns(self, scores: Tensor) -> Tensor:
        """Gather the subset's columns of ``scores``: (..., V) -> (..., C)."""
        if self.ids is None:
            return scores
        return scores.gather(-1, self.ids.expand(*scores.shape[:-1], -1))

    def to_token_ids(self, column_indices: Tensor) -> Tensor:
        """Map ``column_indices`` within the subset to token ids."""
        return column_indices if self.ids is None else self.ids[column_indices]

    def to_columns(self, token_ids: Tensor) -> Tensor:
        """The inverse of :meth:`to_token_ids`, for sorted ``ids``."""
        if self.ids is None:
            return token_ids
        return torch.searchsorted(self.ids, token_ids.contiguous())

    def linear(self, x: Tensor, weight: Tensor, addend: Tensor | None = None) -> Tensor:
        """Compute the subset's columns of ``x @ weight.T + addend``; ``addend``: (V,) or (N, C)."""
        if self.ids is None:
            return linear(x, weight, addend)
        with self._cache.activate():
            if addend is not None and addend.dim() == 1:
                addend = self._select_rows(addend)
            return linear(x, self._select_rows(weight), addend)

    def remap(self, id_map: Tensor) -> VocabularySubset:
        """Return the same tokens as a subset of a vocabulary in which token i has ``id_map[i]``."""
        with self._cache.activate():
            return get_cached_transform(
                id_map, "remapped", lambda _: VocabularySubset(self.gather_columns(id_map))
            )

    def _select_rows(self, weight: Tensor) -> Tensor:
        return get_cached_transform(weight, "rows", lambda matrix: matrix.index_select(0, self.ids))  # type: ignore[arg-type]


FULL_VOCABULARY = VocabularySubset(None)
