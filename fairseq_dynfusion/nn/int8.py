"""Int8 matrix multiplication on CPU, for decoding and scoring.

On AVX2 it uses FBGEMM, which needs a quantized tensor of ``torch.ao``. Those are deprecated, so
``torch.ops.onednn`` serves wherever they are missing, and on other CPUs. It is as fast for many
rows, but takes 0.1 ms for each call and 1 ms for each new shape. ``torch._int_mm`` is 50 times
slower on AVX2.
"""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

INPUT_ZERO_POINT, MAX_INPUT = 128, 255  # the kernels take unsigned inputs
_MIN_MAGNITUDE = 1e-30

# Adds a zero point to fp32 rows, rounds them to at most 255, clamps them at 0, and multiplies their
# difference from the zero point by a matrix. It may overwrite the rows.
type _Kernel = Callable[[Tensor, int], Tensor]


class Int8Matmul:
    """Computes ``x @ matrix.T`` in int8, with one scale per row of ``matrix`` and of ``x``.

    Each output row is therefore independent of the other rows in its batch.
    """

    def __init__(self, matrix: Tensor, max_weight: int | None = None) -> None:
        matrix = matrix.detach().float().contiguous()
        scales = _compute_row_max(matrix.abs()) / (max_weight or detect_max_int8_weight())
        build_kernel = _build_fbgemm_kernel if _prefers_fbgemm() else _build_onednn_kernel
        self.kernel = build_kernel((matrix / scales).round_().to(torch.int8), scales[:, 0])

    def __call__(self, x: Tensor, addend: Tensor | None = None, relu: bool = False) -> Tensor:
        """Multiply ``x``: (N, in) -> (N, out) in fp32. ``addend`` is broadcast and added.

        With ``relu``, it multiplies ``relu(x)`` and may overwrite ``x``. The kernel's clamping is
        then the activation, and the positive values get all 8 bits.
        """
        x, zero_point = x.float(), 0 if relu else INPUT_ZERO_POINT
        scratch = x if relu else x.abs()  # reused while it is still in the CPU's cache
        input_scales = _compute_row_max(scratch).div_(MAX_INPUT - zero_point)
        y = self.kernel(torch.div(x, input_scales, out=scratch), zero_point)
        if addend is None:
            return y.mul_(input_scales)
        return torch.addcmul(addend, y, input_scales, out=y)


def call_with_padded_rows(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return ``function(x)``, computed on one of few row counts: oneDNN compiles each shape."""
    step = max(1 << len(x).bit_length() >> 5, 1)  # adds at most 1 / 16 of the rows
    if padding := -len(x) % step:
        return function(pad(x, (0, 0, 0, padding)))[: len(x)]
    return function(x)


def _build_fbgemm_kernel(weights: Tensor, scales: Tensor) -> _Kernel:
    zero_points = torch.zeros(len(weights), dtype=torch.long)
    with warnings.catch_warnings(action="ignore"):  # the deprecation of quantized tensors
        matrix = torch._make_per_channel_quantized_tensor(weights, scales.double(), zero_points, 0)
    packed = torch.ops.quantized.linear_prepack(matrix, None)
    multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
    return lambda x, zero_point: multiply(x, 1.0, zero_point, packed)


def _build_onednn_kernel(weights: Tensor, scales: Tensor) -> _Kernel:
    offsets = -INPUT_ZERO_POINT * weights.sum(1) * scales
    zero_points = torch.zeros(len(weights), dtype=torch.long)
    packed = torch.ops.onednn.qlinear_prepack(weights, [128, weights.size(1)])

    def multiply(x: Tensor, zero_point: int) -> Tensor:
        # Adding 0.5 rounds to nearest. torch vectorizes the cast via int16, not a direct one.
        x = (x if zero_point else x.relu_()).add_(zero_point + 0.5)
        quantized = x.to(torch.int16).to(torch.uint8)
        return torch.ops.onednn.qlinear_pointwise(
            *(quantized, 1.0, 0),
            *(packed, scales, zero_points, offsets if zero_point else None),
            *(1.0, 0, torch.float32, "none", [], ""),
        )

    return lambda x, zero_point: call_with_padded_rows(lambda rows: multiply(rows, zero_point), x)


@functools.cache
def _prefers_fbgemm() -> bool:
    try:
        is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
        if not is_avx2 or torch.backends.quantized.engine not in ("x86", "fbgemm"):
            return False
        ones = torch.ones(1, 1)
        _build_fbgemm_kernel(ones.to(torch.int8), ones[0])(ones, 0)
    except (AttributeError, RuntimeError):
        return False
    return True


def _compute_row_max(x: Tensor) -> Tensor:
    """Return the (N, 1) maximum of each row of ``x``, clamped above 0."""
    return x.amax(1, keepdim=True).clamp_(min=_MIN_MAGNITUDE)


@functools.cache
def detect_max_int8_weight() -> int:
    """Return the largest int8 weight that this CPU multiplies exactly, or 0 without int8 matmul.

    Without VNNI instructions, pairs of products are summed in 16 bits, where 127 overflows.
    """
    ones = torch.ones(64, 256)
    for max_weight in (127, 63):
        try:
            product = Int8Matmul(ones, max_weight)(ones)
        except (AttributeError, RuntimeError):
            break
        if torch.allclose(product, ones @ ones.T):
            return max_weight
    return 0
