"""The base class of encoders, and the decoder interface that fusion methods depend on."""

from typing import Any

from fairseq.models import FairseqEncoder
from torch import Tensor, nn

from ..nn.row_layout import DENSE_LAYOUT, RowLayout
from ..nn.tensor_tree import TensorTree, select_rows
from ..nn.vocabulary_subset import FULL_VOCABULARY, VocabularySubset


class Encoder(FairseqEncoder):
    """An encoder whose output is a tensor tree with one row per sentence."""

    def reorder_encoder_out(self, encoder_out: Any, new_order: Tensor) -> Any:
        return select_rows(encoder_out, new_order)


class Translator(nn.Module):
    """Computes the decoder state ``s``, the input of fusion, from the source and target prefix.

    ``forward`` (whole sentences) and ``step`` (incremental) must give equal results. Attention
    weights cover the source positions of the input batch, including padding.
    """

    embed_tokens: nn.Embedding
    state_size: int
    max_positions: int = 100_000
    has_static_shapes = False  # fixed shapes and no GPU synchronization, as a CUDA graph requires
    has_growing_state = False  # each step enlarges the state, so only ``forward`` can be captured

    @property
    def output_weight(self) -> Tensor:
        """The (V, H) matrix that maps ``s`` to the translator's logits."""
        raise NotImplementedError

    @property
    def vocabulary_size(self) -> int:
        return len(self.output_weight)

    def logits(self, states: Tensor, subset: VocabularySubset = FULL_VOCABULARY) -> Tensor:
        """Map (N, H) ``states`` to the logits of the tokens in ``subset`` (equation 2.1.9)."""
        return subset.linear(states, self.output_weight)

    def forward(self, tokens: Tensor, encoder_out: Any) -> tuple[Tensor, Tensor | None]:
        """Map the (B, T) previous ``tokens`` to states (B, T, H) and attention (B, T, S)."""
        raise NotImplementedError

    def start(self, encoder_out: Any) -> tuple[TensorTree, TensorTree]:
        """Return the constant memory and the initial state, each with one row per sentence."""
        raise NotImplementedError

    def step(
        self,
        tokens: Tensor,
        state: TensorTree,
        memory: TensorTree,
        layout: RowLayout = DENSE_LAYOUT,
    ) -> tuple[Tensor, Tensor | None, TensorTree]:
        """Map the (N,) previous ``tokens`` to states (N, H), attention (N, S) and the next state.

        ``memory`` has one row for each sentence of ``layout``.
        """
        raise NotImplementedError

    def create_zero_source(self, batch_size: int) -> Any:
        """Return an all-zero ``encoder_out`` for ``batch_size`` sentences, for the internal LM."""
        raise NotImplementedError
