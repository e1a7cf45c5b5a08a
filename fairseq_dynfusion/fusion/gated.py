"""Gated fusion, which predicts the LM weight at each step."""

import torch
from torch import Tensor

from ..nn.matmul import Linear
from .base import Fusion, FusionConfig, FusionInputs


class GatedFusion(Fusion):
    """``z + sigmoid(w . s + b) log p``: the per-step weight suggested in the thesis's chapter 7."""

    reads = "log_probs"
    takes_columns = True

    def __init__(self, config: FusionConfig) -> None:
        super().__init__(config)
        self.gate_layer = Linear(config.state_size, 1, bias=True)

    def compute_gate(self, inputs: FusionInputs) -> Tensor:
        """Return the (N, 1) gate values, between 0 and 1."""
        return self.gate_layer(inputs.state).sigmoid()

    def forward(self, inputs: FusionInputs) -> Tensor:
        return torch.addcmul(inputs.logits, self.compute_gate(inputs), inputs.lm.scores)

    def inspect_gate(self, inputs: FusionInputs) -> Tensor:
        return self.compute_gate(inputs)
