"""The interface of a vocabulary adapter, and the LM output that fusion methods use."""

from __future__ import annotations

from functools import cached_property

from fairseq.data import Dictionary
from fairseq.modules import FairseqDropout
from torch import Tensor, nn

from ...nn.tensor_tree import TensorTree
from ...nn.vocabulary_subset import FULL_VOCABULARY, VocabularySubset
from ..base import LanguageModel


class VocabularyAdapter(nn.Module):
    """Wraps a frozen LM so that it consumes token ids of the target vocabulary.

    ``forward`` and ``step`` must give equal results, and position t must not depend on later
    tokens. Both return ``lm_features``: a tuple of tensors, starting with the LM's features, from
    which ``LMOutput`` computes predictions on demand. Lookup tables are non-persistent buffers,
    rebuilt from the two vocabularies.
    """

    shares_vocabulary = False  # the LM and target vocabularies are equal, in any order
    predicts_target = True  # compute_log_probs is implemented
    has_static_shapes = False  # as for LanguageModel

    def __init__(self, network: LanguageModel, target_dict: Dictionary) -> None:
        super().__init__()
        self.network = network.requires_grad_(False)
        for module in network.modules():
            if isinstance(module, FairseqDropout):  # --retain-dropout would enable these
                module.p = 0.0
        self.eval()

    def train(self, mode: bool = True) -> VocabularyAdapter:
        return super().train(False)

    def forward(self, tokens: Tensor) -> TensorTree:
        """Map right-padded (B, T) ``tokens``, ``</s>`` first, to (B, T, ...) ``lm_features``."""
        raise NotImplementedError

    def start(self, batch_size: int) -> TensorTree:
        """Return the state of ``batch_size`` sentences before their initial ``</s>``."""
        raise NotImplementedError

    def step(self, tokens: Tensor, state: TensorTree) -> tuple[TensorTree, TensorTree]:
        """Consume (N,) target ``tokens``; return (N, ...) ``lm_features`` and a new state."""
        raise NotImplementedError

    def compute_log_probs(self, output: LMOutput) -> Tensor:
        """Return finite (N, V) log-probabilities of the next target token, in at least fp32."""
        raise NotImplementedError

    def compute_scores(self, output: LMOutput) -> Tensor:
        """Return ``output.log_probs`` up to a constant per row. Override if that is cheaper."""
        return output.log_probs

    def compute_coverage(self, target_dict: Dictionary) -> float:
        """Return the fraction of tokens counted in ``target_dict`` that the LM covers."""
        raise NotImplementedError


class LMOutput:
    """The LM's output at N positions. Vocabulary-sized tensors are computed on demand."""

    def __init__(
        self,
        adapter: VocabularyAdapter,
        lm_features: TensorTree,
        subset: VocabularySubset = FULL_VOCABULARY,
    ) -> None:
        self.adapter = adapter
        self.lm_features = lm_features
        self.subset = subset

    @property
    def whole(self) -> LMOutput:
        """The same output over the whole target vocabulary."""
        return self if self.subset is FULL_VOCABULARY else LMOutput(self.adapter, self.lm_features)

    @property
    def hidden(self) -> Tensor:
        """(N, F) features of the LM."""
        return self.lm_features[0]

    @cached_property
    def logits(self) -> Tensor:
        """Logits over the LM vocabulary."""
        return self.adapter.network.logits(self.hidden)

    @cached_property
    def log_probs(self) -> Tensor:
        """``log p`` of the target tokens in ``subset``."""
        return self.subset.gather_columns(self.adapter.compute_log_probs(self))

    @cached_property
    def scores(self) -> Tensor:
        """``log p`` plus a constant per row, which a later softmax cancels."""
        if self.subset.requires_normalization:
            return self.log_probs
        return self.adapter.compute_scores(self)
