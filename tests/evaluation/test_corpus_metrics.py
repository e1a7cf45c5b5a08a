import random

import numpy as np
import pytest
from sacrebleu.metrics import BLEU, CHRF
from shared_data import get_shared_path

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.evaluation import statistics
from fairseq_dynfusion.evaluation.comparison import compare
from fairseq_dynfusion.evaluation.metrics import Evaluator
from fairseq_dynfusion.io.lines import read_lines

WORDS = ["a", "A", "cat", "sat,", "on", "3.5", "é", "𠮷"]


def generate_corpus(generator, line_count, min_length=0):
    lengths = (generator.randint(min_length, 9) for _ in range(line_count))
    return [" ".join(generator.choices(WORDS, k=length)) for length in lengths]


def assert_equals_sacrebleu(hypotheses, references, lang, lowercase=False):
    result = compare(Evaluator(references, lang, lowercase=lowercase), {"system": hypotheses})
    bleu, chrf = BLEU(trg_lang=lang, lowercase=lowercase), CHRF(lowercase=lowercase)
    expected = bleu.corpus_score(hypotheses, references)
    (system,) = result.systems
    assert system.bleu == pytest.approx(expected.score, abs=1e-9)
    assert system.length_ratio == pytest.approx(expected.ratio)
    assert system.chrf == chrf.corpus_score(hypotheses, references).score
    assert result.signatures["bleu"] == str(bleu.get_signature())
    assert result.signatures["chrf"] == str(chrf.get_signature())


def test_random_corpus_scores_match_sacrebleu():
    generator = random.Random(3)
    for line_count in [1, 2, 3] * 60 + [128, 300]:  # tiny corpora cover smoothing and zero counts
        references = [
            generate_corpus(generator, line_count, 1) for _ in range(generator.randint(1, 3))
        ]
        assert_equals_sacrebleu(
            generate_corpus(generator, line_count), references, "en", generator.random() < 0.5
        )


@pytest.mark.parametrize("lang", ["en", "ja"])
def test_real_text_scores_match_sacrebleu(lang):
    lines = list(read_lines(next(get_shared_path("kyoto").glob(f"dev.{lang}*"))))[:301]
    spliced = [a[: len(a) // 2] + b[len(b) // 2 :] for a, b in zip(lines, lines[1:])]
    assert_equals_sacrebleu(spliced, [lines[:-1]], lang)


def test_summed_nbest_statistics_score_any_selection():
    evaluator = Evaluator([["a b c d", "e f g h"]], tokenized=True)
    rows = evaluator.statistics(["e f h g", "a b c d", "e f g h"], ids=[1, 0, 1])
    sums = rows[np.array([[1, 2], [1, 0]])].sum(axis=1)
    assert statistics.bleu(sums) == pytest.approx([100, 100 * (4 / 6 * 2 / 4 * 1 / 2) ** 0.25])
    assert statistics.ribes(sums) == pytest.approx([100, 100 * (1 + 5 / 6) / 2])


@pytest.mark.parametrize(
    "references, hypotheses, message",
    [
        (["a b"], ["a b"], "a list of sentences for each reference"),
        ([["a"], ["a", "b"]], ["a"], r"\[1, 2\] sentences"),
        ([[]], [], "empty"),
        ([["a", "b"]], ["a"], "1 translations for 2 references"),
        ([["a", "b"]], "ab", "not as one string"),
    ],
)
def test_malformed_inputs_are_rejected(references, hypotheses, message):
    with pytest.raises(InputError, match=message):
        Evaluator(references, "en").statistics(hypotheses)
