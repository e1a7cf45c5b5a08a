"""The readers of dict.txt return fairseq's vocabulary, regardless of BOM and line endings."""

import pytest
from fairseq.data import Dictionary

from fairseq_dynfusion import InputError
from fairseq_dynfusion.checkpoint.dictionaries import read_dictionary
from fairseq_dynfusion.text.binarized import read_vocabulary

CLEAN = "the 5\n<unk> 1 #fairseq:overwrite\n\u3000 2\n"


@pytest.mark.parametrize("text", [CLEAN, f"\ufeff{CLEAN}\n", CLEAN.replace("\n", "\r\n")])
def test_dictionary_matches_fairseq(text, tmp_path):
    (tmp_path / "clean").write_bytes(CLEAN.encode())
    (tmp_path / "saved").write_bytes(text.encode())
    expected, actual = Dictionary.load(str(tmp_path / "clean")), read_dictionary(tmp_path / "saved")
    assert (actual.indices, actual.count) == (expected.indices, expected.count)
    assert actual.symbols == read_vocabulary(tmp_path / "saved") == expected.symbols


@pytest.mark.parametrize(
    "text, cause", [("a 1\nb\n", "line 2"), ("a 1\na 2\n", "'a' twice"), ("", "empty")]
)
def test_malformed_dictionary_is_rejected(text, cause, tmp_path):
    (tmp_path / "dict.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_dictionary(tmp_path / "dict.txt")
