"""Several LMs, a replaced LM and a channel model: each total against its separate terms."""

import dataclasses
import json
import logging
import shutil

import pytest
import sacrebleu
import tiny_arpa
import toy
from commands import build_override_arguments, get_error_message, run_command
from prepared_toy import (
    SENTENCES,
    get_partially_trained_models,
    get_reverse_model,
    read_raw_lines,
    run_generate,
)

from fairseq_dynfusion import InputError, Reranker, TextTranslator, tune


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    return get_partially_trained_models(tmp_path_factory.getbasetemp())


@pytest.fixture
def arpa_path(tmp_path):
    return tiny_arpa.write_arpa(tmp_path / "lm.arpa", toy.WORDS)


def get_best_translations(translator, **settings):
    return [actual[0] for actual in translator.nbest(SENTENCES, 1, **settings)]


def test_each_lm_has_separate_signed_weight(system, arpa_path):
    plain = TextTranslator(system.plain, system.data, cpu=True)
    actual = get_best_translations(
        plain, shallow_lm=[system.lm, arpa_path], shallow_weight=[0.4, -0.2]
    )
    texts = [one.text for one in actual]
    first, second = (plain.score(SENTENCES, texts, shallow_lm=lm) for lm in (system.lm, arpa_path))
    expected = [
        a.translator + 0.4 * a.shallow_lm - 0.2 * b.shallow_lm for a, b in zip(first, second)
    ]
    assert [one.hypothesis.total for one in actual] == pytest.approx(expected, abs=1e-3)
    flags = [
        "--model",
        system.plain,
        "--data",
        system.data,
        "--shallow-lm",
        system.lm,
        "--shallow-lm",
        arpa_path,
    ]
    command = "translate --cpu --shallow-weight 0.4 -0.2"
    assert (
        run_command("dynfusion", command, flags, stdin="\n".join(SENTENCES)).stdout.splitlines()
        == texts
    )


def test_fusion_lm_is_reloaded_from_its_training_path(system, arpa_path, tmp_path):
    pair, gated = (["1 2 3"], ["ki ku kaki"]), TextTranslator(system.gated, system.data, cpu=True)
    alone = TextTranslator(system.plain, system.data, shallow_lm=arpa_path, cpu=True).score(*pair)[
        0
    ]
    before = gated.score(*pair)
    assert gated.score(*pair, fusion_lm=arpa_path)[0].lm == pytest.approx(alone.shallow_lm)
    assert gated.score(*pair) == before
    with pytest.raises(InputError, match="typo"):
        gated.score(*pair, fusion_lm=arpa_path, shallow_lm="typo.pt")
    assert gated.score(*pair) == before

    backup = shutil.copy(system.lm, tmp_path / "kept.pt")
    try:
        shutil.copy(toy.save_lm(tmp_path, seed=5), system.lm)
        assert gated.score(*pair, fusion_lm=system.lm)[0].lm != pytest.approx(before[0].lm)
    finally:
        shutil.copy(backup, system.lm)


def test_ineffective_settings_raise_or_warn(system, arpa_path, tmp_path, caplog):
    saved = tmp_path / "tuned.json"
    result = tune(system.plain, system.data, up_to="lenpen", lenpens=[1], cpu=True)
    saved.write_text(json.dumps(dataclasses.asdict(result)))
    with pytest.raises(InputError, match="no weight for this --shallow-lm"):
        TextTranslator(system.plain, system.data, settings=saved, shallow_lm=arpa_path)
    with caplog.at_level(logging.WARNING):
        TextTranslator(system.gated, system.data, settings=saved)
    assert f"was tuned for {system.plain}" in caplog.text
    files = ["--path", system.plain, "--lm-path", system.lm]
    assert "--lm-weight" in get_error_message(
        "fairseq-generate", system.data / "translation", files
    )


def test_channel_reranks_by_weighted_feature_sum(system, arpa_path):
    channel = get_reverse_model(system.data)
    forward = TextTranslator(
        system.plain, system.data, shallow_lm=arpa_path, shallow_weight=0.2, cpu=True
    )
    backward = TextTranslator(channel, system.data, languages=("tgt", "src"), cpu=True)
    weights = {"channel_weight": 0.8, "rerank_lm_weight": 0.5, "length_bonus": 0.3}
    actual = get_best_translations(forward, channel_model=channel, beam=6, **weights)
    for source, chosen, beam in zip(SENTENCES, actual, forward.nbest(SENTENCES, 6, beam=6)):
        texts = [one.text for one in beam]
        terms = forward.score([source] * 6, texts), backward.score(texts, [source] * 6)
        sums = [
            a.translator + 0.8 * b.total + 0.5 * a.shallow_lm + 0.3 * a.tokens
            for a, b in zip(*terms)
        ]
        assert (chosen.score, chosen.text) == (
            pytest.approx(max(sums), abs=1e-3),
            max(zip(sums, texts))[1],
        )


def test_tuned_channel_reproduces_dev_score_in_both_interfaces(system):
    result = tune(
        system.plain, system.data, channel_model=get_reverse_model(system.data), beam=8, cpu=True
    )
    translator = TextTranslator(system.plain, system.data, settings=result.decoding, cpu=True)
    actual = translator.translate(read_raw_lines(system.data, "valid.src"))
    expected = sacrebleu.corpus_bleu(
        actual, [read_raw_lines(system.data, "valid.tgt")], tokenize="none"
    ).score
    assert result.decoding.channel_weight > 0 and result.decoding.beam == 8
    assert result.best.bleu == pytest.approx(expected) and expected > result.untuned.bleu
    fairseq_output = run_generate(
        system.data, system.plain, "--gen-subset valid", result.fairseq_flags
    )
    assert fairseq_output.hypotheses == actual


def test_channel_with_other_subwords_retokenizes_text(system, tmp_path_factory, tmp_path):
    bpe_system = get_partially_trained_models(tmp_path_factory.getbasetemp(), "bpe")
    channel = {"channel_model": get_reverse_model(bpe_system.data), "channel_data": bpe_system.data}
    backward = TextTranslator(*channel.values(), languages=("tgt", "src"), cpu=True)
    (expected,) = backward.score(["sakura kusa"], ["6 10"])
    (scores,) = TextTranslator(system.plain, system.data, **channel).score(
        ["6 10"], ["sakura kusa"]
    )
    assert scores.channel == pytest.approx(expected.total, abs=1e-4)

    (tmp_path / "nbest").write_text("0 ||| sakura kusa ||| x= 0 ||| -1\n")
    (tmp_path / "input").write_text("6 10\n")
    weights = {"list": 1, "tokens": 0, "channel": 1}
    ranked = Reranker(system.data, **channel).rerank(
        tmp_path / "nbest", tmp_path / "input", weights
    )
    assert ranked[0][0].score == pytest.approx(expected.total - 1, abs=1e-4)


def test_channel_of_same_direction_is_rejected(system):
    for model, cause in ((system.plain, "other direction"), (system.gated, "cannot be used")):
        with pytest.raises(InputError, match=cause):
            TextTranslator(system.plain, system.data, channel_model=model)
    arguments = build_override_arguments(channel_weight=1)
    message = get_error_message(
        "fairseq-generate", system.data / "translation", "--path", system.plain, arguments
    )
    assert "requires --channel-model" in message
