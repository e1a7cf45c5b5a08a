"""No option of a checkpoint is executed. The test expressions only create a marker file."""

import copy
import dataclasses
import os
import subprocess
import sys
from argparse import Namespace

import pytest
import torch
import toy
from fairseq import checkpoint_utils, models
from fairseq.dataclass.configs import OptimizationConfig
from fairseq.models.transformer import TransformerModel, base_architecture
from fairseq.models.transformer.transformer_config import EncDecBaseConfig
from omegaconf import DictConfig, OmegaConf

from fairseq_dynfusion.averaging import average_checkpoints
from fairseq_dynfusion.checkpoint.files import read_checkpoint
from fairseq_dynfusion.checkpoint.sanitizing import sanitize_checkpoint, sanitize_options
from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.lm.kinds import build_lm

SIZES = {"embed_dim": 16, "ffn_embed_dim": 16, "layers": 1, "attention_heads": 2}
SIZE_FLAGS = " ".join(
    f"--{side}-{name.replace('_', '-')} {value}"
    for side in ("encoder", "decoder")
    for name, value in SIZES.items()
)


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    data = toy.write_dictionaries(tmp_path_factory.mktemp("data"))
    model, task, cfg = toy.build_model(data, f"--arch transformer_tiny {SIZE_FLAGS}")
    return Namespace(
        model=model, task=task, path=toy.save_checkpoint(model, cfg, data / "model.pt")
    )


@pytest.fixture
def state(transformer):
    return torch.load(transformer.path, weights_only=False)


@pytest.fixture
def expression(tmp_path):
    marker = tmp_path / "marker"
    yield f"open({str(marker)!r}, 'w').close()"
    assert not marker.exists()


def save_state(state, directory):
    torch.save(state, directory / "modified.pt")
    return str(directory / "modified.pt")


def assert_same_output(transformer, path):
    (model,), _ = checkpoint_utils.load_model_ensemble([path])
    sample = toy.build_batch(transformer.task)
    assert torch.equal(
        toy.compute_log_probs(model.eval(), sample),
        toy.compute_log_probs(transformer.model, sample),
    )


@pytest.mark.parametrize(
    "load",
    [
        read_checkpoint,
        checkpoint_utils.load_checkpoint_to_cpu,  # --restore-file and --finetune-from-model
        lambda path: checkpoint_utils.load_model_ensemble([path]),  # --path and --lm-path
        lambda path: TransformerModel.from_pretrained(*os.path.split(path)),
        lambda path: average_checkpoints([path], f"{path}.average"),
    ],
)
@pytest.mark.parametrize("layout", ["cfg", "args", "nested"])
def test_code_in_declared_option_is_rejected(state, expression, tmp_path, load, layout):
    options = state["cfg"]["model"]
    if layout == "nested":
        state["cfg"]["model"] = {**vars(options), "encoder": {"xformers_att_config": expression}}
    else:
        options.encoder_xformers_att_config = expression
    if layout == "args":
        state.update(args=options, cfg=None)
    with pytest.raises(InputError, match="encoder_xformers_att_config .* run as Python code"):
        load(save_state(state, tmp_path))


@pytest.mark.parametrize("name", ["encoder_xformers_att_config\n", "xformers_att_config"])
@pytest.mark.parametrize("convert", [str, str.encode])
def test_code_in_undeclared_option_is_dropped(
    transformer, state, expression, tmp_path, name, convert
):
    setattr(state["cfg"]["model"], name, convert(expression))
    assert_same_output(transformer, save_state(state, tmp_path))


def test_interpolation_cannot_move_code_into_evaluated_option(
    transformer, state, expression, tmp_path
):
    encoder = dataclasses.asdict(EncDecBaseConfig(**SIZES, xformers_att_config=expression))
    options = vars(state["cfg"]["model"])
    state["cfg"]["model"] = {**options, "encoder": "${entries.0}", "entries": [encoder]}
    assert_same_output(transformer, save_state(state, tmp_path))
    state["cfg"]["model"].update(data=expression, decoder_xformers_att_config="${model.data}")
    with pytest.raises(InputError, match="decoder_xformers_att_config"):
        read_checkpoint(save_state(state, tmp_path))


def test_references_are_resolved_and_other_interpolations_removed():
    task = {
        "seed": "${common.seed}",
        "lr": "${optimization.lr}",
        "cycle": "${task.cycle}",
        "missing": "${absent.key}",
        "data": "${env:HOME}",
        "langs": ["en", "${env:HOME}"],
    }
    state = {"cfg": {"common": {"seed": 7}, "optimization": {"lr": [0.5]}, "task": task}}
    sanitize_checkpoint(state, "model.pt")
    assert state["cfg"]["task"] == {"seed": 7, "lr": [0.5], "data": None, "langs": ["en", None]}


@pytest.mark.parametrize(
    "options, message",
    [
        ({"arch": "fconv", "encoder_layers": "[(512, 3)] * 9999 * 9999"}, "Python code"),
        ({"arch": "fconv", "encoder_layers": "9 ** 9 ** 9"}, "Python code"),
        ({"arch": "fconv", "encoder_layers": "torch.nn"}, "Python code"),
        ({"arch": "fconv", "encoder_layers": "[0 for x in [1]]"}, "Python code"),
        ({"arch": "lstm", "encoder_embed_dim": "large"}, "declared type int"),
        ({"task": "multilingual_translation", "left_pad_source": "int(1)"}, "Python code"),
        ({"criterion": "ctc", "wer_args": "tuple()"}, "Python code"),
        ({"optimizer": "adam", "adam_betas": "tuple()"}, "Python code"),
        ({"bpe": "../other"}, "not the name of a fairseq component"),
    ],
)
def test_invalid_declared_values_are_rejected(options, message):
    with pytest.raises(InputError, match=f"model.pt sets {list(options)[-1]} .*{message}"):
        sanitize_options(Namespace(**options), "model.pt")


