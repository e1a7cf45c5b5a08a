"""Fusion with a fixed weight on the LM's log-probabilities."""

from torch import Tensor

from .base import Fusion, FusionConfig, FusionInputs


class ShallowFusion(Fusion):
    """Gulcehre et al. (2015), equation 3.1.1, applied during training as well as decoding."""

    reads = "log_probs"
    takes_columns = True

    def __init__(self, config: FusionConfig) -> None:
        super().__init__(config)
        self.weight = config.weight

    def forward(self, inputs: FusionInputs) -> Tensor:
        return inputs.logits.add(inputs.lm.scores, alpha=self.weight)


class SimpleFusion(ShallowFusion):
    """Stahlberg et al. (2018): PreNorm (3.4.2), which equals renormalized PostNorm (3.4.1)."""

    def __init__(self, config: FusionConfig) -> None:
        super().__init__(config)
        self.weight = 1.0
