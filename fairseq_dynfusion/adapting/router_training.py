"""Trains the router of an adapted directory, and selects its threshold on held-out sentences."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..evaluation.statistics import bleu
from ..text.domain_classifier import DomainClassifier, Sentences, count_features

FOLD_COUNT = 5
MAX_SENTENCES = 20_000  # of each kind of training text
MAX_GENERAL_LOSS = 0.2  # BLEU on the general set
MIN_DOMAIN_GAIN = 0.1  # BLEU; a floor, since a system may be selected by another metric


class ClassText(NamedTuple):
    """The source sentences of one class: the domain, or general text."""

    training: Sentences
    validation: Sentences
    trains_on_validation: bool
    # (2, validation sentences, columns): sufficient statistics of the plain and adapted systems
    statistics: np.ndarray | None = None

    def count_features(self, excluded: Sequence[int] = ()) -> np.ndarray:
        """Count the training text without any copy of the validation sentences ``excluded``."""
        held_out = {tuple(self.validation[i]) for i in excluded}
        sentences = [*self.training, *(self.validation if self.trains_on_validation else ())]
        return count_features([ids for ids in sentences if tuple(ids) not in held_out])

    def compute_gain(self, is_routed: np.ndarray | None = None) -> float:
        """Return the BLEU gain of adapting the sentences ``is_routed``, by default all."""
        assert self.statistics is not None
        plain, adapted = self.statistics
        mixed = adapted if is_routed is None else np.where(is_routed[:, None], adapted, plain)
        return float(bleu(mixed.sum(0)) - bleu(plain.sum(0)))


class TrainedRouter(NamedTuple):
    classifier: DomainClassifier
    # Whether each validation sentence is routed to the adapted system, when it is held out.
    domain_routes: np.ndarray
    general_routes: np.ndarray
    is_trained_on_general_set: bool


def sample_sentences[T](sentences: Sequence[T]) -> list[T]:
    """Return at most ``MAX_SENTENCES`` of ``sentences``, in order and deterministically."""
    indices = random.Random(0).sample(range(len(sentences)), min(len(sentences), MAX_SENTENCES))
    return [sentences[i] for i in sorted(indices)]


def train_router(domain: ClassText, general: ClassText) -> TrainedRouter:
    """Train a classifier on all training text, with a threshold from cross-validated scores."""
    domain_counts, general_counts = domain.count_features(), general.count_features()
    classifier = DomainClassifier.from_frequencies(domain_counts, general_counts)
    domain_scores = _cross_validate(domain, general_counts)
    if general.trains_on_validation:
        general_scores = -_cross_validate(general, domain_counts)
    else:
        general_scores = classifier.compute_scores(general.validation)
    threshold = select_threshold(domain, general, domain_scores, general_scores)
    return TrainedRouter(
        classifier._replace(threshold=threshold),
        domain_scores > threshold,
        general_scores > threshold,
        general.trains_on_validation,
    )


def select_threshold(
    domain: ClassText, general: ClassText, domain_scores: np.ndarray, general_scores: np.ndarray
) -> float:
    """Maximize the expected gain on both sets, losing at most ``MAX_GENERAL_LOSS`` on ``general``.

    The expected gain of a set is that of the whole set times its routed fraction. Unlike the
    measured gain, it is monotonic in the threshold, so it does not fit the noise of a small set.
    """
    scores = np.unique([*domain_scores, *general_scores])
    thresholds = np.append((scores[:-1] + scores[1:]) / 2, scores[-1])
    recall, false_positive_rate = (
        1 - np.searchsorted(np.sort(x), thresholds, "right") / len(x)
        for x in (domain_scores, general_scores)
    )
    cost_ratio = 1.0
    if domain.statistics is not None and general.statistics is not None:
        gain = max(domain.compute_gain(), MIN_DOMAIN_GAIN)
        cost_ratio = -general.compute_gain() / gain
    ranked = thresholds[np.argsort(cost_ratio * false_positive_rate - recall, kind="stable")]
    return next(  # the highest threshold routes nothing, so it always qualifies
        float(threshold)
        for threshold in ranked
        if general.statistics is None
        or general.compute_gain(general_scores > threshold) >= -MAX_GENERAL_LOSS
    )


def _cross_validate(text: ClassText, other_counts: np.ndarray) -> np.ndarray:
    """Score each validation sentence as a member of its class, without training on its fold.

    Folds are contiguous, because neighboring sentences often come from one document.
    """
    scores = np.zeros(len(text.validation))
    for fold in np.array_split(np.arange(len(scores)), FOLD_COUNT):
        if (counts := text.count_features(fold.tolist())).any():
            classifier = DomainClassifier.from_frequencies(counts, other_counts)
            scores[fold] = classifier.compute_scores([text.validation[i] for i in fold.tolist()])
    return scores
