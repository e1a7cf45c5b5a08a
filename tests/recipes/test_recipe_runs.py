"""End-to-end recipe runs with tiny models, in directories whose names contain spaces."""

import re
import shutil
import sys

import pytest
import sacrebleu
from recipe_tools import (
    read_lines,
    read_result,
    run_dynfusion,
    write_aspec,
    write_lines,
)
from shared_data import get_shared_path

from fairseq_dynfusion.recipes import grammar

FAST_TUNE_FLAGS = "--max-length 8 --beam 2"
TOKENIZERS = "MeCab", "sacremoses"


def list_started_jobs(run):
    return re.findall(r"started  (\w+/[\w-]+\.\w+)", run.stderr)


def test_demo_learns_to_translate_unseen_sentences(tmp_path, forked_jobs):
    work = tmp_path / "my demo"
    run = run_dynfusion("run", "demo", "--work", work, "epochs=7", "systems=dynamic")
    text = {path.name: read_lines(path) for path in (work / "generated").glob("*.ja")}
    assert not set(text["test.ja"]) & {*text["train.ja"], *text["mono.ja"], *text["dev.ja"]}
    result = read_result(work, "en-ja.bpe.dynamic.1")
    detokenized = result["natural"]["hypotheses"]
    assert detokenized == [line.replace(" ", "") for line in result["hypotheses"]]
    assert sum(map(str.__eq__, detokenized, text["test.ja"])) > len(detokenized) / 2
    bleu = sacrebleu.corpus_bleu(
        result["hypotheses"], [result["references"]], tokenize="none"
    ).score
    metrics, raw = result["figures"], [text["test.ja"]]
    assert metrics["bleu"] == pytest.approx(bleu)
    detokenized_bleu = sacrebleu.corpus_bleu(detokenized, raw, tokenize="ja-mecab").score
    assert metrics["sacrebleu"] == pytest.approx(detokenized_bleu)
    assert metrics["chrf"] == pytest.approx(sacrebleu.corpus_chrf(detokenized, raw).score)
    best = min(entry["perplexity"] for entry in result["validations"])
    assert metrics["perplexity"] == pytest.approx(best, abs=0.01)
    assert metrics["wrong_lm_perplexity"] > metrics["perplexity"]
    assert metrics["train_seconds"] > metrics["seconds"] and metrics["sentences_per_second"] > 0
    assert f"{bleu:.2f}" in run.stdout and "GENERATED" in run.stdout
    assert f"Dynamic Fusion  {detokenized[0]}" in run.stdout and "tok:ja-mecab" in run.stdout


def test_aspec_fuses_word_lm_with_bpe_translator(tmp_path, forked_jobs):
    pairs = zip(*(read_lines(get_shared_path(f"kyoto/dev.{lang}")) for lang in ("en", "ja")))
    write_aspec(tmp_path / "my aspec/ASPEC-JE", pairs, (150, 75, 75, 4, 4))
    small = "--decoder-embed-dim 8 --max-epoch 1"
    overrides = {
        **{"directions": "ja-en", "seeds": 1, "vocabularies": "bpe+word", "jobs": 2},
        **{"corpus_flags": "--pairs 150", "prepare_flags": "--subword-size 300"},
        **{"train_flags": f"{small} --encoder-embed-dim 8", "tune_flags": FAST_TUNE_FLAGS},
        "lm_flags": f"{small} --lr 0.3 --batch-size 16",  # enough to beat chance
    }
    directory_flags = "--corpus", tmp_path / "my aspec", "--work", tmp_path / "work"
    run = run_dynfusion("run", "aspec", *directory_flags, **overrides)
    assert "BPE / words" in run.stdout and "Simple Fusion" not in run.stdout
    result = read_result(tmp_path / "work", "ja-en.bpe+word.dynamic.1")
    prepare, lm, translator, _ = result["commands"].values()
    assert "--tokenization thesis" in prepare and "--keep-overlap" in prepare
    assert lm.startswith("fairseq-train data/ja-en.word/lm ")
    assert translator.startswith("fairseq-train data/ja-en.bpe/translation ")
    assert "--optimizer adagrad --lr 0.01 --batch-size 128" in translator
    assert len(result["hypotheses"]) == 4 and result["decoding"]["lenpen"] == 1


