"""One pipeline behind every interface: shared defaults, additional features and threads."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import toy
from commands import build_override_arguments, get_error_message
from prepared_toy import (
    SENTENCES,
    get_partially_trained_models,
    get_reverse_model,
    read_raw_lines,
    run_generate,
)

from fairseq_dynfusion import DecodingConfig, InputError, Reranker, TextTranslator, tune
from fairseq_dynfusion.decoding import builder
from fairseq_dynfusion.decoding.features import Feature


class WordCountFeature(Feature):
    """The toy language has one target word for each source word, so this feature helps."""

    name = "word_count"

    def compute(self, candidates):
        pairs = zip(candidates.source_texts, candidates.target_texts)
        return [-abs(len(source.split()) - len(target.split())) for source, target in pairs]


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    return get_partially_trained_models(tmp_path_factory.getbasetemp())


@pytest.fixture
def word_count_feature(monkeypatch):
    monkeypatch.setattr(builder, "FEATURES", [WordCountFeature])


def test_channel_defaults_match_in_translate_and_fairseq_generate(system):
    channel, sources = get_reverse_model(system.data), read_raw_lines(system.data, "test.src")
    expected = TextTranslator(system.plain, system.data, channel_model=channel, cpu=True)
    actual = run_generate(
        system.data, system.plain, build_override_arguments(channel_model=channel)
    )
    assert "beam=20 lenpen=0.0" in actual.log
    assert actual.hypotheses == expected.translate(sources)
    assert actual.scores == pytest.approx(
        [x.score for (x,) in expected.nbest(sources, 1)], abs=1e-3
    )


def test_search_settings_apply_as_overrides_and_flags_take_precedence(system):
    expected = run_generate(system.data, system.plain, "--beam 3 --lenpen 0 --max-len-b 2")
    as_overrides = build_override_arguments(beam=3, lenpen=0.0, max_length=2)
    assert run_generate(system.data, system.plain, as_overrides).get_fields(
        "H"
    ) == expected.get_fields("H")
    with_flag = run_generate(system.data, system.plain, as_overrides, "--lenpen 1")
    lengths = [len(hypothesis.split()) + 1 for hypothesis in with_flag.hypotheses]
    assert max(lengths) == 3 and with_flag.scores != pytest.approx(expected.scores, abs=0.01)


def test_threads_with_different_settings_match_sequential_calls(system):
    translator = TextTranslator(system.plain, system.data, shallow_lm=system.lm, cpu=True)

    def translate(index):
        settings = {"shallow_weight": 0.7 * (index % 2), "beam": 2 + index % 3}
        return translator.nbest(SENTENCES, 2, **settings)

    expected = list(map(translate, range(12)))
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(translate, range(12))) == expected
    assert expected[0] != expected[3]


def test_additional_feature_is_added_to_the_score(system, word_count_feature):
    translator = TextTranslator(system.plain, system.data, lenpen=0, cpu=True)
    reranked = translator.nbest(SENTENCES, 5, feature_weights={"word_count": 2.5})
    for source, actual, plain in zip(SENTENCES, reranked, translator.nbest(SENTENCES, 5)):
        totals = [x.score - 2.5 * abs(len(x.text.split()) - len(source.split())) for x in plain]
        assert [x.score for x in actual] == pytest.approx(sorted(totals, reverse=True))
    with pytest.raises(InputError, match="names 'word_cont'"):
        translator.translate(SENTENCES, feature_weights={"word_cont": 1})


def test_tune_and_rerank_find_the_weight_of_an_additional_feature(
    system, word_count_feature, tmp_path
):
    result = tune(system.plain, system.data, up_to="lenpen", beam=8, cpu=True)
    assert result.decoding.feature_weights["word_count"] > 0
    assert result.stages["rerank"].bleu > result.stages["lenpen"].bleu
    (tmp_path / "tuned.json").write_text(json.dumps(dataclasses.asdict(result)))
    assert DecodingConfig.load(tmp_path / "tuned.json") == result.decoding

    references = read_raw_lines(
        system.data, "valid.tgt"
    )  # each follows a candidate with one more word
    lines = [
        f"{i} ||| {y} ka ||| x= 0 ||| -1\n{i} ||| {y} ||| x= 0 ||| -2\n"
        for i, y in enumerate(references)
    ]
    (tmp_path / "nbest").write_text("".join(lines))
    reranker = Reranker(system.data, lms=system.lm, cpu=True)
    assert list(reranker.tune(tmp_path / "nbest").weights) == [
        "list",
        "tokens",
        "lm1",
        "word_count",
    ]
    weights = {"list": 1, "tokens": 0, "lm1": 0, "word_count": 2}
    ranked = reranker.rerank(tmp_path / "nbest", system.data / "raw/valid.src", weights)
    assert [candidates[0].text for candidates in ranked] == references


def test_settings_of_another_direction_are_rejected(system, tmp_path):
    result = tune(system.plain, system.data, up_to="lenpen", lenpens=[1], cpu=True)
    (tmp_path / "tuned.json").write_text(json.dumps(dataclasses.asdict(result)))
    reverse = {"model": get_reverse_model(system.data), "languages": ("tgt", "src")}
    with pytest.raises(InputError, match="tuned for src into tgt"):
        TextTranslator(data=system.data, settings=tmp_path / "tuned.json", **reverse)


def test_decoding_settings_are_rejected_for_a_loss(system):
    flags = (
        "--task translation --batch-size 9 --path",
        system.gated,
        build_override_arguments(shallow_weight=0.3),
    )
    assert "not to a loss" in get_error_message(
        "fairseq-validate", system.data / "translation", *flags
    )


def test_replace_changes_only_the_given_fields():
    config = DecodingConfig(
        shallow_lm="a.pt", shallow_lm_dict="a.txt", channel_model="b.pt", rerank_lm_weight=0.5
    )
    assert (config.beam, config.lenpen) == (20, 0)
    assert dataclasses.replace(config, shallow_weight=0.2).rerank_lm_weight == 0.5
    assert config.with_overrides(shallow_weight=0.2).rerank_weights["lm1"] == 0.2
    assert config.with_overrides(shallow_lm="c.pt").shallow_lm_dict is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.beam = 3


def test_zero_rerank_weight_enables_reranking():
    assert DecodingConfig(ilm_weight=0.3, rerank_ilm_weight=0).reranks
    assert DecodingConfig(shallow_lm="a.pt", rerank_lm_weight=0).reranks
    assert not DecodingConfig(shallow_lm="a.pt", rerank_ilm_weight=0).reranks


def test_numpy_scalars_become_python_numbers():
    config = DecodingConfig(beam=np.int64(3), ilm_weight=np.float32(0.5))
    assert json.dumps([config.beam, config.ilm_weight]) == "[3, 0.5]"


def test_removing_feature_weights_resets_rerank_settings():
    config = DecodingConfig(feature_weights={"word_count": 1}, length_bonus=1)
    assert config.with_overrides(feature_weights=None) == DecodingConfig()
    assert config.with_overrides(feature_weights={"word_count": 2}).length_bonus == 1


def test_generator_ignores_arguments_that_fairseq_did_not_parse(tmp_path, monkeypatch):
    flags = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --fusion none"
    model, task, _ = toy.build_model(toy.write_dictionaries(tmp_path), flags)
    monkeypatch.setattr("sys.argv", ["app.py", "--lm-path", "lm.pt", "--beam", "2"])
    assert toy.build_generator(task, [model], {"beam": 2}).beam_size == 2


@pytest.mark.parametrize(
    "setting",
    [
        {"beam": 2.0},
        {"beam": True},
        {"lenpen": "1"},
        {"ilm_weight": float("nan")},
        {"shortlist": 3},
    ],
    ids=str,
)
def test_invalid_value_names_its_flag(setting):
    with pytest.raises(InputError, match=f"--{min(setting).replace('_', '-')} is .*; expected"):
        DecodingConfig(**setting)


def test_search_leaves_the_loaded_model_unchanged(tmp_path):
    model, task, _ = toy.build_model(
        toy.write_dictionaries(tmp_path),
        f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --fusion none",
    )
    sample, keys = toy.build_batch(task), list(model.state_dict())
    expected, settings = (
        toy.compute_log_probs(model, sample),
        {"shallow_lm": toy.save_lm(tmp_path / "lm")},
    )
    toy.build_generator(task, [model], settings).generate([model], sample)
    assert list(model.state_dict()) == keys and toy.compute_log_probs(model, sample).equal(expected)
