"""fairseq's language models as frozen LMs, compared with their original forward pass."""

import functools
import shutil

import pytest
import torch
import toy
from fairseq.checkpoint_utils import load_model_ensemble
from torch.testing import assert_close

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.lm.loading import load_lm
from fairseq_dynfusion.nn.tensor_tree import select_rows

LAYER_FLAGS = "--decoder-embed-dim 16 --decoder-ffn-embed-dim 24 --decoder-layers 2"
LAYER_FLAGS += " --decoder-attention-heads 2"
TRANSFORMER = f"--arch transformer_lm {LAYER_FLAGS} --decoder-input-dim 16 --decoder-output-dim 16"
LSTM = "--arch lstm_lm --decoder-embed-dim 12 --decoder-layers 3"
CONV = "--arch fconv_lm --decoder-embed-dim 8 --decoder-layers [(8,3)]*2+[(12,2)]"
LIGHT = f"{LAYER_FLAGS} --arch lightconv_lm --decoder-kernel-size-list [3,5]"
ADAPTIVE = "--criterion adaptive_loss --adaptive-softmax-cutoff 6,11"

# name: (spec["kind"] after conversion, training flags)
FAIRSEQ_LMS = {
    "transformer": ("transformer", f"{TRANSFORMER} --tokens-per-sample 12"),
    "gpt": (
        "transformer",
        f"--arch transformer_lm_gpt {LAYER_FLAGS} --decoder-learned-pos --layernorm-embedding "
        "--share-decoder-input-output-embed --no-scale-embedding --scale-fc "
        "--tokens-per-sample 12",
    ),
    "projections": (
        "transformer",
        f"--arch transformer_lm {LAYER_FLAGS} --decoder-input-dim 8 --decoder-output-dim 12 "
        "--decoder-normalize-before --scale-attn --scale-heads --scale-fc --scale-resids "
        "--activation-fn gelu_accurate --decoder-layerdrop 0.5 --checkpoint-activations",
    ),
    "adaptive-input": (
        "transformer",
        f"{TRANSFORMER} {ADAPTIVE} --adaptive-input --adaptive-input-cutoff 6,11 "
        "--adaptive-input-factor 2 --adaptive-softmax-factor 2 --tie-adaptive-weights "
        "--tie-adaptive-proj",
    ),
    "characters": (
        "transformer",
        f"{TRANSFORMER} --character-embeddings --character-filters [(1,4),(2,4)] "
        "--no-token-positional-embeddings --quant-noise-pq 0.1",
    ),
    "lstm": ("lstm", f"{LSTM} --decoder-out-embed-dim 8"),
    "lstm-residuals": (
        "lstm",
        f"{LSTM} --residuals --decoder-out-embed-dim 12 --share-decoder-input-output-embed",
    ),
    "lstm-adaptive": ("lstm", f"{LSTM} --decoder-hidden-size 32 {ADAPTIVE}"),
    "fconv": ("fairseq", CONV),
    "fconv-adaptive": ("fairseq", f"{CONV.replace('12', '16')} {ADAPTIVE}"),
    "dynamicconv": ("fairseq", LIGHT),
    "lightconv": (
        "fairseq",
        f"{LIGHT} --decoder-conv-type lightweight --share-decoder-input-output-embed",
    ),
}
TOKENS = torch.tensor([[2, 5, 9, 15, 4, 7, 12], [2, 14, 3, 6, 6, 11, 8], [2, 10, 13, 5, 9, 4, 4]])
SYLLABLES = ["ka", "ki", "ku", "sa", "ra"]
SUBWORDS = {"bpe": [s + "@@" for s in SYLLABLES], "sentencepiece": ["▁" + s for s in SYLLABLES]}


@pytest.fixture(scope="module")
def fairseq_lm(tmp_path_factory):
    """`fairseq_lm(name)` returns the model and its checkpoint path."""

    @functools.cache
    def save(name):
        data = toy.write_dictionaries(tmp_path_factory.mktemp("fairseq-lm"))
        model, _, cfg = toy.build_model(data, f"--task language_modeling {FAIRSEQ_LMS[name][1]}")
        return model, toy.save_checkpoint(model, cfg, data / "lm.pt")

    return save


def compute_lm_log_probs(lm, features):
    return lm.logits(features.flatten(0, -2)).log_softmax(-1).unflatten(0, features.shape[:-1])


@pytest.fixture(scope="module", params=FAIRSEQ_LMS)
def case(request, fairseq_lm):
    """The converted LM, fairseq's log-probabilities for `TOKENS`, and the checkpoint path."""
    kind, _ = FAIRSEQ_LMS[request.param]
    fairseq_model, path = fairseq_lm(request.param)
    with torch.no_grad():
        expected = fairseq_model.get_normalized_probs(fairseq_model(TOKENS), log_probs=True)
    lm = load_lm(str(path)).eval().requires_grad_(False)
    assert lm.spec["kind"] == kind and lm.spec.get("incremental", True)
    return lm, expected, path


