"""``fusion_transformer`` and ``fusion_transformer_lm``, against fairseq's own Transformers."""

import functools

import pytest
import torch
import toy
from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss
from torch.testing import assert_close

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.fusion import FUSIONS
from fairseq_dynfusion.lm.loading import load_lm

DECODER = "--decoder-embed-dim 16 --decoder-ffn-embed-dim 24 --decoder-layers 2"
DECODER += " --decoder-attention-heads 2"
SIZES = f"{DECODER} --encoder-embed-dim 16 --encoder-ffn-embed-dim 20 --encoder-layers 2"
SIZES += " --encoder-attention-heads 4"
LM = f"--arch fusion_transformer_lm {DECODER}"
VARIANTS = {
    "plain": "",
    "pre-norm": "--encoder-normalize-before --decoder-normalize-before --activation-fn gelu "
    "--share-decoder-input-output-embed",
    "learned": "--encoder-learned-pos --decoder-learned-pos --layernorm-embedding "
    "--no-scale-embedding --max-source-positions 30 --max-target-positions 20",
    "dimensions": "--encoder-embed-dim 8 --decoder-output-dim 12 --no-token-positional-embeddings",
    "shared-embeddings": "--share-all-embeddings",
}


def assert_approximately_equal(actual, expected):
    assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = toy.write_dictionaries(tmp_path_factory.mktemp("data"))
    (directory / "dict.src.txt").write_bytes((directory / "dict.tgt.txt").read_bytes())
    return directory


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return str(toy.save_lm(tmp_path_factory.mktemp("lm"), toy.WORDS[::-1], LM))


@pytest.fixture(scope="module")
def build_model_pair(data):
    """Factory of ``toy.build`` results for a stock model and its converted copy."""

    @functools.cache
    def build(variant):
        flags = f"{SIZES} {VARIANTS[variant]} --dropout 0"
        stock = toy.build_model(data, f"--arch transformer {flags}")
        path = toy.save_checkpoint(stock[0], stock[2], data / f"{variant}.pt")
        flags = f"--arch fusion_transformer {flags} --fusion none --init-from {path}"
        return stock, toy.build_model(data, flags, init_std=0)

    return build


@pytest.fixture(scope="module")
def base_config(build_model_pair):
    """The parsed flags of a translator that starts from a stock checkpoint."""
    return build_model_pair("plain")[1][2]


def assert_search_equals_rescoring(model, task, **settings):
    """Each hypothesis is rescored alone, with no padding."""
    sample = toy.build_batch(task)
    generator = toy.build_generator(task, [model], beam=3, **settings)
    beams, (model,) = generator.generate([model], sample), generator.pipeline.models
    for source, beam in zip(sample["net_input"]["src_tokens"], beams):
        for hypothesis in beam:
            tokens = hypothesis["tokens"]
            scores = toy.compute_log_probs(model, toy.collate([source[source != 1]], [tokens]))[0]
            assert_approximately_equal(
                hypothesis["positional_scores"], scores[range(len(tokens)), tokens]
            )


@pytest.mark.parametrize("variant", VARIANTS)
def test_converted_weights_match_stock_scores_attention_and_beams(build_model_pair, variant):
    (stock, task, _), (converted, converted_task, _) = build_model_pair(variant)
    for left_pad in (True, False):
        sample = toy.build_batch(task, left_pad=left_pad)
        token_mask = sample["target"] != 1
        assert_approximately_equal(
            toy.compute_log_probs(converted, sample)[token_mask],
            toy.compute_log_probs(stock, sample)[token_mask],
        )
        assert_approximately_equal(
            *(
                model(**sample["net_input"])[1]["attn"][0][token_mask]
                for model in (converted, stock)
            )
        )
    actual = toy.build_generator(converted_task, [converted], beam=3).generate([converted], sample)
    expected = toy.build_generator(task, [stock], beam=3).generate([stock], sample)
    for actual_hypothesis, expected_hypothesis in zip(sum(actual, []), sum(expected, [])):
        for key in ("tokens", "score", "attention"):
            assert_approximately_equal(actual_hypothesis[key], expected_hypothesis[key])


def test_loss_and_gradients_match_fairseq(build_model_pair):
    (stock, task, _), (converted, _, _) = build_model_pair("shared-embeddings")
    sample = toy.build_batch(task)
    log_probs = stock(**sample["net_input"])[0].log_softmax(-1)
    expected, _ = label_smoothed_nll_loss(log_probs, sample["target"], 0.1, ignore_index=1)
    loss, _ = converted(**sample["net_input"], target=sample["target"], label_smoothing=0.1)
    assert_approximately_equal(loss, expected)
    (loss + expected).backward()
    named = stock.named_parameters(remove_duplicate=False)
    gradients = converted.extract_translator_weights(
        {k: p.grad for k, p in named if p.grad is not None}
    )
    for name, parameter in converted.named_parameters():
        assert_approximately_equal(parameter.grad, gradients[name])


@pytest.mark.parametrize(
    "changes, remedy",
    [
        ({"decoder_attention_heads": 4}, "set --decoder-attention-heads 4"),
        ({"cross_self_attention": True}, "trained with --cross-self-attention"),
    ],
)
def test_init_from_rejects_different_architecture(
    build_model_pair, base_config, tmp_path, changes, remedy
):
    stock, _, cfg = toy.build_model_from_config(build_model_pair("plain")[0][2], **changes)
    with pytest.raises(InputError, match=remedy):
        toy.build_model_from_config(
            base_config, init_from=str(toy.save_checkpoint(stock, cfg, tmp_path / "stock.pt"))
        )


