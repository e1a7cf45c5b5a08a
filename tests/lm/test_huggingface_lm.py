"""Hugging Face LMs: their scores, their detokenized input, and the rejection of invalid models."""

import copy
import json
import shutil
import sys

import pytest
import tiny_hf
import torch
import toy
from subword_training import assert_search_equals_rescoring, train_on_subwords
from torch.testing import assert_close

from fairseq_dynfusion.checkpoint.files import read_checkpoint
from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.lm.kinds import build_lm
from fairseq_dynfusion.lm.loading import load_lm
from fairseq_dynfusion.lm.vocabulary_adapters.base import LMOutput
from fairseq_dynfusion.lm.vocabulary_adapters.factory import (
    build_vocabulary_adapter,
    get_adapter_name,
)
from fairseq_dynfusion.nn.tensor_tree import select_rows, tree_map

transformers = pytest.importorskip("transformers", reason="the hf extra is not installed")

PAD, EOS = 1, 2
GROUPED_QUERY_CONFIG = {"intermediate_size": 16, "num_key_value_heads": 1}
ARCHITECTURES = {
    "gpt2": {},
    "llama": GROUPED_QUERY_CONFIG,
    "mistral": {**GROUPED_QUERY_CONFIG, "sliding_window": 4},
    "gemma2": {**GROUPED_QUERY_CONFIG, "head_dim": 8, "final_logit_softcapping": 2.0},
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 8},
    "bloom": {},
}
# (token, the LM's input text after that token); None if the text is unchanged.
SENTENCES = {
    "words": [
        [("sakura", "Sakura"), (",", "Sakura,"), ("ka", "Sakura, ka"), ("&apos;s", "Sakura, ka's")],
        [("ki", "Ki")],
    ],
    "bpe": [
        [("sa@@", ""), ("ku@@", None), ("ra", "Sakura"), ("ka", "Sakura ka"), (".", "Sakura ka.")],
        [("ka", "Ka"), ("ku@@", None), ("ra", "Ka kura"), ("sa@@", None)],
    ],
    "sentencepiece": [
        [("▁sa", "Sa"), ("ku", "Saku"), ("▁", None), ("ra", "Saku ra"), ("▁.", "Saku ra.")],
        [("▁", ""), ("ku", "Ku"), ("▁sa", "Ku sa"), ("ra", "Ku sara")],
    ],
}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gpt2")
    tiny_hf.save_model(directory)
    return directory


class ReferenceModel:
    """The unwrapped transformers model and tokenizer."""

    def __init__(self, name):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="eager"
        ).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    @torch.no_grad()
    def compute_log_probs(self, text, max_length=None):
        """Return the (T, V) next-token log-probabilities of `text`, including the start token."""
        ids = [self.tokenizer.bos_token_id, *self.tokenizer.encode(text, add_special_tokens=False)]
        return self.model(torch.tensor([ids[:max_length]])).logits[0].log_softmax(1)


def encode_batch(sentences):
    target = toy.build_dictionary(token for sentence in sentences for token in sentence)
    max_length = max(map(len, sentences))
    rows = [[EOS, *map(target.index, s), *[PAD] * (max_length - len(s))] for s in sentences]
    return target, torch.tensor(rows)


def compute_lm_log_probs(adapter, features):
    return adapter.network.logits(features).log_softmax(-1)[..., :-1]


def assert_steps_match_forward(adapter, tokens):
    (expected,) = adapter(tokens)
    state, rows = adapter.start(len(tokens)), torch.arange(len(tokens))
    for t in range(tokens.size(1)):
        state_copy = copy.deepcopy(state)
        (features,), next_state = adapter.step(tokens[rows, t], state)
        assert_close(state, state_copy, rtol=0, atol=0)
        assert_close(features, expected[rows, t], rtol=0, atol=1e-4)
        order = torch.tensor([*range(len(rows))][::-1] + [0])
        state, rows = select_rows(next_state, order), rows[order]


def assert_text_adapter_matches(lm_path, subword_type, max_length=None):
    target, tokens = encode_batch([[token for token, _ in s] for s in SENTENCES[subword_type]])
    adapter, reference = (
        build_vocabulary_adapter(lm_path, None, target),
        ReferenceModel(lm_path.removeprefix("hf:")),
    )
    assert get_adapter_name(adapter) == "text"
    (features,) = adapter(tokens)
    for row, sentence in enumerate(SENTENCES[subword_type]):
        lm_text = ""
        for t, (_, text) in enumerate([("</s>", ""), *sentence]):
            lm_text = lm_text if text is None else text
            actual = compute_lm_log_probs(adapter, features[row, t, None])[0]
            assert_close(
                actual, reference.compute_log_probs(lm_text, max_length)[-1], rtol=0, atol=1e-3
            )
    assert_steps_match_forward(adapter, tokens)


