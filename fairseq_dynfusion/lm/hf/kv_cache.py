"""transformers' key/value cache as a tensor tree, for rows of different lengths.

A layer's keys and values are (N, heads, cache_length, head_dim). Rows are left-padded, which every
causal model supports.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from ...nn.tensor_tree import TensorTree, tree_map


def extend_cache(
    base_model: Any, ids: Tensor, lengths: Tensor, layers: TensorTree, max_positions: int
) -> tuple[Tensor, TensorTree]:
    """Run ``base_model`` on (N, K) ``ids``, after ``lengths`` (N,) tokens cached in ``layers``.

    Returns (N, K, F) features and the cache with K more columns.
    """
    from transformers import DynamicCache

    cache = DynamicCache()
    for layer_index, (keys, values) in enumerate(layers):
        cache.update(keys, values, layer_index)
    cache_length = layers[0][0].size(2) if layers else 0
    positions = lengths[:, None] + torch.arange(-cache_length, ids.size(1), device=ids.device)
    parameter_names = _get_parameter_names(base_model.__class__)
    cache_name = "cache" if "cache" in parameter_names else "past_key_values"  # renamed in 5.x
    options = {"attention_mask": (positions >= 0).long(), cache_name: cache}
    if "position_ids" in parameter_names:  # only padding can exceed max_positions
        options["position_ids"] = positions[:, cache_length:].clamp(max=max_positions - 1)
    output = base_model(ids, use_cache=True, **options)
    return output.last_hidden_state, tuple((kv[0], kv[1]) for kv in output[cache_name])


@functools.cache
def _get_parameter_names(model_class: Any) -> frozenset[str]:
    return frozenset(inspect.signature(model_class.forward).parameters)


def truncate_cache(layers: TensorTree, drop_counts: Tensor, lengths: Tensor) -> TensorTree:
    """Remove the last ``drop_counts`` (N,) entries of each row; ``lengths`` (N,) entries remain."""
    if not drop_counts.any():
        return layers
    cache_length, max_length = layers[0][0].size(2), int(lengths.max())
    columns = torch.arange(cache_length - max_length, cache_length, device=lengths.device)
    columns = (columns - drop_counts[:, None]).clamp_(min=0)[:, None, :, None]
    return tree_map(lambda kv: kv.gather(2, columns.expand(-1, kv.size(1), -1, kv.size(3))), layers)
