"""A word-level LM with BPE and SentencePiece target vocabularies."""

import contextlib
import copy
import itertools
import random

import look_ahead_reference as reference
import pytest
import torch
import toy
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fairseq_dynfusion.lm.kinds import build_lm
from fairseq_dynfusion.lm.vocabulary_adapters import word_level
from fairseq_dynfusion.lm.vocabulary_adapters.base import LMOutput
from fairseq_dynfusion.lm.vocabulary_adapters.word_level import (
    BpeWordLevelAdapter,
    SentencePieceWordLevelAdapter,
)
from fairseq_dynfusion.nn.tensor_tree import select_rows, tree_map

ADAPTER_CLASSES = {"bpe": BpeWordLevelAdapter, "sentencepiece": SentencePieceWordLevelAdapter}
PAD, EOS = 1, 2
parametrize_subword_type = pytest.mark.parametrize("subword_type", ADAPTER_CLASSES)


def build_word_lm(words, seed=0):
    torch.manual_seed(seed)
    sizes = {"embed_dim": 6, "hidden_size": 6, "out_dim": 6, "layers": 1, "tied": False}
    lm = build_lm({"kind": "lstm", "symbols": toy.build_dictionary(words).symbols, **sizes})
    for parameter in lm.parameters():
        torch.nn.init.normal_(parameter)
    return lm.double()


def build_random_case(subword_type, seed):
    """Use three letters, for many shared prefixes, unknown words and unsegmentable words."""
    rng = random.Random(seed)
    strings = ["".join(s) for n in range(1, 5) for s in itertools.product("abé", repeat=n)]
    words = rng.sample(strings[:12], 4) + rng.sample(strings[12:], rng.randint(0, 60))
    marked = ["▁" + s if subword_type == "sentencepiece" else s + "@@" for s in strings[:15]]
    subwords = rng.sample(marked, 8) + rng.sample(strings[:15], 8)
    subwords += ["▁"] * (subword_type == "sentencepiece")
    target = toy.build_dictionary(rng.sample(subwords, len(subwords)))
    sentences = []
    for length in (9, 0, 4, 7):
        sentence = rng.choices([*subwords, "<unk>"], k=length)
        sentences.append([rng.choice(subwords[:8]), *sentence[1:]][:length])
    ids = [[EOS, *map(target.index, s), *[PAD] * (9 - len(s))] for s in sentences]
    return (
        ADAPTER_CLASSES[subword_type](build_word_lm(words, seed), target),
        target,
        sentences,
        torch.tensor(ids),
    )


def run_adapter(adapter, tokens):
    """Return (B, T, F) features and (B, T, V) log-probabilities."""
    output = LMOutput(adapter, tree_map(lambda t: t.flatten(0, 1), adapter(tokens)))
    return tuple(t.unflatten(0, tokens.shape) for t in (output.hidden, output.log_probs))


@parametrize_subword_type
@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(seed=st.integers(0, 2**31))
def test_every_position_matches_reference(subword_type, seed):
    adapter, target, sentences, tokens = build_random_case(subword_type, seed)
    features, log_probs = run_adapter(adapter, tokens)
    for row, subwords in enumerate(sentences):
        for t in range(len(subwords) + 1):  # the reference receives only the prefix
            hidden, probs = getattr(reference, f"score_{subword_type}")(
                adapter.network, target.symbols, subwords[:t]
            )
            expected = torch.tensor([probs[s] for s in target.symbols], dtype=torch.float64)
            assert_close(features[row, t], hidden)
            assert_close(log_probs[row, t], expected.log(), rtol=0, atol=1e-9)


@parametrize_subword_type
@pytest.mark.parametrize("seed", range(5))
def test_reordered_steps_match_forward(subword_type, seed):
    adapter, _, _, tokens = build_random_case(subword_type, seed)
    features, log_probs = run_adapter(adapter, tokens)
    state, rows = adapter.start(len(tokens)), torch.arange(len(tokens))
    for t in range(tokens.size(1)):
        state_copy = copy.deepcopy(state)
        lm_features, next_state = adapter.step(tokens[rows, t], state)
        assert_close(state, state_copy, rtol=0, atol=0)
        assert_close(lm_features[0], features[rows, t])
        assert_close(LMOutput(adapter, lm_features).log_probs, log_probs[rows, t])
        order = torch.cat([torch.randperm(len(rows)), torch.tensor([0])])
        state, rows = select_rows(next_state, order), rows[order]


