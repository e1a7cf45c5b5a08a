"""Compares tokenization and binarization with sacremoses, subword-nmt and fairseq."""

import io
import json
import random
import re
from collections import Counter

import pytest
import sacremoses
import toy
from commands import run_command
from raw_corpus import (
    PreparedCorpus,
    generate_sentences,
    snapshot_directory,
    write_file,
    write_pair,
)
from sacrebleu.metrics import BLEU
from subword_nmt.apply_bpe import BPE
from subword_nmt.learn_bpe import learn_bpe

from fairseq_dynfusion.text.moses import MosesTokenizer
from fairseq_dynfusion.text.subwords import Bpe


@pytest.mark.parametrize("lang", ["en", "fr", "de"])
def test_words_match_sacremoses(lang):
    rng = random.Random(0)
    parts = ["a", "s", "Bc", "Mr", "No", "U.S", "1", "20", "é", "猫", "..", *".,'\"-(/?    "]
    lines = ["".join(rng.choices(parts, k=rng.randint(1, 9))) for _ in range(500)]
    actual, reference = MosesTokenizer(lang), sacremoses.MosesTokenizer(lang)
    for line in lines:
        if "' '" not in " ".join(line.split()):  # Moses overlooks the second of these quotes
            assert actual.split(line) == reference.tokenize(line, escape=False)


@pytest.mark.parametrize("seed", range(4))
def test_merges_and_subwords_match_subword_nmt(seed):
    rng = random.Random(seed)
    words = ["".join(rng.choices("aab猫c"[: 3 + seed], k=rng.randint(1, 9))) for _ in range(900)]
    codes = io.StringIO()
    learn_bpe(io.StringIO(" ".join(words[:600])), codes, 200)
    model = Bpe.learn(Counter(words[:600]), 200)
    assert model.decode() == codes.getvalue()
    actual, reference = Bpe(model), BPE(codes)
    assert list(map(actual.split, words)) == [reference.segment_tokens([word]) for word in words]


def assert_matches_fairseq_preprocess(directory, actual, flags):
    run_command("fairseq-preprocess", flags, "--destdir", directory / "stock")
    expected = snapshot_directory(directory / "stock")
    del expected["preprocess.log"]
    assert len(expected) >= 5 and expected == {
        name: (actual / name).read_bytes() for name in expected
    }


@pytest.mark.parametrize("subword", ["none", "bpe", "sentencepiece"])
def test_datasets_match_fairseq_preprocess(subword, tmp_path):
    train, valid, mono = (
        generate_sentences(80),
        generate_sentences(9, seed=1),
        generate_sentences(30, seed=2)[1],
    )
    valid[0][3] = ""
    options = {"subword": subword, "subword_size": 50, "max_words": 30, "keep_overlap": True}
    data = PreparedCorpus(tmp_path, *train, valid=valid, mono=mono, **options)

    def encode_lines(lang, lines):
        return [" ".join(tokens) for tokens in map(data.get_pipeline(lang).encode, lines)]

    flags = ["-s", "en", "-t", "ja"]
    for split, (en, ja) in {"train": train, "valid": valid}.items():
        prefix = write_pair(
            tmp_path / "encoded" / split, encode_lines("en", en), encode_lines("ja", ja)
        )
        flags.append(f"--{split}pref={prefix}")
    if subword == "none":
        flags += ["--nwordssrc=34", "--nwordstgt=34"]  # fairseq counts its four special tokens
    assert_matches_fairseq_preprocess(tmp_path / "pairs", data.out / "translation", flags)
    flags = ["--only-source", "--srcdict", data.out / "translation" / "dict.txt"]
    flags += ["--trainpref", write_file(tmp_path / "encoded" / "mono", encode_lines("ja", mono))]
    flags += ["--validpref", tmp_path / "encoded" / "valid.ja"]
    assert_matches_fairseq_preprocess(tmp_path / "lm", data.out / "lm", flags)


