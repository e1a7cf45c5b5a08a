"""``dynfusion rerank`` with real models."""

import json
import math

import pytest
import sacrebleu
import tiny_hf
import torch
from commands import get_error_message, run_command
from prepared_toy import get_partially_trained_models, read_raw_lines, run_generate

from fairseq_dynfusion import InputError, Reranker, TextTranslator

MODEL_ALONE = {"list": 0, "tokens": 0, "model1": 1}


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    return get_partially_trained_models(tmp_path_factory.getbasetemp())


def write_list(path, references):
    """A poor system's list, which has the reference but prefers two wrong translations."""
    with open(path, "w") as file:
        for i, reference in enumerate(references):
            for rank, text in enumerate(["raku " * len(reference.split()), "sa", reference]):
                print(f"{i} ||| {text} ||| LM0= -1 TM0= -2 -3 ||| {-rank}", file=file)
    return path


def test_tuned_weights_generalize_to_another_list(system, tmp_path):
    dev, test = (
        write_list(tmp_path / s, read_raw_lines(system.data, f"{s}.tgt")) for s in ("valid", "test")
    )
    scorers = [
        "--data",
        system.data,
        "--model",
        system.plain,
        system.gated,
        "--lm",
        system.lm,
        "--cpu",
    ]
    saved = tmp_path / "weights.json"
    tuning = run_command(
        "dynfusion", "rerank --json", scorers, ["--dev-nbest", dev, "--save-weights", saved]
    )
    result = json.loads(tuning.stdout)
    assert result["before"]["bleu"] < 10 and result["after"]["bleu"] == pytest.approx(100)

    lists = ["--nbest", test, "--input", system.data / "raw" / "test.src"]
    output = run_command("dynfusion", "rerank", scorers, lists, ["--weights", saved]).stdout
    references = read_raw_lines(system.data, "test.tgt")
    assert sacrebleu.corpus_bleu(output.splitlines(), [references]).score > 90
    rescored = tmp_path / "rescored"
    at_once = run_command(
        "dynfusion", "rerank", scorers, lists, ["--dev-nbest", dev, "--output-nbest", rescored]
    )
    assert at_once.stdout == output and "reranked" in at_once.log
    assert rescored.read_text().startswith(f"0 ||| {output.splitlines()[0]} ||| list= ")

    swapped = Reranker(system.data, [system.gated, system.plain], system.lm)
    with pytest.raises(InputError, match="in that order"):
        swapped.rerank(test, lists[-1], saved)
    with pytest.raises(InputError, match="give the models and LMs that were tuned"):
        Reranker(system.data, system.plain).rerank(test, lists[-1], saved)


@pytest.mark.parametrize("subword", ["bpe", "sentencepiece"])
def test_model_feature_matches_fairseq_scores(tmp_path_factory, tmp_path, subword):
    system = get_partially_trained_models(tmp_path_factory.getbasetemp(), subword)
    data, model = system.data, system.plain
    output = run_generate(data, model, "--nbest 4 --unnormalized")
    (tmp_path / "log").write_text(output.stdout, encoding="utf-8")
    ranked = Reranker(data, model).rerank(tmp_path / "log", data / "raw" / "test.src", MODEL_ALONE)
    candidates = [candidate for sentence in ranked for candidate in sentence]
    assert [c.score for c in candidates] == pytest.approx(output.scores, abs=1e-3)
    assert [c.features["list"] * math.log(2) for c in candidates] == pytest.approx(output.scores)
    natural = TextTranslator(model, data, lenpen=0).translate(read_raw_lines(data, "test.src"))
    assert [sentence[0].text for sentence in ranked] == natural


def test_lm_only_reranking_needs_no_source(system, tmp_path):
    nbest = write_list(tmp_path / "list", ["ka ki"])
    (ranked,) = Reranker(system.data, lms=system.lm).rerank(
        nbest, None, {"list": 0, "tokens": 0, "lm1": 1}
    )
    translator = TextTranslator(system.gated, system.data)
    expected = [one.lm for one in translator.score(["1"] * 3, [one.text for one in ranked])]
    assert [one.score for one in ranked] == pytest.approx(sorted(expected, reverse=True), abs=1e-4)


def test_hugging_face_lm_scores_with_its_tokenizer(system, tmp_path):
    transformers = pytest.importorskip("transformers", reason="the hf extra is not installed")
    reranker = Reranker(system.data, lms=tiny_hf.save_model(tmp_path / "lm"))
    texts, features, _ = reranker.rescore(write_list(tmp_path / "list", ["sakura unseen ki"]), None)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "lm")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "lm")
    for text, score in zip(texts, features["lm1"]):
        restored = tiny_hf.END_OF_TEXT + text.capitalize() + tiny_hf.END_OF_TEXT
        ids = torch.tensor([tokenizer.encode(restored)])
        assert score == pytest.approx(
            -model(ids, labels=ids).loss.item() * (ids.numel() - 1), abs=1e-3
        )


@pytest.mark.parametrize(
    ("references", "message"),
    [
        ([], "is empty"),
        (["ka"], "translates 1 sentences, but there are 12 sources"),
        (["ka"] * 11 + ["k" * 100_000], "sentence 11 is longer than a model can read"),
    ],
)
def test_invalid_lists_are_rejected(system, tmp_path, references, message):
    nbest, source = write_list(tmp_path / "list", references), system.data / "raw" / "test.src"
    with pytest.raises(InputError, match=message):
        Reranker(system.data, system.plain).rerank(nbest, source, MODEL_ALONE)


def test_missing_files_are_reported_before_tuning(system):
    flags = ["--data", system.data, "--model", system.plain, "--dev-nbest", __file__]
    assert "--model requires --input" in get_error_message(
        "dynfusion", "rerank", flags, ["--nbest", __file__]
    )
    assert "typo does not exist" in get_error_message(
        "dynfusion", "rerank", flags, "--nbest typo --input -"
    )
