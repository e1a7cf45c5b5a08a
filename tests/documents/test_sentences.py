"""Sentence splitting and joining."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairseq_dynfusion.documents.sentences import find_sentences, join_sentences

SENTENCES = {
    "en": [
        "Dr. Smith paid $3.50 on Jan. 3 for it.",
        '"Why?" she said.',
        "It's Tom's car, e.g. the red one.",
        "Did it rain?",
        "Version 2.1 is out!",
    ],
    "de": [
        "Am 3. Oktober kam Dr. Müller z. B. mit 1.000,50 Euro.",
        "Das 19. Jahrhundert endete 1900.",
        "Der 1. FC Köln gewann bzw. verlor ca. dreimal.",
        "Kommt sie?",
    ],
    "ja": [
        "「行く。来る。」と言った。",
        "駅（廃止。現存しない）は1.1km先。",
        "No. 5です。",
        "本当？",
        "1952年に開業。",
        "ICOCAが使える。",
    ],
    "hi": ["वह आया।", "मैं गया।"],
}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def split_line(text, lang, pretokenized=False):
    return [text[start:end] for start, end in find_sentences(text, lang, pretokenized)]


@seeded
@given(st.sampled_from(list(SENTENCES)), st.data())
def test_paragraph_splits_into_its_sentences(lang, data):
    sentences = data.draw(st.lists(st.sampled_from(SENTENCES[lang]), max_size=6))
    paragraph = ("" if lang == "ja" else " ").join(sentences)
    assert split_line(paragraph, lang) == sentences
    assert join_sentences(sentences) == paragraph


@seeded
@given(
    st.lists(
        st.sampled_from([*'.。!?"「」() \t\n\u2028', "Ab", "行く", "1", "😀"]) | st.text()
    ).map("".join),
    st.sampled_from([*SENTENCES, "src"]),
    st.booleans(),
)
def test_splitting_loses_only_white_space(text, lang, pretokenized):
    sentences = split_line(text, lang, pretokenized)
    assert "".join("".join(sentences).split()) == "".join(text.split())
    assert all(sentence and sentence == sentence.strip() for sentence in sentences)


@pytest.mark.parametrize("text", ["1. Open the door.", "It opened. (now closed)", "1 2. 3 4."])
def test_list_number_or_remark_is_not_a_sentence(text):
    assert split_line(text, "en") == [text]


def test_long_quotation_is_split():
    sentences = ['"It rained all day.', *["We stayed at home and read."] * 8, 'We left."']
    assert split_line(" ".join(sentences), "en") == sentences


def test_tokenized_text_is_split_only_after_punctuation_tokens():
    sentences = ["he met gov. brown at approx. noon .", "she did not ."]
    assert split_line(" ".join(sentences), "en", pretokenized=True) == sentences
    assert join_sentences(["来 た 。", "行く 。"], pretokenized=True) == "来 た 。 行く 。"
