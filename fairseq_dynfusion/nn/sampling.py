"""Output sampling: selects the vocabulary subset that a training batch scores."""

import math
from typing import NamedTuple

import torch
from fairseq.data import Dictionary
from torch import Tensor

from .loss import NoiseSample
from .vocabulary_subset import VocabularySubset

NOISE_POWER = 0.75  # flattens the unigram distribution, so that rare tokens are sampled too


class OutputSample(NamedTuple):
    subset: VocabularySubset
    targets: Tensor  # (N,) the index of each target in the subset
    noise: NoiseSample | None = None


class PartitionSampler:
    """Jean et al. (2015): a softmax over the targets and the ``size`` most frequent tokens."""

    def __init__(self, dictionary: Dictionary, size: int) -> None:
        counts = _get_token_counts(dictionary)
        self.frequent_ids = counts.argsort(descending=True, stable=True)[:size]

    def __call__(self, targets: Tensor) -> OutputSample:
        self.frequent_ids = self.frequent_ids.to(targets.device)
        ids, subset_indices = torch.cat([targets, self.frequent_ids]).unique(return_inverse=True)
        return OutputSample(VocabularySubset(ids), subset_indices[: len(targets)])


class NCESampler:
    """NCE (Mnih and Teh, 2012), with one sample of ``size`` noise tokens for the whole batch.

    The model learns scores whose normalizer is about V, like that of an untrained model.
    """

    def __init__(self, dictionary: Dictionary, size: int) -> None:
        weights = _get_token_counts(dictionary) ** NOISE_POWER
        self.size, self.probs = size, (weights / weights.sum()).float()

    def __call__(self, targets: Tensor) -> OutputSample:
        self.probs = probs = self.probs.to(targets.device)
        noise_ids = probs.multinomial(self.size, replacement=True)
        ids, subset_indices = torch.cat([targets, noise_ids]).unique(return_inverse=True)
        noise_counts = subset_indices[len(targets) :].bincount(minlength=len(ids))
        log_odds_offsets = probs[ids].log() + math.log(self.size * len(probs))
        noise = NoiseSample(noise_counts, log_odds_offsets)
        return OutputSample(VocabularySubset(ids, True), subset_indices[: len(targets)], noise)


SAMPLERS = {"partition": PartitionSampler, "nce": NCESampler}


def _get_token_counts(dictionary: Dictionary) -> Tensor:
    """Return token counts. ``dict.txt`` omits ``</s>`` and ``<unk>``, so they get the maximum."""
    counts = torch.tensor(dictionary.count, dtype=torch.double).clamp_(min=1)
    counts[[dictionary.eos(), dictionary.unk()]] = counts.max().item()
    return counts
