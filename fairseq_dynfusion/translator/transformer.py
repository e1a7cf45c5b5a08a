"""fairseq's Transformer as an encoder and a translator."""

from typing import Any, NamedTuple

import torch
from fairseq.data import Dictionary
from torch import Tensor, nn

from ..nn.row_layout import DENSE_LAYOUT, RowLayout
from ..nn.tensor_tree import TensorTree
from ..nn.transformer_stack import TransformerConfig, TransformerStack, build_output_layer
from .base import Encoder, Translator


class EncoderOutput(NamedTuple):
    states: Tensor  # (B, S, H), aligned with src_tokens
    padding_mask: Tensor  # (B, S), True at padding


class TransformerEncoder(Encoder):
    def __init__(
        self, dictionary: Dictionary, embed_tokens: nn.Embedding, config: TransformerConfig
    ) -> None:
        super().__init__(dictionary)
        self.embed_tokens = embed_tokens
        self.stack = TransformerStack(config, dictionary.pad())

    def forward(self, src_tokens: Tensor, src_lengths: Any = None, **unused: Any) -> EncoderOutput:
        padding_mask = src_tokens == self.dictionary.pad()
        states = self.stack.encode(self.embed_tokens(src_tokens), padding_mask)
        return EncoderOutput(states, padding_mask)

    def max_positions(self) -> int:
        return self.stack.config.max_positions


class TransformerTranslator(Translator):
    """A Transformer decoder. Like fairseq, it returns the last layer's head-averaged attention."""

    has_static_shapes = has_growing_state = True

    def __init__(
        self, embed_tokens: nn.Embedding, config: TransformerConfig, source_dim: int, tied: bool
    ) -> None:
        super().__init__()
        assert embed_tokens.padding_idx is not None
        self.pad, self.source_dim = embed_tokens.padding_idx, source_dim
        self.state_size, self.max_positions = config.output_dim, config.max_positions
        self.embed_tokens = embed_tokens
        self.stack = TransformerStack(config, self.pad, source_dim)
        output_sizes = config.output_dim, embed_tokens.num_embeddings
        self.output_projection = None if tied else build_output_layer(*output_sizes)

    @property
    def output_weight(self) -> Tensor:
        return (self.output_projection or self.embed_tokens).weight

    def forward(self, tokens: Tensor, encoder_out: EncoderOutput) -> tuple[Tensor, Tensor | None]:
        memory = self.stack.build_memory(*encoder_out)
        return self.stack(self.embed_tokens(tokens), tokens == self.pad, memory)

    def start(self, encoder_out: EncoderOutput) -> tuple[TensorTree, TensorTree]:
        return self.stack.build_step_memory(*encoder_out), self.stack.start(len(encoder_out.states))

    def step(
        self,
        tokens: Tensor,
        state: TensorTree,
        memory: TensorTree,
        layout: RowLayout = DENSE_LAYOUT,
    ) -> tuple[Tensor, Tensor | None, TensorTree]:
        return self.stack.step(self.embed_tokens(tokens), state, memory, layout)

    def create_zero_source(self, batch_size: int) -> EncoderOutput:
        zeros = self.embed_tokens.weight.new_zeros(batch_size, 1, self.source_dim)
        return EncoderOutput(zeros, zeros.new_zeros(batch_size, 1, dtype=torch.bool))
