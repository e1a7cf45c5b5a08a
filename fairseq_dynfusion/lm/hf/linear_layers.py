"""Runs the linear layers of a transformers model with this package's matmuls, or in int8."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...nn.int8 import Int8Matmul
from ...nn.matmul import SMALL_MATRIX, Linear
from ...text.huggingface import import_transformers

OUTLIER_COUNT = 16


class MixedInt8Matmul:
    """Replaces ``layer.forward``. The input features ``outliers`` are multiplied in fp32.

    A pretrained LM has a few features that are orders of magnitude larger than the others, and
    would set the scale of their whole row (Dettmers et al. 2022).
    """

    def __init__(self, layer: nn.Linear, outliers: Tensor) -> None:
        self.outliers, self.bias = outliers, layer.bias
        self.outlier_weight = layer.weight[:, outliers].T.contiguous()
        self.quantized = Int8Matmul(layer.weight.index_fill(1, outliers, 0))

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.size(-1))
        y = self.quantized(rows.index_fill(1, self.outliers, 0), self.bias)
        return y.addmm_(rows[:, self.outliers], self.outlier_weight).view(*x.shape[:-1], -1)


def convert_linear_layers(model: Any) -> None:
    """Convert ``model`` in place. The logits stay in fp32, since GPT-2's are near -100."""
    for module in model.modules():
        if type(module) is import_transformers().Conv1D:  # GPT-2's, with a transposed weight
            module.weight.data = module.weight.data.T.contiguous()
            module.out_features, module.in_features = module.weight.shape
            module.__class__ = Linear
        elif type(module) is nn.Linear:
            module.__class__ = Linear
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.float(), requires_grad=False)


@torch.no_grad()
def quantize_linear_layers(model: Any, calibration_ids: Sequence[int]) -> None:
    """Quantize the large layers. Their outliers are the largest inputs on ``calibration_ids``."""
    outliers: dict[nn.Linear, Tensor] = {}

    def record_outliers(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        magnitudes = inputs[0].reshape(-1, layer.in_features).abs().amax(0)
        outliers[layer] = magnitudes.topk(min(OUTLIER_COUNT, layer.in_features // 2)).indices

    layers = [x for x in model.modules() if type(x) is Linear and x.weight.numel() >= SMALL_MATRIX]
    hooks = [layer.register_forward_pre_hook(record_outliers) for layer in layers]
    model(input_ids=torch.tensor([calibration_ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    for layer, indices in outliers.items():
        layer.forward = MixedInt8Matmul(layer, indices)  # type: ignore[method-assign, assignment]