def assert_token_adapter_matches(lm_path, text, vocabulary):
    reference, target = (
        ReferenceModel(lm_path.removeprefix("hf:")),
        toy.build_dictionary(vocabulary),
    )
    adapter = build_vocabulary_adapter(lm_path, None, target)
    assert get_adapter_name(adapter) == "symbols"
    assert adapter.shares_vocabulary
    tokens = torch.tensor([[EOS, *map(target.index, reference.tokenizer.tokenize(text))]])
    actual = LMOutput(adapter, tree_map(lambda t: t[0], adapter(tokens))).log_probs
    ids = reference.tokenizer.convert_tokens_to_ids([reference.tokenizer.eos_token, *vocabulary])
    target_ids = [EOS, *range(target.nspecial, len(target))]
    assert_close(
        actual[:, target_ids], reference.compute_log_probs(text)[:, ids], rtol=0, atol=1e-3
    )
    assert actual.isfinite().all()
    assert_steps_match_forward(adapter, tokens)


@pytest.mark.parametrize("subword_type", SENTENCES)
def test_lm_input_is_detokenized_prefix(gpt2, subword_type):
    assert_text_adapter_matches(f"hf:{gpt2}", subword_type)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architecture_works_with_text_and_token_adapters(tmp_path, model_type):
    lm_path = tiny_hf.save_model(tmp_path, model_type, **ARCHITECTURES[model_type])
    assert_text_adapter_matches(lm_path, "bpe")
    assert_token_adapter_matches(lm_path, "Sakura ka, kiku.", tiny_hf.read_vocabulary(tmp_path))


def test_lm_input_is_truncated_at_max_positions(tmp_path):
    assert_text_adapter_matches(
        tiny_hf.save_model(tmp_path, "llama", **GROUPED_QUERY_CONFIG, max_position_embeddings=6),
        "bpe",
        6,
    )


def test_distilgpt2_scores_match_with_text_and_token_adapters(real_model):
    name, reference = real_model, ReferenceModel(real_model)
    text = 'She said, "I don\'t like well-known songs (at all)." It costs $5.'
    words = (
        "she said , &quot; I don 't like well @-@ known songs ( at all ) . &quot; It costs $ 5 ."
    )
    target, tokens = encode_batch([words.split()])
    adapter = build_vocabulary_adapter(f"hf:{name}", None, target)
    # This tokenizer merges punctuation such as `)."`, which the adapter passes word by word.
    actual = compute_lm_log_probs(adapter, adapter(tokens)[0][0, 12, None])[0]
    assert_close(
        actual, reference.compute_log_probs(text[: text.index(" (")])[-1], rtol=0, atol=1e-3
    )
    vocabulary = sorted(set(reference.tokenizer.get_vocab()) - {tiny_hf.END_OF_TEXT})
    assert_token_adapter_matches(f"hf:{name}", text, vocabulary)


@pytest.mark.parametrize(
    "words, text",
    [
        ('" no , " he said ( twice ) .', '"No," he said (twice).'),
        ('he said " it is a long way " to me', 'He said "it is a long way" to me'),
        ("it 's a well @-@ known bed &amp; bar", "It's a well-known bed & bar"),
        ("京都 に 行っ た 。", "京都に行った。"),
    ],
)
def test_words_are_detokenized_with_correct_spacing(gpt2, monkeypatch, words, text):
    target, tokens = encode_batch([words.split()])
    adapter, lm_inputs = build_vocabulary_adapter(f"hf:{gpt2}", None, target), []
    monkeypatch.setattr(
        adapter.network, "encode", lambda text, is_start: lm_inputs.append(text) or (5,)
    )
    adapter(tokens)
    assert "".join(lm_inputs) == text


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize(
    "corrupt, message",
    [
        (shutil.rmtree, "Cannot load hf:"),
        (lambda path: (path / "config.json").unlink(), "config.json"),
        (lambda path: (path / "model.safetensors").unlink(), "model.safetensors"),
        (
            lambda path: (path / "model.safetensors").write_text("version git-lfs"),
            "Cannot load hf:",
        ),
        (lambda path: [p.unlink() for p in path.glob("*token*")], "tokenizer"),
        (lambda path: edit_config(path, vocab_size="many"), "Cannot load hf:"),
        (lambda path: edit_config(path, n_layer=3), "no weights for .*h.2"),
        (lambda path: edit_config(path, is_encoder_decoder=True), "encoder-decoder"),
        (lambda path: edit_config(path, quantization_config={"bits": 4}), "quantized"),
        (
            lambda path: tiny_hf.save_model(path, vocab_size=100),
            "268 tokens and its model only 100",
        ),
        (lambda path: tiny_hf.save_model(path, "bert", intermediate_size=8), "left to right"),
        (lambda path: tiny_hf.save_model(path, "openai-gpt"), "key/value cache"),
    ],
)
def test_invalid_model_directory_is_rejected(gpt2, tmp_path, corrupt, message):
    corrupt(shutil.copytree(gpt2, tmp_path / "lm"))
    with pytest.raises(InputError, match=message):
        load_lm(f"hf:{tmp_path / 'lm'}")


