"""The Transformer LM: ``fusion_transformer_lm``, or a converted fairseq ``transformer_lm``."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint.stock_transformer import convert_weights, get_transformer_config
from ..nn.tensor_tree import TensorTree
from ..nn.transformer_stack import (
    TransformerConfig,
    TransformerStack,
    build_embedding,
    build_output_layer,
)
from ..nn.vocabulary_subset import FULL_VOCABULARY, VocabularySubset
from . import adaptive
from .base import LanguageModel, Spec


class TransformerLanguageModel(LanguageModel):
    """Sentence length is limited only with learned positional embeddings."""

    has_static_shapes = has_growing_state = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        config, vocabulary_size = TransformerConfig(**spec["stack"]), len(self.symbols)
        self.pad, self.hidden_size = self.index["<pad>"], config.output_dim
        if config.positions == "learned":
            self.max_positions = config.max_positions
        self.embed_tokens = build_embedding(vocabulary_size, config.input_dim, self.pad)
        self.stack = TransformerStack(config, self.pad)
        self.output_projection: nn.Module | None = None
        if "bands" in spec:
            self.output_projection = adaptive.AdaptiveOutput(
                config.output_dim, vocabulary_size, spec["bands"]
            )
        elif not spec["tied"]:
            self.output_projection = build_output_layer(config.output_dim, vocabulary_size)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.stack(self.embed_tokens(tokens), tokens == self.pad)[0]

    def start(self, batch_size: int) -> TensorTree:
        return self.stack.start(batch_size)

    def step(self, tokens: Tensor, state: TensorTree) -> tuple[Tensor, TensorTree]:
        features, _, state = self.stack.step(self.embed_tokens(tokens), state)
        return features, state

    def step_where(
        self, mask: Tensor, tokens: Tensor, state: TensorTree
    ) -> tuple[Tensor, TensorTree]:
        features, _, state = self.stack.step(self.embed_tokens(tokens), state, skip=~mask)
        return features, state

    def logits(self, features: Tensor) -> Tensor:
        return self.compute_subset_logits(features, FULL_VOCABULARY)

    def compute_subset_logits(self, features: Tensor, subset: VocabularySubset) -> Tensor:
        layer = self.output_projection or self.embed_tokens
        return adaptive.compute_output_logits(layer, features, subset)

    def get_embeddings(self) -> Tensor:
        return self.embed_tokens.weight


@torch.no_grad()
def convert_fairseq_decoder(decoder: Any, vocabulary: list[str]) -> TransformerLanguageModel:
    """Convert fairseq's ``decoder``. Adaptive and character inputs become one embedding matrix."""
    weights = convert_weights(decoder.state_dict(prefix="decoder."), "decoder")
    weights = {key: weight for key, weight in weights.items() if key.startswith("stack.")}
    id_chunks = torch.arange(len(vocabulary))[None].split(4096, 1)
    embeddings = torch.cat([decoder.embed_tokens(chunk)[0] for chunk in id_chunks])
    if (quant_noise_weight := weights.pop("stack.quant_noise.weight", None)) is not None:
        embeddings = embeddings @ quant_noise_weight.T
    weights["embed_tokens.weight"] = embeddings

    spec: Spec = {"kind": "transformer", "symbols": vocabulary, "tied": False}
    spec["stack"] = dataclasses.asdict(get_transformer_config(decoder, embeddings.size(1)))
    if (softmax := decoder.adaptive_softmax) is not None:
        spec["bands"], output = adaptive.convert_fairseq_softmax(softmax, "output_projection")
        weights.update(output)
    elif decoder.output_projection.weight.equal(embeddings):
        spec["tied"] = True
    else:
        weights["output_projection.weight"] = decoder.output_projection.weight
    model = TransformerLanguageModel(spec)
    model.load_state_dict(weights)
    return model
