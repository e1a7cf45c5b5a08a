"""``adapt`` reads the paragraphs of ``--mono`` as sentences."""

import pytest

from fairseq_dynfusion import Settings
from fairseq_dynfusion.adapting.paragraphs import split_paragraphs


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp932"])
def test_paragraphs_are_written_as_sentences(tmp_path, encoding):
    (path := tmp_path / "mono").write_text("雨が降った。私は帰った。\n駅に行く。\n", encoding)
    output_path = split_paragraphs(path, Settings("en", "ja"), encoding, tmp_path)
    assert output_path.read_text(encoding) == "雨が降った。\n私は帰った。\n駅に行く。\n"
    assert split_paragraphs(output_path, Settings("en", "ja"), encoding, tmp_path) == output_path