def test_relocated_data_shares_jobs_and_detects_changed_flags(tmp_path, forked_jobs, monkeypatch):
    corpus, work = tmp_path / "my text", tmp_path / "my work"
    grammar.write_corpus(corpus)
    recipe = f"""
    extends: kyoto
    directions: en-ja
    seeds: 1
    jobs: 2
    systems: [none, none+ilm, mine]
    corpus_flags: --pairs 100 --mono 60
    tune_flags: {FAST_TUNE_FLAGS}
    back_flags: --beam 1
    variables: {{width: 8, epochs: 2, lm_epochs: 1}}
    variants:
      mine: {{like: gated, back: none, init: none, average: 2, title: My $(row)}}
    """
    write_lines(tmp_path / "mine.yaml", [recipe])

    def run_kyoto(*arguments, work=work, **overrides):
        return run_dynfusion("run", tmp_path / "mine.yaml", "--work", work, *arguments, **overrides)

    run_kyoto("--corpus", corpus, work=tmp_path / "elsewhere", until="prepare")
    shutil.copytree(tmp_path / "elsewhere/data", work / "data")
    shutil.rmtree(tmp_path / "elsewhere")
    with monkeypatch.context() as patch:
        for tokenizer in TOKENIZERS:
            patch.setitem(sys.modules, tokenizer, None)
        dev = run_kyoto(until="dev")
        assert "on the dev set" in dev.stdout and "My $(row)" in dev.stdout
        assert not (work / "tests").exists() and not (work / "results").exists()
        run = run_kyoto()
        rerun = run_kyoto()
    models = [name for name in sorted(list_started_jobs(dev)) if name.startswith("models")]
    assert models == [
        f"models/{m}" for m in ("en-ja.gated",) * 2 + ("en-ja.lm", "en-ja.none", "ja-en.none")
    ]
    assert {name.split("/")[0] for name in list_started_jobs(run)} == {"tests"}
    assert not list_started_jobs(rerun) and rerun.stdout == run.stdout
    none, ilm, mine = (read_result(work, f"en-ja.bpe.{x}.1") for x in ("none", "none+ilm", "mine"))
    assert none["model"] == ilm["model"] and "My $(row)" in run.stdout
    assert none["figures"]["wrong_lm_perplexity"] is None
    assert len(read_result(work, "en-ja.bpe.none.1", "dev")["hypotheses"]) == 100
    assert mine["model"].endswith("average2/model.pt")
    log = (work / mine["model"]).parents[1].joinpath("log").read_text()
    assert "train1 en-ja 60 examples" in log
    (candidate_lm,) = ilm["offered_lms"]  # listed even if its weight is 0
    assert candidate_lm.removesuffix("/checkpoint_best.pt") in ilm["commands"]

    assert none["figures"]["chrf"] is None and "a machine that has MeCab" in run.stdout
    assert (
        not list_started_jobs(run_kyoto())
        and read_result(work, "en-ja.bpe.none.1")["figures"]["chrf"] >= 0
    )

    for change in ({"merges": 10}, {"corpus_flags": "--pairs 99"}):
        assert "with other flags" in run_kyoto(check=False, **change).stderr

    failed = run_kyoto("variants.mine.flags=--fusion-lm gone.pt", systems="none mine", check=False)
    assert "unfinished: en-ja.bpe.mine.1." in failed.stderr and "Baseline" in failed.stdout
    assert not (work / "results/en-ja.bpe.mine.1.json").exists()


def test_ensemble_with_prior_decodes_with_channel_and_two_lms(tmp_path, forked_jobs):
    recipe = f"""
    extends: demo
    directions: de-en
    systems: all
    tune_flags: {FAST_TUNE_FLAGS}
    corpus_flags: --pairs 100 --mono 60
    language_models:
      lstm: {{text: both}}
      ngram: {{text: train, flags: --order 2}}
    variants:
      all: {{prior: lstm, ensemble: 2, channel: none, decoding_lms: [lstm, ngram]}}
    """
    write_lines(tmp_path / "all.yaml", [recipe])
    run_dynfusion("run", tmp_path / "all.yaml", "--work", tmp_path, width=8, epochs=1, lm_epochs=1)
    result = read_result(tmp_path, "de-en.bpe.all.1")
    assert len(set(result["model"].split(":"))) == 2 and len(result["hypotheses"]) == 200
    neural, ngram = (tmp_path / path for path in result["offered_lms"])
    sizes = re.findall(
        r"loaded (\d+) examples from: \S+/train", neural.with_name("log").read_text()
    )
    assert sizes[0] == "100" and 50 < int(sizes[1]) <= 60
    assert "\\2-grams:" in read_lines(ngram) and "\\3-grams:" not in read_lines(ngram)
    assert "--channel-model models/en-de.none." in result["commands"]["tune"]
    assert str(tmp_path) not in str(result)
