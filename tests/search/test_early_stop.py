"""Early stopping, once no active hypothesis can win."""

import pytest
import torch
import toy
from commands import build_override_arguments, get_error_message, run_command


def test_early_stop_is_exact_at_lenpen_zero_with_fewer_rows(tmp_path, monkeypatch):
    flags = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --fusion none"
    model, task, _ = toy.build_model(toy.write_dictionaries(tmp_path), flags)
    toy.vary_hypothesis_lengths(model, task)
    sample, rows = toy.build_batch(task, [(1 + i % 7, 1) for i in range(30)]), []
    step = model.decoder.translator.step
    monkeypatch.setattr(
        model.decoder.translator, "step", lambda *a: rows.append(len(a[0])) or step(*a)
    )
    generator = toy.build_generator(task, [model], beam=5, lenpen=0.0, max_len_b=30)
    expected, row_count = generator.generate([model], sample), sum(rows)
    generator = toy.build_generator(
        task, [model], {"early_stop": True}, beam=5, lenpen=0.0, max_len_b=30
    )
    actual = generator.generate([model], sample)
    torch.testing.assert_close([beam[0] for beam in actual], [beam[0] for beam in expected])
    assert sum(rows) - row_count < 0.9 * row_count


def test_early_stop_preserves_trained_model_output(toy_data, toy_model):
    decode = "fairseq-generate", toy_data / "translation", "--path", toy_model("gated")
    assert (
        run_command(*decode, build_override_arguments(early_stop=True)).hypotheses
        == run_command(*decode).hypotheses
    )


@pytest.mark.parametrize(
    ("flags", "cause"), [("--nbest 2", "only the best"), ("--sampling --beam 1", "plain beam")]
)
def test_incompatible_flags_are_rejected(toy_data, toy_model, flags, cause):
    decode = "fairseq-generate", toy_data / "translation", "--path", toy_model("gated"), flags
    assert cause in get_error_message(*decode, build_override_arguments(early_stop=True))
