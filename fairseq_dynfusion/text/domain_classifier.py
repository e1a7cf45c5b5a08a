"""A naive Bayes classifier that separates a domain's source sentences from general ones."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..io.lines import PathLike

# The hash function is part of the format of an adapted directory.
BUCKET_COUNT = 2**18
_HASH_MULTIPLIER = 100_003
PSEUDO_COUNT = 0.1  # of each feature, in the class with less text

type Sentences = Sequence[Sequence[int]]  # token IDs


class DomainClassifier(NamedTuple):
    """Its features are the hashed unigrams and bigrams of a sentence's token IDs."""

    weights: np.ndarray  # the log-likelihood ratio of each hash bucket
    threshold: float = 0.0

    @staticmethod
    def from_frequencies(domain: np.ndarray, general: np.ndarray) -> DomainClassifier:
        """Estimate the weights from two results of ``count_features``."""
        smoothing = PSEUDO_COUNT / min(domain.sum(), general.sum())
        ratios = (domain / domain.sum() + smoothing) / (general / general.sum() + smoothing)
        return DomainClassifier(np.log(ratios).astype(np.float16))

    @staticmethod
    def load(path: PathLike) -> DomainClassifier:
        try:
            with open(path, "rb") as file, np.load(file, allow_pickle=False) as arrays:
                weights = arrays["weights"].reshape(BUCKET_COUNT)
                return DomainClassifier(weights, float(arrays["threshold"]))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise InputError(f"{path} is damaged; copy the whole directory again.") from None

    def save(self, path: PathLike) -> None:
        np.savez_compressed(path, weights=self.weights, threshold=self.threshold)

    def compute_scores(self, sentences: Sentences) -> np.ndarray:
        """Return the mean feature weight of each sentence. Higher is closer to the domain."""
        return np.array([self.weights[_hash_features(ids)].mean(dtype=float) for ids in sentences])

    def is_in_domain(self, sentences: Sentences) -> np.ndarray:
        return self.compute_scores(sentences) > self.threshold


def count_features(sentences: Sentences) -> np.ndarray:
    """Count the sentences in which each feature occurs, so that a repetition counts once."""
    counts = np.zeros(BUCKET_COUNT)
    for ids in sentences:
        counts[_hash_features(ids)] += 1
    return counts


def _hash_features(ids: Sequence[int]) -> np.ndarray:
    tokens = np.array([0, *ids, 0], dtype=np.int64)  # 0 marks the sentence boundaries
    bigrams = (tokens[:-1] + 1) * _HASH_MULTIPLIER + tokens[1:]
    return np.concatenate([tokens[1:-1], bigrams]) % BUCKET_COUNT
