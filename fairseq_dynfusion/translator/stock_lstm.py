"""Runs the modules of fairseq's ``lstm`` with an explicit state, for decoding only."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..nn.matmul import linear
from ..nn.recurrent import lstm_cell
from ..nn.row_layout import DENSE_LAYOUT, RowLayout
from ..nn.tensor_tree import TensorTree
from ..nn.vocabulary_subset import FULL_VOCABULARY, VocabularySubset
from .attention import DotAttention
from .base import Encoder, Translator


class LSTMEncoderOutput(NamedTuple):
    states: Tensor  # (B, S, H), each at its token's position in the batch
    padding: Tensor  # (B, S), True at padding
    hiddens: Tensor  # (B, layers, H), the final state of each layer
    cells: Tensor


class StockLSTMEncoder(Encoder):
    """Accepts sources that are unsorted by length, and padded on either side."""

    def __init__(self, stock: Any) -> None:
        super().__init__(stock.dictionary)
        self.stock = stock

    def forward(
        self, src_tokens: Tensor, src_lengths: Any = None, **unused: Any
    ) -> LSTMEncoderOutput:
        padding = src_tokens == self.dictionary.pad()
        order = padding.byte().argsort(dim=1, stable=True)  # tokens first, then padding
        lengths = (~padding).sum(1).cpu()
        # A CUDA graph pads beyond the longest source, which fairseq's encoder does not accept.
        tokens = src_tokens.gather(1, order)[:, : int(lengths.max())]
        output = self.stock(tokens, lengths, enforce_sorted=False)
        states, hiddens, cells = (part.transpose(0, 1) for part in output[:3])
        indices = order.argsort(dim=1).clamp(max=states.size(1) - 1)
        states = states[torch.arange(len(states), device=states.device)[:, None], indices]
        return LSTMEncoderOutput(states, padding, hiddens, cells)

    def max_positions(self) -> int:
        return self.stock.max_positions()


class StockLSTMTranslator(Translator):
    """The state is ``(input-feeding vector, ((hidden, cell) for each layer))``."""

    has_static_shapes = True

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock, self.embed_tokens = stock, stock.embed_tokens
        self.max_positions = stock.max_positions()
        self.output = getattr(stock, "fc_out", stock.embed_tokens)
        self.state_size = self.output.weight.size(1)
        self.attention = DotAttention(stock.encoder_output_units)

    @property
    def output_weight(self) -> Tensor:
        return self.output.weight

    def logits(self, states: Tensor, subset: VocabularySubset = FULL_VOCABULARY) -> Tensor:
        return subset.linear(states, self.output.weight, getattr(self.output, "bias", None))

    def forward(
        self, tokens: Tensor, encoder_out: LSTMEncoderOutput
    ) -> tuple[Tensor, Tensor | None]:
        memory, state = self.start(encoder_out)
        steps = []
        for step_tokens in tokens.unbind(1):
            states, weights, state = self.step(step_tokens, state, memory)
            steps.append((states, weights))
        all_states, attention = zip(*steps)
        return torch.stack(all_states, 1), torch.stack(attention, 1) if memory else None

    def start(self, encoder_out: LSTMEncoderOutput) -> tuple[TensorTree, TensorTree]:
        states, padding, hiddens, cells = encoder_out
        if self.stock.encoder_hidden_proj is not None:
            hiddens = _apply_linear(self.stock.encoder_hidden_proj, hiddens)
            cells = _apply_linear(self.stock.encoder_cell_proj, cells)
        layers = tuple((hiddens[:, i], cells[:, i]) for i in range(len(self.stock.layers)))
        memory = self.attention.build_memory(states, padding) if self.stock.attention else ()
        return memory, (torch.zeros_like(layers[0][0]), layers)

    def step(
        self,
        tokens: Tensor,
        state: TensorTree,
        memory: TensorTree,
        layout: RowLayout = DENSE_LAYOUT,
    ) -> tuple[Tensor, Tensor | None, TensorTree]:
        input_feed, previous_layers = state
        x, layers = torch.cat([self.embed_tokens(tokens), input_feed], 1), []
        for layer, (hidden, cell) in zip(self.stock.layers, previous_layers):
            gates = linear(x, layer.weight_ih, layer.bias_ih)
            layers.append(lstm_cell(gates, linear(hidden, layer.weight_hh, layer.bias_hh), cell))
            x = layers[-1][0] + hidden if self.stock.residuals else layers[-1][0]
        input_feed, weights = layers[-1][0], None
        if memory:
            query = _apply_linear(self.stock.attention.input_proj, input_feed)
            context, weights = self.attention.bind_memory(memory, layout)(query)
            combined = torch.cat([context, input_feed], 1)
            input_feed = _apply_linear(self.stock.attention.output_proj, combined).tanh()
        projection = getattr(self.stock, "additional_fc", None)
        states = input_feed if projection is None else _apply_linear(projection, input_feed)
        return states, weights, (input_feed, tuple(layers))

    def create_zero_source(self, batch_size: int) -> LSTMEncoderOutput:
        zeros = self.output_weight.new_zeros(batch_size, 1, self.stock.encoder_output_units)
        final_states = zeros.expand(-1, len(self.stock.layers), -1)
        return LSTMEncoderOutput(zeros, zeros[..., 0].bool(), final_states, final_states)


def _apply_linear(layer: Any, x: Tensor) -> Tensor:
    return linear(x, layer.weight, getattr(layer, "bias", None))
