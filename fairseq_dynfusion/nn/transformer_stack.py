"""fairseq's Transformer layers, with explicit decoding state and no GPU synchronization.

The modules keep fairseq's parameter names and initialization, so that its checkpoints convert.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..errors import InputError
from .dropout import Dropout
from .kv_cache import KVCache
from .matmul import Linear, build_projection, get_cached_transform
from .multihead import (
    CrossAttention,
    SelfAttention,
    StepFunction,
    build_additive_mask,
    cudnn_attention_disabled,
)
from .precision import get_compute_dtype
from .row_layout import DENSE_LAYOUT, RowLayout
from .step_attention import StepCrossAttention, StepSelfAttention
from .tensor_tree import TensorTree

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda x: x,  # ``fc2`` applies it, after the dropout, with which it commutes
    "relu_squared": lambda x: x.relu().square(),
    "gelu": functional.gelu,
    "gelu_fast": functools.partial(functional.gelu, approximate="tanh"),
    "gelu_accurate": functools.partial(functional.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "linear": lambda x: x,
}


@dataclass(frozen=True)
class TransformerConfig:
    """Hyperparameters of a ``TransformerStack``. Checkpoints store these fields by name."""

    input_dim: int
    embed_dim: int
    output_dim: int
    ffn_embed_dim: int
    layers: int
    attention_heads: int
    activation_fn: str
    normalize_before: bool
    final_norm: bool
    layernorm_embedding: bool
    scale_embedding: bool
    positions: str  # "sinusoidal", "learned" or "none"
    max_positions: int
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0


class TransformerLayer(nn.Module):
    def __init__(self, config: TransformerConfig, source_dim: int | None) -> None:
        super().__init__()
        self.config = config
        embed_dim, ffn_dim = config.embed_dim, config.ffn_embed_dim
        attention_args = embed_dim, config.attention_heads, config.attention_dropout
        self.self_attn = SelfAttention(*attention_args)
        self.self_attn_layer_norm = nn.LayerNorm(embed_dim)
        if source_dim:
            self.encoder_attn = CrossAttention(*attention_args, source_dim)
            self.encoder_attn_layer_norm = nn.LayerNorm(embed_dim)
        self.fc1 = Linear(embed_dim, ffn_dim, bias=True)
        self.fc2 = Linear(ffn_dim, embed_dim, bias=True)
        self.final_layer_norm = nn.LayerNorm(embed_dim)
        self.dropout = Dropout(config.dropout, module_name="TransformerLayer")
        self.activation_dropout = Dropout(config.activation_dropout, "TransformerLayer")

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        attend_step: StepFunction | None,
        source: Any,
        need_weights: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output and the cross-attention weights. Only a decoder has a ``source``."""
        y = self.self_attn(self._apply_pre_norm(x, self.self_attn_layer_norm), mask, attend_step)
        x = self._add_residual(x, y, self.self_attn_layer_norm)

        weights = None
        if source:
            y = self._apply_pre_norm(x, self.encoder_attn_layer_norm)
            y, weights = self.encoder_attn(y, source, need_weights)
            x = self._add_residual(x, y, self.encoder_attn_layer_norm)

        y = self.fc1(self._apply_pre_norm(x, self.final_layer_norm))
        y = ACTIVATIONS[self.config.activation_fn](y)
        y = self.fc2(self.activation_dropout(y), relu=self.config.activation_fn == "relu")
        return self._add_residual(x, y, self.final_layer_norm), weights

    def _apply_pre_norm(self, x: Tensor, norm: nn.Module) -> Tensor:
        return norm(x) if self.config.normalize_before else x

    def _add_residual(self, x: Tensor, y: Tensor, norm: nn.Module) -> Tensor:
        x = x + self.dropout(y)
        return x if self.config.normalize_before else norm(x)


