"""Adapter selection for a word-level LM, and training and decoding with each adapter."""

import pytest
import toy
from subword_training import assert_search_equals_rescoring, train_on_subwords

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.lm.vocabulary_adapters.factory import (
    build_vocabulary_adapter,
    get_adapter_name,
)

BPE = ["ka@@", "ki@@", "ku@@", "sa@@", "ra@@", "ka", "ki", "ku", "sa", "ra"]
SENTENCEPIECE = ["▁ka", "▁ki", "▁ku", "▁sa", "▁ra", "ka", "ki", "ku", "sa", "ra"]


def build_adapter(directory, lm_vocabulary, target):
    return build_vocabulary_adapter(str(toy.save_lm(directory, lm_vocabulary)), None, target)


@pytest.mark.parametrize(
    "lm_vocabulary, subwords, expected",
    [
        (toy.WORDS, toy.WORDS[::-1], "symbols"),
        (toy.WORDS, BPE, "words-bpe"),
        (toy.WORDS, SENTENCEPIECE, "words-sentencepiece"),
        ([*toy.WORDS, *map(str, range(200)), "me@@"], BPE, "words-bpe"),
    ],
)
def test_subword_type_is_detected_and_logged(tmp_path, caplog, lm_vocabulary, subwords, expected):
    with caplog.at_level("INFO"):
        assert (
            get_adapter_name(build_adapter(tmp_path, lm_vocabulary, toy.build_dictionary(subwords)))
            == expected
        )
    assert f"adapter {expected}, covers " in caplog.text


@pytest.mark.parametrize(
    "lm_vocabulary, subwords, message",
    [
        (BPE, toy.WORDS, r"has BPE \w+ \(@@\), but the target vocabulary has whole words"),
        (SENTENCEPIECE, BPE, "has (?i:sentencepiece) .*or on whole words"),
        (toy.WORDS, ["Ġka", "Ġki", "ka"], "target vocabulary has byte-level"),
        (toy.WORDS, ["x@@", "y@@", "z", "ka"], "barely overlap"),
        ([*BPE, *(f"{i}@@" for i in range(60))], BPE, "other subwords than the translator"),
    ],
)
def test_incompatible_vocabularies_are_rejected(tmp_path, lm_vocabulary, subwords, message):
    with pytest.raises(InputError, match=message):
        build_adapter(tmp_path, lm_vocabulary, toy.build_dictionary(subwords))


@pytest.mark.parametrize("subwords", [BPE, SENTENCEPIECE])
def test_subwords_of_unsegmented_text_are_rejected(tmp_path, subwords):
    target = toy.build_dictionary(subwords)
    inner_subwords = [s for s in subwords if s.endswith("@@")] or subwords[5:]
    for subword in inner_subwords:
        target.add_symbol(subword, n=15)
    with pytest.raises(InputError, match="different word segmentation"):
        build_adapter(tmp_path, toy.WORDS, target)


@pytest.mark.parametrize(
    "subword, size, fusion", [("bpe", 3, "dynamic"), ("sentencepiece", 14, "gated")]
)
def test_search_matches_rescoring_after_training(tmp_path, subword, size, fusion):
    flags = f"--fusion {fusion} --fusion-lm {toy.save_lm(tmp_path / 'lm')}"
    data, checkpoint, log = train_on_subwords(tmp_path, f"{subword} --subword-size {size}", flags)
    assert f"adapter words-{subword}" in log
    shallow = ["--model-overrides", "{'shallow_weight': 0.3}"]
    assert_search_equals_rescoring(data, "--path", checkpoint, shallow)
