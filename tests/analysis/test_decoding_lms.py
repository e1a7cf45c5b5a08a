"""``dynfusion inspect`` on stock models with shallow-fusion LMs."""

import dataclasses
import math
import shutil

import prepared_toy
import pytest
import torch
import toy
from cached_models import save_cached_model
from commands import run_command

from fairseq_dynfusion import DecodingConfig, InputError, Inspector, TextTranslator
from fairseq_dynfusion.analysis import inspector as inspecting
from fairseq_dynfusion.analysis.corpus_metrics import CorpusMetrics
from fairseq_dynfusion.analysis.formatting import format_conclusion
from fairseq_dynfusion.decoding.adapted import write_adapted
from fairseq_dynfusion.models.language_tags import LanguageTags
from fairseq_dynfusion.ngram.estimation import estimate_arpa
from fairseq_dynfusion.text.data_directory import DataDirectory

STOCK_ARCH_FLAGS = {
    "lstm": "--decoder-out-embed-dim 16 --encoder-hidden-size 16 --decoder-hidden-size 16",
    "transformer": "--encoder-layers 1 --decoder-layers 1 --encoder-ffn-embed-dim 16",
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("decoding")
    prepared_toy.prepare_toy_data(directory)
    estimate_arpa(
        (t.split() for _, t in toy.generate_pairs(300, seed=9)), directory / "lm.arpa", 3, toy.WORDS
    )
    return directory


def save_stock_model(directory, arch):
    flags = f"--arch {arch} {toy.TINY_FLAGS} {STOCK_ARCH_FLAGS[arch]}"
    model, _, cfg = toy.build_model(directory / "data" / "translation", flags, init_std=0.2)
    return model.eval(), toy.save_checkpoint(model, cfg, directory / f"{arch}.pt")


@pytest.mark.parametrize("arch", STOCK_ARCH_FLAGS)
@torch.no_grad()
def test_metrics_match_fairseq_model_plus_kenlm_scores(directory, arch):
    kenlm = pytest.importorskip("kenlm")
    model, path = save_stock_model(directory, arch)
    lm, arpa = kenlm.Model(str(directory / "lm.arpa")), str(directory / "lm.arpa")
    inspector = Inspector(path, directory / "data", shallow_lm=arpa, shallow_weight=0.7)
    vocabulary = inspector.ensemble.target_dictionary.symbols
    is_regular_token = torch.tensor([token in [*toy.WORDS, "</s>"] for token in vocabulary])

    def compute_lm_log_probs(ids):
        texts = [" ".join(vocabulary[i] for i in ids[:t]) for t in range(len(ids) + 1)]
        rows = [
            [list(lm.full_scores(f"{x} {s}", eos=False))[-1][0] for s in vocabulary] for x in texts
        ]
        return (torch.tensor(rows) * math.log(10)).masked_fill(~is_regular_token, -99)

    rows = []
    for i, (source, target) in enumerate(zip(inspector.sources, inspector.references)):
        inputs = [[*source, 2]], [len(source) + 1], [[2, *target]]
        without_lm = model(*map(torch.tensor, inputs))[0][0].log_softmax(1)
        lm_scores, wrong_lm_scores = (
            compute_lm_log_probs(target),
            compute_lm_log_probs(inspector.references[(i + 10) % 20]),
        )
        for t, token in enumerate([*target, 2]):
            with_lm, with_wrong_lm = (
                without_lm[t] + 0.7 * x
                for x in (lm_scores[t], wrong_lm_scores[t % len(wrong_lm_scores)])
            )
            scores = [
                x.log_softmax(0)[token]
                for x in (with_lm, with_wrong_lm, without_lm[t], lm_scores[t])
            ]
            rows.append([*scores, with_lm.argmax() != without_lm[t].argmax()])
    *log_probs, changed = torch.tensor(rows).mean(0).tolist()
    metrics = inspector.figures()
    actual = (
        metrics.perplexity,
        metrics.wrong_lm_perplexity,
        metrics.without_lm_perplexity,
        metrics.lm_perplexity,
    )
    assert actual == pytest.approx(
        [math.exp(-x) for x in log_probs], rel=0.02
    )  # dictionary padding tokens take some probability mass
    assert metrics.changed == pytest.approx(changed) and metrics.decoding_lms == {arpa: 0.7}
    assert "no LM" in format_conclusion(Inspector(path, directory / "data").figures())


def test_adapted_directory_is_inspected_with_its_stored_weights(directory, tmp_path):
    DataDirectory(directory / "data").export(tmp_path / "data")
    for path in (save_stock_model(directory, "transformer")[1], directory / "lm.arpa"):
        shutil.copy(path, tmp_path)
    decoding = DecodingConfig(shallow_lm="lm.arpa", shallow_weight=2, ilm_weight=0.1, max_length=6)
    write_adapted(tmp_path, {"models": ["transformer.pt"]}, decoding, {})
    with pytest.raises(InputError, match="has no valid split; pass sentences with --input"):
        Inspector(tmp_path)
    sources = prepared_toy.SENTENCES
    traces = Inspector(tmp_path, sources=sources).traces()
    assert [trace.translation for trace in traces] == TextTranslator(tmp_path).translate(sources)
    assert traces[0].steps[0].lm_top and any(s.changed for t in traces for s in t.steps)
    shutil.copytree(directory / "data" / "raw", tmp_path / "data" / "raw", dirs_exist_ok=True)
    output = run_command(
        "dynfusion", "inspect --model", tmp_path, "--out", tmp_path / "report.html"
    )
    first_line, page = output.stdout.splitlines()[0], (tmp_path / "report.html").read_text("utf-8")
    assert first_line.startswith("The LM ") and f"<h1>{first_line[:30]}" in page
    assert "-0.1 × internal LM" in output.stdout
    line_numbers = [int(part.partition("<")[0]) for part in page.split('class="line-number">')[1:]]
    assert line_numbers == Inspector(tmp_path).most_changed()


@pytest.mark.parametrize("force", [False, True])
def test_most_changed_sorts_by_changed_step_count(directory, monkeypatch, force):
    path = save_cached_model(directory / "data" / "translation", "gated")
    inspector = Inspector(path, directory / "data", max_length=8)
    traces = inspector.traces(range(1, 21), force)
    counts = {trace.line_number: sum(step.changed for step in trace.steps) for trace in traces}
    expected = sorted(counts.values(), reverse=True)[:5]
    assert [counts[n] for n in inspector.most_changed(5, force)] == expected != [0] * 5
    monkeypatch.setattr(inspecting, "MAX_TRANSLATED_SENTENCES", 5)
    assert set(inspector.most_changed(5, force)) == set(inspector.most_changed(5, True))


def test_ensemble_probability_is_the_mean_of_its_models(directory):
    paths = [
        save_cached_model(directory / "data" / "translation", fusion)
        for fusion in ("none", "gated")
    ]
    ensemble_steps, *member_steps = (
        Inspector(p, directory / "data").traces([3], True)[0].steps for p in (paths, *paths)
    )
    means = [(a.probability + b.probability) / 2 for a, b in zip(*member_steps)]
    assert [step.probability for step in ensemble_steps] == pytest.approx(means, rel=1e-4)


@pytest.mark.parametrize(
    "overrides, expected_text",
    [
        ({}, "The LM helps"),
        ({"spoilt": 0.3}, "mixed effect"),
        ({"spoilt": 0.3, "perplexity": 12}, "The LM hurts"),
        ({"lm": "lm.pt", "wrong_lm_perplexity": 9}, "uses its LM"),
        ({"lm": "lm.pt", "wrong_lm_perplexity": 8.01}, "gains nothing"),
        ({"perplexity": None, "without_lm_perplexity": None}, "no references"),
    ],
)
def test_conclusion_reflects_metrics(overrides, expected_text):
    values = {"perplexity": 8, "without_lm_perplexity": 10, "corrected": 0.2, "spoilt": 0.1}
    metrics = CorpusMetrics(
        "model.pt", "none", None, 5, 50, decoding_lms={"lm.arpa": 0.3}, **values
    )
    assert expected_text in format_conclusion(dataclasses.replace(metrics, **overrides))


def test_language_tags_are_excluded_from_steps_and_lm_input(directory):
    path, arpa = save_stock_model(directory, "transformer")[1], str(directory / "lm.arpa")
    inspector = Inspector(path, directory / "data", shallow_lm=arpa)
    expected = inspector.figures()
    decoder = inspector.pipeline.models[0].decoder
    decoder.tags = decoder.scorer.tags = LanguageTags(source=0, target=0)
    metrics, (trace,) = inspector.figures(), inspector.traces([2], force=True)
    assert metrics.lm_perplexity == pytest.approx(expected.lm_perplexity)
    assert metrics.perplexity != expected.perplexity and metrics.wrong_lm_perplexity
    assert [step.token for step in trace.steps] == [*trace.reference.split(), "</s>"]
    assert all(len(step.source_attention) == len(trace.source_tokens) for step in trace.steps)
