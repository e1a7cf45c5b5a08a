"""The options of ``dynfusion prepare``."""

import json
import shutil
import subprocess
import sys

import pytest
from commands import get_error_message, run_command
from raw_corpus import (
    PreparedCorpus,
    generate_sentences,
    snapshot_directory,
    write_file,
    write_pair,
)

from fairseq_dynfusion import InputError, Settings, prepare


def test_command_prints_text_and_json_reports(tmp_path):
    en, ja = generate_sentences(20)
    train = write_pair(tmp_path / "train", [*en, ""], [*ja, "猫"])
    valid = write_pair(tmp_path / "dev", *generate_sentences(3, seed=1))
    test = write_pair(tmp_path / "test", *generate_sentences(4, seed=2))
    mono = [
        *generate_sentences(5, seed=3)[1],
        *ja[:3],
        *generate_sentences(2, seed=1)[1],
        generate_sentences(1, seed=2)[1][0],
    ]
    flags = ["--source-lang=en", "--target-lang=ja", "--train", train, "--valid", valid]
    flags += ["--test", test, "--out", tmp_path / "out", "--mono", "-"]
    stdin = "\n".join(mono)

    splits = json.loads(run_command("dynfusion", "prepare --json", flags, stdin=stdin).stdout)[
        "splits"
    ]
    assert [statistics["kept"] for statistics in splits.values()] == [20, 3, 4, 5]
    assert splits["mono"]["dropped"] == {"in_train": 3, "in_valid": 2, "in_test": 1}
    assert "pass --overwrite" in get_error_message("dynfusion", "prepare", flags, stdin=stdin)
    text = run_command("dynfusion", "prepare --overwrite", flags, stdin=stdin).stdout
    assert "train: kept 20 of 21 lines\n  dropped 1 empty (first at line 21)\n" in text


@pytest.mark.parametrize("keep", [False, True])
def test_monolingual_overlap_ignores_spacing(keep, tmp_path):
    mono = ["鳥だ", "\ufeff猫 だ", "犬だ\u3000", "鳥だ"]
    options = {"valid": (["c"], ["犬だ"]), "mono": mono, "keep_overlap": keep, "subword": "none"}
    data = PreparedCorpus(tmp_path, ["a", "b"], ["猫だ", "犬と鳥"], **options)
    assert [row[0] for row in data.read_tokens("lm")] == list("鳥猫犬鳥" if keep else "鳥鳥")
    assert data.splits["mono"]["dropped"] == ({} if keep else {"in_train": 1, "in_valid": 1})


def test_pairs_duplicating_a_held_out_side_are_excluded(tmp_path):
    clean = ["The cat slept.", "We saw the dog."], ["猫が寝た。", "犬を見た。"]
    valid = ["The zebra ran.", "It is 5 km."], ["縞馬が走った。", "5kmだ。"]
    en = [*clean[0], "the zebra ran .", "Quite another.", "The zebra ran."]
    ja = [*clean[1], "別の訳。", "５ｋｍ だ。", "縞馬が走った。"]
    data, baseline = (
        PreparedCorpus(tmp_path / "a", en, ja, valid),
        PreparedCorpus(tmp_path / "b", *clean, valid),
    )
    assert data.splits["train"]["dropped"] == {"in_valid": 3}
    for part in ("text", "translation", "lm"):
        assert snapshot_directory(data.out / part) == snapshot_directory(baseline.out / part)
    assert PreparedCorpus(tmp_path / "c", en, ja, valid, keep_overlap=True).texts("ja") == ja


def test_lines_differing_only_in_unknown_tokens_are_duplicates(tmp_path):
    valid, mono = (["b"], ["猫が🐈"]), ["猫が🐕", "🐕が猫"]
    data = PreparedCorpus(tmp_path, ["a"], ["猫が猫"], valid, mono, subword="none")
    assert data.splits["mono"]["dropped"] == {"in_valid": 1}
    assert data.read_tokens("lm") == [["<unk>", "が", "猫"]]


def test_blank_held_out_line_is_not_a_duplicate(tmp_path):
    data = PreparedCorpus(tmp_path, ["a", ""], ["猫", "犬"], valid=(["", "b"], ["鳥", "馬"]))
    assert data.splits["train"]["dropped"] == {"empty": 1}


def test_repeated_file_options_are_read_or_rejected(tmp_path):
    flags = ["--source-lang=en", "--target-lang=ja", "--out", tmp_path / "out", "--json"]
    flags += ["--train", write_pair(tmp_path / "train", *generate_sentences(5))]
    flags += ["--valid", write_pair(tmp_path / "dev", *generate_sentences(2, seed=1))]
    a, b, c = (
        write_file(tmp_path / f"mono{n}", generate_sentences(n, seed=n)[1]) for n in (2, 4, 8)
    )
    assert "--train takes one value" in get_error_message(
        "dynfusion", "prepare", flags, "--train", a
    )
    output = run_command("dynfusion", "prepare", flags, "--mono", a, b, "--mono", c)
    assert json.loads(output.stdout)["splits"]["mono"]["kept"] == 14


def test_lm_data_defaults_to_the_target_side(tmp_path):
    data = PreparedCorpus(tmp_path, *generate_sentences(10))
    assert data.read_tokens("lm") == data.read_tokens("ja")


def test_word_lm_vocabulary_comes_from_parallel_text(tmp_path):
    options = {"mono": ["犬と図書館と猫"], "lm_subword": "none", "max_words": 2, "subword_size": 1}
    data = PreparedCorpus(tmp_path, ["a", "b"], ["図書館と猫", "図書館と寺"], **options)
    assert data.read_tokens("lm") == [["<unk>", "と", "図書館", "と", "<unk>"]]
    assert len(data.read_tokens("ja")[0]) == 4  # one merge leaves 図書館 in two subwords