class TransformerStack(nn.Module):
    """The layers between the token embeddings and the output layer.

    ``padding_mask`` is True at padding. ``memory`` is the result of ``build_memory`` (for ``step``,
    of ``build_step_memory``), or () without a source. The state of ``step`` is a ``KVCache``.
    """

    def __init__(
        self, config: TransformerConfig, padding_idx: int, source_dim: int | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.first_position = padding_idx + 1  # as in fairseq
        embed_dim = config.embed_dim
        self.project_in_dim = _build_xavier_projection(config.input_dim, embed_dim)
        if config.positions == "learned":
            position_count = self.first_position + config.max_positions
            self.embed_positions = build_embedding(position_count, embed_dim, padding_idx)
        self.layernorm_embedding = _build_layer_norm(embed_dim, config.layernorm_embedding)
        self.dropout = Dropout(config.dropout, module_name="Transformer")
        self.layers = nn.ModuleList(
            TransformerLayer(config, source_dim) for _ in range(config.layers)
        )
        self.layer_norm = _build_layer_norm(embed_dim, config.final_norm)
        self.project_out_dim = _build_xavier_projection(embed_dim, config.output_dim)

    def encode(self, x: Tensor, padding_mask: Tensor) -> Tensor:
        """Encode the (B, S, in) embeddings ``x`` bidirectionally. Padding may be on either side."""
        positions = ((~padding_mask).cumsum(1) - 1).clamp(min=0)
        x = self._embed(x, positions, padding_mask, x.size(1))
        mask = build_additive_mask(padding_mask, self._get_dtype())
        return self._run_layers(x, mask, None, None)[0]

    def forward(
        self, x: Tensor, padding_mask: Tensor, memory: TensorTree = ()
    ) -> tuple[Tensor, Tensor | None]:
        """Return causal states for right-padded ``x`` (B, T, in), and attention unless training."""
        positions = torch.arange(x.size(1), device=x.device)
        x = self._embed(x, positions, padding_mask, x.size(1))
        return self._run_layers(
            x, None, None, (lambda i: (memory[0][i], memory[1])) if memory else None
        )

    def build_memory(self, states: Tensor, padding_mask: Tensor) -> TensorTree:
        kv = tuple(layer.encoder_attn.project_keys_and_values(states) for layer in self.layers)  # type: ignore
        return kv, build_additive_mask(padding_mask, self._get_dtype())

    def build_step_memory(self, states: Tensor, padding_mask: Tensor) -> TensorTree:
        kv, mask = self.build_memory(states, padding_mask)
        return tuple((keys.mT.contiguous(), values) for keys, values in kv), mask

    def start(self, batch_size: int) -> TensorTree:
        head_count, layer_count = self.config.attention_heads, len(self.layers)
        head_dim = self.config.embed_dim // head_count
        like = next(self.parameters()).new_empty(0, dtype=self._get_dtype())
        return KVCache.create_empty(batch_size, layer_count, head_count, head_dim, like)

    def step(
        self,
        x: Tensor,
        state: TensorTree,
        memory: TensorTree = (),
        layout: RowLayout = DENSE_LAYOUT,
        skip: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, TensorTree]:
        """Return the output states, attention and next state for the (N, in) embeddings ``x``.

        Rows where ``skip`` is True also get a cache entry, but later steps do not attend to it or
        count it as a position.
        """
        cache = KVCache(*state).append_step()
        positions = cache.visible.sum(1) - 1
        padding_mask = cache.visible.new_zeros(len(x)) if skip is None else skip
        x = self._embed(x, positions, padding_mask, cache.visible.size(1))
        source = StepCrossAttention(memory, layout, len(x)) if memory else None
        get_source = (lambda i: functools.partial(source.attend, i)) if source else None
        x, weights = self._run_layers(x, None, StepSelfAttention(cache), get_source)
        return x, weights, cache if skip is None else cache.mask_last_step(skip)

    def _get_dtype(self) -> torch.dtype:
        return get_compute_dtype(next(self.parameters()))

    def _embed(self, x: Tensor, positions: Tensor, padding_mask: Tensor, length: int) -> Tensor:
        config, dtype = self.config, x.dtype
        x = x * math.sqrt(config.embed_dim) if config.scale_embedding else x
        x = self.project_in_dim(x).to(dtype)  # residual sums stay in the dtype of the weights
        if config.positions == "learned":
            if length > config.max_positions:
                positions = _clamp_positions(config.max_positions, positions, padding_mask)
            x = x + self.embed_positions(positions + self.first_position)
        elif config.positions == "sinusoidal":
            x = x + self._get_sinusoidal_table(length)[positions].to(dtype)
        return self.dropout(self.layernorm_embedding(x))

    def _get_sinusoidal_table(self, length: int) -> Tensor:
        """Return the embeddings of at least ``length`` positions. Steps of a search share them."""
        start, count = self.first_position, 1 << length.bit_length()
        return get_cached_transform(
            next(self.parameters()),
            f"{count} positions",
            lambda weight: _compute_sinusoidal_embeddings(
                torch.arange(start, start + count, device=weight.device), self.config.embed_dim
            ),
        )

    def _run_layers(
        self,
        x: Tensor,
        mask: Tensor | None,
        step: StepSelfAttention | None,
        get_source: Callable[[int], Any] | None,
    ) -> tuple[Tensor, Tensor | None]:
        weights = None
        with cudnn_attention_disabled:
            for index, layer in enumerate(self.layers):
                need_weights = index == len(self.layers) - 1 and not self.training
                attend_step = step and functools.partial(step.attend, index)
                x, weights = layer(
                    x, mask, attend_step, get_source and get_source(index), need_weights
                )
        return self.project_out_dim(self.layer_norm(x)), weights


def build_embedding(vocabulary_size: int, embed_dim: int, padding_idx: int) -> nn.Embedding:
    weight = torch.empty(vocabulary_size, embed_dim).normal_(std=embed_dim**-0.5)
    weight[padding_idx] = 0
    return nn.Embedding.from_pretrained(weight, freeze=False, padding_idx=padding_idx)


def build_output_layer(embed_dim: int, vocabulary_size: int) -> nn.Linear:
    layer = Linear(embed_dim, vocabulary_size)
    nn.init.normal_(layer.weight, std=embed_dim**-0.5)
    return layer


def _build_xavier_projection(in_features: int, out_features: int) -> nn.Module:
    layer = build_projection(in_features, out_features)
    for weight in layer.parameters():
        nn.init.xavier_uniform_(weight)
    return layer


def _build_layer_norm(embed_dim: int, enabled: bool) -> nn.Module:
    return nn.LayerNorm(embed_dim) if enabled else nn.Identity()


def _compute_sinusoidal_embeddings(positions: Tensor, embed_dim: int) -> Tensor:
    """Compute sinusoidal embeddings on demand: no length limit, fp32 angles under ``--fp16``."""
    half_dim = embed_dim // 2
    frequency_indices = torch.arange(half_dim, device=positions.device, dtype=torch.float32)
    frequencies = (frequency_indices * -(math.log(10000) / max(half_dim - 1, 1))).exp()
    angles = positions[..., None] * frequencies
    return functional.pad(torch.cat([angles.sin(), angles.cos()], -1), (0, embed_dim % 2))


def _clamp_positions(max_positions: int, positions: Tensor, padding_mask: Tensor) -> Tensor:
    """Clamp ``positions`` to below ``max_positions``; raise ``InputError`` if a token exceeds it.

    The check is skipped during CUDA graph capture, where batches are already filtered by length.
    """
    is_capturing = positions.is_cuda and torch.cuda.is_current_stream_capturing()
    if not is_capturing and ((positions >= max_positions) & ~padding_mask).any():
        raise InputError(
            f"A sentence is longer than the {max_positions} positions that the learned positional "
            "embeddings of this model support. Split or remove such sentences."
        )
    return positions.clamp(max=max_positions - 1)
