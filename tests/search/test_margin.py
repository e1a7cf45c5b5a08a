"""Beam pruning by score margin, against a search that rescores each whole hypothesis."""

import math

import pytest
import torch
import toy

from fairseq_dynfusion.decoding.config import DecodingConfig
from fairseq_dynfusion.errors import InputError

EOS, PAD, BEAM, MAX_LENGTH = 2, 1, 4, 8
LSTM = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS}"
LAYERS = "--decoder-layers 2 --decoder-ffn-embed-dim 8 --decoder-attention-heads 2"
ARCHITECTURES = {
    "lstm": f"{LSTM} --fusion none",
    "stock lstm": f"--arch lstm {toy.TINY_FLAGS} --decoder-out-embed-dim 16",
    "transformer": f"--arch transformer {toy.TINY_FLAGS} {LAYERS} --encoder-layers 1",
}


def search_by_rescoring(model, source, margin):
    """Return the finished (score, tokens) pairs of `source`, and the count of scored rows."""
    active, finished, row_count = [(0.0, [])], [], 0
    for length in range(1, MAX_LENGTH + 2):
        targets = [torch.tensor([*tokens, EOS]) for _, tokens in active]
        log_probs = toy.compute_log_probs(model, toy.collate([source] * len(active), targets))
        row_count += len(active)
        candidates = [
            (score + log_prob, [*tokens, token])
            for (score, tokens), row in zip(active, log_probs[:, -1].tolist())
            for token, log_prob in enumerate(row)
            if token != PAD and (length > 1 if token == EOS else length <= MAX_LENGTH)
        ]
        best = max(score / len(tokens) * length for score, tokens in candidates + finished)
        kept = sorted((x for x in candidates if x[0] >= best - margin), reverse=True)
        finished += [x for x in kept[:BEAM] if x[1][-1] == EOS]
        active = [x for x in kept if x[1][-1] != EOS][:BEAM]
        if len(finished) >= BEAM or not active:
            break
    return sorted(finished[:BEAM], reverse=True), row_count


@pytest.fixture(scope="module", params=ARCHITECTURES)
def system(request, tmp_path_factory):
    """Return (task, model, overrides): a translator with a Transformer LM and the internal LM."""
    vocabulary = [f"w{i}" for i in range(150 if request.param == "lstm" else 12)]
    data = toy.write_dictionaries(tmp_path_factory.mktemp("margin"), vocabulary)
    lm_flags = f"--arch fusion_transformer_lm --decoder-embed-dim 8 {LAYERS}"
    lm = toy.save_lm(data / "lm", vocabulary, lm_flags)
    model, task, cfg = toy.build_model(data, ARCHITECTURES[request.param], init_std=0.6)
    model.prepare_for_inference_(cfg)
    return task, model, {"shallow_lm": str(lm), "shallow_weight": 0.3, "ilm_weight": 0.2}


@pytest.mark.parametrize("margin", [0.7, 2.0])
def test_search_matches_rescoring_and_runs_only_active_rows(system, margin, monkeypatch):
    task, model, overrides = system
    settings = overrides | {"beam_margin": margin}
    generator = toy.build_generator(task, [model], settings, beam=BEAM, lenpen=0.0)
    (search_model,), row_counts = generator.pipeline.models, []
    step = search_model.search_step
    monkeypatch.setattr(
        search_model, "search_step", lambda *args: row_counts.append(len(args[0])) or step(*args)
    )
    sample = toy.build_batch(task, [(1 + i % 7, 1) for i in range(9)])
    sources = [row[row != PAD] for row in sample["net_input"]["src_tokens"]]
    expected = [search_by_rescoring(search_model, source, margin) for source in sources]
    for actual, (hypotheses, _) in zip(generator.generate([model], sample), expected):
        assert [x["tokens"].tolist() for x in actual] == [tokens for _, tokens in hypotheses]
        assert [x["score"] for x in actual] == pytest.approx([x for x, _ in hypotheses], abs=1e-3)
    assert sum(row_counts) == sum(row_count for _, row_count in expected)


def test_wide_margin_finds_the_unpruned_hypotheses_and_attention(system):
    task, model, overrides = system
    sample = toy.build_batch(task)
    actual, expected = (
        toy.build_generator(task, [model], settings, beam=BEAM).generate([model], sample)
        for settings in (overrides | {"beam_margin": 1000}, overrides)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("margin", [0, -1, math.nan, "3"])
def test_invalid_margin_is_rejected(margin):
    with pytest.raises(InputError, match=r"--beam-margin is .*above 0"):
        DecodingConfig(beam_margin=margin)
