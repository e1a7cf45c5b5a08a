"""Tiny untrained models for the tests of ``dynfusion inspect``, cached across tests."""

import functools
import tempfile
from pathlib import Path

import toy


@functools.cache
def save_cached_lm(data, extra_tokens):
    return toy.save_lm(Path(tempfile.mkdtemp(dir=data.parent.parent)), [*extra_tokens, *toy.WORDS])


@functools.cache
def save_cached_model(data, fusion, flags="", extra_lm_tokens=()):
    """Save a checkpoint with random weights, so that every fusion term affects the output."""
    flags = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} {flags}"
    if fusion == "deep":
        flags += f" --init-from {save_cached_model(data, 'none')}"
    if fusion != "none":
        flags += f" --fusion-lm {save_cached_lm(data, extra_lm_tokens)}"
    model, _, cfg = toy.build_model(data, f"{flags} --fusion {fusion}")
    return toy.save_checkpoint(
        model, cfg, Path(tempfile.mkdtemp(dir=data.parent.parent), "model.pt")
    )
