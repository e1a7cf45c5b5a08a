"""Every option of fairseq's lstm and transformer gives fairseq's translations."""

import pytest
import torch
import toy
from fairseq.models.lstm import LSTMModel
from fairseq.models.transformer import TransformerModel
from fairseq.modules.quantization.scalar import ops
from test_stock_translators import (
    LSTM,
    SOURCES,
    TRANSFORMER,
    search_with_fairseq,
    search_with_plugin,
)

from fairseq_dynfusion.decoding.ensemble import CheckpointEnsemble
from fairseq_dynfusion.models import stock_options
from fairseq_dynfusion.models.stock_conversion import convert_to_native_layers

ADAPTIVE = {"adaptive_softmax_cutoff": "8", "criterion": "adaptive_loss"}
# (architecture, changed options, whether this package's layers run the model)
CASES = [
    ("lstm", {"decoder_attention": "0"}, True),
    ("lstm", {"share_all_embeddings": True}, True),
    ("lstm", {"share_decoder_input_output_embed": True, "decoder_hidden_size": 12}, True),
    ("lstm", {"encoder_hidden_size": 6, "encoder_embed_dim": 10, "decoder_embed_dim": 4}, True),
    ("lstm", {"encoder_bidirectional": True, "encoder_layers": 3, "decoder_layers": 3}, True),
    ("lstm", {"decoder_out_embed_dim": 6, "encoder_freeze_embed": True}, True),
    ("lstm", ADAPTIVE, False),
    ("transformer", {"activation_fn": "tanh", "no_token_positional_embeddings": True}, True),
    ("transformer", {"activation_fn": "gelu_accurate", "decoder_output_dim": 8}, True),
    ("transformer", {"decoder_normalize_before": True, "no_decoder_final_norm": True}, True),
    ("transformer", {"encoder_embed_dim": 8, "decoder_attention_heads": 4}, True),
    ("transformer", {"encoder_layerdrop": 0.5, "decoder_layerdrop": 0.5}, True),
    ("transformer", {"checkpoint_activations": True}, True),
    ("transformer", {"quant_noise_pq": 0.5}, False),
    ("transformer", {"decoder_layers_to_keep": "0", "encoder_layers_to_keep": "0"}, True),
    ("transformer", {"quant_noise_scalar": 0.5}, False),
    ("transformer", {**ADAPTIVE, "adaptive_softmax_factor": 2}, False),
    ("transformer", {"cross_self_attention": True}, False),
    ("transformer", {"cross_self_attention": True, "no_cross_attention": True}, False),
    ("transformer", {"export": True, "adaptive_input": True}, False),
]


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    directory = toy.write_dictionaries(tmp_path_factory.mktemp("data"))
    (directory / "dict.src.txt").write_bytes((directory / "dict.tgt.txt").read_bytes())
    flags = {"lstm": LSTM, "transformer": f"{TRANSFORMER} --decoder-ffn-embed-dim 24"}
    return {name: toy.build_model(directory, value)[2] for name, value in flags.items()}


@pytest.mark.parametrize("architecture, options, is_converted", CASES, ids=str)
def test_option_gives_fairseq_output(
    architecture, options, is_converted, configs, tmp_path, monkeypatch
):
    observers = ops.quantization.observer  # the histogram observer takes seconds to calibrate
    monkeypatch.setattr(observers, "HistogramObserver", observers.MinMaxObserver)
    model, task, cfg = toy.build_model_from_config(configs[architecture], **options)
    assert (convert_to_native_layers(model, task) is not None) == is_converted
    ensemble = CheckpointEnsemble(
        toy.save_checkpoint(model, cfg, tmp_path / "model.pt"), cfg.task.data, cpu=True
    )
    # Scalar quantization calibrates on the first batch, whose padding would differ.
    sources = SOURCES[:1] if "quant_noise_scalar" in options else SOURCES
    actual = search_with_plugin(ensemble, sources)
    # fairseq's unpatched calibration needs a GPU.
    monkeypatch.setattr(ops, "emulate_int8_histogram", ops.emulate_int8_histogram.__wrapped__)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    assert actual == search_with_fairseq([model], task, sources)


def test_unreproduced_options_are_those_expected():
    assert stock_options.list_unknown_options(LSTMModel) == []
    assert set(stock_options.list_unknown_options(TransformerModel)) == {
        *("adaptive_input", "tie_adaptive_weights", "tie_adaptive_proj", "base_layers", "export"),
        *("no_cross_attention", "cross_self_attention", "quant_noise_scalar", "char_inputs"),
        *("encoder_xformers_att_config", "decoder_xformers_att_config", "quant_noise_pq"),
    }


@pytest.mark.parametrize("architecture", ["lstm", "transformer"])
def test_option_added_to_the_parser_disables_conversion(architecture, configs, monkeypatch):
    model, task, _ = toy.build_model_from_config(configs[architecture])
    if architecture == "transformer":
        model.cfg.rotary_positions = True
    add_option = staticmethod(lambda parser: parser.add_argument("--rotary-positions"))
    monkeypatch.setattr(type(model), "add_args", add_option)
    uncached = stock_options.list_unknown_options.__wrapped__
    monkeypatch.setattr(stock_options, "list_unknown_options", uncached)
    assert convert_to_native_layers(model, task) is None


def test_lstm_encoder_accepts_padding_beyond_the_longest_source(configs):
    """The search pads sources to a bucket's length before it captures a CUDA graph."""
    model, task, _ = toy.build_model_from_config(configs["lstm"])
    sample = toy.build_batch(task, left_pad=False)
    expected = toy.compute_log_probs(convert_to_native_layers(model, task), sample)
    inputs = sample["net_input"]
    inputs["src_tokens"] = torch.nn.functional.pad(inputs["src_tokens"], (0, 5), value=1)
    torch.testing.assert_close(
        toy.compute_log_probs(convert_to_native_layers(model, task), sample), expected
    )
