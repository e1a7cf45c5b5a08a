"""A trained adaptive softmax (Grave et al., 2017), evaluated over the whole vocabulary."""

from typing import Any

import torch
from torch import Tensor, nn

from ..nn.matmul import Linear
from ..nn.precision import log_softmax
from ..nn.vocabulary_subset import VocabularySubset


class AdaptiveOutput(nn.Module):
    """``bands`` lists the (projection size, token count) of each tail cluster."""

    def __init__(self, input_dim: int, vocabulary_size: int, bands: list[list[int]]) -> None:
        super().__init__()
        self.head_token_count = vocabulary_size - sum(token_count for _, token_count in bands)
        self.head = Linear(input_dim, self.head_token_count + len(bands))
        self.tails = nn.ModuleList(
            nn.Sequential(Linear(input_dim, inner_dim), Linear(inner_dim, token_count))
            for inner_dim, token_count in bands
        )

    def forward(self, features: Tensor) -> Tensor:
        """Map (N, F) ``features`` to (N, V) log-probabilities."""
        head_log_probs, *cluster_log_probs = log_softmax(self.head(features)).split(
            [self.head_token_count, *[1] * len(self.tails)], -1
        )
        tails = [
            log_softmax(tail(features)) + cluster_log_prob
            for tail, cluster_log_prob in zip(self.tails, cluster_log_probs)
        ]
        return torch.cat([head_log_probs, *tails], -1)


def compute_output_logits(layer: Any, features: Tensor, subset: VocabularySubset) -> Tensor:
    """Return the logits of ``subset`` from an adaptive, linear or tied output ``layer``."""
    if isinstance(layer, AdaptiveOutput):
        return subset.gather_columns(layer(features))
    return subset.linear(features, layer.weight, getattr(layer, "bias", None))


def convert_fairseq_softmax(softmax: Any, prefix: str) -> tuple[list[list[int]], dict[str, Tensor]]:
    """Return the bands and weights, named with ``prefix``, of fairseq's ``AdaptiveSoftmax``."""
    identity = torch.eye(softmax.input_dim)  # a bias-free linear layer maps this to its matrix
    bands, weights = [], {"head.weight": softmax.head(identity).T}
    for i, (down_projection, _, up_projection) in enumerate(softmax.tail):
        bands.append([up_projection.weight.size(1), up_projection.weight.size(0)])
        weights[f"tails.{i}.0.weight"] = down_projection(identity).T
        weights[f"tails.{i}.1.weight"] = up_projection.weight
    return bands, {f"{prefix}.{key}": weight for key, weight in weights.items()}
