"""Nested tuples of tensors whose first dimension indexes sentences, tokens or hypotheses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

TensorTree = tuple[Any, ...]


class SharedNode:
    """Base class of tree nodes that all rows share. The tree functions pass them through."""


def tree_map(function: Callable[..., Tensor], tree: Any, *other_trees: Any) -> Any:
    """Apply ``function`` to each tensor of ``tree`` and its counterparts in ``other_trees``."""
    if isinstance(tree, Tensor):
        return function(tree, *other_trees)
    if tree is None or isinstance(tree, SharedNode):
        return tree
    children = [tree_map(function, *nodes) for nodes in zip(tree, *other_trees)]
    return tree._make(children) if hasattr(tree, "_make") else tuple(children)


def flatten_tree(tree: Any) -> list[Tensor]:
    """Return the tensors of ``tree`` in the order in which ``tree_map`` visits them."""
    if isinstance(tree, Tensor):
        return [tree]
    children = () if tree is None or isinstance(tree, SharedNode) else tree
    return [tensor for child in children for tensor in flatten_tree(child)]


def select_rows(tree: Any, indices: Tensor) -> Any:
    """Select the rows of ``tree`` at ``indices``, which may repeat."""
    return tree_map(lambda tensor: tensor.index_select(0, indices), tree)


def merge_rows(mask: Tensor, if_true: Any, if_false: Any) -> Any:
    """Take the rows of ``if_true`` where ``mask`` (N,) is True, and otherwise of ``if_false``."""
    return tree_map(
        lambda a, b: torch.where(mask.view(-1, *[1] * (a.dim() - 1)), a, b), if_true, if_false
    )
