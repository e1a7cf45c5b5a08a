"""Stock and fused Transformers through fairseq's own commands."""

import shutil

import pytest
from commands import TRAINING_FLAGS, run_command

DECODER = "--decoder-embed-dim 16 --decoder-ffn-embed-dim 32 --decoder-layers 1"
DECODER += " --decoder-attention-heads 2 --max-epoch 1"
SIZES = f"{DECODER} --encoder-embed-dim 16 --encoder-ffn-embed-dim 32 --encoder-layers 1"
LM = f"--task language_modeling --sample-break-mode eos {DECODER}"
FUSION_CRITERION = "--criterion fusion_cross_entropy"


def train(data, directory, *flags):
    output = run_command("fairseq-train", data, TRAINING_FLAGS, *flags, "--save-dir", directory)
    return directory / "checkpoint_last.pt", output


def generate(data, path, *flags):
    return run_command("fairseq-generate", data, "--path", path, "--beam 3 --max-len-b 8", *flags)


def test_converted_checkpoint_decodes_like_stock_checkpoint(toy_data, tmp_path):
    """The LM's data is deleted, so both models read dict.txt in the translation directory."""
    data = shutil.copytree(toy_data / "translation", tmp_path / "data")
    lm_data = tmp_path / "lm-data"
    lm_data.mkdir()
    for file in data.glob("*.tgt.[bi]*"):
        shutil.copy(file, lm_data / file.name.replace(".src-tgt.tgt", ""))
    for directory in (data, lm_data):
        shutil.copy(data / "dict.tgt.txt", directory / "dict.txt")
    lm, _ = train(lm_data, tmp_path / "lm", "--arch transformer_lm_gpt", LM)
    shutil.rmtree(lm_data)
    stock, _ = train(data, tmp_path / "stock", "--arch transformer", SIZES)
    flags = f"--arch fusion_transformer --fusion none {SIZES} --lr 0 {FUSION_CRITERION}"
    converted, _ = train(data, tmp_path / "converted", flags, "--init-from", stock)

    flags = ["--lm-path", lm, "--lm-weight", 0.3, "--print-alignment"]
    expected, actual = generate(data, stock, flags), generate(data, converted, flags)
    assert len(actual.hypotheses) == 12 and actual.hypotheses == expected.hypotheses
    assert actual.scores == pytest.approx(expected.scores, abs=1e-4)
    assert "shallow_weight=0.3" in actual.log and actual.get_fields("A") == expected.get_fields("A")


def test_fused_transformer_learns_and_decodes_without_lm_file(toy_data, tmp_path):
    data = toy_data / "translation"
    lm, _ = train(
        toy_data / "lm", tmp_path / "lm", "--arch fusion_transformer_lm", LM, FUSION_CRITERION
    )
    flags = f"--arch fusion_transformer --fusion gated {SIZES} {FUSION_CRITERION} --max-epoch 4"
    model, output = train(data, tmp_path / "fused", flags, "--fusion-lm", lm)
    losses = [float(loss) for loss in output.get_logged_values("valid_loss")]
    assert losses[-1] < losses[0] - 0.2
    lm.unlink()
    actual = generate(data, model, ["--model-overrides", "{'ilm_weight': 0.1}"])
    assert len(actual.hypotheses) == 12 and "ilm_weight=0.1" in actual.log