def test_init_from_rejects_reordered_dictionary(build_model_pair, data, tmp_path):
    build_model_pair("plain")
    flags = f"--arch fusion_transformer {SIZES} --fusion none --init-from {data / 'plain.pt'}"
    with pytest.raises(InputError, match="which differs.*--srcdict"):
        toy.build_model(toy.write_dictionaries(tmp_path, toy.WORDS[::-1]), flags)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"decoder_attention_heads": 3}, "multiple of --decoder-attention-heads"),
        ({"encoder_layers": 0}, "--encoder-layers is 0"),
        ({"share_all_embeddings": True, "encoder_embed_dim": 8}, "--share-all-embeddings requires"),
        ({"share_all_embeddings": True, "decoder_output_dim": 8}, "Tied embeddings"),
    ],
)
def test_invalid_sizes_are_rejected(base_config, changes, message):
    with pytest.raises(InputError, match=message):
        toy.build_model_from_config(base_config, init_from=None, **changes)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_fusion_search_matches_rescoring_and_lm_stays_frozen(base_config, lm, fusion):
    model, task, _ = toy.build_model_from_config(base_config, fusion=fusion, fusion_lm=lm)
    assert_search_equals_rescoring(model, task)
    sample = toy.build_batch(task)
    model.train()(**sample["net_input"], target=sample["target"])[0].backward()
    assert all((p.grad is not None) == p.requires_grad for p in model.parameters())
    assert not any(p.requires_grad for p in model.decoder.lm.parameters())


@pytest.mark.parametrize("settings", [{}, {"diverse_beam_groups": 1}], ids=["fast", "fairseq"])
def test_decoding_lm_search_matches_rescoring(base_config, lm, settings):
    model, task, _ = toy.build_model_from_config(base_config, fusion="none")
    overrides = {"shallow_lm": lm, "shallow_weight": 0.3, "ilm_weight": 0.2}
    assert_search_equals_rescoring(model, task, overrides=overrides, **settings)


def test_internal_lm_matches_stock_decoder_with_zero_encoder_output(build_model_pair, base_config):
    (stock, task, _), converted = (
        build_model_pair("plain")[0],
        toy.build_model_from_config(base_config, init_std=0, fusion="none")[0],
    )
    sample = toy.build_batch(task, lengths=((3, 5), (6, 5)))
    zeros = {"encoder_out": [torch.zeros(4, 2, 16)], "encoder_padding_mask": []}
    internal = stock.decoder(sample["net_input"]["prev_output_tokens"], zeros)[0].log_softmax(-1)
    converted = toy.build_search_model(converted, task, ilm_weight=0.2)
    assert_approximately_equal(
        toy.compute_log_probs(converted, sample),
        toy.compute_log_probs(stock, sample) - 0.2 * internal,
    )


def test_transformer_lm_matches_stock_lm(data, tmp_path):
    flags = f"--task language_modeling {DECODER} --decoder-learned-pos --tokens-per-sample 9"
    dimension_flags = "--decoder-input-dim 16 --decoder-output-dim 16"
    stock, task, cfg = toy.build_model(data, f"--arch transformer_lm {flags} {dimension_flags}")
    converted, _, _ = toy.build_model(data, f"--arch fusion_transformer_lm {flags}")
    loaded_lm = load_lm(str(toy.save_checkpoint(stock, cfg, tmp_path / "stock.pt")))
    converted.decoder.network.load_state_dict(loaded_lm.state_dict())
    tokens = torch.tensor([[2, 7, 4, 9, 15]])
    assert_approximately_equal(converted(tokens)[0], stock(tokens)[0])
    assert converted.max_positions() == 9


def test_loss_is_graph_capturable(base_config, lm):
    """The loss ignores padding rows, and runs on meta tensors, so it reads no value."""
    model, task, _ = toy.build_model_from_config(base_config, fusion="gated", fusion_lm=lm)
    assert model.decoder.has_static_shapes and not model.decoder.has_static_step
    sample = toy.build_batch(task)
    inputs = [sample["net_input"][name] for name in ("src_tokens", "prev_output_tokens")]
    padded = [model._pad_to_bucket(tokens) for tokens in (sample["target"], *inputs)]
    losses = (
        model.train().loss(inputs, sample["target"], 0.1),
        model._compute_losses(0.1, True, *padded),
    )
    assert_approximately_equal(
        *([loss, *torch.autograd.grad(loss, model.encoder.parameters())] for loss, _ in losses)
    )
    states, lm_features = model.to("meta")._read(*(tokens.to("meta") for tokens in padded[1:]))
    assert states.shape == lm_features[0].shape == (8, 8, 16)


def test_bf16_approximates_fp32(base_config, lm, monkeypatch):
    monkeypatch.setattr("fairseq_dynfusion.nn.precision.has_bf16", lambda device: True)
    fp32_model, _, _ = toy.build_model_from_config(base_config, fusion="gated", fusion_lm=lm)
    model, task, _ = toy.build_model_from_config(
        base_config, fusion="gated", fusion_lm=lm, precision="bf16"
    )
    sample = toy.build_batch(task)
    assert (
        0
        < (toy.compute_log_probs(model, sample) - toy.compute_log_probs(fp32_model, sample))
        .abs()
        .mean()
        < 0.05
    )
    beams = toy.build_generator(task, [model], beam=2).generate([model], sample)
    assert all(beam[0]["score"].isfinite() for beam in beams)
    for variant in (model, fp32_model):
        variant.train()(**sample["net_input"], target=sample["target"])[0].backward()
    gradients = [
        variant.encoder.embed_tokens.weight.grad.flatten() for variant in (model, fp32_model)
    ]
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99
