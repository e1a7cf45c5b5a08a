"""The LM prior against its formula in float64, and through fairseq's commands."""

import shutil

import pytest
import torch
import toy
from commands import TRAINING_FLAGS, get_error_message, load_weights, run_command, train_translator
from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss
from fairseq.data import Dictionary

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.integration.criterion import FusionCrossEntropy
from fairseq_dynfusion.nn import loss

FUSION_CRITERION = "--criterion fusion_cross_entropy"


def compute_lm_log_probs(path, target, tokens):
    """Score ``tokens`` through fairseq's loader, in the vocabulary order of ``target``."""
    from fairseq import checkpoint_utils

    (lm,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(path)])
    lm_dictionary: Dictionary = task.source_dictionary
    order = torch.tensor([lm_dictionary.index(token) for token in target.symbols])
    with torch.no_grad():
        return lm.double().eval()(order[tokens])[0].log_softmax(-1)[..., order]


@pytest.mark.parametrize("fusion", ["none", "dynamic", "gated"])
def test_loss_and_gradients_match_formula(toy_data, toy_lm, fusion, monkeypatch):
    monkeypatch.setitem(loss.MAX_LOGITS_PER_CHUNK, "cpu", 1)
    flags = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} "
    flags += f"--dropout 0 --fusion {fusion} {FUSION_CRITERION} "
    flags += f"--fusion-lm {toy_lm} --label-smoothing 0.1 --lm-prior {toy_lm} "
    flags += "--lm-prior-weight 0.7 --lm-prior-temperature 3"
    model, task, cfg = toy.build_model(toy_data / "translation", flags)
    criterion = task.build_criterion(cfg.criterion)
    sample = toy.build_batch(task, [(1 + i % 5, 1 + i % 9) for i in range(100)])
    actual, _, log = criterion(model.double().train(), sample)

    model_log_probs = model(**sample["net_input"])[0].log_softmax(-1)
    lm = compute_lm_log_probs(
        toy_lm, task.target_dictionary, sample["net_input"]["prev_output_tokens"]
    )
    smoothed_loss, nll = label_smoothed_nll_loss(
        model_log_probs, sample["target"], 0.1, ignore_index=1
    )
    soft_lm, soft_model = (lm / 3).softmax(-1), (model_log_probs / 3).softmax(-1)
    divergence = (soft_lm * (soft_lm / soft_model).log()).sum(-1)[sample["target"] != 1].sum()
    expected = smoothed_loss + 0.7 * 3**2 * divergence
    trainable = [p for p in model.parameters() if p.requires_grad]
    torch.testing.assert_close(
        (actual, log["nll_loss"], torch.autograd.grad(actual, trainable)),
        (expected, nll, torch.autograd.grad(expected, trainable)),
    )
    torch.testing.assert_close(criterion(model.eval(), sample)[0], smoothed_loss)
    assert not criterion.state_dict()


def test_resume_is_exact_and_validation_needs_no_lm_file(toy_data, toy_lm, tmp_path):
    data, lm = toy_data / "translation", shutil.copy(toy_lm, tmp_path / "lm.pt")
    flags = f"{FUSION_CRITERION} --fusion none --dropout 0.3 --lm-prior {lm} --max-update"
    uninterrupted = load_weights(train_translator(data, tmp_path / "uninterrupted", flags, "3"))
    train_translator(data, tmp_path / "run", flags, "2")
    last = train_translator(data, tmp_path / "run", flags, "3")
    torch.testing.assert_close(load_weights(last), uninterrupted, rtol=0, atol=0)
    assert not any(".lm." in key for key in uninterrupted)

    lm.unlink()
    validate = "--task translation --batch-size 9 --log-format json --path"
    output = run_command("fairseq-validate", data, validate, last)
    assert (
        output.get_logged_values("valid_loss") == output.get_logged_values("valid_nll_loss") != []
    )
    size_flags = "--arch dynamic_fusion_lstm --encoder-embed-dim 32 --decoder-embed-dim 32"
    message = get_error_message(
        "fairseq-train", data, size_flags, TRAINING_FLAGS, flags, "4 --save-dir", last.parent
    )
    assert "--lm-prior is read" in message and str(lm) in message
    assert not (last.parent / "crash.pt").exists()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"lm_prior": "lm.pt", "lm_prior_weight": -1.0}, "expected at least 0"),
        ({"lm_prior": "lm.pt", "lm_prior_temperature": 0.0}, "expected more than 0"),
        ({"lm_prior_weight": 0.3}, "--lm-prior-weight requires --lm-prior"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        FusionCrossEntropy(None, 0.0, False, **options)
