"""The spacing and case that a pretrained LM gets, when the corpus came tokenized."""

import pytest
import toy
from prepared_toy import prepare_toy_data

from fairseq_dynfusion.text.data_directory import DataDirectory
from fairseq_dynfusion.text.restoring import TextRestorer

# The IDs of the words that are one token. Any other word is one token for each character.
TOKEN_IDS = {" I": 1, " us": 2, " i": 3, " US": 4, " Tokyo": 5, " TV": 6, " tv": 7}


def tokenize(text):
    return [TOKEN_IDS[text]] if text in TOKEN_IDS else list(text.encode())


@pytest.mark.parametrize(
    "vocabulary, text, expected",
    [
        (["a"], "may i watch tv in tokyo with us ?", "May I watch TV in Tokyo with us?"),
        (["a"], "it 's late . do n't go , i couldn 't .", "It's late. Don't go, I couldn't."),
        (["a"], "&quot; a well @-@ known inn &quot; ( old )", '"A well-known inn" (old)'),
        (["a", "A"], "the tv of Dr. med. Ito .", "The tv of Dr. med. Ito."),
        (["a", "A"], "iPhones cost $ 5 .", "iPhones cost $5."),
        (["a", "A"], 'She said, "No (not yet)."', 'She said, "No (not yet)."'),
        (["京"], "昨日 、 京都 に 3 回 行っ た 。", "昨日、京都に3回行った。"),
    ],
)
def test_tokenized_text_is_restored(tmp_path, vocabulary, text, expected):
    data = DataDirectory(toy.write_dictionaries(tmp_path), languages=("src", "tgt"))
    assert TextRestorer(data, vocabulary, tokenize).restore_text(text) == expected


def test_text_of_raw_corpus_is_unchanged(tmp_path):
    data = DataDirectory(prepare_toy_data(tmp_path, pretokenized=False))
    assert TextRestorer(data, ["a", "A"], tokenize).restore_text("i , tv") == "i , tv"
