"""The models against tests/thesis.py."""

import numpy as np
import pytest
import thesis
import torch
import toy

from fairseq_dynfusion.fusion import FUSIONS

ARCH = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS}"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return toy.write_dictionaries(tmp_path_factory.mktemp("formulas"))


@pytest.fixture(scope="module")
def baseline(data):
    model, _, cfg = toy.build_model(data, f"{ARCH} --fusion none")
    return toy.save_checkpoint(model, cfg, data / "baseline.pt")


def iterate_sentences(sample):
    for source, target in zip(sample["net_input"]["src_tokens"], sample["target"]):
        yield source[source != 1].tolist(), target[target != 1].tolist()


def compute_states(weights, source, target, attention="dot"):
    return [
        s
        for s, _ in thesis.compute_translator_states(
            weights, *thesis.encode(weights, source), target, attention
        )
    ]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual[: len(expected)], expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("left_pad", [True, False])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("attention", ["dot", "additive", "none"])
def test_translator_matches_formula(data, attention, reverse, left_pad):
    flags = f"{ARCH} --fusion none --attention {attention} {'--reverse-source' * reverse}"
    model, task, _ = toy.build_model(data, flags)
    sample, weights = toy.build_batch(task, left_pad=left_pad), thesis.get_weights(model)
    for actual, (source, target) in zip(
        toy.compute_log_probs(model.double(), sample), iterate_sentences(sample)
    ):
        source = source[-2::-1] + source[-1:] if reverse else source
        logits = [
            weights["decoder.translator.output.weight"] @ s
            for s in compute_states(weights, source, target, attention)
        ]
        assert_close(actual, np.log([thesis.softmax(z) for z in logits]))


@pytest.mark.parametrize("left_pad", [True, False])
def test_attention_aligns_with_padded_source(data, left_pad):
    model, task, _ = toy.build_model(data, f"{ARCH} --fusion none")
    sample, weights = toy.build_batch(task, left_pad=left_pad), thesis.get_weights(model)
    with torch.no_grad():
        attention = model.double()(**sample["net_input"])[1]["attn"][0]
    words = sample["net_input"]["src_tokens"] != 1
    for actual, mask, (source, target) in zip(attention, words, iterate_sentences(sample)):
        steps = thesis.compute_translator_states(weights, *thesis.encode(weights, source), target)
        assert_close(actual[:, mask], [alpha for _, alpha in steps])


@pytest.mark.parametrize("lm_words", [toy.WORDS, toy.WORDS[::-1]], ids=["same order", "reordered"])
@pytest.mark.parametrize("method", FUSIONS)
def test_fusion_matches_formula(data, baseline, tmp_path, method, lm_words):
    lm = toy.save_lm(tmp_path, lm_words)
    flags = f"{ARCH} --fusion {method} --fusion-lm {lm} --fusion-weight 0.3 --init-from {baseline}"
    model, task, _ = toy.build_model(data, flags)
    sample, weights = toy.build_batch(task), thesis.get_weights(model)
    lm_token_ids = [
        toy.build_dictionary(lm_words).index(token) for token in task.target_dictionary.symbols
    ]
    order = slice(None) if method == "cold" else lm_token_ids
    for actual, (source, target) in zip(
        toy.compute_log_probs(model.double(), sample), iterate_sentences(sample)
    ):
        steps = zip(
            compute_states(weights, source, target),
            thesis.compute_lm_states(weights, [lm_token_ids[y] for y in target]),
        )
        expected = [thesis.fuse(method, weights, s, h, z[order], 0.3) for s, (h, z) in steps]
        assert_close(actual, np.log(expected))


def test_dynamic_fusion_attends_to_larger_lm_vocabulary(data, tmp_path):
    words = ["extra", *toy.WORDS[1:], "more"]
    lm = toy.save_lm(tmp_path, words, "--arch fusion_lstm_lm --decoder-embed-dim 16")
    model, task, _ = toy.build_model(data, f"{ARCH} --fusion-lm {lm}", init_std=0)
    sample, weights = toy.build_batch(task), thesis.get_weights(model)
    assert (
        weights["decoder.fusion.table"] == weights["decoder.lm.network.embed_tokens.weight"]
    ).all()
    lm_token_ids = [
        toy.build_dictionary(words).index(token) for token in task.target_dictionary.symbols
    ]
    for actual, (source, target) in zip(
        toy.compute_log_probs(model.double(), sample), iterate_sentences(sample)
    ):
        steps = zip(
            compute_states(weights, source, target),
            thesis.compute_lm_states(weights, [lm_token_ids[y] for y in target]),
        )
        assert_close(
            actual, np.log([thesis.fuse("dynamic", weights, s, h, z) for s, (h, z) in steps])
        )


def test_decoding_weights_are_added_without_renormalizing(data, tmp_path):
    lm = toy.save_lm(tmp_path)
    model, task, _ = toy.build_model(data, f"{ARCH} --fusion none")
    model = toy.build_search_model(
        model.double(), task, shallow_lm=lm, shallow_weight=0.3, ilm_weight=0.2
    )
    sample, weights = toy.build_batch(task), thesis.get_weights(model)
    w_d, zero = weights["decoder.translator.output.weight"], np.zeros(16)
    for actual, (source, target) in zip(
        toy.compute_log_probs(model, sample), iterate_sentences(sample)
    ):
        translator_probs = [
            thesis.softmax(w_d @ s) for s in compute_states(weights, source, target)
        ]
        source_free_steps = thesis.compute_translator_states(weights, [zero], zero, target)
        internal = [thesis.softmax(w_d @ s) for s, _ in source_free_steps]
        p = [
            thesis.softmax(z)
            for _, z in thesis.compute_lm_states(weights, target, "decoder.scorer.lms.0.network.")
        ]
        assert_close(actual, np.log(translator_probs) + 0.3 * np.log(p) - 0.2 * np.log(internal))


def test_decoding_lm_is_reloaded_when_dictionary_changes(data, tmp_path):
    lm = toy.save_lm(tmp_path, flags="--arch lstm_lm --decoder-embed-dim 8")
    reordered_dictionary = toy.write_dictionaries(tmp_path / "other", toy.WORDS[::-1]) / "dict.txt"
    model, task, cfg = toy.build_model(data, f"{ARCH} --fusion none")
    sample, settings = toy.build_batch(task), {"shallow_lm": lm, "shallow_weight": 0.3}
    before = toy.compute_log_probs(toy.build_search_model(model, task, **settings), sample)
    settings["shallow_lm_dict"] = reordered_dictionary
    changed = toy.build_search_model(model, task, **settings)
    fresh = toy.build_search_model(*toy.build_model_from_config(cfg, fusion="none")[:2], **settings)
    assert not toy.compute_log_probs(changed, sample).equal(before)
    assert toy.compute_log_probs(changed, sample).equal(toy.compute_log_probs(fresh, sample))


def test_deep_fusion_starts_from_frozen_translator_predictions(data, baseline, tmp_path):
    flags = f"{ARCH} --fusion deep --fusion-lm {toy.save_lm(tmp_path)} --init-from {baseline}"
    deep, task, _ = toy.build_model(data, flags, seed=5, init_std=0)
    unfused, sample = toy.build_model(data, f"{ARCH} --fusion none")[0], toy.build_batch(task)
    torch.testing.assert_close(
        toy.compute_log_probs(deep, sample), toy.compute_log_probs(unfused, sample)
    )
    trainable = {name.split(".")[1] for name, p in deep.named_parameters() if p.requires_grad}
    assert trainable == {"fusion"}
