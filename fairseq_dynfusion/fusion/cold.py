"""Cold Fusion."""

import torch
from torch import Tensor

from ..nn.matmul import Linear
from .base import Fusion, FusionConfig, FusionInputs


class ColdFusion(Fusion):
    """Sriram et al. (2018), equations 3.3.1-3.3.5 with the paper's sigmoid and max subtraction.

    ``W_l`` is stored multiplied by the LM's vocabulary size. Its input has that many large entries
    of the same sign, so unscaled, one Adam or AdaGrad step would shift ``l`` by hundreds and
    saturate the gate permanently.
    """

    reads = "logits"
    takes_columns = True

    def __init__(self, config: FusionConfig) -> None:
        super().__init__(config)
        state_size = config.state_size
        self.lm_projection = Linear(len(config.lm.network.symbols), state_size)
        self.gate_layer = Linear(2 * state_size, state_size)
        self.output = Linear(state_size, config.vocabulary_size)

    def forward(self, inputs: FusionInputs) -> Tensor:
        gate, projected = self._compute_gate_and_projection(inputs)
        return inputs.plus_output(gate * projected, self.output.weight)  # 3.3.3-3.3.4

    def inspect_gate(self, inputs: FusionInputs) -> Tensor:
        return self._compute_gate_and_projection(inputs)[0]

    def inspect_output_matrix(self) -> Tensor:
        return self.output.weight

    def _compute_gate_and_projection(self, inputs: FusionInputs) -> tuple[Tensor, Tensor]:
        logits = inputs.lm.logits
        shifted_logits = (logits - logits.amax(1, keepdim=True)).div_(logits.size(1))
        projected = self.lm_projection(shifted_logits)  # 3.3.1
        gate = self.gate_layer(torch.cat([inputs.state, projected], 1)).sigmoid()  # 3.3.2
        return gate, projected
