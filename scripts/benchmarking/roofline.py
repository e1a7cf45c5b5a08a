"""Lower bound on training time: a model's matmuls at the peak rate of the device."""

import functools

import torch

from fairseq_dynfusion.nn.matmul import linear

from .timing import get_time

# Matmuls per target token, forward and backward, with a (V, H) and with an (H, H) matrix.
MATMUL_COUNTS = {"lm": (3, 24), "none": (3, 42), "gated": (4, 50), "dynamic": (13, 50)}
ENCODER_MATMUL_COUNT = 48  # per source token, with an (H, H) matrix


def compute_min_seconds(system, precision, args, vocabulary_size, target_count, source_count):
    """Return the time of the matmuls for that many tokens, excluding attention to the source."""
    vocabulary_count, hidden_count = MATMUL_COUNTS[system]
    hidden_count += ENCODER_MATMUL_COUNT * source_count / target_count * (system != "lm")
    cost = args.width * (vocabulary_count * vocabulary_size + hidden_count * args.width)
    return target_count * cost / measure_peak_rate(args.device, precision)


@functools.cache
def measure_peak_rate(device, precision):
    """Return the multiply-adds per second of a large matmul on `device`."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    size = 8192 if device == "cuda" else 2048
    matrix, durations = torch.randn(size, size, device=device).to(dtype), []
    for _ in range(6):
        start = get_time()
        float(linear(matrix, matrix)[0, 0])
        durations.append(get_time() - start)
    return size**3 / min(durations)
