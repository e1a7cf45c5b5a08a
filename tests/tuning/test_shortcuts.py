"""Shortcuts of reranking: a small channel vocabulary, filters, and their selection by ``tune``."""

import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest
import sacrebleu
import torch
from commands import run_command
from prepared_toy import (
    get_partially_trained_models,
    get_reverse_model,
    read_raw_lines,
    run_generate,
)

from fairseq_dynfusion import DecodingConfig, InputError, TextTranslator, tune
from fairseq_dynfusion.decoding.channel import ChannelModel
from fairseq_dynfusion.decoding.pipeline import Hypothesis
from fairseq_dynfusion.tuning.mert import NBestFeatures
from fairseq_dynfusion.tuning.shortcuts import CachingDecoder, compute_loss_rate


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    return get_partially_trained_models(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def translator(system):
    channel = get_reverse_model(system.data)
    return TextTranslator(system.plain, system.data, channel_model=channel, beam=6, cpu=True)


@pytest.fixture
def channel_pair_counts(monkeypatch):
    counts, score = [], ChannelModel.score

    def count_pairs(self, sources, *arguments):
        counts.append(len(sources))
        return score(self, sources, *arguments)

    monkeypatch.setattr(ChannelModel, "score", count_pairs)
    return counts


def test_small_channel_vocabulary_matches_a_masked_softmax(system, translator):
    sources = [translator.encode(x) for x in read_raw_lines(system.data, "test.src")[:5]]
    pipeline = translator.get_pipeline()
    targets = [row[0].ids for row in pipeline.generate_nbest(sources)]
    model, frequent = pipeline.channel.model, [2, 3, 4, 5, 6]  # </s>, <unk>, then by frequency
    expected = []
    for source, target in zip(sources, targets):
        with torch.no_grad():
            logits = model(torch.tensor([[*target, 2]]), None, torch.tensor([[2, *source]]))[0][0]
        columns = [sorted({*frequent, token}) for token in [*source, 2]]
        rows = zip(logits, [*source, 2], columns)
        expected.append(sum(row[token] - row[ids].logsumexp(0) for row, token, ids in rows).item())
    actual = pipeline.channel.score(sources, targets, len(frequent))
    assert actual == pytest.approx(expected, abs=1e-4)
    assert (actual > pipeline.channel.score(sources, targets)).all()


def test_filter_sends_only_close_candidates_to_the_channel(system, translator, channel_pair_counts):
    sources = [translator.encode(x) for x in read_raw_lines(system.data, "test.src")]
    full = translator.get_pipeline()
    lists = full.generate_nbest(sources)
    expected = [
        {h.ids: reranked.total for h, reranked in zip(row, new) if h.total >= row[0].total - 2}
        for row, new in zip(lists, full.rerank(sources, lists))
    ]
    filtered = translator.get_pipeline(rerank_filters={"channel": {"translator": 0.5}})
    for row, totals in zip(filtered.translate(sources), expected, strict=True):
        assert {h.ids: h.total for h in row} == pytest.approx(totals, abs=1e-4)
    assert channel_pair_counts == [6 * len(sources), sum(map(len, expected))]
    assert len(sources) < channel_pair_counts[1] < channel_pair_counts[0]


def test_nbest_lists_are_not_pruned(system, translator):
    sentences = read_raw_lines(system.data, "test.src")[:4]
    shortcuts = {"rerank_filters": {"channel": {"translator": 900}}, "beam_margin": 0.01}
    assert translator.nbest(sentences, 6, **shortcuts) == translator.nbest(sentences, 6)


def test_filters_are_reset_with_the_weights_that_they_were_fitted_to():
    config = DecodingConfig(
        channel_model="a.pt", rerank_filters={"channel": {"tokens": 0.1}}, length_bonus=1
    )
    assert config.with_overrides(channel_weight=2).rerank_filters is None
    assert config.with_overrides(channel_model=None).rerank_filters is None
    assert config.with_overrides(max_length=9, length_bonus=1).rerank_filters is not None
    for filters in ({"lm1": {"translator": 1}}, {"channel": {"channel": 1}}, {"channel": {}}):
        with pytest.raises(InputError, match="remove rerank_filters"):
            dataclasses.replace(config, rerank_filters=filters)


def test_loss_rate_is_the_gain_over_the_regret_of_the_first_candidates(monkeypatch):
    monkeypatch.setattr("fairseq_dynfusion.tuning.shortcuts.METRICS", {"sum": lambda x: x[0]})
    features = {"translator": np.array([-1.0, -2, -1, -3]), "channel": np.array([-9.0, -4, -1, -1])}
    table = NBestFeatures(features, np.array([[1.0], [7], [2], [0]]), [2, 2])
    assert compute_loss_rate(table, np.array([1.0, 1.0]), "sum") == pytest.approx(6 / (4 / 2))


def test_tuning_ignores_hypotheses_that_lose_a_number(translator, monkeypatch):
    lists = [[Hypothesis((4,), -1002.0), Hypothesis((5,), -30.0), Hypothesis((6,), -3.0)]]
    monkeypatch.setattr(type(translator.get_pipeline()), "generate_nbest", lambda *a, **k: lists)
    decoder = CachingDecoder(translator.ensemble, SimpleNamespace(sources=[[4]], source_texts=None))
    assert decoder.generate_nbest(translator.decoding) == [lists[0][1:]]


def test_filter_never_prefers_a_hypothesis_that_loses_a_number(translator, channel_pair_counts):
    pipeline = translator.get_pipeline(length_bonus=1, rerank_filters={"channel": {"tokens": 2}})
    hypotheses = [Hypothesis((4, 5, 6), -1002.0), Hypothesis((5,), -3.0)]
    ((penalized, expected),) = pipeline.rerank([[4]], [hypotheses])
    assert penalized.total == -np.inf < expected.total and channel_pair_counts == [1]


def test_tuned_shortcuts_apply_in_every_interface(system, tmp_path, channel_pair_counts):
    channel, path = get_reverse_model(system.data), tmp_path / "settings.json"
    exact = tune(system.plain, system.data, channel_model=channel, max_loss=0, cpu=True).decoding
    assert exact.channel_model and not (exact.beam_margin or exact.rerank_filters)
    arguments = ["--model", system.plain, "--data", system.data, "--channel-model", channel]
    run_command("dynfusion", "tune --cpu --max-loss 1", arguments, ["--output", path])
    result, sources = json.loads(path.read_text()), read_raw_lines(system.data, "valid.src")

    channel_pair_counts.clear()
    actual = TextTranslator(system.plain, system.data, settings=path, cpu=True).translate(sources)
    assert sum(channel_pair_counts) < 0.8 * exact.beam * len(sources)
    references = read_raw_lines(system.data, "valid.tgt")
    assert result["best"]["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(actual, [references]).score
    )
    output = run_generate(system.data, system.plain, "--gen-subset valid", result["fairseq_flags"])
    assert output.hypotheses == actual


def test_negative_max_loss_is_rejected(system):
    with pytest.raises(InputError, match="--max-loss is -1"):
        tune(system.plain, system.data, max_loss=-1)
