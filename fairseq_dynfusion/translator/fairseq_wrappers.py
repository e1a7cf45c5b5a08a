"""Wraps any other fairseq translator, which runs on its own encoder and incremental decoder."""

from __future__ import annotations

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from fairseq.models import FairseqEncoder, FairseqIncrementalDecoder
from fairseq.modules import BeamableMM
from torch import Tensor
from torch.utils._pytree import tree_map

from ..nn.row_layout import DENSE_LAYOUT, RowLayout
from ..nn.tensor_tree import TensorTree
from ..nn.vocabulary_subset import FULL_VOCABULARY, VocabularySubset
from .base import Translator


class FairseqEncoderWrapper(FairseqEncoder):
    """Its output is ``(batch size, output of the stock encoder)``."""

    def __init__(self, stock: Any) -> None:
        super().__init__(stock.dictionary)
        self.stock = stock

    def forward(self, src_tokens: Tensor, src_lengths: Any = None, **unused: Any) -> Any:
        lengths = (src_tokens != self.dictionary.pad()).sum(1)
        order = lengths.argsort(descending=True, stable=True)  # as recurrent encoders require
        output = self.stock(src_tokens[order], src_lengths=lengths[order])
        return self.reorder_encoder_out((len(order), output), order.argsort())

    def reorder_encoder_out(self, encoder_out: Any, new_order: Tensor) -> Any:
        copied = tree_map(lambda leaf: leaf, encoder_out[1])  # some encoders reorder in place
        return len(new_order), self.stock.reorder_encoder_out(copied, new_order)

    def max_positions(self) -> int:
        return self.stock.max_positions()


class _State(tuple):  # type: ignore[type-arg]
    """``(previous tokens, row indices at the last step)``, with fairseq's state attached.

    A search can reorder only tensors. The row indices let the next step apply the same order to
    the attached state, whose layout only the stock model knows.
    """

    attached: SimpleNamespace

    def _make(self, parts: Iterable[Tensor]) -> _State:
        state = _State(parts)
        state.attached = self.attached
        return state


class FairseqDecoderWrapper(Translator):
    """Its output states are the stock model's log-probabilities."""

    has_growing_state = True

    def __init__(self, stock: Any, encoder: FairseqEncoderWrapper, vocabulary_size: int) -> None:
        super().__init__()
        self.stock, self.encoder = stock, encoder
        self.state_size, self.max_positions = vocabulary_size, stock.max_decoder_positions()
        for module in stock.modules():
            if isinstance(module, BeamableMM):  # it would expect a full beam at the first step
                module.set_beam_size(None)

    @property
    def vocabulary_size(self) -> int:
        return self.state_size

    def logits(self, states: Tensor, subset: VocabularySubset = FULL_VOCABULARY) -> Tensor:
        return subset.gather_columns(states)

    def forward(self, tokens: Tensor, encoder_out: Any) -> tuple[Tensor, Tensor | None]:
        return self._compute_log_probs(tokens, encoder_out=encoder_out[1])

    def start(self, encoder_out: Any) -> tuple[TensorTree, TensorTree]:
        row_indices = torch.arange(encoder_out[0], device=next(self.parameters()).device)
        state = _State((row_indices.new_empty(len(row_indices), 0), row_indices))
        state.attached = SimpleNamespace(encoder_out=encoder_out, incremental={})
        return (), state

    def step(
        self, tokens: Tensor, state: Any, memory: TensorTree, layout: RowLayout = DENSE_LAYOUT
    ) -> tuple[Tensor, Tensor | None, TensorTree]:
        previous_tokens, row_indices = state
        attached, decoder = state.attached, self.stock.decoder
        attached.encoder_out = self.encoder.reorder_encoder_out(attached.encoder_out, row_indices)
        options = {"encoder_out": attached.encoder_out[1]}
        if isinstance(decoder, FairseqIncrementalDecoder):
            if previous_tokens.size(1):
                decoder.reorder_incremental_state_scripting(attached.incremental, row_indices)
            options["incremental_state"] = attached.incremental
        previous_tokens = torch.cat([previous_tokens, tokens[:, None]], 1)
        log_probs, attention = self._compute_log_probs(previous_tokens, **options)
        state = state._make((previous_tokens, torch.arange(len(tokens), device=tokens.device)))
        return log_probs[:, -1], None if attention is None else attention[:, -1], state

    def create_zero_source(self, batch_size: int) -> Any:
        def clear_state(leaf: Any) -> Any:
            is_state = torch.is_tensor(leaf) and leaf.is_floating_point()
            return torch.zeros_like(leaf) if is_state else leaf

        device = next(self.parameters()).device
        eos_tokens = torch.full((batch_size, 1), self.encoder.dictionary.eos(), device=device)
        return tree_map(clear_state, self.encoder(eos_tokens))

    def _compute_log_probs(self, tokens: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
        output = self.stock.decoder(tokens, **options)
        attention = output[1] if len(output) > 1 else None
        attention = attention.get("attn") if isinstance(attention, dict) else attention
        attention = attention[0] if isinstance(attention, list) and attention else attention
        log_probs = self.stock.get_normalized_probs(output, True, None)
        return log_probs, attention if torch.is_tensor(attention) else None
