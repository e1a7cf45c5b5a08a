"""The decoder of every fused model: a translator, a frozen LM and a fusion method."""

from typing import Any

from fairseq.data import Dictionary
from torch import Tensor

from ..fusion.base import Fusion, FusionInputs
from ..lm.vocabulary_adapters.base import LMOutput, VocabularyAdapter
from ..nn.row_layout import DENSE_LAYOUT, RowLayout
from ..nn.tensor_tree import TensorTree, tree_map
from ..nn.vocabulary_subset import FULL_VOCABULARY, VocabularySubset
from ..translator.base import Translator
from .incremental_decoder import IncrementalDecoder, Prediction
from .language_tags import LanguageTags


class FusedDecoder(IncrementalDecoder):
    """With ``--fusion none``, ``lm`` and ``fusion`` are None."""

    def __init__(
        self,
        dictionary: Dictionary,
        precision: str,
        translator: Translator,
        lm: VocabularyAdapter | None,
        fusion: Fusion | None,
    ) -> None:
        super().__init__(dictionary, precision)
        self.translator = translator
        self.lm = lm
        self.fusion = fusion
        self.tags = LanguageTags()

    @property
    def adapters(self) -> list[VocabularyAdapter]:
        return [self.lm] if self.lm else []

    @property
    def has_static_shapes(self) -> bool:
        return all(part.has_static_shapes for part in (self.translator, *self.adapters))

    @property
    def has_static_step(self) -> bool:
        """Whether ``step`` too can be captured in a CUDA graph."""
        parts = [self.translator, *(adapter.network for adapter in self.adapters)]
        return self.has_static_shapes and not any(part.has_growing_state for part in parts)

    @property
    def max_vocabulary_size(self) -> int:
        """The size of the largest vocabulary, among the translator's and the LMs'."""
        sizes = [len(adapter.network.symbols) for adapter in self.adapters]
        return max([self.translator.vocabulary_size, *sizes])

    def max_positions(self) -> int:
        limits = [adapter.network.max_positions for adapter in self.adapters]
        return min([self.translator.max_positions, *limits])

    def read(self, tokens: Tensor, encoder_out: Any) -> tuple[Tensor, Tensor | None, TensorTree]:
        """(B, T) previous tokens -> the translator's states and attention, and LM features."""
        states, attention = self.translator(tokens, encoder_out)
        return states, attention, self.lm(tokens) if self.lm else ()

    def build_fusion_inputs(
        self, states: Tensor, lm_features: TensorTree, subset: VocabularySubset = FULL_VOCABULARY
    ) -> FusionInputs:
        """The inputs of the fusion method at rows of ``read``."""
        assert self.lm is not None
        logits = self.translator.logits(states, subset)
        lm = LMOutput(self.lm, lm_features, subset)
        return FusionInputs(states, logits, lm, self.translator.embed_tokens.weight)

    def fuse(
        self, states: Tensor, lm_features: TensorTree, subset: VocabularySubset = FULL_VOCABULARY
    ) -> tuple[Tensor, LMOutput | None]:
        """Rows of ``read`` -> (N, C) logits, and the LM's output for further use."""
        if self.fusion is None:
            return self.translator.logits(states, subset), None
        if subset is not FULL_VOCABULARY and not self.fusion.takes_columns:
            lm = LMOutput(self.lm, lm_features, subset)  # type: ignore[arg-type]
            return subset.gather_columns(self.fuse(states, lm_features)[0]), lm
        inputs = self.build_fusion_inputs(states, lm_features, subset)
        return self.fusion(inputs), inputs.lm

    def predict_all(self, tokens: Tensor, encoder_out: Any) -> Prediction:
        rows = tree_map(lambda t: t.flatten(0, 1), self.read(tokens, encoder_out))
        states, attention, lm_features = rows
        logits, lm = self.fuse(states, lm_features)
        return Prediction(logits, attention, lm)

    def start(self, batch_size: int, encoder_out: Any) -> tuple[TensorTree, TensorTree]:
        memory, state = self.translator.start(encoder_out)
        return memory, (state, self.lm.start(batch_size) if self.lm else ())

    def step(
        self,
        tokens: Tensor,
        state: TensorTree,
        memory: TensorTree,
        subset: VocabularySubset = FULL_VOCABULARY,
        layout: RowLayout = DENSE_LAYOUT,
    ) -> tuple[Prediction, TensorTree]:
        translator_state, lm_state = state
        states, attention, translator_state = self.translator.step(
            tokens, translator_state, memory, layout
        )
        lm_features, lm_state = self.lm.step(tokens, lm_state) if self.lm else ((), ())
        logits, lm = self.fuse(states, lm_features, subset)
        return Prediction(logits, attention, lm), (translator_state, lm_state)
