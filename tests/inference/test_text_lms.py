"""LMs with other tokens than the translator's, which rerank its finished translations."""

import math

import pytest
import sacrebleu
import tiny_hf
import torch
import toy
from fairseq import checkpoint_utils
from prepared_toy import (
    BASELINE_FLAGS,
    SENTENCES,
    get_partially_trained_models,
    read_raw_lines,
)

from fairseq_dynfusion import InputError, TextTranslator, tune
from fairseq_dynfusion.decoding.config import DecodingConfig
from fairseq_dynfusion.lm.vocabulary_adapters.resegmenting import UnigramSegmenter

pytest.importorskip("transformers", reason="the hf extra is not installed")

SYLLABLES = ["ka", "ki", "ku", "sa", "ra"]


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    return get_partially_trained_models(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return tiny_hf.save_model(tmp_path_factory.mktemp("pretrained"), init_std=0.2)


def write_unigram_lm(path, log10_probs):
    entries = {"<s>": -99, "</s>": -1, "<unk>": -5, **log10_probs}
    lines = "".join(f"{value}\t{token}\n" for token, value in entries.items())
    path.write_text(f"\\data\\\nngram 1={len(entries)}\n\n\\1-grams:\n{lines}\n\\end\\\n")
    return path


def test_total_is_search_score_plus_weighted_text_score(system, pretrained):
    translator = TextTranslator(system.plain, system.data, cpu=True)
    settings = {"shallow_lm": [pretrained, system.lm], "shallow_weight": [0.3, 0.1], "beam": 4}
    (actual,) = translator.nbest(["1 2 3"], 4, **settings)
    (searched,) = translator.nbest(["1 2 3"], 4, shallow_lm=system.lm, beam=4)
    text_scores = tiny_hf.score_texts(pretrained, [x.text.capitalize() for x in searched])
    expected = {x.text: x.hypothesis.total + 0.3 * y for x, y in zip(searched, text_scores)}
    assert {x.text: x.hypothesis.total for x in actual} == pytest.approx(expected, abs=1e-3)
    assert [x.score for x in actual] == sorted((x.score for x in actual), reverse=True)
    (scores,) = translator.score(["1 2 3"], [searched[0].text], **settings)
    assert scores.shallow_lm[0] == pytest.approx(text_scores[0], abs=1e-3)


def test_defaults_offset_preference_for_short_texts(system, pretrained):
    translator = TextTranslator(system.plain, system.data, shallow_lm=pretrained, cpu=True)
    pipeline = translator.get_pipeline()
    assert (pipeline.config.beam, pipeline.rerank_only_features) == (20, ["lm1"])
    assert pipeline.config.search_weights == {"translator": 1, "lm1": 0, "internal_lm": 0}
    expected = {"translator": 1, "lm1": 0.2, "internal_lm": -0.2, "tokens": 0}
    assert pipeline.config.rerank_weights == expected
    config = DecodingConfig(shallow_lm=pretrained, channel_model="reverse.pt").defer_lms(["lm1"])
    expected |= {"lm1": 0.3, "internal_lm": 0, "tokens": 1, "channel": 1}
    assert config.rerank_weights == expected
    assert DecodingConfig().with_overrides(shallow_lm=pretrained, beam=3).beam == 3


def test_tune_fits_weight_without_searching_for_it(system, pretrained):
    options = {"beam": 6, "up_to": "shallow", "cpu": True, "workers": 1}
    result = tune(system.plain, system.data, shallow_lm=pretrained, **options)
    assert result.searches == 2 and result.lms[0].name == pretrained
    translator = TextTranslator(system.plain, system.data, settings=result.decoding, cpu=True)
    sources, references = (read_raw_lines(system.data, f"valid.{x}") for x in ("src", "tgt"))
    expected = sacrebleu.corpus_bleu(translator.translate(sources), [references], tokenize="none")
    assert result.stages["rerank"].bleu == pytest.approx(expected.score)


def test_fairseq_generator_matches_translate(system, pretrained):
    overrides = {"shallow_lm": pretrained, "shallow_weight": 0.5}
    models, _, task = checkpoint_utils.load_model_ensemble_and_task([str(system.plain)])
    translator = TextTranslator(system.plain, system.data, cpu=True)
    sources = [torch.tensor([*translator.encode(x), 2]) for x in SENTENCES]
    generator = toy.build_generator(task, models, overrides, max_len_b=200)
    nbest = generator.generate(models, toy.collate(sources, sources))
    actual = [translator.decode(best["tokens"][:-1].tolist()) for best, *_ in nbest]
    assert actual == translator.translate(SENTENCES, **overrides) != translator.translate(SENTENCES)


def test_hybrid_model_with_translators_tokenizer_reranks(tmp_path):
    config = {"intermediate_size": 16, "num_key_value_heads": 1}
    for model_type, layer_types, expected in (
        ("lfm2", ["conv", "full_attention"], ["lm1"]),
        ("qwen3", ["full_attention"] * 2, []),
    ):
        directory = tmp_path / model_type
        source = tiny_hf.save_model(directory, model_type, **config, layer_types=layer_types)
        toy.write_dictionaries(directory / "translation", tiny_hf.read_vocabulary(directory))
        model, task, _ = toy.build_model(directory / "translation", BASELINE_FLAGS)
        generator = toy.build_generator(task, [model], {"shallow_lm": source})
        assert generator.pipeline.rerank_only_features == expected


@pytest.mark.parametrize(
    "vocabulary, tokens",
    [
        ([*SYLLABLES, *(f"{x}@@" for x in SYLLABLES)], "sa@@ ku@@ ra ki"),
        ([*SYLLABLES, *(f"▁{x}" for x in SYLLABLES)], "▁sa ku ra ▁ki"),
        ([*SYLLABLES, *(f"Ġ{x}" for x in SYLLABLES)], "sa ku ra Ġki"),
        ([*SYLLABLES, *(f"##{x}" for x in SYLLABLES)], "sa ##ku ##ra ki"),
    ],
)
def test_arpa_lm_with_other_subwords_scores_its_own_tokens(system, tmp_path, vocabulary, tokens):
    log10_probs = {token: -0.8 - index / 20 for index, token in enumerate(vocabulary)}
    total = 0.1 + 1e-5 + sum(10**x for x in log10_probs.values())
    path = write_unigram_lm(tmp_path / "lm.arpa", log10_probs)
    translator = TextTranslator(system.plain, system.data, shallow_lm=path, cpu=True)
    probs = [0.1 / total, *(10 ** log10_probs[token] / total for token in tokens.split())]
    (scores,) = translator.score(["6 1"], ["sakura ki"])
    assert scores.shallow_lm == pytest.approx(sum(map(math.log, probs)), abs=1e-3)
    assert len(translator.translate(SENTENCES)) == len(SENTENCES)


def test_fairseq_lm_with_other_subwords_matches_its_own_translator(system, tmp_path):
    vocabulary = [*SYLLABLES, *(f"{x}@@" for x in SYLLABLES)]
    lm = toy.save_lm(tmp_path / "translation", vocabulary)
    model, task, _ = toy.build_model(tmp_path / "translation", BASELINE_FLAGS)
    same_tokens = toy.build_generator(task, [model], {"shallow_lm": str(lm)}).pipeline
    ids = [task.target_dictionary.index(x) for x in ("sa@@", "ku@@", "ra", "ki")]
    (expected,) = same_tokens.score([[4]], [ids])
    translator = TextTranslator(system.plain, system.data, shallow_lm=lm)
    (actual,) = translator.score(["6 1"], ["sakura ki"])
    assert actual.shallow_lm == pytest.approx(expected.shallow_lm, abs=1e-4)


def test_lm_of_other_alphabet_is_rejected(system, tmp_path):
    path = write_unigram_lm(tmp_path / "lm.arpa", dict.fromkeys(["д@@", "а", "н@@", "ет"], -0.7))
    with pytest.raises(InputError, match="barely overlap"):
        TextTranslator(system.plain, system.data, shallow_lm=path)
    model, task, _ = toy.build_model(toy.write_dictionaries(tmp_path), BASELINE_FLAGS)
    with pytest.raises(InputError, match="barely overlap"):
        toy.build_generator(task, [model], {"shallow_lm": str(path)})


@pytest.mark.parametrize(
    "frequencies, text, expected",
    [
        ({"a@@": 0.2, "ab@@": 0.1, "bc": 0.3, "c": 0.1}, "abc", "a@@ bc"),
        ({"a@@": 0.2, "ab@@": 0.4, "bc": 0.1, "c": 0.1}, "abc xc", "ab@@ c <unk> c"),
        ({"京都": 0.2, "に": 0.2, "京": 0.1, "都": 0.1, "a": 0.1}, "京都に aa", "京都 に <unk>"),
    ],
)
def test_segmentation_maximizes_unigram_probability(frequencies, text, expected):
    dictionary = toy.build_dictionary(frequencies)
    segmenter = UnigramSegmenter(dictionary, [frequencies.get(x, 0) for x in dictionary.symbols])
    assert [dictionary[i] for i in segmenter.segment_words(text.split()).ids] == expected.split()
