"""Formatting variants yield the output of clean files, or an error that names the cause."""

import gzip
import json
import lzma
import unicodedata

import pytest
from raw_corpus import (
    PreparedCorpus,
    generate_sentences,
    snapshot_directory,
    write_file,
    write_pair,
)

from fairseq_dynfusion import InputError, Settings, prepare
from fairseq_dynfusion.text.escaping import SPECIAL_TOKENS

EN = "The guide left Kyōto.\nA café opened.\nIt is 10 km away.\n"
JA = "ガイドがバスで出た。\n店 (本店)が開いた。\n10 km 先だ。\n"
SUBWORD_TYPES = ("none", "bpe", "sentencepiece")

FORMATTING_VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "doubled cr": lambda text: text.replace("\n", "\r\r\n"),
    "no final newline": lambda text: text[:-1],
    "bom": lambda text: "\ufeff" + text,
    "bom on every line": lambda text: "".join(f"\ufeff{x}" for x in text.splitlines(True)),
    "nfd": lambda text: unicodedata.normalize("NFD", text),
    "padded": lambda text: "".join(f"\u3000{x} \t\n" for x in text.splitlines()),
    **{
        f"U+{ord(space):04X} for a space": lambda text, space=space: text.replace(" ", space)
        for space in "\r\t\x0b\x0c\x1c\x85\xa0\u2009\u2028\u2029\u3000"
    },
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return PreparedCorpus(tmp_path_factory.mktemp("clean"), EN, JA)


def get_prepare_error(directory, en, ja, **options):
    with pytest.raises(InputError) as error:
        PreparedCorpus(directory, en, ja, **options)
    assert not (directory / "out").exists()
    return str(error.value)


def test_clean_files_are_stored_unchanged(clean):
    assert clean.texts("en") == EN.splitlines()
    assert clean.texts("ja") == JA.splitlines()


@pytest.mark.parametrize("variant", FORMATTING_VARIANTS)
def test_formatting_variants_yield_identical_output(variant, clean, tmp_path):
    messy = PreparedCorpus(
        tmp_path, FORMATTING_VARIANTS[variant](EN), FORMATTING_VARIANTS[variant](JA)
    )
    assert snapshot_directory(messy.out) == snapshot_directory(clean.out)


def test_line_breaks_on_one_side_preserve_alignment(tmp_path):
    data = PreparedCorpus(tmp_path, "a\rcat\n\na\x85dog\na\u2028bird", "猫\n馬\n犬\n鳥\rだ\n")
    assert data.texts("en") == ["a cat", "a dog", "a bird"]
    assert data.texts("ja") == ["猫", "犬", "鳥 だ"]


@pytest.mark.parametrize("suffix, compress", [(".gz", gzip.compress), (".xz", lzma.compress)])
def test_compressed_files(suffix, compress, clean, tmp_path):
    for lang, text in {"en": EN, "ja": JA}.items():
        path = write_file(tmp_path / f"a.{lang}{suffix}", compress(text.encode()))
    files = {"train": tmp_path / "a", "valid": tmp_path / "a"}
    prepare(Settings("en", "ja", keep_overlap=True), **files, out=tmp_path / "out")
    assert snapshot_directory(tmp_path / "out") == snapshot_directory(clean.out)
    write_file(path, path.read_bytes()[:-12])
    with pytest.raises(InputError, match=rf"a\.ja\{suffix} is truncated"):
        prepare(Settings("en", "ja"), **files, out=tmp_path / "other")


@pytest.mark.parametrize("encoding", ["shift_jis", "euc-jp", "iso-2022-jp", "utf-16", "utf-16-le"])
def test_other_encoding_requires_the_encoding_option(encoding, tmp_path):
    en, ja = "cat\ndog\n".encode(encoding), "cat\n柴犬\n".encode(encoding)
    location = "train.en, line 1" if "16" in encoding else "train.ja, line 2"
    message = get_prepare_error(tmp_path, en, ja)
    assert location in message and "--encoding" in message
    assert PreparedCorpus(tmp_path, en, ja, encoding=encoding).texts("ja") == ["cat", "柴犬"]


@pytest.mark.parametrize(
    "en, ja, options, cause",
    [
        ("a\nb\n", "猫\n犬\n鳥\n", {}, ["train.en has 2 lines", "train.ja has 3 lines"]),
        ("", "", {}, ["train.en", "empty"]),
        ("a\n", "猫\n", {"mono": ""}, ["mono", "empty"]),
        ("a\n", "猫\n", {"valid": ("", "")}, ["dev.en", "empty"]),
        ("\n \n", "猫\n犬\n", {}, ["were dropped", "2 empty"]),
        ("a\n", "猫\n", {"mono": "猫\n", "valid": ("b", "犬")}, ["were dropped", "1 in train"]),
        ("a\n", "猫\n", {"keep_overlap": False}, ["were dropped", "--keep-overlap"]),
        ("a\nb\n", "猫\n犬が\0走る\n", {}, ["train.ja, line 2", "NUL"]),
        ("a\rb\rc\r", "猫\r犬\r鳥\r", {}, ["train.en", "CR alone"]),
        ("a\n", "猫\n", {"encoding": "klingon"}, ["unknown encoding 'klingon'"]),
    ],
)
def test_error_names_the_cause_and_writes_nothing(en, ja, options, cause, tmp_path):
    message = get_prepare_error(tmp_path, en, ja, **options)
    assert all(part in message for part in cause), message


