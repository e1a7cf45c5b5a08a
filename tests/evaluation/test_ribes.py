import json
import random
from pathlib import Path

import pytest
from shared_data import get_shared_path

from fairseq_dynfusion.evaluation.metrics import Evaluator
from fairseq_dynfusion.evaluation.ribes import align_words, sentence_ribes
from fairseq_dynfusion.evaluation.statistics import RIBES


def compute_ribes(hypothesis, *references):
    return sentence_ribes(hypothesis.split(), [reference.split() for reference in references])


def find_occurrences(ngram, words):
    return [i for i in range(len(words)) if words[i : i + len(ngram)] == ngram]


def align_word_naively(i, hypothesis, reference):
    """Reference implementation: extend the n-gram around index `i` until it is unique."""
    for context_length in range(len(hypothesis)):
        for start in (i - context_length, i):
            if start >= 0 and start + context_length < len(hypothesis):
                ngram = hypothesis[start : start + context_length + 1]
                indices = find_occurrences(ngram, reference)
                if len(indices) == 1 and len(find_occurrences(ngram, hypothesis)) == 1:
                    return indices[0] + i - start
    return None


def generate_random_pairs(count):
    generator = random.Random(1)
    for _ in range(count):
        words = "abcdefgh"[: generator.randint(1, 8)]
        yield [generator.choices(words, k=generator.randint(0, 14)) for _ in range(2)]


@pytest.mark.parametrize("source", ["constructed", "real"])
@pytest.mark.parametrize("column", ["ribes", "ribes_cased"])
def test_equals_ntt_scorer(source, column):
    constructed = Path(__file__).with_name("ribes_constructed.jsonl")
    path = constructed if source == "constructed" else get_shared_path("ribes/cases.jsonl")
    cases = [json.loads(line) for line in path.read_bytes().splitlines()]
    references = [case["ref"] for case in cases]
    evaluator = Evaluator([references], tokenized=True, lowercase=column == "ribes")
    scores = evaluator.statistics([case["hyp"] for case in cases])[:, RIBES]
    assert scores == pytest.approx([case[column] for case in cases], abs=1e-9, rel=0)


def test_one_swap_keeps_five_of_six_pairs_ordered():
    assert compute_ribes("a b d c", "a b c d") == pytest.approx(5 / 6)


def test_best_reference_is_used_and_empty_reference_scores_zero():
    assert compute_ribes("a b c", "c b a", "", "a b c") == 1
    assert compute_ribes("a b c", "") == 0


def test_alignment_matches_naive_implementation():
    for hypothesis, reference in generate_random_pairs(3000):
        indices = (align_word_naively(i, hypothesis, reference) for i in range(len(hypothesis)))
        assert align_words(hypothesis, reference) == [
            index for index in indices if index is not None
        ]


def test_score_is_bounded_and_invariant_to_token_renaming():
    for hypothesis, reference in generate_random_pairs(500):
        score = sentence_ribes(hypothesis, [reference])
        assert 0 <= score <= 1
        renamed = [[word * 2 for word in words] for words in (hypothesis, reference)]
        assert sentence_ribes(renamed[0], renamed[1:]) == score


def test_distinct_words_score_their_kendall_tau():
    generator = random.Random(2)
    for size in range(2, 40):
        order = generator.sample(range(size), size)
        ascending = sum(a < b for i, a in enumerate(order) for b in order[i + 1 :])
        score = sentence_ribes([str(i) for i in order], [[str(i) for i in range(size)]])
        assert score == pytest.approx(ascending / (size * (size - 1) / 2))


def test_long_repetitive_hypothesis_is_scored():
    # Only the full-length n-gram is unique, and it aligns only the first and last words.
    repeated_words = ["the"] * 20_000
    assert sentence_ribes(repeated_words, [repeated_words]) == pytest.approx((2 / 20_000) ** 0.25)
