"""`dynfusion lm`: the estimator compared with KenLM, and the tokenization of raw text."""

import collections
import gzip
import json
import math
import random
import resource
import shutil
import signal
import subprocess
import tracemalloc
from pathlib import Path

import pytest
from commands import get_error_message, run_command

from fairseq_dynfusion import InputError, Settings, TextTools, build_ngram_lm, prepare
from fairseq_dynfusion.cli import main
from fairseq_dynfusion.lm.arpa.cache import load_compiled_ngrams
from fairseq_dynfusion.lm.arpa.parser import read_arpa
from fairseq_dynfusion.lm.loading import load_lm
from fairseq_dynfusion.ngram.estimation import estimate_arpa
from fairseq_dynfusion.text.data_directory import DataDirectory

STORED_DATA = Path(__file__).parents[1] / "stored" / "format-1" / "data"
# KenLM 0.3.0's `lmplz -o 3` on the lines of zipf_text(150).
LMPLZ_OUTPUT = Path(__file__).with_name("lmplz-3gram.arpa.gz")
ENGLISH = ["the weather was nice", "they walked through the town", "who should know that"]
GERMAN = ["das Wetter ist schön", "sie gingen durch die Stadt", "ich weiß es auch nicht"]


def generate_zipf_text(count):
    """Return `count` sentences with Zipfian word frequencies, equal in every Python version."""
    sample_uniform = random.Random(1).random
    return [
        [f"w{int(150 ** sample_uniform() ** 2)}" for _ in range(1 + int(8 * sample_uniform()))]
        for _ in range(count)
    ]


def read_entries(path):
    """Return each n-gram's log-probability and back-off. Toolkits differ on that of `<s>`."""
    vocabulary, tables = read_arpa(str(path))
    values = {}
    for row, log_prob, backoff in (entry for table in tables for entry in zip(*table)):
        ngram = " ".join(vocabulary[i] for i in row)
        values[ngram, "log_prob"], values[ngram, "backoff"] = log_prob * (ngram != "<s>"), backoff
    return values


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def test_model_matches_stored_lmplz_output(tmp_path, any_block_size):
    estimate = estimate_arpa(generate_zipf_text(150), tmp_path / "lm.arpa.xz", order=3)
    assert (0.5, 1, 1.5) not in estimate.discounts
    assert read_entries(tmp_path / "lm.arpa.xz") == pytest.approx(
        read_entries(LMPLZ_OUTPUT), abs=2e-6
    )


@pytest.mark.skipif(not shutil.which("lmplz"), reason="KenLM's lmplz is not installed")
@pytest.mark.parametrize("order, prune", [(1, False), (2, False), (4, True), (5, False)])
def test_model_matches_lmplz(tmp_path, order, prune):
    text = write_lines(tmp_path / "text", map(" ".join, generate_zipf_text(400)))
    flags = f"-o {order} -S 100M --discount_fallback {'--prune 0 0 1' * prune}".split()
    files = ["--text", text, "--arpa", tmp_path / "expected", "-T", tmp_path]
    subprocess.run(["lmplz", *flags, *files], check=True, capture_output=True)
    estimate_arpa(generate_zipf_text(400), tmp_path / "actual", order, prune=prune)
    assert read_entries(tmp_path / "actual") == pytest.approx(
        read_entries(tmp_path / "expected"), abs=1e-5
    )


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        generate_zipf_text(300),
        [["w1"]],
        [[]],
        [["w1", "w2", "w3"]] * 50,
        [["w1", "</s>", "<s>", "x"]],
    ],
    ids=["natural", "one word", "no word", "one sentence repeated", "markers"],
)
def test_distributions_sum_to_one_in_kenlm(tmp_path, text, prune):
    kenlm = pytest.importorskip("kenlm")
    vocabulary = [f"w{i}" for i in range(100)]
    estimate_arpa(text, tmp_path / "lm.arpa", 4, vocabulary, prune=prune)
    model = kenlm.Model(str(tmp_path / "lm.arpa"))
    assert all(word in model for word in vocabulary) and "x" not in model
    for words in [*text[:10], *generate_zipf_text(310)[300:]]:
        state = kenlm.State()
        model.BeginSentenceWrite(state)
        for word in [*words, "</s>"]:
            scores = [model.BaseScore(state, w, kenlm.State()) for w in [*vocabulary, "x", "</s>"]]
            assert math.fsum(10**s for s in scores) == pytest.approx(1, abs=2e-5)
            assert min(scores) > -9
            model.BaseScore(state, word, state := kenlm.State())


