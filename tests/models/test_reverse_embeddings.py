"""``--reverse-checkpoint``, which starts an LSTM from the other direction's embeddings."""

import shutil

import pytest
import torch
from commands import get_error_message, load_weights, run_command
from prepared_toy import BASELINE_FLAGS, get_partially_trained_models


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return get_partially_trained_models(tmp_path_factory.getbasetemp())


def compute_cosines(vectors):
    unit = torch.nn.functional.normalize(vectors[4:] - vectors[4:].mean(0), dim=1)
    return unit @ unit.T


def test_reverse_checkpoint_preserves_which_tokens_are_alike(trained, tmp_path):
    flags = "-s tgt -t src --arch dynamic_fusion_lstm --fusion none --encoder-embed-dim 40 "
    flags += "--decoder-embed-dim 48 --optimizer sgd --lr 1e-9 --batch-size 9 --max-update 1"
    paths = [
        "--reverse-checkpoint",
        shutil.copy(trained.plain, tmp_path),
        "--save-dir",
        tmp_path / "run",
    ]
    run_command("fairseq-train", trained.data / "translation", flags, paths)
    old, new = load_weights(trained.plain), load_weights(tmp_path / "run/checkpoint_last.pt")
    output_key, source_key = "decoder.translator.output.weight", "encoder.embed_tokens.weight"
    assert torch.allclose(
        compute_cosines(new[output_key]), compute_cosines(old[source_key]), atol=1e-3
    )
    assert torch.allclose(
        compute_cosines(new[source_key]), compute_cosines(old[output_key]), atol=1e-3
    )

    (tmp_path / trained.plain.name).unlink()  # resuming does not read it
    run_command("fairseq-train", trained.data / "translation", flags, paths, "--max-update 2")


def test_reverse_checkpoint_of_the_same_direction_is_rejected(trained, tmp_path):
    flags = f"{BASELINE_FLAGS} --optimizer sgd --batch-size 9 --max-update 1"
    paths = ["--reverse-checkpoint", trained.plain, "--save-dir", tmp_path]
    assert str(trained.plain) in get_error_message(
        "fairseq-train", trained.data / "translation", flags, paths
    )
