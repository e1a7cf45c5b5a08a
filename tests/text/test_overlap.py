from pathlib import Path

import pytest
from raw_corpus import write_file

from fairseq_dynfusion import prepare
from fairseq_dynfusion.preparing.filtering import OverlapFilter

HELD_OUT = [
    "The line to Kyoto opened in 1910.",
    "I like green tea.",
    "Yes.",
    "Kyoto Station",
    "彼女は長い手紙を書きました。",
    "はい。",
    "Trains run every ten minutes at noon. Tickets are sold on the platform.",
]


@pytest.mark.parametrize(
    ("line", "is_excluded"),
    [
        ("It is old. The line to Kyoto opened in 1910. It closed.", True),
        ("He wrote that THE LINE to Kyoto opened in １９１０ .", True),
        ("雨でした。彼女は長い手紙を書きました。はい。", True),
        ("He said “No!” I like green tea. She does not.", True),
        ("Tickets are sold on the platform.", True),
        ("yes .", True),
        ("Yes. It is old.", False),
        ("はい。雨でした。", False),
        ("We met at Kyoto Station at noon.", False),
        ("The line to Kyoto opened in 1911.", False),
    ],
)
def test_lines_that_contain_a_held_out_sentence_are_excluded(line, is_excluded):
    overlap = OverlapFilter()
    overlap.add_held_out("in_test", -1, HELD_OUT)
    overlap.freeze()
    rows = [(1, ("An unrelated line.",)), (2, (line,))]
    assert overlap.filter_overlap(rows) == (
        (rows[:1], [(2, "in_test")]) if is_excluded else (rows, [])
    )


def test_prepare_excludes_test_sentences_from_the_lm_train_and_dev_sets(tmp_path):
    sentence = "彼女は長い手紙を書きました。"
    clean_lines = [f"{'私は' * count}書きました。" for count in range(1, 24)]
    mono = write_file(tmp_path / "mono", [sentence * 2, *clean_lines, f"私は{sentence}"])
    like, out = Path(__file__).parents[1] / "stored/format-1/data", tmp_path / "out"
    report = prepare(like=like, mono=mono, test=write_file(tmp_path / "test", [sentence]), out=out)
    assert report["splits"]["mono"]["dropped"]["in_test"] == 2
    assert (out / "raw/valid.ja").read_text("utf-8").splitlines() == [clean_lines[19]]
