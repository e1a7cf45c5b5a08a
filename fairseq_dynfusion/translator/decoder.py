"""The recurrent decoder with input feeding, equations 2.1.5-2.1.9."""

from collections.abc import Callable
from typing import Any

import torch
from fairseq.data import Dictionary
from fairseq.models.lstm import Embedding
from fairseq.modules import FairseqDropout
from torch import Tensor, nn

from ..nn.matmul import Linear, PackedMatmul
from ..nn.precision import get_compute_dtype
from ..nn.recurrent import lstm_cell
from ..nn.row_layout import DENSE_LAYOUT, RowLayout
from ..nn.tensor_tree import TensorTree
from .attention import ATTENTIONS
from .base import Translator
from .encoder import EncoderOutput


class LSTMTranslator(Translator):
    """An LSTM decoder with the state ``(s, ((hidden, cell) for each layer))``.

    The first layer's weights are split by input. The embedding's contribution to the gates does not
    depend on earlier steps, so ``forward`` computes it in one matmul outside the time loop.
    """

    has_static_shapes = True
    input_gates: Any  # ModuleLists with one Linear per layer
    recurrent_gates: Any

    def __init__(
        self,
        dictionary: Dictionary,
        *,
        embed_dim: int,
        hidden_size: int,
        out_dim: int,
        layers: int,
        attention: str,
        tied: bool,
        dropout_in: float,
        dropout_out: float,
    ) -> None:
        super().__init__()
        self.hidden_size, self.state_size = hidden_size, out_dim
        self.embed_tokens = Embedding(len(dictionary), embed_dim, dictionary.pad())
        input_sizes = [embed_dim] + [hidden_size] * (layers - 1)
        recurrent_sizes = [out_dim + hidden_size] + [hidden_size] * (layers - 1)
        gate_size = 4 * hidden_size
        self.input_gates = nn.ModuleList(Linear(size, gate_size, bias=True) for size in input_sizes)
        self.recurrent_gates = nn.ModuleList(Linear(size, gate_size) for size in recurrent_sizes)
        attention_class = ATTENTIONS[attention]
        self.attention = attention_class(hidden_size) if attention_class else None
        self.combine = Linear(2 * hidden_size if attention_class else hidden_size, out_dim)
        self.output = None if tied else Linear(out_dim, len(dictionary))
        self.dropout_in = FairseqDropout(dropout_in, module_name="LSTMTranslator")
        self.dropout_out = FairseqDropout(dropout_out, module_name="LSTMTranslator")

    @property
    def output_weight(self) -> Tensor:
        return (self.embed_tokens if self.output is None else self.output).weight

    def forward(self, tokens: Tensor, encoder_out: EncoderOutput) -> tuple[Tensor, Tensor | None]:
        memory, state = self.start(encoder_out)
        advance = self._build_step_function(memory)
        states, attention = [], []
        for gates in self._compute_embedding_gates(tokens.T).unbind(0):
            weights, state = advance(gates, state)
            states.append(state[0])
            attention.append(weights)
        return torch.stack(states, 1), torch.stack(attention, 1) if self.attention else None

    def start(self, encoder_out: EncoderOutput) -> tuple[TensorTree, TensorTree]:
        states, padding_mask, final_hidden = encoder_out
        hidden = final_hidden.to(get_compute_dtype(self.combine.weight))  # 2.1.5
        layers = ((hidden, torch.zeros_like(hidden)),) * len(self.input_gates)
        memory = self.attention.build_memory(states, padding_mask) if self.attention else ()
        return memory, (hidden.new_zeros(len(hidden), self.state_size), layers)

    def step(
        self,
        tokens: Tensor,
        state: TensorTree,
        memory: TensorTree,
        layout: RowLayout = DENSE_LAYOUT,
    ) -> tuple[Tensor, Tensor | None, TensorTree]:
        advance = self._build_step_function(memory, layout)
        weights, state = advance(self._compute_embedding_gates(tokens), state)
        return state[0], weights, state

    def create_zero_source(self, batch_size: int) -> EncoderOutput:
        zeros = self.combine.weight.new_zeros(batch_size, 1, self.hidden_size)
        return EncoderOutput(zeros, zeros[..., 0].bool(), zeros[:, 0])

    def _compute_embedding_gates(self, tokens: Tensor) -> Tensor:
        return self.input_gates[0](self.dropout_in(self.embed_tokens(tokens).tanh()))  # 2.1.7

    def _build_step_function(
        self, memory: TensorTree, layout: RowLayout = DENSE_LAYOUT
    ) -> Callable[[Tensor, TensorTree], TensorTree]:
        """Return the recurrence, which maps (gates, state) to (attention, state)."""
        recurrent = [PackedMatmul(layer.weight) for layer in self.recurrent_gates]
        upper_layers = [
            (PackedMatmul(layer.weight), layer.bias) for layer in list(self.input_gates)[1:]
        ]
        combine = PackedMatmul(self.combine.weight)
        attend = self.attention.bind_memory(memory, layout) if self.attention else None

        def advance(gates: Tensor, state: TensorTree) -> TensorTree:
            input_feed, ((hidden, cell), *upper_states) = state
            hidden_gates = recurrent[0](torch.cat([input_feed, hidden], 1))
            layers = [lstm_cell(gates, hidden_gates, cell)]  # 2.1.6
            for (project_input, bias), project_hidden, (hidden, cell) in zip(
                upper_layers, recurrent[1:], upper_states
            ):
                gates = project_input(self.dropout_out(layers[-1][0]), bias)
                layers.append(lstm_cell(gates, project_hidden(hidden), cell))
            x, weights = layers[-1][0], None
            if attend:
                context, weights = attend(x)
                x = torch.cat([x, context], 1)
            return weights, (self.dropout_out(combine(x).tanh()), tuple(layers))  # 2.1.8

        return advance
