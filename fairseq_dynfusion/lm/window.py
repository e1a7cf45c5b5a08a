"""Language models with a fixed context window, after Neubig's 2015 tutorial."""

from itertools import pairwise

import torch
from fairseq.models.lstm import Embedding
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from ..errors import InputError
from ..nn.matmul import Linear
from ..nn.tensor_tree import TensorTree
from .base import LanguageModel, Spec

MAX_LOG_LINEAR_WEIGHTS = 2**29


class WindowLanguageModel(LanguageModel):
    """Conditions on the last ``window`` tokens, oldest first, left-padded with ``</s>``."""

    has_static_shapes = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.window = spec["window"]

    def _compute_features(self, windows: Tensor) -> Tensor:
        """Map (..., window) token ids to (..., F) features."""
        raise NotImplementedError

    def forward(self, tokens: Tensor) -> Tensor:
        padded = pad(tokens, (self.window - 1, 0), value=self.eos)
        return self._compute_features(padded.unfold(1, self.window, 1))

    def start(self, batch_size: int) -> TensorTree:
        device = next(self.parameters()).device
        return (torch.full((batch_size, self.window), self.eos, device=device),)

    def step(self, tokens: Tensor, state: TensorTree) -> tuple[Tensor, TensorTree]:
        windows = torch.cat([state[0][:, 1:], tokens[:, None]], 1)
        return self._compute_features(windows), (windows,)


class LogLinearLanguageModel(WindowLanguageModel):
    """``b + sum_k W_k[e_k]``: one weight per context token, distance and next token."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        vocabulary_size = len(self.symbols)
        weight_count = self.window * vocabulary_size**2
        if weight_count > MAX_LOG_LINEAR_WEIGHTS:
            raise InputError(
                f"A log-linear LM over {vocabulary_size} tokens with --window {self.window} has "
                f"{weight_count:,} weights; the limit is {MAX_LOG_LINEAR_WEIGHTS:,}. "
                "For a low-rank model, replace --log-linear with --decoder-layers 0."
            )
        self.tables = nn.ParameterList(
            torch.zeros(vocabulary_size, vocabulary_size) for _ in range(self.window)
        )
        self.bias = nn.Parameter(torch.zeros(vocabulary_size))

    def _compute_features(self, windows: Tensor) -> Tensor:
        first, *rest = map(embedding, windows.unbind(-1), self.tables)
        return sum(rest, first)

    def logits(self, features: Tensor) -> Tensor:
        return features + self.bias


class FeedForwardLanguageModel(WindowLanguageModel):
    """Applies tanh layers to the concatenated embeddings of the window."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.embed_tokens = Embedding(len(self.symbols), spec["embed_dim"], self.index["<pad>"])
        layer_sizes = [self.window * spec["embed_dim"]] + [spec["hidden_size"]] * spec["layers"]
        self.hidden_size = layer_sizes[-1]
        self.layers = nn.ModuleList(Linear(*sizes, bias=True) for sizes in pairwise(layer_sizes))
        self.output = Linear(layer_sizes[-1], len(self.symbols), bias=True)
        self.dropout = nn.Dropout(spec["dropout"])

    def _compute_features(self, windows: Tensor) -> Tensor:
        x = self.dropout(self.embed_tokens(windows).flatten(-2))
        for layer in self.layers:
            x = self.dropout(layer(x).tanh())
        return x

    def logits(self, features: Tensor) -> Tensor:
        return self.output(features)

    def get_embeddings(self) -> Tensor:
        return self.embed_tokens.weight
