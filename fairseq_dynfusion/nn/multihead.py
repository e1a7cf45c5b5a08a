"""Multi-head attention on torch's fused kernels."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fairseq.modules import FairseqDropout
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from .matmul import Linear

MAX_UNFUSED_QUERY_COUNT = 64  # see _compute_unfused_attention

KeysAndValues = Sequence[Tensor]
StepFunction = Callable[..., Any]  # ``attend`` of nn/step_attention.py, bound to a layer


class Attention(nn.Module):
    """Queries are (B, heads, T, head_dim); ``kv`` is a pair of keys and values in that layout."""

    def __init__(self, embed_dim: int, head_count: int, dropout: float) -> None:
        super().__init__()
        self.embed_dim, self.head_count = embed_dim, head_count
        self.out_proj = Linear(embed_dim, embed_dim, bias=True)
        self.dropout = FairseqDropout(dropout, module_name="MultiheadAttention")
        nn.init.xavier_uniform_(self.out_proj.weight)
        nn.init.zeros_(self.out_proj.bias)

    def attend(
        self, queries: Tensor, kv: KeysAndValues, mask: Tensor | None, is_causal: bool = False
    ) -> Tensor:
        """Return the (B, T, H) attention output. ``mask`` comes from ``build_additive_mask``."""
        use_dropout = self.training or self.dropout.apply_during_inference
        use_unfused = queries.device.type == "cpu" and (
            queries.requires_grad or queries.size(2) <= MAX_UNFUSED_QUERY_COUNT
        )
        attention = _compute_unfused_attention if use_unfused else scaled_dot_product_attention
        dropout = self.dropout.p if use_dropout else 0.0
        context = attention(queries, kv[0], kv[1], mask, dropout, is_causal)
        return self.out_proj(context.transpose(1, 2).flatten(2))

    def compute_weights(self, queries: Tensor, kv: KeysAndValues, mask: Tensor) -> Tensor:
        """Return the (B, T, S) attention weights of ``attend``, averaged over heads."""
        scores = torch.add(mask, queries @ kv[0].mT, alpha=queries.size(-1) ** -0.5)
        return scores.softmax(-1).mean(1)

    def split_heads(self, x: Tensor, batch_size: int) -> Tensor:
        """Split n joined projections: (..., n * H) -> (n, ``batch_size``, heads, T, head_dim)."""
        head_dim = self.embed_dim // self.head_count
        x = x.view(batch_size, -1, x.size(-1) // self.embed_dim, self.head_count, head_dim)
        return x.permute(2, 0, 3, 1, 4)


class SelfAttention(Attention):
    def __init__(self, embed_dim: int, head_count: int, dropout: float) -> None:
        super().__init__(embed_dim, head_count, dropout)
        self.qkv_proj = Linear(embed_dim, 3 * embed_dim, bias=True)
        _initialize_projections(self.qkv_proj, embed_dim, gain=0.5**0.5)

    def forward(self, x: Tensor, mask: Tensor | None, attend_step: StepFunction | None) -> Tensor:
        """Attend within ``x`` (B, T, H), causally if ``mask`` is None, or take a step on (N, H)."""
        if attend_step:
            return self.out_proj(attend_step(self.qkv_proj(x), self.dropout))
        queries, *kv = self.split_heads(self.qkv_proj(x), len(x))
        return self.attend(queries, kv, mask, mask is None)


class CrossAttention(Attention):
    def __init__(self, embed_dim: int, head_count: int, dropout: float, source_dim: int) -> None:
        super().__init__(embed_dim, head_count, dropout)
        self.q_proj = Linear(embed_dim, embed_dim, bias=True)
        self.kv_proj = Linear(source_dim, 2 * embed_dim, bias=True)
        gain = 0.5**0.5 if source_dim == embed_dim else 1.0
        for layer in (self.q_proj, self.kv_proj):
            _initialize_projections(layer, embed_dim, gain)

    def project_keys_and_values(self, source: Tensor) -> KeysAndValues:
        """Project the (B, S, H) ``source`` states to ``kv``, once per sentence."""
        return self.split_heads(self.kv_proj(source), len(source)).contiguous().unbind()

    def forward(
        self, x: Tensor, source: tuple[KeysAndValues, Tensor] | StepFunction, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Attend from ``x`` (N, T, H) to ``source``, (kv, mask), or take a step on (N, H).

        Each of B rows of ``kv`` serves N / B consecutive rows.
        """
        if callable(source):
            context, weights = source(self.q_proj(x), self.dropout)
            return self.out_proj(context), weights.mean(1) if need_weights else None
        kv, mask = source
        (queries,) = self.split_heads(self.q_proj(x), len(mask))
        weights = (
            self.compute_weights(queries, kv, mask).view(*x.shape[:2], -1) if need_weights else None
        )
        return self.attend(queries, kv, mask).view_as(x), weights


def build_additive_mask(is_masked: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert ``is_masked`` (B, S), True at masked keys, to an additive (B, 1, 1, S) mask.

    A fully masked row is left unmasked, because its softmax would be NaN.
    """
    is_masked = is_masked & ~is_masked.all(1, keepdim=True)
    mask = torch.zeros_like(is_masked, dtype=dtype).masked_fill_(is_masked, -math.inf)
    return mask[:, None, None]


class _CudnnAttentionDisabler:
    """Context manager that disables cuDNN attention, which builds a new plan for every length.

    torch's flag is process-wide, so it is restored only when the last thread leaves the context.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._was_enabled = False

    def __enter__(self) -> None:
        with self._lock:
            if self._entry_count == 0:
                self._was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                torch.backends.cuda.enable_cudnn_sdp(self._was_enabled)


cudnn_attention_disabled = _CudnnAttentionDisabler()


def _compute_unfused_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
) -> Tensor:
    """Compute ``scaled_dot_product_attention`` by matmul, which is faster on CPU for short inputs.

    On one AVX-512 core, training on 15 tokens is 1.8 times as fast in fp32 and 10 times in bf16.
    """
    if is_causal:
        mask = queries.new_full((queries.size(2), keys.size(2)), -math.inf).triu_(1)
    scores = (queries @ keys.mT).mul_(queries.size(-1) ** -0.5)
    weights = (scores if mask is None else scores.add_(mask)).softmax(-1)
    return nn.functional.dropout(weights, dropout) @ values


def _initialize_projections(layer: nn.Linear, embed_dim: int, gain: float) -> None:
    """Initialize each projection joined in ``layer`` as fairseq initializes it separately."""
    for matrix in layer.weight.detach().split(embed_dim):
        nn.init.xavier_uniform_(matrix, gain)