def test_ordinary_options_are_unchanged():
    options = {
        "arch": "fconv",
        "encoder_layers": "[(512, 3)] * 9 + [(1024, 3)] * 4",
        "decoder_attention": "True",
        "adam_betas": "(0.9, 0.98)",
        "task": "translation_multi_simple_epoch",
        "data": ["runs(1)/data-bin", "C:\\データ"],
        "fixed_dictionary": "m2m(418M)/model_dict.128k.txt",
        "left_pad_source": "True",
        "lang_pairs": "eng_Latn-jpn_Jpan,de-en",
        "langtoks": {"main": ("src", "tgt")},
        "extra_data": {"mono_dae": "mono(2)/bin"},
        "sampling_weights": {"main:en-de": 0.5},
        "add_data_source_prefix_tags": True,
        "eval_bleu_args": '{"beam": 5, "unnormalized": true}',
        "remove_bpe": "@@ ",
        "eos_token": "</s>",
        "gpt2_vocab_bpe": "https://dl.fbaipublicfiles.com/fairseq/gpt2_bpe/vocab.bpe",
    }
    assert sanitize_options(copy.deepcopy(options), "model.pt") == options


def test_paths_with_side_effects_are_cleared():
    options = dict.fromkeys(["user_dir", "save_predictions", "encoder_embed_path"], "path")
    options["bpe_codes"] = "https://example.invalid/codes"
    assert sanitize_options(options, "model.pt") == dict.fromkeys(options)


def test_undeclared_option_of_custom_architecture_is_retained(tmp_path, monkeypatch):
    def configure_architecture(args):
        args.no_decoder_final_norm = getattr(args, "omit_final_norm", False)
        base_architecture(args)

    monkeypatch.setitem(models.ARCH_MODEL_REGISTRY, "custom", TransformerModel)
    monkeypatch.setitem(models.ARCH_CONFIG_REGISTRY, "custom", configure_architecture)
    flags = f"--arch custom --decoder-normalize-before {SIZE_FLAGS}"
    _, _, cfg = toy.build_model(toy.write_dictionaries(tmp_path), flags)
    model, task, cfg = toy.build_model_from_config(cfg, omit_final_norm=True)
    assert model.decoder.layer_norm is None
    path = toy.save_checkpoint(model, cfg, tmp_path / "custom.pt")
    assert_same_output(Namespace(model=model, task=task), str(path))


def test_options_of_embedded_lm_are_sanitized(expression):
    options = {"arch": "fconv_lm", "decoder_layers": expression}
    with pytest.raises(InputError, match="decoder_layers .* Python code"):
        build_lm(
            {"kind": "fairseq", "symbols": toy.build_dictionary("a").symbols, "options": options}
        )


def test_yaml_string_as_cfg_is_rejected(state, tmp_path):
    with pytest.raises(InputError, match="cfg has type str"):
        checkpoint_utils.load_checkpoint_to_cpu(save_state({**state, "cfg": "a: 1"}, tmp_path))


@pytest.mark.parametrize("is_zip", [True, False])
def test_dictconfig_checkpoint_matches_original(transformer, tmp_path, is_zip):
    state = checkpoint_utils.load_checkpoint_to_cpu(str(transformer.path))
    assert isinstance(state["cfg"], DictConfig)
    torch.save(state, path := tmp_path / "resaved.pt", _use_new_zipfile_serialization=is_zip)
    assert read_checkpoint(path)["cfg"] == read_checkpoint(transformer.path)["cfg"]
    assert_same_output(transformer, str(path))


def test_structured_dictconfig_becomes_dict(state, tmp_path):
    state["cfg"]["optimization"] = OmegaConf.structured(OptimizationConfig(lr=[0.5]))
    actual = read_checkpoint(save_state(state, tmp_path))["cfg"]["optimization"]
    assert actual == dataclasses.asdict(OptimizationConfig(lr=[0.5]))


def test_stock_fairseq_loads_dictconfig_on_prerelease_torch(transformer, tmp_path):
    """The subprocess applies only the start-up patches: it never imports the plugin."""
    state = checkpoint_utils.load_checkpoint_to_cpu(str(transformer.path))
    sample = toy.build_batch(transformer.task)
    torch.save(sample["net_input"], tmp_path / "input.pt")
    script = """
import sys, torch
torch.__version__ = type(torch.__version__)("2.16.0a0+abc")
from fairseq.checkpoint_utils import load_model_ensemble
(model,), _ = load_model_ensemble([sys.argv[1]])
torch.save(model.eval()(**torch.load("input.pt"))[0].detach().log_softmax(-1), "output.pt")
assert "fairseq_dynfusion" not in sys.modules
"""
    command = [sys.executable, "-c", script, save_state(state, tmp_path)]
    subprocess.run(command, cwd=tmp_path, check=True)
    expected = toy.compute_log_probs(transformer.model, sample)
    torch.testing.assert_close(torch.load(tmp_path / "output.pt"), expected)