def test_custom_model_code_is_not_executed(gpt2, tmp_path):
    directory = shutil.copytree(gpt2, tmp_path / "lm")
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_config(directory, auto_map=classes)
    assert type(build_lm(load_lm(f"hf:{directory}").spec).model).__name__ == "GPT2LMHeadModel"
    edit_config(directory, model_type="custom")
    with pytest.raises(InputError, match="no custom code"):
        load_lm(f"hf:{directory}")
    assert not (tmp_path / "ran").exists()


def test_missing_transformers_error_names_extra(gpt2, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install 'fairseq-dynfusion\[hf\]'"):
        load_lm(f"hf:{gpt2}")


def test_unsupported_combination_error_names_alternatives(gpt2, tmp_path):
    with pytest.raises(InputError, match="different tokenizer.*--subword hf:"):
        build_vocabulary_adapter(
            f"hf:{gpt2}", None, toy.build_dictionary(["Ġother", "Ġpieces", "ka"])
        )
    flags = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --fusion gated --fusion-lm hf:{gpt2}"
    with pytest.raises(InputError, match="dynamic.*--subword hf:NAME"):
        toy.build_model(toy.write_dictionaries(tmp_path), flags)


@pytest.mark.parametrize("subword, fusion", [("bpe", "dynamic"), ("hf", "gated")])
def test_checkpoint_decodes_after_lm_directory_is_deleted(tmp_path, subword, fusion):
    tiny_hf.save_model(
        directory := tmp_path / "lm", init_std=0.2
    )  # a larger scale is worse than chance
    subword_flags = f"hf:{directory}" if subword == "hf" else "bpe --subword-size 3"
    data, checkpoint, _ = train_on_subwords(
        tmp_path, subword_flags, f"--fusion {fusion} --fusion-lm hf:{directory}"
    )
    reference = ReferenceModel(directory).model.state_dict()
    shutil.rmtree(directory)
    assert_search_equals_rescoring(data, "--path", checkpoint)
    weights = read_checkpoint(checkpoint)["model"]
    assert all(weights[f"decoder.lm.network.model.{key}"].equal(w) for key, w in reference.items())


@torch.no_grad()
def test_half_preserves_log_probs_for_large_negative_logits(tmp_path):
    lm = load_lm(tiny_hf.save_model(tmp_path))
    lm.model.transformer.ln_f.bias[0] = 200  # as in GPT-2, one outlier feature lowers every logit
    lm.model.lm_head.weight[:, 0] = torch.linspace(-0.505, -0.495, lm.output_size)
    tokens = torch.tensor([[lm.eos, 30, 260, 90]])
    logits = copy.deepcopy(lm.model).double()(tokens).logits[0]
    assert logits.max() < -80
    actual = lm.half().logits(lm(tokens)[0])[:, : lm.output_size].double()
    assert_close(actual.log_softmax(1), logits.log_softmax(1), rtol=0, atol=1e-3)


@pytest.mark.parametrize("fusion", ["dynamic", "cold"])
def test_fp16_translator_with_fp32_lm_matches_fp32(tmp_path, fusion):
    flags = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --fusion {fusion}"
    flags += f" --fusion-lm {tiny_hf.save_model(tmp_path / 'lm')}"
    model = toy.build_model(toy.write_dictionaries(tmp_path), flags)[0]
    sentences = [torch.tensor([5, 9, 7, EOS]), torch.tensor([6, EOS])]
    sample = toy.collate(sentences, sentences)
    expected = toy.compute_log_probs(model, sample)
    assert_close(toy.compute_log_probs(model.half(), sample).float(), expected, rtol=0, atol=0.05)