def test_empty_side_is_dropped_from_train_but_kept_in_valid(tmp_path):
    data = PreparedCorpus(tmp_path, "cat\n\ndog\n", "猫\n鳥\n猫\n")
    assert data.splits["train"]["dropped"] == {"empty": 1}
    assert data.splits["train"]["first_line"] == {"empty": 2}
    assert data.texts("en") == ["cat", "dog"]
    assert data.texts("en", "valid") == ["cat", "", "dog"]


@pytest.mark.parametrize("line", ["猫 " * 50_000, "a" * 100_000], ids=["words", "one run"])
def test_line_of_100000_characters(line, tmp_path):
    data = PreparedCorpus(tmp_path, ["cat", "dog"], [line, "犬"], mono=[line, "鳥"])
    assert data.splits["train"]["dropped"] == data.splits["mono"]["dropped"] == {"too_long": 1}
    assert data.splits["valid"]["blanked"] == {"too_long": 1}
    assert data.texts("ja", "valid") == ["", "犬"]
    assert (data.out / "raw" / "valid.ja").read_bytes() == f"{line.strip()}\n犬\n".encode()
    with pytest.raises(InputError, match="characters and the limit is 5,000"):
        data.get_pipeline("ja").encode(line)


def test_sentence_exceeding_the_fairseq_token_limit(tmp_path):
    longest_allowed, too_long = " ".join("a" * 1023), " ".join("a" * 1024)
    data = PreparedCorpus(tmp_path, [longest_allowed, too_long], ["猫", "犬"], max_length=2000)
    assert data.texts("en") == [longest_allowed]
    assert data.texts("en", "valid") == [longest_allowed, ""]
    with pytest.raises(InputError, match="1,024 tokens and the limit is 1,023"):
        data.get_pipeline("en").encode(too_long)


def test_max_length_counts_tokenized_words(tmp_path):
    ja = ["\u3000猫\u3000が New York\xa0に", "猫が New York にも"]
    data = PreparedCorpus(
        tmp_path, ["a", "b"], ja, subword="none", max_length=5, tokenization="thesis"
    )
    assert data.read_tokens("ja") == [["猫", "が", "New", "York", "に"]]
    assert len(data.read_tokens("ja", "valid")[1]) == 6


@pytest.mark.parametrize("subword", SUBWORD_TYPES)
def test_literal_special_tokens_are_preserved_in_pretokenized_text(subword, tmp_path):
    lines = [
        "x <unk> y </s> z <pad> w <s>",
        "dog@@ dog @@ dog@",
        "p▁q ▁ &#64; r</w>",
        "x #fairseq:overwrite y ||| madeupword0000",
    ] * 2
    data = PreparedCorpus(tmp_path, lines, lines, subword=subword, pretokenized=True)
    assert data.texts("en") == lines
    assert not {piece for row in data.read_tokens("en") for piece in row} & {*SPECIAL_TOKENS}


@pytest.mark.parametrize("subword", SUBWORD_TYPES)
def test_no_character_is_rewritten(subword, tmp_path):
    ja = ["（奈良）は３０％…ｶﾞｽ①！", "犬🐕がいる"]
    en = ["We 👩\u200d🔬 like ❤\ufe0f 👋🏽.", "Type &lt; for <b>, at R&D."]
    data = PreparedCorpus(tmp_path, en, ja, subword=subword)
    assert (data.texts("en"), data.texts("ja")) == (en, ja)
    assert data.read_tokens("ja") == list(map(data.get_pipeline("ja").encode, ja))


@pytest.mark.parametrize("subword", SUBWORD_TYPES)
def test_tiny_corpus_counts_unknown_characters(subword, tmp_path):
    data = PreparedCorpus(tmp_path, ["a"], ["猫"], valid=(["a a"], ["猫 🐈"]), subword=subword)
    assert data.splits["valid"]["unknown"] == {"source": 0, "target": 1, "lm": 1}
    assert data.round_trip("ja", "猫🐈") == "猫🐈"


def test_special_characters_in_paths(tmp_path):
    data = PreparedCorpus(
        tmp_path / "a,b {0} 京都", *generate_sentences(5), subword="sentencepiece"
    )
    assert data.texts("ja") == generate_sentences(5)[1]


def test_invalid_path_is_reported(tmp_path):
    prefix = write_pair(tmp_path / "a", ["cat"], ["猫"])
    files = {"train": prefix, "valid": prefix, "out": tmp_path / "out"}
    with pytest.raises(InputError, match="--train takes the path without its language suffix"):
        prepare(Settings("en", "ja"), **{**files, "train": tmp_path / "a.en"})
    with pytest.raises(InputError, match="Is a directory"):
        prepare(Settings("en", "ja"), **files, mono=tmp_path)


def test_ipadic_is_used_and_recorded(tmp_path):
    data = PreparedCorpus(tmp_path, ["a"], ["図書館で読む"], subword="none")
    assert data.read_tokens("ja") == [["図書館", "で", "読む"]]  # UniDic has 図書 館
    manifest = json.loads((data.out / "manifest.json").read_bytes())
    assert (manifest["tokenizers"]["ja"], manifest["normalization"]) == ("mecab-ipadic", "NFC")