@pytest.mark.parametrize(
    "subword_type, subwords, sentence",
    [
        ("bpe", "sa sa@@ ku ra s@@ a@@ aku", "s@@ a@@ ra sa sa@@ ku"),
        ("sentencepiece", "▁sa ▁s a ku ra r aku", "▁sa r a ▁sa ▁s aku"),
    ],
)
def test_sentence_probability_is_product_of_word_probabilities(
    subword_type, subwords, sentence, monkeypatch
):
    monkeypatch.setattr(word_level, "SMOOTHING", 1e-12)
    subwords, sentence = subwords.split(), sentence.split()
    unsplit_word = subwords[0].lstrip("▁")
    lm, target = build_word_lm([unsplit_word, "saku", "sara"]), toy.build_dictionary(subwords)
    lm.output.bias.data[[0, PAD, lm.unk]] = -60
    tokens = torch.tensor([[EOS, *map(target.index, sentence), EOS]])
    _, log_probs = run_adapter(ADAPTER_CLASSES[subword_type](lm, target), tokens[:, :-1])
    words, expected = ["sara", unsplit_word, "saku", "</s>"], 1
    for i, word in enumerate(words):
        expected *= reference.predict_next_word(lm, words[:i])[word]
    assert log_probs.gather(2, tokens[:, 1:, None]).sum().exp() == pytest.approx(expected)


@parametrize_subword_type
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    words=st.sets(st.text("ab@▁", min_size=1, max_size=4)),
    subwords=st.sets(st.text("ab@▁", min_size=1, max_size=3)),
    choices=st.lists(st.integers(0, 99), min_size=8, max_size=8),
    changed=st.integers(1, 7),
)
def test_scores_are_finite_and_causal_for_any_vocabulary(
    subword_type, words, subwords, choices, changed
):
    target = toy.build_dictionary(sorted(subwords))
    ids = [EOS, *(choice % len(target) for choice in choices[1:])]
    tokens = torch.tensor([ids, ids[:changed] + [len(target) - 1] * (8 - changed)])
    for original, modified in run_adapter(
        ADAPTER_CLASSES[subword_type](build_word_lm(sorted(words)), target), tokens
    ):
        assert original.isfinite().all()
        assert_close(original[:changed], modified[:changed])


@parametrize_subword_type
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_low_precision_and_padded_rows_preserve_scores(subword_type, precision):
    adapter, _, _, tokens = build_random_case(subword_type, seed=1)
    tokens[1] = PAD
    _, expected = run_adapter(adapter, tokens)
    adapter.to(torch.half if precision == "fp16" else torch.float32)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
        _, log_probs = run_adapter(adapter, tokens)
    assert log_probs.dtype == torch.float32
    assert log_probs.max() <= 1e-6
    tolerance = {"fp32": 1e-4, "fp16": 0.05, "bf16": 0.4}[precision]
    assert_close(log_probs.double(), expected, rtol=0, atol=tolerance)


def test_rare_word_probability_ratio_is_preserved_in_fp32():
    lm = build_word_lm(["aa", "ba", "bb"]).float()
    target = toy.build_dictionary(["a@@", "b@@", "a", "b", *map(str, range(20_000))])
    lm.output.weight.data.zero_()
    lm.output.bias.data[:] = torch.tensor([0, 0, 0, 1e-9, 1, 1e-8, 3e-8]).clamp(min=1e-30).log()
    _, log_probs = run_adapter(
        BpeWordLevelAdapter(lm, target), torch.tensor([[EOS, target.index("b@@")]])
    )
    a, b = log_probs[0, 1, [target.index("a"), target.index("b")]]
    assert (b - a).exp() == pytest.approx(3, rel=0.01)


@parametrize_subword_type
def test_adapter_never_reads_tensor_values_on_host(subword_type, monkeypatch):
    """Meta tensors have shapes but no values, like tensors during CUDA graph capture."""
    adapter, target, _, tokens = build_random_case(subword_type, seed=0)
    assert adapter.has_static_shapes
    # autocast does not support the meta device.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    adapter, tokens = adapter.to("meta"), tokens.to("meta")
    lm_features, _ = adapter.step(tokens[:, 0], adapter.start(len(tokens)))
    assert LMOutput(adapter, lm_features).log_probs.shape == (len(tokens), len(target))
    assert run_adapter(adapter, tokens)[1].shape == (*tokens.shape, len(target))


@parametrize_subword_type
def test_lookup_tables_are_not_in_state_dict(subword_type):
    adapter, *_ = build_random_case(subword_type, seed=0)
    assert {f"network.{key}" for key in adapter.network.state_dict()} == set(adapter.state_dict())
