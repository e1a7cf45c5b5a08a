"""``no_repeat_ngram_size``: no hypothesis contains the same n-gram twice."""

import math

import torch
from torch import Tensor

from ..nn.vocabulary_subset import FULL_VOCABULARY, VocabularySubset


def block_repeated_ngrams(
    log_probs: Tensor, tokens: Tensor, size: int, columns: VocabularySubset = FULL_VOCABULARY
) -> Tensor:
    """Set ``log_probs`` (N, C) to ``-inf`` where they repeat an n-gram of ``tokens`` (N, T)."""
    if tokens.size(1) < size:
        return log_probs
    ngrams, context = tokens.unfold(1, size, 1), tokens[:, None, tokens.size(1) - size + 1 :]
    is_repeat = (ngrams[:, :, :-1] == context).all(2)
    penalties = torch.where(is_repeat, -math.inf, 0.0).to(log_probs)
    return log_probs.scatter_add_(1, columns.to_columns(ngrams[:, :, -1]), penalties)
