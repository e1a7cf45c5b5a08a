"""fairseq-train with a frozen LM: resuming, relocated checkpoints and other criteria."""

import re
import shutil

import pytest
import torch
from commands import TRAINING_FLAGS, get_error_message, load_weights, run_command, train_translator

FUSION_CRITERION = "--criterion fusion_cross_entropy"
LM_TASK = "--task language_modeling --sample-break-mode eos"


def test_checkpoint_is_self_contained_and_lm_stays_frozen(toy_data, toy_lm, tmp_path):
    data, lm = toy_data / "translation", shutil.copy(toy_lm, tmp_path / "lm.pt")
    flags = f"{FUSION_CRITERION} --optimizer adagrad --lr 0.1 --weight-decay 0.1 "
    flags += "--dropout 0.2 --eval-bleu "
    flags += "--eval-tokenized-bleu --best-checkpoint-metric bleu --maximize-best-checkpoint-metric"
    arguments = (flags, ["--eval-bleu-args", '{"max_len_b": 9}', "--fusion-lm", lm], "--max-epoch")
    uninterrupted = train_translator(data, tmp_path / "uninterrupted", *arguments, "2")
    train_translator(data, tmp_path / "first", *arguments, "1")
    lm.unlink()
    (tmp_path / "first").rename(tmp_path / "moved")
    resumed = train_translator(data, tmp_path / "moved", *arguments, "2")

    torch.testing.assert_close(load_weights(resumed), load_weights(uninterrupted), rtol=0, atol=0)
    assert (
        len(run_command("fairseq-generate", data, "--max-len-b 9 --path", resumed).hypotheses) == 12
    )
    validated = run_command(
        "fairseq-validate",
        data,
        "--task translation --batch-size 9 --log-format json --path",
        resumed,
    )
    assert float(validated.get_logged_values("valid_lm_ppl")[-1]) < 13

    run_command("dynfusion", "average", uninterrupted, resumed, "--out", tmp_path / "mean.pt")
    for checkpoint in map(load_weights, (resumed, tmp_path / "mean.pt")):
        for key, weight in load_weights(toy_lm).items():
            assert torch.equal(checkpoint[key.replace("decoder.", "decoder.lm.")], weight)


def test_resume_ignores_changed_lm_and_init_from_files(toy_data, toy_lm, toy_model, tmp_path):
    data, start = toy_data / "translation", shutil.copy(toy_model("none"), tmp_path / "start.pt")
    lm = shutil.copy(toy_lm, tmp_path / "lm.pt")
    arguments = (
        f"{FUSION_CRITERION} --fusion deep",
        "--fusion-lm",
        lm,
        "--init-from",
        start,
        "--max-update",
    )
    before = load_weights(train_translator(data, tmp_path, *arguments, "2"))
    start.write_bytes(b"changed")
    lm.write_bytes(b"changed")
    after = load_weights(train_translator(data, tmp_path, *arguments, "4"))
    changed_keys = {key for key in after if not torch.equal(after[key], before[key])}
    assert changed_keys == {key for key in after if key.startswith("decoder.fusion.")}
    assert all(torch.equal(after[key], w) for key, w in load_weights(toy_model("none")).items())


@pytest.mark.parametrize(
    "stock_criterion, smoothing",
    [("cross_entropy", ""), ("label_smoothed_cross_entropy", "--label-smoothing 0.1")],
)
def test_updates_match_stock_criteria_with_accumulation(
    toy_data, toy_lm, tmp_path, stock_criterion, smoothing
):
    def train_weights(name, flags):
        flags += f" {smoothing} --dropout 0 --optimizer sgd --lr 1 --max-update 2 --fusion-lm"
        return load_weights(
            train_translator(toy_data / "translation", tmp_path / name, flags, toy_lm)
        )

    actual = train_weights(
        "fusion", f"{FUSION_CRITERION} --batch-size 200 --update-freq 2 --left-pad-source"
    )
    torch.testing.assert_close(
        actual, train_weights("stock", f"--criterion {stock_criterion} --batch-size 400")
    )