@pytest.mark.parametrize("order, prune", [(1, False), (4, True), (12, False)])
def test_output_is_independent_of_block_size(tmp_path, order, prune, request):
    text = [*generate_zipf_text(60), [], *[["w1"] * 3] * 20]
    expected_report = estimate_arpa(text, tmp_path / "expected", order, prune=prune)
    request.getfixturevalue("small_blocks")
    assert estimate_arpa(text, tmp_path / "actual", order, prune=prune) == expected_report
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()
    assert {path.name for path in tmp_path.iterdir()} == {"actual", "expected"}


def test_memory_use_is_independent_of_corpus_size(tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr("fairseq_dynfusion.io.disk_arrays.BLOCK_SIZE", 4096)
    monkeypatch.setattr("fairseq_dynfusion.io.disk_arrays.SAMPLES_PER_BLOCK", 16)
    monkeypatch.setattr("fairseq_dynfusion.ngram.writing.BLOCK_SIZE", 1024)
    monkeypatch.setattr("fairseq_dynfusion.lm.arpa.parser.CHUNK_BYTES", 2**14)
    rng, words, path = random.Random(0), list("abcdefghijklmnopqrstuvwxyz"), tmp_path / "lm.arpa"

    def measure_peak_bytes(sentence_count):
        tracemalloc.start()
        try:
            estimate_arpa((rng.choices(words, k=20) for _ in range(sentence_count)), path)
            load_compiled_ngrams(str(path))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(1)  # imports modules and fills caches
    assert measure_peak_bytes(3000) < 1.3 * measure_peak_bytes(600)


@pytest.mark.parametrize(
    "run, max_file_size",
    [
        (lambda path: estimate_arpa(generate_zipf_text(100), path), 1000),  # in a temporary file
        (lambda path: estimate_arpa(generate_zipf_text(100), path), 20_000),  # in the output
        (lambda path: load_lm(str(path)), 1000),
    ],
    ids=["counting", "writing", "loading"],
)
def test_full_disk_is_reported_and_old_model_kept(tmp_path, small_blocks, run, max_file_size):
    estimate_arpa(generate_zipf_text(50), path := tmp_path / "lm.arpa")
    expected, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, limits[1]))
    try:
        with pytest.raises(InputError, match=f"not enough disk space in {tmp_path} .*lm.arpa"):
            run(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == expected


def test_sigterm_is_reported_and_old_model_kept(tmp_path, monkeypatch, caplog):
    def terminate(_):
        assert callable(signal.getsignal(signal.SIGTERM))  # the default action would kill pytest
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("fairseq_dynfusion.ngram.writing._format_decimals", terminate)
    mono = write_lines(tmp_path / "mono", ["医者は魚を食べました。"])
    out = write_lines(tmp_path / "lm.arpa", ["old"])
    arguments = "lm", "--data", STORED_DATA, "--mono", mono, "--out", out, "--overwrite"
    assert main(list(map(str, arguments))) == 130
    assert f"interrupted before {out} was written" in caplog.text
    assert set(tmp_path.iterdir()) == {mono, out} and out.read_text() == "old\n"


@pytest.mark.parametrize("words", [False, True])
def test_raw_text_is_tokenized_like_target_text(tmp_path, words):
    data_directory = DataDirectory(STORED_DATA)
    pipeline, valid_lines = (
        data_directory.get_pipeline("ja"),
        data_directory.get_raw_path("valid", "ja").read_text("utf-8").split(),
    )
    lines = [
        a[:5] + b[3:] + "鰯" for a in valid_lines for b in valid_lines
    ] * 40  # enough for two workers
    mono = write_lines(tmp_path / "mono", lines)
    report = build_ngram_lm(STORED_DATA, mono, tmp_path / "actual", words=words, workers=2)
    vocabulary = data_directory.get_dictionary_path("ja").read_text("utf-8").split()[::2]
    tokenize = pipeline.words if words else pipeline.encode
    estimate_arpa(map(tokenize, lines), tmp_path / "expected", 4, () if words else vocabulary)
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()
    assert (report["unknown"] == 0) == words
    assert words or load_lm(str(tmp_path / "actual")).symbols == ["<unk>", "</s>", *vocabulary]


def test_command_excludes_valid_and_test_sets_of_fairseq_directory(toy_data, tmp_path):
    valid, test = ((toy_data / f"text/{s}.tgt").read_text().splitlines() for s in ("valid", "test"))
    kept_lines = ["ka ka ki", "ku ku new", "sa sa sa"]
    first = write_lines(
        tmp_path / "a", [kept_lines[0], "", f" {valid[0].upper()} ", "ka " * 1100, "ki ki"]
    )
    second = tmp_path / "b.jsonl.gz"
    rows = "".join(json.dumps({"src": "1", "tgt": t}) + "\n" for t in [*kept_lines[1:], test[-1]])
    second.write_bytes(gzip.compress(rows.encode()))
    files = [
        "--mono",
        first,
        "--mono",
        second,
        "--exclude",
        write_lines(tmp_path / "x", ["Ki  ki"]),
    ]
    command = "dynfusion", "lm --data", toy_data / "translation", files, "--out", tmp_path / "lm.gz"
    report = json.loads(run_command(*command, "--order 2 --json").stdout)
    dropped = sum(
        (collections.Counter(f["dropped"]) for f in report["files"]), collections.Counter()
    )
    assert dropped == {"in_valid_or_test": 3, "empty": 1, "too_long": 1}
    assert (report["sentences"], report["tokens"], report["unknown"]) == (3, 9, 1)
    bigrams = {ngram for ngram, _ in read_entries(tmp_path / "lm.gz") if " " in ngram}
    padded_sentences = [
        ["<s>", *line.replace("new", "<unk>").split(), "</s>"] for line in kept_lines
    ]
    assert bigrams == {f"{a} {b}" for words in padded_sentences for a, b in zip(words, words[1:])}
    assert gzip.decompress((tmp_path / "lm.gz").read_bytes()).startswith(b"\\data\\")
    assert "--overwrite" in get_error_message(*command)


def test_wrong_language_is_rejected_without_output(tmp_path):
    for lang, lines in (("en", ENGLISH), ("de", GERMAN)):
        write_lines(tmp_path / f"train.{lang}", lines)
        write_lines(tmp_path / f"valid.{lang}", [lines[0][:11]])
    data, out = tmp_path / "data", tmp_path / "lm.arpa"
    prepare(Settings("en", "de"), train=tmp_path / "train", valid=tmp_path / "valid", out=data)
    german = write_lines(tmp_path / "german", ["ich ging durch die Stadt", "es ist nicht schön"])
    for lines, cause in [
        (["they know the town", "who was that"], "looks like en, the source language"),
        (["погода хорошая"], "is unknown to"),
        (["das wetter"], "were dropped"),
    ]:
        with pytest.raises(InputError, match=cause):
            build_ngram_lm(data, [german, write_lines(tmp_path / "other", lines)], out)
    with pytest.raises(InputError, match="would replace the text"):
        build_ngram_lm(data, german, german, overwrite=True)
    with pytest.raises(InputError, match="--order 0 is out of range"):
        build_ngram_lm(data, german, out, order=0)
    assert not out.exists() and build_ngram_lm(data, german, out)["sentences"] == 2


def test_external_sentencepiece_model_and_dictionaries_suffice(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(ENGLISH + GERMAN),
        model_prefix=tmp_path / "sp",
        vocab_size=32,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "sp.model"))
    vocabulary = [model.id_to_piece(i) for i in range(3, len(model))]
    for lang in ("en", "de"):
        write_lines(tmp_path / f"dict.{lang}.txt", (f"{token} 1" for token in vocabulary))
    tools = TextTools(bpe="sentencepiece", sentencepiece_model=tmp_path / "sp.model")
    mono = write_lines(tmp_path / "mono", GERMAN)
    build_ngram_lm(tmp_path, mono, tmp_path / "actual", tools=tools, languages=("en", "de"))
    estimate_arpa(model.encode(GERMAN, out_type=str), tmp_path / "expected", 4, vocabulary)
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()


def test_valid_sentence_binarized_with_unk_is_excluded(tmp_path):
    write_lines(tmp_path / "train.en", ENGLISH), write_lines(tmp_path / "train.de", GERMAN)
    (
        write_lines(tmp_path / "dev.en", ["who"]),
        write_lines(tmp_path / "dev.de", ["das Wetter ist kalt"]),
    )
    splits = ["--trainpref", tmp_path / "train", "--validpref", tmp_path / "dev"]
    run_command("fairseq-preprocess", "-s en -t de --destdir", tmp_path / "bin", splits)
    mono = write_lines(tmp_path / "mono", ["die Stadt ist kalt", "das Wetter ist kalt"])
    (file,) = build_ngram_lm(tmp_path / "bin", mono, tmp_path / "lm.arpa")["files"]
    assert (file["kept"], file["first_line"]) == (1, {"in_valid_or_test": 2})
