"""fairseq's commands on a GPU."""

import commands
import pytest
import torch
from commands import TRAINING_FLAGS, load_weights, run_command

FUSION_CRITERION = "--criterion fusion_cross_entropy"


def train_on_gpu(toy_data, toy_lm, directory, flags):
    return commands.train_translator(
        toy_data / "translation", directory, flags, "--fusion-lm", toy_lm, gpu=True
    )


@pytest.mark.parametrize(
    "flags",
    [
        f"{FUSION_CRITERION} --fusion dynamic --eval-bleu --eval-tokenized-bleu",
        f"{FUSION_CRITERION} --fusion gated --precision bf16",
        f"{FUSION_CRITERION} --fusion gated --fp16",
        f"{FUSION_CRITERION} --fusion dynamic --fp16 --fp16-no-flatten-grads",
        f"{FUSION_CRITERION} --fusion dynamic --memory-efficient-fp16",
        f"{FUSION_CRITERION} --fusion cold --amp",
        f"{FUSION_CRITERION} --fusion dynamic --amp --batch-size 20 --update-freq 2",
        "--criterion label_smoothed_cross_entropy --fusion dynamic --fp16",
        "--criterion cross_entropy --fusion gated --amp",
    ],
)
def test_gpu_training_converges_and_decoding_matches_cpu(toy_data, toy_lm, tmp_path, flags):
    schedule_flags = "--max-epoch 24 --validate-interval 12 --save-interval 12"
    checkpoint = train_on_gpu(toy_data, toy_lm, tmp_path, f"{flags} {schedule_flags}")
    generate_command = ("fairseq-generate", toy_data / "translation", "--path", checkpoint)
    expected = run_command(*generate_command)
    actual = run_command(*generate_command, "--fp16" * ("fp16" in flags), gpu=True)
    references = (toy_data / "text" / "test.tgt").read_text().splitlines()
    assert sum(map(str.__eq__, actual.hypotheses, references)) >= 9
    assert actual.hypotheses == expected.hypotheses
    assert actual.scores == pytest.approx(expected.scores, abs=0.02)


def test_resumed_run_matches_uninterrupted_run(toy_data, toy_lm, tmp_path):
    flags = (
        f"{FUSION_CRITERION} --fusion gated --dropout 0.3 --weight-decay 0.1 --lr 0.003 --max-epoch"
    )
    uninterrupted = load_weights(
        train_on_gpu(toy_data, toy_lm, tmp_path / "uninterrupted", f"{flags} 2")
    )
    train_on_gpu(toy_data, toy_lm, tmp_path / "resumed", f"{flags} 1")
    resumed = load_weights(train_on_gpu(toy_data, toy_lm, tmp_path / "resumed", f"{flags} 2"))
    torch.testing.assert_close(resumed, uninterrupted, rtol=1e-3, atol=1e-4)
    for key, weight in load_weights(toy_lm).items():
        assert torch.equal(resumed[key.replace("decoder.", "decoder.lm.")], weight)


def test_gradient_accumulation_matches_eager_execution(toy_data, toy_lm, tmp_path, monkeypatch):
    flags = f"{FUSION_CRITERION} --dropout 0 --update-freq 3 --optimizer sgd --lr 0.5 --max-epoch 2"
    graphed = load_weights(train_on_gpu(toy_data, toy_lm, tmp_path / "graphed", flags))
    monkeypatch.setenv("DYNFUSION_CUDA_GRAPHS", "0")
    eager = load_weights(train_on_gpu(toy_data, toy_lm, tmp_path / "eager", flags))
    torch.testing.assert_close(graphed, eager, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("flags", ["--precision bf16", "--fp16", "--amp"])
def test_language_model_reaches_expected_perplexity(toy_data, tmp_path, flags):
    task = "--task language_modeling --sample-break-mode eos --arch fusion_lstm_lm --max-epoch 3"
    arguments = (
        task,
        FUSION_CRITERION,
        TRAINING_FLAGS,
        flags,
        "--decoder-embed-dim 16 --save-dir",
        tmp_path,
    )
    output = run_command("fairseq-train", toy_data / "lm", *arguments, gpu=True)
    # 1 to 7 distinct words out of 12 have a perplexity of 9.2; a uniform distribution has 16.
    assert 9 < float(output.get_logged_values("valid_ppl")[-1]) < 12.5


@pytest.mark.parametrize(
    "flags", ["--nbest 3", "--score-reference", "--print-alignment", "--prefix-size 1"]
)
def test_decoding_options_match_cpu(toy_data, toy_model, flags):
    generate_command = (
        "fairseq-generate",
        toy_data / "translation",
        "--path",
        toy_model("dynamic"),
        flags,
    )
    actual, expected = run_command(*generate_command, gpu=True), run_command(*generate_command)
    assert (actual.hypotheses, actual.get_fields("A")) == (
        expected.hypotheses,
        expected.get_fields("A"),
    )
    assert actual.scores == pytest.approx(expected.scores, abs=0.01)
