"""The assignment of a search step's rows to their sentences."""

import torch
from torch import Tensor

from .tensor_tree import SharedNode


class RowLayout(SharedNode):
    """Maps N rows to a grid of B sentences by ``width`` slots, in which attention is batched.

    ``slots`` (N,) has the flat grid index of each row. If it is None, the rows fill the grid.
    """

    def __init__(self, slots: Tensor | None = None, width: int = -1) -> None:
        self.slots, self.width = slots, width

    def get_sentence_indices(self, row_count: int, batch_size: int) -> Tensor:
        """Return the (N,) sentence index of each row, on the CPU."""
        if self.slots is None:
            return torch.arange(row_count) // (row_count // batch_size)
        return self.slots // self.width

    def group_rows(self, rows: Tensor, batch_size: int) -> Tensor:
        """(N, ...) -> (``batch_size``, W, ...), with zeros in the empty slots."""
        if self.slots is not None:
            grid = rows.new_zeros(batch_size * self.width, *rows.shape[1:])
            rows = grid.index_copy_(0, self.slots, rows)
        return rows.unflatten(0, (batch_size, -1))

    def ungroup_rows(self, grid: Tensor) -> Tensor:
        """(B, W, ...) -> (N, ...)."""
        rows = grid.flatten(0, 1)
        return rows if self.slots is None else rows.index_select(0, self.slots)


DENSE_LAYOUT = RowLayout()
