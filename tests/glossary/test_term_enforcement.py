"""A glossary's terms in the beam search. Untrained models follow no term by themselves."""

import random
from pathlib import Path

import pytest
import torch
import toy
from commands import build_override_arguments, get_error_message
from prepared_toy import (
    BASELINE_FLAGS,
    get_partially_trained_models,
    get_reverse_model,
    prepare_japanese_data,
    prepare_toy_data,
    read_raw_lines,
    run_generate,
    save_untrained_model,
)
from torch.nn.functional import one_hot

from fairseq_dynfusion import InputError, TextTranslator, adapt, tune
from fairseq_dynfusion.decoding.pipeline import Hypothesis
from fairseq_dynfusion.models.language_tags import LanguageTags
from fairseq_dynfusion.search.beam_search import BeamSearch, SearchCache, SearchConfig
from fairseq_dynfusion.search.constraints import (
    BatchConstraints,
    Constraint,
    VerbatimToken,
    WordBoundaries,
)

# The last two have characters that are outside the target vocabulary, and the source one.
GLOSSARY = {"1": "kusa raku", "2": "sakura", "3 4": "kiku kiku sa", "5": "Ωmega", "§": "kaki ß"}
SOURCES = [
    " ".join(random.Random(seed).choices(["1", "2", "3 4", "5", "§", *"67897"], k=1 + seed % 5))
    for seed in range(24)
]


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    return get_partially_trained_models(tmp_path_factory.getbasetemp())


def count_phrase(text, phrase):
    words, expected = text.split(), phrase.split()
    return sum(words[i : i + len(expected)] == expected for i in range(len(words)))


def assert_terms_enforced(translator, nbest=1, **overrides):
    """Each term of a source is translated exactly as often as it occurs."""
    results = translator.nbest(SOURCES, nbest, glossary=GLOSSARY, **overrides)
    for source, translations in zip(SOURCES, results):
        for term, expected in GLOSSARY.items():
            if count := count_phrase(source, term):
                actual = [count_phrase(x.text, expected) for x in translations]
                assert set(actual) == {count}, (source, translations)


@pytest.mark.parametrize(
    ("subword", "flags"),
    [
        ("none", f"{BASELINE_FLAGS} --attention none"),
        ("bpe", BASELINE_FLAGS),
        ("sentencepiece", BASELINE_FLAGS),
        (
            "bpe",
            f"--arch fusion_transformer --fusion none {toy.TINY_FLAGS} "
            "--encoder-layers 1 --decoder-layers 1",
        ),
    ],
)
def test_every_hypothesis_has_each_term_once_even_at_the_length_limit(tmp_path, subword, flags):
    data = prepare_toy_data(tmp_path, subword=subword, subword_size=12)
    model = save_untrained_model(data, flags, tmp_path / "model.pt")
    translator = TextTranslator(model, data, cpu=True, max_length=40)
    assert_terms_enforced(translator, nbest=3)
    assert_terms_enforced(translator, beam=1, unkpen=float("inf"))


def test_terms_beside_other_settings(system, tmp_path):
    translator = TextTranslator([system.plain, system.gated], system.data, cpu=True)
    shortlist = tmp_path / "shortlist"
    shortlist.write_text("".join(f"{i}\t{word}\n" for i, word in enumerate(toy.WORDS)))
    assert_terms_enforced(translator, shallow_lm=system.lm, ilm_weight=0.1)
    assert_terms_enforced(translator, shortlist=shortlist, early_stop=True, beam=2)
    assert_terms_enforced(translator, channel_model=get_reverse_model(system.data), beam=4)


def test_sentences_without_a_term_are_unchanged(system):
    translator = TextTranslator(system.plain, system.data, cpu=True)
    sources = ["6 8", "7 1 9", "10 11 0"]
    assert (
        translator.translate(sources, glossary=GLOSSARY)[::2] == translator.translate(sources)[::2]
    )