def assert_scores_close(actual, expected):
    assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def test_forward_matches_fairseq_and_is_causal(case):
    lm, expected, _ = case
    assert_scores_close(compute_lm_log_probs(lm, lm(TOKENS)), expected)
    changed = TOKENS.clone()
    changed[0, 4:], changed[1, 4:] = 1, 10
    assert_scores_close(compute_lm_log_probs(lm, lm(changed))[:, :4], expected[:, :4])


def test_reordered_steps_match_fairseq(case):
    lm, expected, _ = case
    rows, state, order = torch.arange(3), lm.start(3), torch.tensor([2, 0, 1, 0])
    for t in range(TOKENS.size(1)):
        lm.step(TOKENS[rows, 0], state)  # a step must not modify its input state
        features, state = lm.step(TOKENS[rows, t], state)
        assert_scores_close(compute_lm_log_probs(lm, features), expected[rows, t])
        rows, state = rows[order], select_rows(state, order)


def test_masked_steps_match_fairseq(case):
    lm, expected, _ = case
    masks = torch.tensor([[1, 0, 1], [0, 0, 0], [1, 1, 0], [0, 1, 1], [1, 1, 1], [1, 0, 0]]).bool()
    rows, lengths = torch.arange(3), torch.ones(3, dtype=torch.long)
    state = lm.step(TOKENS[:, 0], lm.start(3))[1]
    for mask in masks:
        features, state = lm.step_where(mask, TOKENS[rows, lengths].where(mask, 3), state)
        assert_scores_close(compute_lm_log_probs(lm, features)[mask], expected[rows, lengths][mask])
        lengths = lengths + mask
    assert_scores_close(
        compute_lm_log_probs(lm, lm.step(TOKENS[rows, lengths], state)[0]), expected[rows, lengths]
    )


@pytest.fixture(scope="module", params=SUBWORDS)
def subword_translator(request, tmp_path_factory):
    data = toy.write_dictionaries(
        tmp_path_factory.mktemp("data"), SYLLABLES + SUBWORDS[request.param]
    )
    return toy.build_model(data, f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --fusion none")[2]


def test_fused_checkpoint_loads_without_lm_file(case, subword_translator, tmp_path):
    lm_copy = shutil.copy(case[2], tmp_path)
    model, task, cfg = toy.build_model_from_config(
        subword_translator, fusion="gated", fusion_lm=lm_copy
    )
    assert not any(p.requires_grad for p in model.decoder.lm.parameters())
    path = toy.save_checkpoint(model, cfg, tmp_path / "fused.pt")
    (tmp_path / "lm.pt").unlink()

    (loaded,), _ = load_model_ensemble([str(path)], task=task)
    loaded.prepare_for_inference_(cfg)
    sample = toy.build_batch(task)
    assert_scores_close(toy.compute_log_probs(loaded, sample), toy.compute_log_probs(model, sample))
    best = [
        beam[0] for beam in toy.build_generator(task, [loaded], beam=2).generate([loaded], sample)
    ]
    hypothesis_sample = toy.collate(sample["net_input"]["src_tokens"], [h["tokens"] for h in best])
    for hypothesis, scores in zip(best, toy.compute_log_probs(model, hypothesis_sample)):
        tokens = hypothesis["tokens"]
        assert_scores_close(hypothesis["positional_scores"], scores[range(len(tokens)), tokens])


@pytest.mark.parametrize(
    "name, option",
    [
        ("fconv", "decoder_layers"),
        ("characters", "character_filters"),
        ("lstm-adaptive", "adaptive_softmax_cutoff"),
    ],
)
def test_options_are_not_executed_as_code(fairseq_lm, tmp_path, name, option):
    path = tmp_path / "lm.pt"
    checkpoint = torch.load(fairseq_lm(name)[1], weights_only=False)
    options = checkpoint["cfg"]["model"]
    options = options if isinstance(options, dict) else vars(options)
    options[option] = f"open({str(tmp_path / 'ran')!r}, 'w')"
    torch.save(checkpoint, path)
    with pytest.raises(InputError, match=f"{option}.*Python code"):
        load_lm(str(path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["transformer", "adaptive-input"])
def test_dictionary_of_wrong_size_is_rejected(fairseq_lm, tmp_path, name):
    _, path = fairseq_lm(name)
    other = toy.write_dictionaries(tmp_path / "other", [*toy.WORDS, "more"]) / "dict.txt"
    with pytest.raises(InputError, match="17 tokens.*--fusion-lm-dict"):
        load_lm(str(path), str(other))


def test_dictionary_with_bom_and_crlf_is_accepted(fairseq_lm, tmp_path):
    edited = tmp_path / "dict.txt"
    edited.write_bytes(
        "".join(["\ufeff", *(f"{word} 1\r\n" for word in toy.WORDS), "\r\n"]).encode()
    )
    assert load_lm(str(fairseq_lm("lstm")[1]), str(edited)).symbols[4:] == toy.WORDS


def test_only_learned_positions_limit_sentence_length(fairseq_lm):
    sinusoidal, learned = (load_lm(str(fairseq_lm(name)[1])) for name in ("transformer", "gpt"))
    long_tokens = TOKENS.repeat(1, 2)
    assert sinusoidal(long_tokens).isfinite().all()
    with pytest.raises(InputError, match="longer than the 12 positions"):
        learned(long_tokens)
