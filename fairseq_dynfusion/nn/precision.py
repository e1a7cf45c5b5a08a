"""Selection of the compute dtype: fp32, bf16 or int8."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from .int8 import detect_max_int8_weight

logger = logging.getLogger(__name__)

_int8_enabled = ContextVar("int8_enabled", default=False)


def use_precision(precision: str, weight: Tensor) -> AbstractContextManager[Any]:
    """Return the context for ``precision``. fairseq's ``--fp16`` and ``--amp`` override it."""
    device = weight.device
    if precision == "bf16" and get_compute_dtype(weight) == torch.float32 and has_bf16(device):
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
    if precision == "int8" and has_int8(device):
        return _set_int8_enabled(True)
    return contextlib.nullcontext()


@contextlib.contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast and int8 on ``device``, so that matmuls run in their weights' dtype."""
    with torch.autocast(device.type, enabled=False), _set_int8_enabled(False):
        yield


@contextlib.contextmanager
def _set_int8_enabled(enabled: bool) -> Iterator[None]:
    token = _int8_enabled.set(enabled)
    try:
        yield
    finally:
        _int8_enabled.reset(token)


def is_int8_active() -> bool:
    """Return whether large matmuls are quantized in this context. They have no gradient."""
    return _int8_enabled.get() and not torch.is_grad_enabled()


@functools.cache
def has_int8(device: torch.device) -> bool:
    is_supported = device.type == "cpu" and detect_max_int8_weight() > 0
    if not is_supported:
        logger.warning("torch has no int8 matmul on %s: --precision int8 is ignored", device.type)
    return is_supported


@functools.cache
def has_bf16(device: torch.device) -> bool:
    """Return whether ``device`` has native bf16 arithmetic. Emulation is much slower than fp32."""
    if device.type == "cuda":
        is_supported = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        is_supported = device.type == "cpu" and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if not is_supported:
        logger.warning("this %s has no bf16 arithmetic: --precision bf16 runs in fp32", device.type)
    return is_supported


def get_compute_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype in which a matmul with ``weight`` runs under the current autocast state."""
    device_type = "cuda" if weight.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return weight.dtype


def get_accumulation_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype of ``tensor`` promoted to at least fp32, for sums over the vocabulary."""
    return torch.promote_types(tensor.dtype, torch.float32)


def log_softmax(logits: Tensor) -> Tensor:
    """Compute log-probabilities over the last dimension, in at least fp32."""
    return logits.log_softmax(-1, dtype=get_accumulation_dtype(logits))


def softmax(logits: Tensor) -> Tensor:
    """Compute probabilities over the last dimension; fp16 is promoted to avoid underflow."""
    return logits.softmax(-1, dtype=torch.float32 if logits.dtype == torch.half else logits.dtype)
