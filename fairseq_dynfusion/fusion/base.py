"""The interface of a fusion method."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from ..lm.vocabulary_adapters.base import LMOutput, VocabularyAdapter


@dataclass(frozen=True)
class FusionConfig:
    """Constructor argument of a fusion method, which must not keep a reference to ``lm``."""

    state_size: int
    embed_dim: int
    vocabulary_size: int
    lm: VocabularyAdapter
    weight: float  # --fusion-weight


@dataclass(frozen=True)
class FusionInputs:
    """The inputs of a fusion method at N positions. Results at padding positions are ignored."""

    state: Tensor  # s, (N, H)
    logits: Tensor  # z = W s, (N, V)
    lm: LMOutput
    embeddings: Tensor  # the decoder's embedding matrix, (V, embed_dim)

    def plus_output(self, x: Tensor, weight: Tensor, logits: Tensor | None = None) -> Tensor:
        """Return ``logits + x @ weight.T`` for a V-row ``weight``. ``logits`` defaults to z."""
        return self.lm.subset.linear(x, weight, self.logits if logits is None else logits)


class WordAttention(NamedTuple):
    """Attention over W words at N positions."""

    weights: Tensor  # (N, W)
    lm_probs: Tensor  # (N, W)
    symbols: Sequence[str] | None  # the W words; None for the target vocabulary


class Fusion(nn.Module):
    """Base class of fusion methods. It has parameters, but keeps no state between calls.

    The thesis writes three methods as ``W [s; c]``, which equals ``W_s s + W_c c``. Every method is
    therefore the translator's logits plus an LM term.
    """

    # The LM output that the method uses: "log_probs" over the target vocabulary, "logits" over the
    # LM vocabulary, or the "hidden" state. It determines which LMs are compatible.
    reads: str
    freezes_translator = False
    # If True, `logits`, `lm.scores` and `lm.log_probs` may be restricted to a vocabulary subset.
    # Otherwise they cover the whole vocabulary, and the subset is gathered from the result.
    takes_columns = False

    def __init__(self, config: FusionConfig) -> None:
        super().__init__()

    def forward(self, inputs: FusionInputs) -> Tensor:
        """Return the fused (N, V) logits."""
        raise NotImplementedError

    def accepts(self, training_lm: VocabularyAdapter, replacement_lm: VocabularyAdapter) -> bool:
        """Return whether ``replacement_lm`` can replace ``training_lm`` without retraining."""
        if self.reads == "log_probs":
            return replacement_lm.predicts_target
        has_same_vocabulary = replacement_lm.network.symbols == training_lm.network.symbols
        return self.reads == "logits" and has_same_vocabulary

    def compute_logits_without_lm(self, inputs: FusionInputs) -> Tensor:
        """Return the logits without the LM term."""
        return inputs.logits

    # Hooks for ``dynfusion inspect``. Each returns None if the method has no such component.

    def inspect_gate(self, inputs: FusionInputs) -> Tensor | None:
        """Return the (N, gate_size) weights of the LM term. The mean of each row is shown."""
        return None

    def inspect_word_attention(self, inputs: FusionInputs) -> WordAttention | None:
        return None

    def inspect_output_matrix(self) -> Tensor | None:
        """Return ``W_c`` if the logits are ``W_s s + W_c c``. The two norms are compared."""
        return None


def compute_lm_share(fused_log_probs: Tensor, log_probs_without_lm: Tensor) -> Tensor:
    """Return the (N,) total variation distance between two (N, V) log-probability tensors."""
    return fused_log_probs.exp().sub_(log_probs_without_lm.exp()).abs_().sum(1) / 2
