import gc

import pytest

from fairseq_dynfusion.evaluation.metrics import Evaluator


def test_evaluators_do_not_leak_mecab_taggers():
    tagger_class = pytest.importorskip("MeCab").Tagger

    def count_taggers_after_evaluation():
        Evaluator([["京都に行った。"]], "ja")
        gc.collect()
        return sum(type(instance) is tagger_class for instance in gc.get_objects())

    assert 0 < count_taggers_after_evaluation() == count_taggers_after_evaluation()
