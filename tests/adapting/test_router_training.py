"""The router's classifier and threshold, and the translation memory, without any model."""

import random

import numpy as np
import pytest

from fairseq_dynfusion import InputError
from fairseq_dynfusion.adapting.router_training import ClassText, select_threshold, train_router
from fairseq_dynfusion.evaluation.metrics import Evaluator
from fairseq_dynfusion.text.domain_classifier import DomainClassifier
from fairseq_dynfusion.text.translation_memory import TranslationMemory


def sample_sentences(tokens, count, seed):
    rng = random.Random(seed)
    return [rng.choices(tokens, k=10) for _ in range(count)]


def test_stored_classifier_separates_unseen_sentences(tmp_path):
    domain_tokens, general_tokens = range(4, 60), range(30, 90)
    router = train_router(
        ClassText([], sample_sentences(domain_tokens, 50, 0), True),
        ClassText(
            sample_sentences(general_tokens, 500, 1), sample_sentences(general_tokens, 50, 2), False
        ),
    )
    router.classifier.save(tmp_path / "router.npz")
    classifier = DomainClassifier.load(tmp_path / "router.npz")
    assert classifier.is_in_domain(sample_sentences(domain_tokens, 200, 3)).mean() > 0.9
    assert classifier.is_in_domain(sample_sentences(general_tokens, 200, 4)).mean() < 0.1


@pytest.mark.parametrize("has_training_set", [True, False])
def test_threshold_is_not_selected_on_training_sentences(has_training_set):
    """Both classes have one distribution, so only memorization could separate them."""
    dev, general, training = (sample_sentences(range(4, 500), 200, seed) for seed in range(3))
    router = train_router(
        ClassText(dev, dev, True),  # the memory contains the dev set
        ClassText(training * has_training_set, general, not has_training_set),
    )
    assert router.domain_routes.mean() - router.general_routes.mean() < 0.2
    assert router.classifier.is_in_domain(dev).all()


def test_threshold_limits_the_measured_general_loss():
    references = [f"a{i} b{i} c{i} d{i} e{i}" for i in range(10)]
    right, wrong = map(Evaluator([references], "en").statistics, (references, ["x y z v w"] * 10))
    domain_scores, general_scores = np.arange(10.0) + 7.5, np.arange(10.0)
    domain = ClassText([], [], True, np.stack([wrong, right]))
    harmed = ClassText([], [], False, np.stack([right, [*wrong[:8], right[8], wrong[9]]]))
    assert 9 < select_threshold(domain, harmed, domain_scores, general_scores) < 9.5
    unharmed = ClassText([], [], False, np.stack([right, [*wrong[:8], *right[8:]]]))
    assert 7 < select_threshold(domain, unharmed, domain_scores, general_scores) < 7.5


def test_pickled_router_is_rejected(tmp_path):
    np.savez(tmp_path / "router.npz", weights=np.array([{}]), threshold=0.0)
    with pytest.raises(InputError, match="router.npz is damaged"):
        DomainClassifier.load(tmp_path / "router.npz")


def test_memory_normalizes_sources_and_preserves_targets(tmp_path):
    target = "Prix\u00a0:  １０\u3000€"
    pairs = [("Cafe\u0301  price ", target), ("Two", "a\r\nb"), ("Empty", " "), ("", "x")]
    TranslationMemory.from_pairs(pairs).save(tmp_path / "memory.json")
    memory = TranslationMemory.load(tmp_path / "memory.json")
    assert memory.get("\ufeffCafé\tprice") == target and memory.get("Two") == "a b"
    assert [memory.get(x) for x in ("café price", "Café price.", "Empty", "")] == [None] * 4


@pytest.mark.parametrize("targets, expected", [("aab", "a"), ("ab", "b"), ("abba", "a")])
def test_memory_prefers_the_most_frequent_then_the_last_target(targets, expected):
    assert TranslationMemory.from_pairs(("source", x) for x in targets).get("source") == expected
