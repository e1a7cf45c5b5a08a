"""Matrix multiplication in the model's precision, dispatched to the fastest CPU library.

Speedups in CPU time on one AVX-512 core of an AMD EPYC, for an LSTM with hidden size 512 and a
vocabulary of 8,000 tokens:

- oneDNN instead of MKL: 1.4 times for an update, and 1.8 to 2.1 times for a search step;
- packed weights: a further 1.6 times for a search step of 5 rows (1.07 for 160 rows).
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from .allocator import configure_malloc
from .int8 import Int8Matmul, call_with_padded_rows
from .precision import get_compute_dtype, is_int8_active

HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")
PREFER_ONEDNN = HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"
SMALL_MATRIX = 2**16  # below this many entries, oneDNN's setup cost exceeds its gain
MIN_PACKED_ENTRIES = 2**14 if PREFER_ONEDNN else 2**19  # on AVX2, MKL is as fast below this


class WeightCache:
    """Caches transforms of weights. It is valid only while those weights are unchanged.

    With ``pack=True``, CPU matrices are packed for repeated matmuls with few rows, as in beam
    search. Activation applies to the current thread only.
    """

    def __init__(self, pack: bool = False) -> None:
        self.pack = pack
        self.entries: dict[tuple[int, str, bool], tuple[Tensor, Any]] = {}

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        configure_malloc()  # training, scoring and search all activate a cache
        token = _active_cache.set(self)
        try:
            yield
        finally:
            _active_cache.reset(token)


_active_cache: ContextVar[WeightCache | None] = ContextVar("weight_cache", default=None)


def get_cached_transform[Value](
    weight: Tensor, name: str, transform: Callable[[Tensor], Value]
) -> Value:
    """Return ``transform(weight)``, cached under ``name`` in the active ``WeightCache``, if any."""
    cache = _active_cache.get()
    if cache is None:
        return transform(weight)
    key = (id(weight), name, torch.is_grad_enabled())
    if key not in cache.entries:
        # The reference to ``weight`` prevents reuse of its id.
        cache.entries[key] = (weight, transform(weight))
    return cache.entries[key][1]


class PackedMatmul:
    """Computes ``x @ matrix.mT``. The (batched) ``matrix`` is cast, packed or quantized once."""

    def __init__(self, matrix: Tensor) -> None:
        dtype, self.quantized = get_compute_dtype(matrix), None
        if matrix.dim() == 2 and is_int8_active() and _is_onednn_eligible(matrix):
            self.quantized = get_cached_transform(matrix, "int8", Int8Matmul)
        elif matrix.dim() == 2 and _should_pack(matrix, dtype):
            matrix = get_cached_transform(
                matrix, f"packed {dtype}", lambda weight: _pack_matrix(weight.detach().to(dtype))
            )
        elif matrix.dim() == 2 and matrix.dtype != dtype:
            matrix = get_cached_transform(matrix, str(dtype), lambda weight: weight.to(dtype))
        self.matrix = matrix if matrix.dtype == dtype else matrix.to(dtype)

    def __call__(self, x: Tensor, addend: Tensor | None = None, relu: bool = False) -> Tensor:
        """Multiply (N, in) -> (N, out) or (B, N, in) -> (B, N, out), and add ``addend``.

        With ``relu``, it multiplies ``relu(x)``, at no extra cost in int8, and may overwrite ``x``.
        """
        if self.quantized is not None:
            return self.quantized(x, addend, relu).to(self.matrix.dtype)
        matrix = self.matrix
        x = (nn.functional.relu(x, inplace=not x.requires_grad) if relu else x).to(matrix.dtype)
        addend = None if addend is None else addend.to(x.dtype)
        if matrix.dim() > 2:
            return x.bmm(matrix.mT) if addend is None else torch.baddbmm(addend, x, matrix.mT)
        prefers_onednn = PREFER_ONEDNN and _is_onednn_eligible(matrix) and x.dtype == torch.float
        if matrix.is_mkldnn:  # packed for a search, in which the row count varies
            bias = addend if addend is not None and addend.dim() == 1 else None
            y = call_with_padded_rows(lambda rows: _multiply_with_onednn(rows, matrix, bias), x)
            return y if addend is None or addend is bias else y.add_(addend)
        if prefers_onednn:
            multiply = _OneDNNLinear.apply if torch.is_grad_enabled() else _multiply_with_onednn
            return multiply(x, matrix, addend)
        return torch.mm(x, matrix.T) if addend is None else torch.addmm(addend, x, matrix.T)


def linear(x: Tensor, weight: Tensor, addend: Tensor | None = None, relu: bool = False) -> Tensor:
    """Compute ``x @ weight.T + addend``. ``addend`` is a bias or, for 2-D ``x``, (N, out)."""
    if x.dim() == 2:
        return PackedMatmul(weight)(x, addend, relu)
    return PackedMatmul(weight)(x.flatten(0, -2), addend, relu).unflatten(0, x.shape[:-1])


class Linear(nn.Linear):
    """``nn.Linear`` implemented with ``linear``. As in the thesis, it has no bias by default."""

    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__(in_features, out_features, bias)

    def forward(self, input: Tensor, relu: bool = False) -> Tensor:
        return linear(input, self.weight, self.bias, relu)


def build_projection(in_features: int, out_features: int, bias: bool = False) -> nn.Module:
    """Return a ``Linear`` layer, or ``nn.Identity`` if ``in_features`` equals ``out_features``."""
    return nn.Identity() if in_features == out_features else Linear(in_features, out_features, bias)


def _multiply_with_onednn(x: Tensor, matrix: Tensor, addend: Tensor | None = None) -> Tensor:
    if addend is None or addend.dim() == 1:
        return torch.ops.mkldnn._linear_pointwise(x, matrix, addend, "none", [], "")
    return _multiply_with_onednn(x, matrix).add_(addend)


class _OneDNNLinear(torch.autograd.Function):
    """Adds a backward pass to ``_multiply_with_onednn``, for which torch has none."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, addend: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, matrix)
        return _multiply_with_onednn(x, matrix, addend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, matrix = ctx.saved_tensors
        needs_x_grad, needs_matrix_grad, needs_addend_grad = ctx.needs_input_grad
        return (
            _multiply_with_onednn(grad, matrix.T) if needs_x_grad else None,
            _compute_matrix_gradient(x, grad) if needs_matrix_grad else None,
            grad if needs_addend_grad else None,
        )


def _compute_matrix_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """Compute ``grad.T @ x`` in the operand order for which oneDNN copies less data."""
    (row_count, in_features), out_features = x.shape, grad.size(1)
    if row_count * out_features <= (row_count + out_features) * in_features:
        return _multiply_with_onednn(grad.T, x.T)
    return _multiply_with_onednn(x.T, grad.T).T


def _is_onednn_eligible(matrix: Tensor, min_entries: int = SMALL_MATRIX) -> bool:
    return HAS_ONEDNN and matrix.device.type == "cpu" and matrix.numel() >= min_entries


def _should_pack(matrix: Tensor, dtype: torch.dtype) -> bool:
    cache = _active_cache.get()
    is_search = cache is not None and cache.pack and not torch.is_grad_enabled()
    if not is_search or not _is_onednn_eligible(matrix, MIN_PACKED_ENTRIES):
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _pack_matrix(matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), 128)
