"""Gives a small trained Transformer the shape, and so the cost, of fairseq's Transformer base.

The model computes the same function: each dimension is repeated, and the added layers add zero.
"""

import math
import re
import sys

import torch
from fairseq.modules import SinusoidalPositionalEmbedding

EMBED_DIM, FFN_DIM, HEAD_COUNT, LAYER_COUNT = 512, 2048, 8, 6
PADDING_INDEX = 1
SIDES = "encoder", "decoder"


def widen_checkpoint(path, output_path):
    """Widen the trusted, pre-norm stock checkpoint `path`, whose two sides have one shape."""
    state = torch.load(path, weights_only=False)
    args, old = state["cfg"]["model"], state["model"]
    embed_dim, ffn_dim = args.decoder_embed_dim, args.decoder_ffn_embed_dim
    head_count, layer_count = args.decoder_attention_heads, args.decoder_layers
    is_divisible = not (EMBED_DIM % embed_dim or FFN_DIM % ffn_dim or HEAD_COUNT % head_count)
    if not (is_divisible and args.encoder_normalize_before and args.decoder_normalize_before):
        sys.exit("--as-base needs a pre-norm Transformer whose sizes divide those of the base.")
    factor = EMBED_DIM // embed_dim
    model_indices = torch.arange(embed_dim).view(head_count, -1).repeat(1, factor).flatten()
    ffn_indices = torch.arange(FFN_DIM) % ffn_dim

    def widen_tensor(name, tensor):
        if name.endswith(("embed_tokens.weight", "output_projection.weight")):
            return tensor[:, model_indices] / math.sqrt(factor)
        tensor = tensor[ffn_indices if ".fc1." in name else model_indices]
        if tensor.dim() == 2:
            columns = ffn_indices if ".fc2." in name else model_indices
            tensor = tensor[:, columns] * (tensor.size(1) / len(columns))
        if ".q_proj." in name:  # a head sums several copies, and is scaled by its new size
            return tensor / math.sqrt(factor * head_count / HEAD_COUNT)
        return tensor / math.sqrt(factor) if name.startswith("decoder.layer_norm") else tensor

    new = state["model"] = {}
    for name, tensor in old.items():
        if name.endswith("version"):
            new[name] = tensor
        elif not (match := re.fullmatch(r"(\w+\.layers)\.(\d+)\.(.+\.(?:weight|bias))", name)):
            if name.endswith((".weight", ".bias")):
                new[name] = widen_tensor(name, tensor)
        else:
            prefix, index, suffix = match.groups()
            tensor = widen_tensor(name, tensor)
            new[f"{prefix}.{int(index) + LAYER_COUNT - layer_count}.{suffix}"] = tensor
            for added in range(LAYER_COUNT - layer_count) if index == "0" else ():
                new[f"{prefix}.{added}.{suffix}"] = tensor * (not re.search("out_proj|fc2", name))
    for side, limit in zip(SIDES, (args.max_source_positions, args.max_target_positions)):
        size = limit + PADDING_INDEX + 1
        positions = SinusoidalPositionalEmbedding.get_embedding(size, embed_dim, PADDING_INDEX)
        new[f"{side}.embed_positions.weight"] = positions[:, model_indices]
        options = {"embed_dim": EMBED_DIM, "ffn_embed_dim": FFN_DIM, "layers": LAYER_COUNT}
        for name, value in (options | {"attention_heads": HEAD_COUNT, "learned_pos": True}).items():
            setattr(args, f"{side}_{name}", value)
    args.decoder_input_dim = args.decoder_output_dim = EMBED_DIM
    torch.save(state | {"last_optimizer_state": None}, output_path)
