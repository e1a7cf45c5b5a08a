"""An LSTM layer for whole sequences and for incremental decoding."""

import torch
from torch import Tensor, nn

from .matmul import PackedMatmul, get_cached_transform, linear
from .precision import get_compute_dtype, is_int8_active


def lstm_cell(input_gates: Tensor, hidden_gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next (hidden, cell) state from (N, 4H) ``input_gates`` and ``hidden_gates``."""
    cell = cell.to(input_gates.dtype)
    if cell.is_cuda:  # one kernel instead of ten
        return torch.ops.aten._thnn_fused_lstm_cell(input_gates, hidden_gates, cell)[:2]
    input_gate, forget_gate, candidate, output_gate = (input_gates + hidden_gates).chunk(4, dim=1)
    cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), candidate.tanh())
    return output_gate.sigmoid() * cell.tanh(), cell


class LSTM(nn.LSTM):
    """One unidirectional layer with a zero initial state, on cuDNN or oneDNN."""

    weight_ih_l0: Tensor
    weight_hh_l0: Tensor
    bias_ih_l0: Tensor
    bias_hh_l0: Tensor

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Run the layer on `x`, which must be right-padded: (B, T, in) -> (B, T, H)."""
        if is_int8_active() and (recurrent_matmul := PackedMatmul(self.weight_hh_l0)).quantized:
            return self._forward_stepwise(x, recurrent_matmul)
        # Bypass nn.LSTM's cached weight list, so that CudaGraphLoss can swap in aliases.
        weights = [self.weight_ih_l0, self.weight_hh_l0, self.bias_ih_l0, self.bias_hh_l0]
        if not x.is_cuda:  # cuDNN uses fp32 weights without a copy and multiplies in TF32
            dtype = get_compute_dtype(self.weight_hh_l0)
            weights = [weight.to(dtype) for weight in weights]
        x = x.to(weights[0].dtype)
        zeros = x.new_zeros(1, x.size(0), self.hidden_size)
        is_training = torch.is_grad_enabled()
        with torch.autocast(x.device.type, enabled=False):
            output = torch.lstm(x, (zeros, zeros), weights, True, 1, 0.0, is_training, False, True)
        return output[0]

    def step(self, x: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next state from ``x`` (N, in) and the (N, H) ``hidden`` and ``cell``."""
        return lstm_cell(self._compute_input_gates(x), linear(hidden, self.weight_hh_l0), cell)

    def _forward_stepwise(self, x: Tensor, recurrent_matmul: PackedMatmul) -> Tensor:
        """Compute ``forward`` one step at a time, because torch's LSTM does not support int8."""
        hidden = cell = x.new_zeros(len(x), self.hidden_size)
        states = []
        for gates in self._compute_input_gates(x).unbind(1):
            hidden, cell = lstm_cell(gates, recurrent_matmul(hidden), cell)
            states.append(hidden)
        return torch.stack(states, 1)

    def _compute_input_gates(self, x: Tensor) -> Tensor:
        bias = get_cached_transform(self.bias_ih_l0, "summed", lambda bias: bias + self.bias_hh_l0)
        return linear(x, self.weight_ih_l0, bias)
