"""Deep Fusion."""

from torch import Tensor, nn

from ..nn.matmul import Linear
from .base import Fusion, FusionConfig, FusionInputs


class DeepFusion(Fusion):
    """Gulcehre et al. (2015), equations 3.2.1-3.2.4 with the paper's sigmoid.

    The output matrix is ``[W_translator + correction, output]``. Both new matrices are initialized
    to zero, so training starts from the frozen translator's predictions.
    """

    reads = "hidden"
    takes_columns = True
    freezes_translator = True

    def __init__(self, config: FusionConfig) -> None:
        super().__init__(config)
        lm_hidden_size = config.lm.network.hidden_size
        assert lm_hidden_size is not None
        self.gate_layer = Linear(lm_hidden_size, lm_hidden_size)
        self.correction = Linear(config.state_size, config.vocabulary_size)
        self.output = Linear(lm_hidden_size, config.vocabulary_size)
        nn.init.zeros_(self.correction.weight)
        nn.init.zeros_(self.output.weight)

    def compute_gate(self, inputs: FusionInputs) -> Tensor:
        """Return the (N, F) gate values, between 0 and 1."""
        return self.gate_layer(inputs.lm.hidden).sigmoid()  # 3.2.1

    def compute_logits_without_lm(self, inputs: FusionInputs) -> Tensor:
        return inputs.plus_output(inputs.state, self.correction.weight)

    def forward(self, inputs: FusionInputs) -> Tensor:
        gated = self.compute_gate(inputs) * inputs.lm.hidden
        # 3.2.2-3.2.3
        return inputs.plus_output(gated, self.output.weight, self.compute_logits_without_lm(inputs))

    def inspect_gate(self, inputs: FusionInputs) -> Tensor:
        return self.compute_gate(inputs)

    def inspect_output_matrix(self) -> Tensor:
        return self.output.weight
