"""The interface of all language models."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint.vocabulary_validation import TrainingRecord
from ..errors import InputError
from ..nn.precision import get_accumulation_dtype
from ..nn.tensor_tree import TensorTree, merge_rows
from ..nn.vocabulary_subset import VocabularySubset
from ..text.escaping import SPECIAL_TOKENS

# Everything that defines an LM except its float weights: JSON values and top-level NumPy arrays.
Spec = dict[str, Any]


class TextOnlyLMError(InputError):
    """An LM cannot follow the translator token by token. It may still score finished texts."""


class LanguageModel(nn.Module):
    """A next-token predictor over its own vocabulary, constructed from ``spec`` alone.

    ``spec["kind"]`` is the key of the class in ``KINDS``. ``spec["symbols"]`` is the vocabulary,
    which contains ``</s>`` and ``<unk>``. The first input token of a sentence is ``</s>``.

    ``forward`` and ``step`` must return equal features: one vector per token, from which ``logits``
    computes scores. If ``hidden_size`` is set, the features are the hidden state.

    A checkpoint stores ``spec`` and the ``state_dict``. The latter holds only floats, so integer
    tables belong in ``spec`` and in non-persistent buffers. Decoding threads share one instance, so
    no method may modify it.
    """

    hidden_size: int | None = None
    # Set if the dictionary could not be verified to be the one used in training.
    unverified_record: TrainingRecord | None = None
    max_positions: int = 100_000
    has_static_shapes = False  # fixed shapes and no GPU synchronization, as a CUDA graph requires
    has_growing_state = False  # each step enlarges the state, so only ``forward`` can be captured

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.symbols: list[str] = spec["symbols"]
        self.index = {token: token_id for token_id, token in enumerate(self.symbols)}
        for token in self.index.keys() & SPECIAL_TOKENS:  # #fairseq:overwrite may repeat them
            self.index[token] = self.symbols.index(token)
        self.eos, self.unk = self.index["</s>"], self.index["<unk>"]

    def forward(self, tokens: Tensor) -> Tensor:
        """Map right-padded (B, T) ``tokens`` to (B, T, F) features that predict the next tokens."""
        raise NotImplementedError

    def start(self, batch_size: int) -> TensorTree:
        """Return the initial state of ``batch_size`` sentences, before any input token."""
        raise NotImplementedError

    def step(self, tokens: Tensor, state: TensorTree) -> tuple[Tensor, TensorTree]:
        """Consume (N,) ``tokens``; return (N, F) features and a new state. ``state`` is intact."""
        raise NotImplementedError

    def step_where(
        self, mask: Tensor, tokens: Tensor, state: TensorTree
    ) -> tuple[Tensor, TensorTree]:
        """Run ``step`` on the rows where ``mask`` is True. Other rows' features are undefined.

        A subclass whose state grows with each step must override this method.
        """
        features, next_state = self.step(tokens, state)
        return features, merge_rows(mask, next_state, state)

    def logits(self, features: Tensor) -> Tensor:
        """Map (N, F) ``features`` to finite (N, V) logits of the next token."""
        raise NotImplementedError

    def compute_subset_logits(self, features: Tensor, subset: VocabularySubset) -> Tensor:
        """Return the columns of ``logits`` in ``subset``. Override to avoid computing all V."""
        return subset.gather_columns(self.logits(features))

    def get_embeddings(self) -> Tensor | None:
        """Return the (V, embed_dim) token embeddings, or None if the model has none."""
        return None


class FullPrecisionLanguageModel(LanguageModel):
    """An LM whose scores are too inaccurate in fp16. It stays in fp32 under ``half()``."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        def convert_tensor(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if result.is_floating_point() and result.dtype != get_accumulation_dtype(result):
                return tensor.to(result.device, torch.float32)
            return result

        return super()._apply(convert_tensor, *args, **kwargs)