def test_subwords_are_learned_from_parallel_text_only(tmp_path):
    baseline = PreparedCorpus(tmp_path / "a", *generate_sentences(20))
    mixed = PreparedCorpus(tmp_path / "b", *generate_sentences(20), mono=["カタカナ"] * 50)
    for part in ("text", "translation"):
        assert snapshot_directory(baseline.out / part) == snapshot_directory(mixed.out / part)


def test_pretokenized_and_lowercase(tmp_path):
    en, ja = ["The cat, the END."], ["猫が いる"]
    data = PreparedCorpus(tmp_path / "a", en, ja, subword="none", pretokenized=True)
    assert data.read_tokens("en") + data.read_tokens("ja") == [en[0].split(), ja[0].split()]
    data = PreparedCorpus(tmp_path / "b", en, ja, subword="none", lowercase=True)
    assert data.read_tokens("en") == [["the", "cat", "￭,", "the", "end", "￭."]]
    assert data.texts("en") == ["the cat, the end."]


def test_output_is_independent_of_worker_count(tmp_path):
    files = {
        "train": write_pair(tmp_path / "train", *generate_sentences(4100)),
        "valid": write_pair(tmp_path / "dev", *generate_sentences(5, seed=1)),
        "mono": write_file(tmp_path / "mono", generate_sentences(4100, seed=2)[1]),
    }
    for workers in (1, 3):
        prepare(Settings("en", "ja"), **files, out=tmp_path / str(workers), workers=workers)
    assert snapshot_directory(tmp_path / "1") == snapshot_directory(tmp_path / "3")


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"subword": "wordpiece"}, "choose none, bpe, sentencepiece or hf:NAME"),
        ({"lm_subword": "sentencepiece"}, "does not go with --subword bpe"),
        ({"subword": "hf:x", "lm_subword": "none"}, "do not add up to words"),
        ({"tokenization": "moses"}, "choose lossless or thesis"),
        ({"max_length": 0}, "--max-length is 0"),
        ({"target_lang": "en"}, "are both 'en'"),
        ({"target_lang": "zh-TW"}, "cannot use 'zh-TW'"),
    ],
)
def test_invalid_options_are_rejected(options, cause):
    with pytest.raises(InputError, match=cause):
        Settings(**{"source_lang": "en", "target_lang": "ja", **options})


def test_only_japanese_tokenization_requires_mecab(tmp_path):
    data = PreparedCorpus(tmp_path, *generate_sentences(5))
    script = f"""
import sys
sys.modules.update(MeCab=None, ipadic=None, sacremoses=None, torch=None)
from fairseq_dynfusion.text.pipeline import Pipeline
en, ja = (Pipeline.load({str(data.out)!r}, lang) for lang in ("en", "ja"))
print(en.decode(["the", "c@@", "at", "￭."]), ja.decode(["3", "￭.￭", "5"]))
ja.encode("3.5")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "The cat. 3.5\n"
    assert "pip install mecab-python3 ipadic" in result.stderr


@pytest.mark.parametrize("name", ["manifest.json", "text/bpe.en"])
def test_corrupt_directory_is_reported(name, tmp_path):
    data = PreparedCorpus(tmp_path, *generate_sentences(5))
    write_file(data.out / name, (data.out / name).read_bytes()[:-2])
    with pytest.raises(InputError, match="is damaged|cannot load the en models"):
        data.get_pipeline("en")


def save_tokenizer(directory, kind):
    transformers = pytest.importorskip("transformers")
    import tokenizers

    if kind == "bytes":
        backend = tokenizers.ByteLevelBPETokenizer()
        backend.train_from_iterator(generate_sentences(30)[0], 300, special_tokens=["</s>"])
    else:
        backend = tokenizers.SentencePieceUnigramTokenizer()
        text = [*generate_sentences(30)[0], "A </ > u k"]
        backend.train_from_iterator(text, 80, special_tokens=["</s>", "<unk>"], unk_token="<unk>")
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.save_pretrained(directory)
    return tokenizer


@pytest.mark.parametrize("kind", ["bytes", "unigram"])
def test_target_uses_a_hugging_face_tokenizer(kind, tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tiny", kind)
    en, ja = generate_sentences(10, seed=4)
    options = {"source_lang": "ja", "target_lang": "en", "subword": f"hf:{tmp_path / 'tiny'}"}
    data = PreparedCorpus(tmp_path, en, ja, valid=(["A </s> cat <unk> 猫"], ["猫"]), **options)
    shutil.rmtree(tmp_path / "tiny")

    assert data.read_tokens("en") == data.read_tokens("lm") == list(map(tokenizer.tokenize, en))
    assert (data.texts("en"), data.texts("ja")) == (en, ja)
    (tokens,) = data.read_tokens("en", "valid")
    assert "</s>" not in tokens and tokens.count("<unk>") == (kind == "unigram")
    last = "猫" if kind == "bytes" else "<unk>"
    assert data.texts("en", "valid") == [f"A </s> cat <unk> {last}"]
    assert str(tmp_path) not in (data.out / "manifest.json").read_text()


def test_directory_without_a_tokenizer_is_rejected(tmp_path):
    pytest.importorskip("transformers")
    with pytest.raises(InputError, match="cannot load the tokenizer"):
        PreparedCorpus(tmp_path, ["a"], ["猫"], subword=f"hf:{tmp_path}")
