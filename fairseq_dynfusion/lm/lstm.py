"""The LSTM language model: ``fusion_lstm_lm``, and converted fairseq ``lstm_lm`` checkpoints."""

import re
from typing import Any

import torch
from fairseq.models.lstm import Embedding
from torch import Tensor, nn
from torch.nn.functional import pad

from ..nn.matmul import Linear, build_projection
from ..nn.precision import get_compute_dtype
from ..nn.recurrent import LSTM
from ..nn.tensor_tree import TensorTree
from ..nn.vocabulary_subset import FULL_VOCABULARY, VocabularySubset
from . import adaptive
from .base import LanguageModel, Spec


class LSTMLanguageModel(LanguageModel):
    has_static_shapes = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        embed_dim, hidden_size, out_dim = spec["embed_dim"], spec["hidden_size"], spec["out_dim"]
        self.hidden_size = out_dim
        self.embed_tokens = Embedding(len(self.symbols), embed_dim, self.index["<pad>"])
        input_sizes = [embed_dim] + [hidden_size] * (spec["layers"] - 1)
        self.layers: Any = nn.ModuleList(LSTM(size, hidden_size) for size in input_sizes)
        self.projection = build_projection(hidden_size, out_dim, bias=True)
        self.output: nn.Module | None = None
        if "bands" in spec:
            self.output = adaptive.AdaptiveOutput(out_dim, len(self.symbols), spec["bands"])
        elif not spec["tied"]:
            self.output = Linear(out_dim, len(self.symbols), bias=True)
        # With fairseq's --residuals, a layer outputs its current plus its previous hidden state.
        self.residual_layers = spec["layers"] - 1 if spec.get("residuals") else 0
        self.dropout_in = nn.Dropout(spec.get("dropout_in", 0.0))
        self.dropout_out = nn.Dropout(spec.get("dropout_out", 0.0))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.dropout_in(self.embed_tokens(tokens))
        for layer_index, layer in enumerate(self.layers):
            x = self.dropout_out(layer(x))
            if layer_index < self.residual_layers:
                x = x + pad(x[:, :-1], (0, 0, 1, 0))
        return self.projection(x)

    def start(self, batch_size: int) -> TensorTree:
        weight = self.embed_tokens.weight
        shape = batch_size, self.spec["hidden_size"]
        zeros = weight.new_zeros(shape, dtype=get_compute_dtype(weight))
        return ((zeros, zeros),) * len(self.layers)

    def step(self, tokens: Tensor, state: TensorTree) -> tuple[Tensor, TensorTree]:
        x = self.embed_tokens(tokens)
        next_state = []
        for layer_index, (layer, (hidden, cell)) in enumerate(zip(self.layers, state)):
            next_state.append(layer.step(x, hidden, cell))
            x = next_state[-1][0]
            if layer_index < self.residual_layers:
                x = x + hidden
        return self.projection(x), tuple(next_state)

    def logits(self, features: Tensor) -> Tensor:
        return self.compute_subset_logits(features, FULL_VOCABULARY)

    def compute_subset_logits(self, features: Tensor, subset: VocabularySubset) -> Tensor:
        return adaptive.compute_output_logits(self.output or self.embed_tokens, features, subset)

    def get_embeddings(self) -> Tensor:
        return self.embed_tokens.weight


@torch.no_grad()
def convert_fairseq_decoder(decoder: Any, vocabulary: list[str]) -> LSTMLanguageModel:
    """Convert the ``decoder`` of fairseq's ``lstm_lm`` to an equivalent, faster model."""
    weights = {}
    for key, weight in decoder.state_dict().items():
        key = key.replace("additional_fc", "projection").replace("fc_out", "output")
        weights[re.sub(r"(_ih|_hh)$", r"\1_l0", key)] = weight
    spec = {
        "kind": "lstm",
        "symbols": vocabulary,
        "embed_dim": decoder.embed_tokens.embedding_dim,
        "hidden_size": decoder.hidden_size,
        "layers": len(decoder.layers),
        "tied": "output.weight" not in weights,
        "residuals": bool(decoder.residuals),
    }
    if (softmax := decoder.adaptive_softmax) is not None:  # fairseq then ignores the projection
        weights = {key: w for key, w in weights.items() if key.startswith(("embed_", "layers."))}
        spec["bands"], output_weights = adaptive.convert_fairseq_softmax(softmax, "output")
        weights.update(output_weights)
    spec["out_dim"] = len(weights.get("projection.bias", range(decoder.hidden_size)))
    model = LSTMLanguageModel(spec)
    model.load_state_dict(weights)
    return model
