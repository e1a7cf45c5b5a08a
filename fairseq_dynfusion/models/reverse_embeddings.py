"""``--reverse-checkpoint``: starts a new LSTM from the embeddings of its reverse.

A model that knows which tokens are alike on both sides learns to attend much sooner.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import stored
from ..checkpoint.files import read_checkpoint
from ..errors import InputError

# The names under which a checkpoint may store the vectors of each side, in order of preference.
_SOURCE_KEYS = ("encoder.embed_tokens.weight",)
_TARGET_KEYS = (
    *("decoder.translator.output.weight", "decoder.translator.embed_tokens.weight"),
    *("decoder.fc_out.weight", "decoder.embed_tokens.weight"),
)
INPUT_SCALE, OUTPUT_SCALE = 4.5, 1.7  # the root mean square norm of a row


def find_embeddings(
    weights: Mapping[str, Tensor], source_size: int, target_size: int
) -> tuple[Tensor, Tensor] | None:
    """Return the source and target vectors in ``weights``, if they have these row counts."""
    source, target = (
        next((weights[key] for key in keys if key in weights), torch.empty(0))
        for keys in (_SOURCE_KEYS, _TARGET_KEYS)
    )
    return (source, target) if (len(source), len(target)) == (source_size, target_size) else None


@torch.no_grad()
def initialize_embeddings(model: Any, path: str, task: Any) -> None:
    """Set the embeddings and the output layer of a new model from the checkpoint ``path``."""
    checkpoint, encoder, translator = read_checkpoint(path), model.encoder, model.decoder.translator
    dictionaries = {"source": task.target_dictionary, "target": task.source_dictionary}
    if not (embeddings := find_embeddings(checkpoint["model"], *map(len, dictionaries.values()))):
        raise InputError(
            f"--reverse-checkpoint {path} has no embeddings of this data's dictionaries; give a "
            "translator from the target language to the source language."
        )
    if packed := stored.get_options(checkpoint, "model").get("stored"):
        for side, dictionary in dictionaries.items():
            stored.check_dictionary(
                stored.unpack_metadata(packed)[side], dictionary.symbols, side, path
            )
    for weight, vectors, scale in (
        (encoder.embed_tokens.weight, embeddings[1], INPUT_SCALE),
        (translator.embed_tokens.weight, embeddings[0], INPUT_SCALE),
        (translator.output_weight, embeddings[0], OUTPUT_SCALE),  # last, in case they are tied
    ):
        _copy_principal_components(vectors, weight, scale)
    for embedding in (encoder.embed_tokens, translator.embed_tokens):
        embedding.weight[embedding.padding_idx] = 0


def _copy_principal_components(vectors: Tensor, weight: Tensor, scale: float) -> None:
    """Project ``vectors`` to the width of ``weight``, rotated so that all columns vary alike."""
    centered = vectors.float() - vectors.float().mean(0)
    width = weight.size(1)
    axes = torch.linalg.eigh(centered.T @ centered).eigenvectors[:, -width:]
    rotation = torch.linalg.qr(torch.randn(width, axes.size(1))).Q
    projected = centered @ axes @ rotation.T
    weight.copy_(projected * scale / projected.square().sum(1).mean().sqrt().clamp(min=1e-9))