def test_32_bit_token_ids_match_fairseq_preprocess(tmp_path):
    lines = [" ".join(f"w{i}" for i in range(n, n + 50)) for n in range(0, 65_500, 50)]
    options = {"subword": "none", "pretokenized": True, "max_words": 70_000}
    data = PreparedCorpus(tmp_path, ["a"] * len(lines), lines, valid=(["b"], ["w7 b"]), **options)
    flags = ["-s", "en", "-t", "ja", "--trainpref", tmp_path / "train"]
    flags += ["--validpref", tmp_path / "dev"]
    assert_matches_fairseq_preprocess(tmp_path, data.out / "translation", flags)


def test_tokenizers_in_fairseq_interactive_and_generate(tmp_path):
    data = PreparedCorpus(tmp_path, *generate_sentences(40), subword_size=20)
    directory = data.out / "translation"
    for lang, alias in {"en": "src", "ja": "tgt"}.items():
        write_file(
            tmp_path / "alias" / f"dict.{alias}.txt", (directory / f"dict.{lang}.txt").read_bytes()
        )
    flags = f"--arch dynamic_fusion_lstm --fusion none {toy.TINY_FLAGS}"
    model, _, cfg = toy.build_model(tmp_path / "alias", flags)
    flags = [
        "--path",
        toy.save_checkpoint(model, cfg, tmp_path / "model.pt"),
        "-s",
        "en",
        "-t",
        "ja",
    ]
    flags += ["--min-len", "6", "--max-len-b", "8", "--unkpen", "99"]
    line = "\ufeffThe cat slept.\t猫が\n"

    options = "--tokenizer dynfusion --constraints"
    output = run_command("fairseq-interactive", directory, flags, options, stdin=line)
    assert output.get_fields("C") == [[" ".join(data.get_pipeline("ja").encode("猫が"))]]
    assert output.get_fields("S")[0][0].replace("@@ ", "") == "the cat slept ￭."
    detokenized = output.get_fields("D")[0][1]
    assert detokenized == data.get_pipeline("ja").decode(output.hypotheses[0].split())
    assert detokenized.replace(" ", "") == output.hypotheses[0].replace("@@", "").replace(" ", "")

    flags += ["--tokenizer", "dynfusion_bleu", "--prepared-dir", data.out]
    output = run_command("fairseq-generate", directory, flags, "--gen-subset valid --beam 1")
    assert output.get_fields("T")[0] == [
        " ".join(data.get_pipeline("ja").words(generate_sentences(40)[1][0]))
    ]


def test_validation_bleu_matches_sacrebleu_on_detokenized_japanese(tmp_path):
    valid = generate_sentences(10, seed=1)
    data = PreparedCorpus(tmp_path, *generate_sentences(150), valid=valid, subword_size=12)
    directory = data.out / "translation"
    flags = f"--arch dynamic_fusion_lstm --fusion none {toy.TINY_FLAGS} --optimizer adam --lr 0.03"
    flags += " --batch-size 15 --max-epoch 4 --validate-interval 4 --save-interval 4"
    flags += " --log-format json --eval-bleu --eval-bleu-detok dynfusion_bleu --eval-tokenized-bleu"
    paths = ["--eval-bleu-detok-args", json.dumps({"prepared_dir": str(data.out)})]
    log = run_command("fairseq-train", directory, flags, paths, "--save-dir", tmp_path).log
    flags = ["--path", tmp_path / "checkpoint_last.pt", "--tokenizer", "dynfusion"]
    output = run_command("fairseq-generate", directory, flags, "--gen-subset valid")
    detokenized = [text for _, text in output.get_fields("D")]
    expected = BLEU(tokenize="ja-mecab").corpus_score(detokenized, [valid[1]]).score
    assert expected > 5
    assert float(re.findall(r'"valid_bleu": "(.*?)"', log)[-1]) == pytest.approx(expected, abs=0.01)
