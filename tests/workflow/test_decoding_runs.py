"""The ways fairseq decodes, with trained toy models."""

import pytest
import torch
import toy
from commands import build_override_arguments, run_command
from fairseq import checkpoint_utils
from fairseq.models import BaseFairseqModel


@pytest.fixture(scope="module")
def generate(toy_data, toy_model):
    def generate(fusion, *flags):
        path = ":".join(str(toy_model(name)) for name in fusion.split())
        return run_command("fairseq-generate", toy_data / "translation", ["--path", path], *flags)

    return generate


@pytest.fixture(scope="module")
def text(toy_data):
    return [
        (toy_data / "text" / f"test.{side}").read_text().splitlines() for side in ("src", "tgt")
    ]


def assert_same(output, expected):
    assert output.hypotheses == expected.hypotheses
    assert output.scores == pytest.approx(expected.scores, abs=1e-4)


@pytest.mark.parametrize("fusion", ["none", "dynamic", "none dynamic"])
def test_output_is_batch_invariant_and_matches_score_reference(generate, text, fusion):
    batched = generate(fusion)
    assert batched.hypotheses == text[1]
    assert_same(generate(fusion, "--batch-size 1 --left-pad-source --remove-bpe"), batched)
    assert_same(generate(fusion, "--score-reference"), batched)


def test_nbest_sampling_and_prefix(generate, text):
    nbest = generate("dynamic", "--nbest 3")
    assert nbest.hypotheses[::3] == text[1]
    assert all(a > b > c for a, b, c in zip(*(nbest.scores[i::3] for i in range(3))))
    greedy = generate("dynamic", "--beam 1")
    assert_same(generate("dynamic", "--beam 1 --sampling --sampling-topk 1"), greedy)
    sampled = generate("dynamic", "--beam 1 --sampling --temperature 9 --max-len-b 9")
    assert sampled.hypotheses != greedy.hypotheses
    assert_same(generate("dynamic", "--prefix-size 1"), generate("dynamic"))


def test_alignments_do_not_shift_in_padded_batches(generate, text):
    batched = generate("dynamic", "--print-alignment").get_fields("A")
    assert batched == generate("dynamic", "--print-alignment --batch-size 1").get_fields("A")
    assert [len(links.split()) for (links,) in batched] == [len(line.split()) for line in text[1]]


def test_shallow_fusion_matches_across_interfaces(generate, toy_data, toy_lm, toy_model, text):
    settings = {"shallow_lm": str(toy_lm), "shallow_weight": 0.3, "ilm_weight": 0.2}
    expected = generate("none", build_override_arguments(**settings))
    assert f"shallow_lm={toy_lm} shallow_weight=0.3 ilm_weight=0.2" in expected.log
    assert expected.scores != pytest.approx(generate("none").scores, abs=0.05)

    data, stdin = toy_data / "translation", "\n".join(text[0]) + "\n"
    (data / "dict.txt").write_bytes((data / "dict.tgt.txt").read_bytes())  # fairseq insists on one
    flags = ["--lm-path", toy_lm, "--lm-weight", 0.3, *build_override_arguments(ilm_weight=0.2)]
    for given in (build_override_arguments(**settings), flags):
        assert_same(generate("none", given, "--score-reference"), expected)
        interactive = ("fairseq-interactive", data, "--path", toy_model("none"), given)
        assert_same(run_command(*interactive, stdin=stdin), expected)
    assert_same(generate("none", flags), expected)

    hub = BaseFairseqModel.from_pretrained(
        str(toy_model("none").parent), "checkpoint_last.pt", str(data), **settings
    )
    best = [actual[0] for actual in hub.generate([hub.encode(line) for line in text[0]], beam=5)]
    assert [hub.decode(hypothesis["tokens"]) for hypothesis in best] == expected.hypotheses
    assert [float(h["score"]) for h in best] == pytest.approx(expected.scores, abs=1e-4)
    hub = BaseFairseqModel.from_pretrained(
        str(toy_model("none").parent), "checkpoint_last.pt", str(data)
    )
    per_call = hub.generate([hub.encode(line) for line in text[0]], beam=5, **settings)
    assert [float(h[0]["score"]) for h in per_call] == pytest.approx(expected.scores, abs=1e-4)


def test_shallow_fusion_adds_weighted_lm_log_probs(toy_data, toy_lm, toy_model):
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(toy_model("none"))])
    (lm,), _, lm_task = checkpoint_utils.load_model_ensemble_and_task([str(toy_lm)])
    sample = toy.build_batch(task)
    order = torch.tensor([lm_task.dictionary.index(s) for s in task.target_dictionary.symbols])
    assert not torch.equal(order, torch.arange(len(order)))
    lm_log_probs = toy.compute_log_probs(
        lm.eval(), {"net_input": {"src_tokens": order[sample["net_input"]["prev_output_tokens"]]}}
    )
    plain = toy.compute_log_probs(model.eval(), sample)
    model = toy.build_search_model(model, task, shallow_lm=str(toy_lm), shallow_weight=0.3)
    words = slice(2, None)
    expected = (plain + 0.3 * lm_log_probs[..., order])[..., words]
    torch.testing.assert_close(toy.compute_log_probs(model, sample)[..., words], expected)


def test_zero_weight_equals_baseline(generate, toy_lm):
    zero = generate(
        "none", build_override_arguments(shallow_lm=toy_lm, shallow_weight=0), "--nbest 5"
    )
    assert zero.get_fields("H") == generate("none", "--nbest 5").get_fields("H")


def test_fusion_lm_override_replaces_fused_lm(generate, toy_lm, tmp_path):
    expected, noise = generate("dynamic"), toy.save_lm(tmp_path / "noise")
    assert str(toy_lm) in expected.log
    swapped = generate("dynamic", build_override_arguments(fusion_lm=noise))
    assert f"fusion_lm={noise}" in swapped.log
    assert swapped.get_fields("H") != expected.get_fields("H")
    (tmp_path / "copy.pt").write_bytes(toy_lm.read_bytes())
    assert_same(
        generate("dynamic", build_override_arguments(fusion_lm=tmp_path / "copy.pt")), expected
    )


def test_bf16_by_override_gives_the_same_translations(generate):
    actual, expected = (
        generate("dynamic", build_override_arguments(precision="bf16")),
        generate("dynamic"),
    )
    assert actual.hypotheses == expected.hypotheses
    assert actual.scores == pytest.approx(expected.scores, abs=0.02)


def test_fp16_is_finite_for_near_zero_lm_probabilities(tmp_path):
    data, lm = toy.write_dictionaries(tmp_path), toy.save_lm(tmp_path / "lm")
    for fusion in ("dynamic", "gated", "cold"):
        flags = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --fusion {fusion} --fusion-lm {lm}"
        model, task, _ = toy.build_model(data, flags)
        model.decoder.lm.network.output.bias.data[5:9] = -30
        sample = toy.build_batch(task)
        expected = toy.compute_log_probs(model, sample)
        torch.testing.assert_close(
            toy.compute_log_probs(model.half(), sample), expected, atol=0.1, rtol=0
        )
