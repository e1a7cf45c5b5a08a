"""Training on a vocabulary subset, against the papers' formulas on the full logits."""

import math

import pytest
import torch
import toy
from commands import run_command, train_translator
from torch.nn.functional import cross_entropy, logsigmoid

from fairseq_dynfusion.errors import InputError

WORDS = [f"w{i}" for i in range(60)]
MODEL_FLAGS = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --dropout 0"
MODEL_FLAGS += " --criterion fusion_cross_entropy"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    data = toy.write_dictionaries(tmp_path_factory.mktemp("sampling"), WORDS)
    counts = "".join(f"{word} {100 - i}\n" for i, word in enumerate(WORDS))
    (data / "dict.tgt.txt").write_text(counts)
    lm = toy.save_lm(data / "lm", WORDS[::-1])

    def build(flags):
        model, task, cfg = toy.build_model(data, f"{MODEL_FLAGS} --fusion-lm {lm} {flags}")
        return model.double(), task.build_criterion(cfg.criterion), toy.build_batch(task)

    return build


def compute_full_logits(model, sample):
    token_mask = sample["target"] != 1
    return model(**sample["net_input"])[0][token_mask], sample["target"][token_mask]


def assert_same_loss(model, actual, expected):
    trainable = [p for p in model.parameters() if p.requires_grad]
    results = [(loss, torch.autograd.grad(loss, trainable)) for loss in (actual, expected)]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("method", ["none", "gated", "dynamic"])
def test_partition_is_softmax_over_batch_and_frequent_tokens(build, method):
    flags = f"--fusion {method} --output-sampling partition --sampled-symbols 7"
    model, criterion, sample = build(flags)
    logits, targets = compute_full_logits(model, sample)
    logit_mask = torch.full((64,), -math.inf).index_fill(0, targets, 0)
    logit_mask[2:9] = 0  # </s>, <unk> and the five most frequent words
    expected = cross_entropy(logits + logit_mask, targets, reduction="sum")
    assert_same_loss(model, criterion(model.train(), sample)[0], expected)

    full_loss = cross_entropy(logits, targets, reduction="sum")
    assert criterion(model.eval(), sample)[0].item() == pytest.approx(full_loss.item())


def test_nce_loss_matches_formula(build):
    model, criterion, sample = build("--fusion none --output-sampling nce --sampled-symbols 40")
    logits, targets = compute_full_logits(model, sample)
    q = torch.tensor([1, 1, 100, 100, *range(100, 40, -1)]).double() ** 0.75
    q /= q.sum()
    torch.manual_seed(5)
    noise, odds = q.float().multinomial(40, True), logits - math.log(64) - (40 * q).log()
    expected = (
        -logsigmoid(odds.gather(1, targets[:, None])).sum() - logsigmoid(-odds[:, noise]).sum()
    )
    torch.manual_seed(5)
    assert_same_loss(model, criterion(model.train(), sample)[0], expected)


def test_nce_is_invariant_to_lm_logit_offset(build):
    model, criterion, sample = build("--fusion gated --output-sampling nce")
    losses = []
    for _ in range(2):
        torch.manual_seed(1)
        losses.append(criterion(model.train(), sample)[0].item())
        model.decoder.lm.network.output.bias.sub_(100)
    assert losses[1] == pytest.approx(losses[0])


def test_nce_learns_to_translate(toy_data, tmp_path):
    flags = "--fusion none --criterion fusion_cross_entropy --output-sampling nce --max-epoch 25 "
    flags += "--sampled-symbols 50 --validate-interval 25 --save-interval 25"
    checkpoint = train_translator(toy_data / "translation", tmp_path, flags)
    actual = run_command(
        "fairseq-generate", toy_data / "translation", "--path", checkpoint
    ).hypotheses
    assert sum(map(str.__eq__, actual, (toy_data / "text/test.tgt").read_text().splitlines())) >= 9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sampled-symbols 9", "requires --output-sampling"),
        ("--output-sampling nce --label-smoothing 0.1", "has no softmax"),
    ],
)
def test_invalid_options_are_rejected(build, flags, message):
    with pytest.raises(InputError, match=message):
        build(flags)
