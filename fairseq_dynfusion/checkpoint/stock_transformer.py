"""Converts the configuration and weights of a stock Transformer for ``nn.transformer_stack``."""

import re
from typing import Any

import torch
from fairseq.models.transformer import (
    TransformerDecoder,
    TransformerDecoderBase,
    TransformerEncoder,
    TransformerEncoderBase,
)
from fairseq.modules import LearnedPositionalEmbedding
from fairseq.modules.transformer_layer import (
    TransformerDecoderLayerBase,
    TransformerEncoderLayerBase,
)
from torch import Tensor

from ..nn.transformer_stack import TransformerConfig

# Version markers, sinusoidal tables, and the copies that fairseq 0.12.2 keeps for its fast path.
_UNUSED_KEYS = re.compile(
    r"version|embed_positions\.(_float_tensor|weights)"
    r"|layers\.\d+\.(in_proj|out_proj|fc1|fc2)_(weight|bias)"
)
_NON_STACK_PREFIXES = ("embed_tokens.", "output_projection.", "adaptive_softmax.")


def convert_weights(weights: dict[str, Tensor], side: str) -> dict[str, Tensor]:
    """Return the weights of ``side``, "encoder" or "decoder", with its layers under ``stack``."""
    norms = ["self_attn", *["encoder_attn"] * (side == "decoder"), "final"]
    converted = {}
    for key, weight in weights.items():
        prefix, _, key = key.partition(".")
        if prefix != side or _UNUSED_KEYS.fullmatch(key):
            continue
        # Key names from before fairseq 0.10:
        key = re.sub(r"layer_norms\.(\d)", lambda old: f"{norms[int(old[1])]}_layer_norm", key)
        key = re.sub(r"^embed_out$", "output_projection.weight", key)
        if packed := re.fullmatch(r"(.*)in_proj_(weight|bias)", key):
            for part, chunk in zip("qkv", weight.chunk(3)):
                converted[f"{packed[1]}{part}_proj.{packed[2]}"] = chunk
        else:
            converted[key] = weight

    for key in list(converted):
        if match := re.fullmatch(r"(.*\.(self|encoder)_attn\.)k_proj(\.\w+)", key):
            module, kind, suffix = match.groups()
            parts = "qkv" if kind == "self" else "kv"
            matrices = [converted.pop(f"{module}{part}_proj{suffix}") for part in parts]
            converted[f"{module}{parts}_proj{suffix}"] = torch.cat(matrices)
    return {
        key if key.startswith(_NON_STACK_PREFIXES) else f"stack.{key}": w
        for key, w in converted.items()
    }


def has_plain_layers(side: Any) -> bool:
    """Return whether ``side`` is a stock encoder or decoder with no expert or xFormers layer."""
    encoders = TransformerEncoder, TransformerEncoderBase
    module_types = *encoders, TransformerDecoder, TransformerDecoderBase
    layers = TransformerEncoderLayerBase, TransformerDecoderLayerBase
    return type(side) in module_types and all(
        type(layer) in layers and not layer.self_attn.use_xformers for layer in side.layers
    )


def get_transformer_config(side: Any, input_dim: int) -> TransformerConfig:
    """Read the configuration from ``side``, after fairseq's defaults and upgrades."""
    layer, positions = side.layers[0], side.embed_positions
    kind = "learned" if isinstance(positions, LearnedPositionalEmbedding) else "sinusoidal"
    output_projection = getattr(side, "project_out_dim", None)
    return TransformerConfig(
        input_dim=input_dim,
        embed_dim=layer.embed_dim,
        output_dim=output_projection.out_features if output_projection else layer.embed_dim,
        ffn_embed_dim=layer.fc1.out_features,
        layers=len(side.layers),
        attention_heads=layer.self_attn.num_heads,
        activation_fn=str(side.cfg.activation_fn),
        normalize_before=bool(layer.normalize_before),
        final_norm=side.layer_norm is not None,
        layernorm_embedding=side.layernorm_embedding is not None,
        scale_embedding=side.embed_scale != 1,
        positions="none" if positions is None else kind,
        max_positions=int(side.max_positions()),
    )