class CopyModel:
    """At each step, it attends to the source position of that index and predicts its token."""

    has_fixed_weights, is_graph_capturable, cache_key = True, False, None

    def start_search(self, source):
        return (source,), (source[:, 0] * 0,)

    def search_step(self, tokens, state, memory, temperature, columns, layout):
        source = memory[0].repeat_interleave(len(tokens) // len(memory[0]), 0)
        positions = state[0].clamp(max=source.size(1) - 1)
        predicted = source.gather(1, positions[:, None])[:, 0]
        log_probs = (10.0 * one_hot(predicted, 10)).log_softmax(1)
        return log_probs, one_hot(positions, source.size(1)).float(), (positions + 1,)


def test_constraint_replaces_the_translation_of_its_source_position_after_a_language_tag():
    vocabulary, term = toy.build_dictionary("abcdef"), VerbatimToken(3, "Ω")
    search = BeamSearch([CopyModel()], vocabulary, SearchConfig(3, 1, 9), SearchCache())
    no_tokens = torch.zeros(10, dtype=torch.bool)
    rows = [[Constraint([[term]], [position])] for position in (1, 2, 3)]
    constraints = BatchConstraints(rows, WordBoundaries(no_tokens, no_tokens))
    nbest = search.run(torch.tensor([[9, 4, 5, 6, 2]] * 3), 2, [9], constraints=constraints)
    actual = [Hypothesis.from_tensors(best, LanguageTags(None, 9)).ids for best, *_ in nbest]
    assert actual == [(term, 5, 6), (4, term, 6), (4, 5, term)]


def test_terms_that_exceed_the_length_limit_are_dropped(system, caplog):
    translator = TextTranslator(system.plain, system.data, cpu=True, glossary=GLOSSARY)
    assert translator.translate(["7 1 8 3 4 9"], max_length=2) == ["kusa raku"]
    assert "glossary terms exceed the length limit: 1" in caplog.text


def test_unknown_characters_in_japanese_survive_replace_unk(tmp_path):
    model, data = prepare_japanese_data(tmp_path, subword="bpe", subword_size=30)
    translator = TextTranslator(model, data, cpu=True, replace_unk=True, max_length=12)
    (actual,) = translator.translate(["We went to Uji."], glossary={"Uji": "宇治市"})
    assert actual.count("宇治市") == 1
    with pytest.raises(InputError, match="from the target language"):
        translator.translate(["We went to Uji."], glossary={"京都": "Kyoto"})


def test_fairseq_generate_matches_translate(system):
    glossary = {"1": "kusa raku", "5": "Ωmega"}
    translator = TextTranslator(system.plain, system.data, cpu=True, glossary=glossary)
    expected = translator.translate(read_raw_lines(system.data, "test.src"))
    overrides = build_override_arguments(glossary=glossary)
    assert any("Ωmega" in text for text in expected)
    assert run_generate(system.data, system.plain, overrides).hypotheses == expected
    command = "fairseq-generate", system.data / "translation", "--path", system.plain, overrides
    assert "plain beam search" in get_error_message(*command, "--sampling --beam 1")


def test_tune_scores_enforced_terms_and_stores_the_path(system, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("terms.tsv").write_text("§\tα β γ δ\n")
    Path("source").write_text("§\n" * 10)
    Path("reference").write_text("α β γ δ\n" * 10)
    options = {"up_to": "lenpen", "max_length": 4, "workers": 1, "cpu": True}
    result = tune(system.plain, system.data, "source", "reference", glossary="terms.tsv", **options)
    assert result.best.bleu == pytest.approx(100)
    assert result.decoding.glossary == str(tmp_path / "terms.tsv")


def test_tags_and_placeholders_never_split_a_term(system):
    translator = TextTranslator(system.plain, system.data, cpu=True, glossary=GLOSSARY)
    for actual in translator.translate(["<b>3</b> {0} 7 3 <i>4</i> §", "§ 3<br/> 4 {0}"]):
        assert "kiku kiku sa" in actual and "kaki ß" in actual
        assert actual.count("{0}") == 1 and "§" not in actual


def test_adapt_stores_the_glossary_and_it_overrides_the_memory(system, tmp_path):
    terms, memory, output_directory = (tmp_path / x for x in ("terms.csv", "memory.tsv", "adapted"))
    terms.write_text("source;target\n5;Ωmega\n", encoding="utf-16")
    memory.write_text("".join(f"{x}\t{y}\n" for x, y in toy.generate_pairs(40, seed=11)))
    options = {"parallel": memory, "train": False, "order": 2, "workers": 1, "cpu": True}
    adapt(
        system.plain,
        system.data,
        output_directory,
        glossary=terms,
        glossary_encoding="utf-16",
        **options,
    )
    terms.unlink()
    sources = [source for source, _ in toy.generate_pairs(40, seed=11) if "5" in source.split()]
    for route in ("domain", "general"):
        translations = TextTranslator(output_directory, route=route, cpu=True).translate(sources)
        assert {text.count("Ωmega") for text in translations} == {1}
