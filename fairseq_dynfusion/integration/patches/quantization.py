"""Lets a model of ``--quant-noise-scalar`` run on a CPU.

Reason: fairseq's quantized layers call a module-level function that moves its result to CUDA.
"""

import functools
from typing import Any

from fairseq.modules.quantization.scalar import ops
from torch import Tensor

_fairseq_emulate_int8 = ops.emulate_int8_histogram


@functools.wraps(_fairseq_emulate_int8)
def _emulate_int8(weight: Tensor, scale: Any = None, zero_point: Any = None, bits: int = 8) -> Any:
    if scale is None:
        observer = ops.quantization.observer.HistogramObserver().to(weight.device)
        observer(weight.float())
        scale, zero_point = (value.to(weight) for value in observer.calculate_qparams())
    return _fairseq_emulate_int8(weight, scale, zero_point, bits)


ops.emulate_int8_histogram = _emulate_int8
