"""Whole texts under a Hugging Face LM: prefix trees, model families and precisions."""

import pytest
import tiny_hf
import torch
import toy

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.lm.hf import prefix_tree
from fairseq_dynfusion.lm.hf.text_model import PretrainedTextModel
from fairseq_dynfusion.lm.kinds import build_lm
from fairseq_dynfusion.lm.loading import load_lm

transformers = pytest.importorskip("transformers", reason="the hf extra is not installed")

CPU = torch.device("cpu")
TEXTS = [
    *("ka ki ku.", "ka ki", "ka ki ku", "ka ki ku.", "", "ka sakura kiku, rasa!", "Zebra?"),
    *(target for _, target in toy.generate_pairs(20, seed=1)),
]
SIZES = {"intermediate_size": 16, "num_key_value_heads": 1}
LINEAR_ATTENTION_SIZES = {
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 8},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
}
# model_type -> its config, and the maximum depth of a prefix tree.
ARCHITECTURES = {
    "gpt2": ({}, 128),
    "llama": (SIZES, 128),
    "mistral": ({**SIZES, "sliding_window": 7}, 7),
    "gemma2": ({**SIZES, "head_dim": 8, "final_logit_softcapping": 2.0}, 128),
    "bloom": ({}, 0),
    "lfm2": ({**SIZES, "layer_types": ["conv", "full_attention"]}, 0),
    "qwen3_5_text": (
        {**SIZES, **LINEAR_ATTENTION_SIZES, "layer_types": ["linear_attention", "full_attention"]},
        0,
    ),
}


def load_model(source, precision=None):
    return PretrainedTextModel(source.removeprefix("hf:"), CPU, precision)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_scores_match_transformers(tmp_path, model_type):
    config, max_tree_depth = ARCHITECTURES[model_type]
    model = load_model(source := tiny_hf.save_model(tmp_path, model_type, **config))
    assert model.max_tree_depth == max_tree_depth
    assert model.score_texts(TEXTS) == pytest.approx(tiny_hf.score_texts(source, TEXTS), abs=2e-3)


def test_tree_has_one_node_for_each_distinct_prefix():
    sequences = [(0, 1, 2, 3), (0, 4, 5), (0, 1, 2, 6), (0, 1, 7, 8)]
    (tree,) = prefix_tree.pack_trees(sequences, max_depth=3)
    assert (tree.tokens, tree.depths) == ([0, 1, 2, 7, 4], [0, 1, 2, 2, 1])
    assert tree.ends == [5, 4, 3, 4, 5]


def test_bidirectional_model_is_rejected(tmp_path):
    with pytest.raises(InputError, match="does not read left to right"):
        load_model(tiny_hf.save_model(tmp_path, "bert", intermediate_size=8))


def test_text_beyond_max_positions_is_scored_in_windows(tmp_path):
    source = tiny_hf.save_model(tmp_path, max_position_embeddings=10)
    (first,) = tiny_hf.score_texts(source, ["abcdefghij"], end="")
    (second,) = tiny_hf.score_texts(source, ["xyz"], start="j")
    assert load_model(source).score_texts(["abcdefghijxyz"]) == pytest.approx([first + second])


def test_chat_model_opens_with_document_separator(tmp_path):
    source = tiny_hf.save_model(tmp_path, vocab_size=270)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_special_tokens({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"})
    tokenizer.chat_template = "{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    expected = tiny_hf.score_texts(source, TEXTS[:2])
    assert load_model(source).score_texts(TEXTS[:2]) == pytest.approx(expected, abs=1e-3)
    fused_lm = load_lm(source)
    assert fused_lm.spec["bos"] == fused_lm.eos == tokenizer.encode(tiny_hf.END_OF_TEXT)[0]


@torch.no_grad()
def test_bf16_file_has_same_embedding_scale_in_training_and_decoding(tmp_path):
    source = tiny_hf.save_model(tmp_path, "gemma2", **SIZES, head_dim=8, hidden_size=24)
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path).bfloat16().save_pretrained(tmp_path)
    trained = load_lm(source)
    restored = build_lm(trained.spec)
    restored.load_state_dict(trained.state_dict())
    tokens = torch.tensor([[0, 30, 260]])
    torch.testing.assert_close(restored(tokens), trained(tokens), rtol=0, atol=1e-6)
    expected = tiny_hf.score_texts(source, TEXTS)
    assert load_model(source).score_texts(TEXTS) == pytest.approx(expected, abs=1e-3)


def test_bf16_halves_weights_and_keeps_logits_in_fp32(tmp_path, monkeypatch):
    monkeypatch.setattr("fairseq_dynfusion.lm.hf.text_model.has_bf16", lambda device: True)
    model = load_model(source := tiny_hf.save_model(tmp_path, "llama", 0.2, **SIZES), "bf16")
    assert model.model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert model.model.get_output_embeddings().weight.dtype == torch.float32
    assert model.max_tree_depth
    assert model.score_texts(TEXTS) == pytest.approx(tiny_hf.score_texts(source, TEXTS), rel=0.005)


def test_distilgpt2_in_int8_matches_transformers(real_model):
    texts = ["He went home.", "He went to the store.", "He home went.", "Kyoto Station"]
    model = load_model(real_model, "int8")
    actual, expected = model.score_texts(texts), tiny_hf.score_texts(real_model, texts)
    assert actual == pytest.approx(expected, abs=0.7)
    assert actual != pytest.approx(expected, abs=0.01)
