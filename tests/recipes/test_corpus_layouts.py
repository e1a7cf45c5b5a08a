"""Conversion of each corpus layout to the input files of ``dynfusion prepare``."""

import gzip

import pytest
from recipe_tools import read_lines, write_aspec, write_lines, write_plain

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.recipes import grammar
from fairseq_dynfusion.recipes.corpora import Corpus

PAIRS = [(f"sentence {n}", f"文{n}") for n in range(9)]


def convert_corpus(directory, *options):
    corpus = Corpus(directory, ["en", "ja"], list(map(str, options)))
    corpus.copy_to(directory.parent)
    return directory.parent / corpus.path


def get_error_message(directory, *options):
    with pytest.raises(InputError) as error:
        convert_corpus(directory, *options)
    return str(error.value)


@pytest.mark.parametrize(
    "subdirectory, train, end", [("", "train-{}.txt", "\n"), ("ASPEC-JE", "train{}.txt", "\r\n")]
)
def test_aspec_splits_train_into_parallel_and_mono(tmp_path, subdirectory, train, end):
    write_aspec(tmp_path / "a" / subdirectory, PAIRS, (2, 2, 2, 1, 2), train, end)
    converted = convert_corpus(tmp_path / "a", "--layout", "aspec", "--pairs", 3)
    assert read_lines(converted / "train.ja") == ["文0", "文1", "文2"]
    assert read_lines(converted / "mono.en") == ["sentence 3", "sentence 4", "sentence 5"]
    assert (read_lines(converted / "dev.en"), read_lines(converted / "test.ja")) == (
        ["sentence 6"],
        ["文7", "文8"],
    )


def test_aspec_strips_training_dates_and_keeps_empty_sides(tmp_path):
    dated = ("a ||| b", "文［１９９７．８］")
    write_aspec(tmp_path / "a", [dated, ("", "空"), ("c", ""), dated, dated], (1, 1, 1, 1, 1))
    converted = convert_corpus(tmp_path / "a", "--layout", "aspec")
    assert read_lines(converted / "train.ja") == ["文", "空", ""]
    assert read_lines(converted / "train.en") == ["a ||| b", "", "c"]
    assert read_lines(converted / "test.ja") == [dated[1]]


def test_malformed_aspec_line_is_reported_and_output_stays_partial(tmp_path):
    write_aspec(tmp_path / "a", PAIRS, (2, 2, 2, 1, 2))
    write_lines(tmp_path / "a/test/test.txt", ["id ||| 1 ||| 文 ||| sentence", "only text"])
    assert "test.txt, line 2: 1 fields" in get_error_message(tmp_path / "a", "--layout", "aspec")
    assert [path.suffix for path in tmp_path.glob("corpus/*/*")] == [".partial"]


def test_kftt_splits_train_into_parallel_and_mono(tmp_path):
    write_plain(tmp_path / "k/kftt-data-1.0/data/orig", "kyoto-")
    converted = convert_corpus(tmp_path / "k", "--layout", "kyoto", "--pairs", 2, "--mono", 2)
    assert (read_lines(converted / "train.ja"), read_lines(converted / "mono.ja")) == (
        ["文0", "文1"],
        ["文2", "文3"],
    )


def test_plain_layout_reads_compressed_files_and_digests_content(tmp_path):
    write_plain(tmp_path / "k")
    (tmp_path / "k/mono.ja.gz").write_bytes(gzip.compress("\ufeff一\r\n二".encode()))
    first = convert_corpus(tmp_path / "k", "--layout", "kyoto")
    assert read_lines(first / "mono.ja") == ["一", "二"] and not (first / "mono.en").exists()
    assert convert_corpus(tmp_path / "k", "--layout", "kyoto") == first
    write_lines(tmp_path / "k/test.ja", ["文7", "文9"])
    assert read_lines(convert_corpus(tmp_path / "k", "--layout", "kyoto") / "test.ja") == [
        "文7",
        "文9",
    ]


@pytest.mark.parametrize("options", [(), ("--pairs", 2)])
def test_missing_and_misaligned_files_are_reported(tmp_path, options):
    write_plain(tmp_path / "k")
    write_lines(tmp_path / "k/train.ja", ["文"] * 4)
    assert "train.ja has 4 lines" in get_error_message(tmp_path / "k", *options)
    (tmp_path / "k/dev.en").unlink()
    assert "has no dev.en" in get_error_message(tmp_path / "k", *options)


def test_tanaka_splits_train_into_parallel_and_mono(tmp_path):
    write_plain(tmp_path / "t")
    converted = convert_corpus(tmp_path / "t", "--layout", "tanaka", "--pairs", 3)
    assert (read_lines(converted / "train.ja"), read_lines(converted / "mono.ja")) == (
        ["文0", "文1", "文2"],
        ["文3", "文4"],
    )


def test_generated_sentences_are_parallel(tmp_path):
    grammar.write_corpus(tmp_path)
    rows = list(zip(*(read_lines(tmp_path / f"train.{lang}") for lang in ("en", "ja", "de"))))
    assert len(rows) == len(set(rows)) == 3000
    for en, ja, de in rows:
        assert (" not " in en) == ("ません" in ja) == (" nicht " in de)
        assert ("long letter" in en) == ("長い手紙" in ja) == ("den langen Brief" in de)
        assert ("red car" in en) == ("赤い車" in ja) == ("das rote Auto" in de)
