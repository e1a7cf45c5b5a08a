"""The bidirectional encoder, equations 2.1.1-2.1.5."""

from typing import Any, NamedTuple

import torch
from fairseq.data import Dictionary
from fairseq.models.lstm import Embedding
from fairseq.modules import FairseqDropout
from torch import Tensor, nn

from ..nn.matmul import build_projection
from ..nn.recurrent import LSTM
from .base import Encoder


class EncoderOutput(NamedTuple):
    states: Tensor  # (B, S, H), aligned with src_tokens
    padding_mask: Tensor  # (B, S), True at padding
    final_hidden: Tensor  # (B, H), the decoder's initial hidden state


class LSTMEncoder(Encoder):
    """Sums the states of a forward and a backward LSTM. The source may be padded on either side."""

    def __init__(
        self,
        dictionary: Dictionary,
        *,
        embed_dim: int,
        hidden_size: int,
        output_size: int,
        layers: int,
        dropout_in: float,
        dropout_out: float,
        reverse: bool,
    ) -> None:
        super().__init__(dictionary)
        self.reverse = reverse
        self.embed_tokens = Embedding(len(dictionary), embed_dim, dictionary.pad())
        input_sizes = [embed_dim] + [hidden_size] * (layers - 1)
        self.forward_layers = nn.ModuleList(LSTM(size, hidden_size) for size in input_sizes)
        self.backward_layers = nn.ModuleList(LSTM(size, hidden_size) for size in input_sizes)
        self.projection = build_projection(hidden_size, output_size)
        self.dropout_in = FairseqDropout(dropout_in, module_name="LSTMEncoder")
        self.dropout_out = FairseqDropout(dropout_out, module_name="LSTMEncoder")

    def forward(self, src_tokens: Tensor, src_lengths: Any = None, **unused: Any) -> EncoderOutput:
        padding_mask = src_tokens == self.dictionary.pad()
        lengths = (~padding_mask).sum(1, keepdim=True)
        order = padding_mask.byte().argsort(dim=1, stable=True)  # moves padding to the right
        if self.reverse:  # </s> stays last
            order = order.gather(1, _build_reverse_indices(lengths - 1, order.size(1)))
        reverse_indices = _build_reverse_indices(lengths, order.size(1))

        x = self.embed_tokens(src_tokens.gather(1, order)).tanh()  # 2.1.1
        dropout = self.dropout_in
        for forward_lstm, backward_lstm in zip(self.forward_layers, self.backward_layers):
            x = dropout(x)
            forward_states = forward_lstm(x)  # 2.1.2
            reversed_states = backward_lstm(_gather_positions(x, reverse_indices))  # 2.1.3
            backward_states = _gather_positions(reversed_states, reverse_indices)
            x = forward_states + backward_states  # 2.1.4
            dropout = self.dropout_out

        last_forward_state = _gather_positions(forward_states, (lengths - 1).clamp(min=0))[:, 0]
        final_hidden = last_forward_state + backward_states[:, 0]  # 2.1.5
        states = _gather_positions(self.dropout_out(x), order.argsort(dim=1))
        return EncoderOutput(self.projection(states), padding_mask, self.projection(final_hidden))


def _build_reverse_indices(lengths: Tensor, max_length: int) -> Tensor:
    """Return (B, ``max_length``) indices that reverse the first ``lengths`` (B, 1) of each row."""
    positions = torch.arange(max_length, device=lengths.device)
    return torch.where(positions < lengths, lengths - 1 - positions, positions)


def _gather_positions(x: Tensor, positions: Tensor) -> Tensor:
    """Gather (B, P) ``positions`` from ``x``: (B, S, H) -> (B, P, H)."""
    offsets = torch.arange(len(x), device=x.device)[:, None] * x.size(1)
    rows = x.flatten(0, 1).index_select(0, (positions + offsets).flatten())
    return rows.unflatten(0, positions.shape)
