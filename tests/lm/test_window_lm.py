"""`--arch window_lm` compared with the tutorial's formulas, and run through the commands."""

import json
import re

import numpy as np
import pytest
import torch
import toy
from commands import TRAINING_FLAGS, run_command

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.lm.loading import load_lm

MODEL_FLAGS = ["--log-linear", "--decoder-layers 0", "--decoder-layers 2 --decoder-hidden-size 7"]


def compute_reference_logits(weights, history):
    w = {name: value.double().numpy() for name, value in weights.items()}
    if "bias" in w:
        return w["bias"] + sum(w[f"tables.{k}"][word] for k, word in enumerate(history))
    x = np.concatenate([w["embed_tokens.weight"][word] for word in history])
    for i in range(sum(name.startswith("layers") for name in w) // 2):
        x = np.tanh(w[f"layers.{i}.weight"] @ x + w[f"layers.{i}.bias"])
    return w["output.weight"] @ x + w["output.bias"]


@pytest.mark.parametrize("model_flags, window", zip(MODEL_FLAGS, [2, 1, 3]))
def test_forward_and_step_match_formula(tmp_path, model_flags, window):
    flags = f"--arch window_lm --decoder-embed-dim 5 --window {window} {model_flags}"
    lm = load_lm(str(toy.save_lm(tmp_path, flags=flags))).eval().requires_grad_(False)
    tokens = torch.tensor([[lm.eos, 7, 4, 9, 4, 11]])
    forward_logits, state = lm.logits(lm(tokens)[0]), lm.start(1)
    for t in range(tokens.size(1)):
        history = ([lm.eos] * window + tokens[0, : t + 1].tolist())[-window:]
        features, state = lm.step(tokens[:, t], state)
        for logits in (forward_logits[t], lm.logits(features)[0]):
            np.testing.assert_allclose(
                logits, compute_reference_logits(lm.state_dict(), history), atol=1e-5
            )


@pytest.mark.parametrize("model_flags", ["--log-linear --lr 0.2", "--decoder-embed-dim 96"])
def test_lm_learns_cycle_and_supports_fusion(tmp_path, model_flags):
    text = tmp_path / "cycle.txt"
    text.write_text("".join(" ".join(toy.WORDS[i % 12 :]) + "\n" for i in range(400)))
    splits = [f"--trainpref={text}", f"--validpref={text}"]
    run_command("fairseq-preprocess", "--only-source --destdir", tmp_path, splits)
    flags = "--task language_modeling --sample-break-mode eos --criterion fusion_cross_entropy"
    model = f"--arch window_lm --window 2 --max-epoch 3 {model_flags} --save-dir"
    log = run_command("fairseq-train", tmp_path, flags, TRAINING_FLAGS, model, tmp_path).log
    # Only the first of 7.5 tokens is uncertain, one of 12: the best is 12 ** (1 / 7.5) = 1.39.
    assert 1.38 < float(json.loads(re.findall(r"\{.*valid_ppl.*\}", log)[-1])["valid_ppl"]) < 1.8

    path = tmp_path / "checkpoint_last.pt"
    flags = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --fusion gated --fusion-lm {path}"
    model, task, _ = toy.build_model(toy.write_dictionaries(tmp_path / "pairs"), flags)
    sample = toy.build_batch(task)
    best = [nbest[0] for nbest in toy.build_generator(task, [model]).generate([model], sample)]
    sources = [row[row != 1] for row in sample["net_input"]["src_tokens"]]
    log_probs = toy.compute_log_probs(
        model, toy.collate(sources, [hypothesis["tokens"] for hypothesis in best])
    )
    for hypothesis, rows in zip(best, log_probs):
        rescored = rows[range(len(hypothesis["tokens"])), hypothesis["tokens"]]
        torch.testing.assert_close(hypothesis["positional_scores"], rescored, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--window 0", "--window is 0"),
        ("--decoder-layers -1", "--decoder-layers is -1"),
        ("--log-linear --window 3000000", "--decoder-layers 0"),
    ],
)
def test_invalid_hyperparameters_are_rejected(tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        toy.save_lm(tmp_path, flags=f"--arch window_lm {flags}")