def test_logged_lm_perplexity_matches_fairseq_eval_lm(toy_data, toy_lm, toy_model, tmp_path):
    splits = [f"--testpref={toy_data / 'text/valid.tgt'}", f"--srcdict={toy_data / 'lm/dict.txt'}"]
    run_command("fairseq-preprocess", "--only-source --destdir", tmp_path, splits)
    eval_lm_output = run_command(
        "fairseq-eval-lm", tmp_path, "--sample-break-mode eos --batch-size 8 --path", toy_lm
    )
    flags = "--task translation --batch-size 9 --log-format json --path"
    fused = run_command("fairseq-validate", toy_data / "translation", flags, toy_model("dynamic"))
    expected = float(eval_lm_output.log.rpartition("Perplexity: ")[2].split()[0])
    assert float(fused.get_logged_values("valid_lm_ppl")[-1]) == pytest.approx(expected, abs=0.02)
    assert 0 < float(fused.get_logged_values("valid_lm_share")[-1]) < 1
    assert "'stored':" in fused.log and not re.search("[A-Za-z0-9+/]{200}", fused.log)


def test_lstm_lm_learns_with_stock_options(toy_data, tmp_path):
    size_flags = "--decoder-embed-dim 8 --decoder-hidden-size 12 --share-decoder-input-output-embed"
    arguments = (
        LM_TASK,
        TRAINING_FLAGS,
        "--arch fusion_lstm_lm --decoder-layers 2 --max-epoch 3",
        size_flags,
    )
    output = run_command("fairseq-train", toy_data / "lm", *arguments, "--save-dir", tmp_path)
    # Twelve equally likely words, and 1 to 7 of them: (12 ** 4 * 7) ** (1 / 5) is 10.8.
    assert 10 < float(output.get_logged_values("valid_ppl")[-1]) < 12.5


def test_lm_sample_break_mode_defaults_to_eos(toy_data, tmp_path):
    lm = "--task language_modeling --arch fusion_lstm_lm --decoder-embed-dim 8 --max-epoch"

    def get_valid_batch_size(epochs, name, flags=""):
        arguments = (lm, epochs, TRAINING_FLAGS, flags, "--save-dir", tmp_path / name)
        return float(
            run_command("fairseq-train", toy_data / "lm", *arguments).get_logged_values(
                "valid_bsz"
            )[-1]
        )

    assert get_valid_batch_size(1, "default") == 10  # of 20, in two batches
    assert get_valid_batch_size(1, "blocks", "--sample-break-mode none") == 1
    assert get_valid_batch_size(2, "blocks") == 1  # a resumed run keeps its mode

    path = ("--batch-size 40 --path", tmp_path / "blocks/checkpoint_last.pt")
    for flags, sample_count in (("", 20), ("--sample-break-mode none", 1)):
        output = run_command("fairseq-eval-lm", toy_data / "lm", "--gen-subset valid", flags, *path)
        assert f"valid {sample_count} examples" in output.log
    validate = ("fairseq-validate", toy_data / "lm", "--task language_modeling --log-format json")
    default_output, explicit_output = (
        run_command(*validate, flags, *path) for flags in ("", "--sample-break-mode eos")
    )
    assert (
        default_output.get_logged_values("valid_loss")
        == explicit_output.get_logged_values("valid_loss")
        != []
    )


def test_help_lists_architecture_and_criterion_flags():
    text = " ".join(
        run_command(
            "fairseq-train", f"--arch dynamic_fusion_lstm {FUSION_CRITERION} --help"
        ).stdout.split()
    )
    assert "with the translator (default: dynamic)" in text
    assert "--reverse-source" in text and "--lm-prior" in text and "--stored" not in text


def test_fully_sharded_backend_is_rejected(toy_data, tmp_path):
    flags = "--arch dynamic_fusion_lstm --fusion none --ddp-backend fully_sharded --save-dir"
    message = get_error_message(
        "fairseq-train", toy_data / "translation", TRAINING_FLAGS, flags, tmp_path
    )
    assert "fully_sharded cannot train dynamic_fusion_lstm" in message
