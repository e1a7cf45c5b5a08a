"""The fast search against fairseq's own."""

import pytest
import torch
import toy
from fairseq.ngram_repeat_block import NGramRepeatBlock
from fairseq.sequence_generator import SequenceGenerator
from hypothesis import given, settings
from hypothesis import strategies as st

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.fusion import FUSIONS
from fairseq_dynfusion.integration.generator import PipelineGenerator
from fairseq_dynfusion.search import beam_search
from fairseq_dynfusion.search.beam import find_best_candidates

ARCH = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS}"
LENGTHS = [(1 + i % 7, 1) for i in range(9)]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    data = toy.write_dictionaries(tmp_path_factory.mktemp("search"))
    lm = toy.save_lm(data / "lm")
    model, _, cfg = toy.build_model(data, f"{ARCH} --fusion none")
    baseline = toy.save_checkpoint(model, cfg, data / "baseline.pt")

    def build(fusion, seed=1):
        flags = f"{ARCH} --fusion {fusion} --fusion-lm {lm} --init-from {baseline}"
        model, task, _ = toy.build_model(data, flags, seed)
        toy.vary_hypothesis_lengths(model, task)
        return model, task

    return build


def assert_same_search(task, models, sample, **options):
    generator = toy.build_generator(task, models, **options)
    assert type(generator) is PipelineGenerator
    actual = generator.generate(models, sample)
    with torch.no_grad():
        expected = SequenceGenerator._generate(generator, sample)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fusion", ["none", *FUSIONS])
def test_each_fusion_method_matches_fairseq(build, fusion):
    model, task = build(fusion)
    assert_same_search(task, [model], toy.build_batch(task, LENGTHS), beam=4)


@pytest.mark.parametrize(
    "options",
    [
        {"beam": 1},
        {"beam": 7},
        {"beam": 12},  # more than half of the vocabulary
        {"lenpen": 0.0},
        {"lenpen": 2.5},
        {"unnormalized": True},
        {"min_len": 5},
        {"min_len": 4, "max_len_b": 4},
        {"max_len_a": 1.5, "max_len_b": 1},
        {"max_len_b": 60},
        {"unkpen": -3.0},
        {"unkpen": 5.0},
        {"temperature": 0.5},
    ],
    ids=str,
)
def test_generation_options_match_fairseq(build, options):
    model, task = build("gated")
    assert_same_search(task, [model], toy.build_batch(task, LENGTHS), **options)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("overrides", [{}, {"beam_margin": 1000}], ids=["dense", "ragged"])
def test_ngram_blocking_matches_fairseq(build, size, overrides):
    model, task = build("none")
    sample, options = toy.build_batch(task, LENGTHS), {"min_len": 12, "max_len_b": 14}
    generator = toy.build_generator(task, [model], overrides, no_repeat_ngram_size=size, **options)
    actual = generator.generate([model], sample)
    with torch.no_grad():  # as for sampling, which runs on fairseq's search
        torch.testing.assert_close(SequenceGenerator._generate(generator, sample), actual)
        blocker = NGramRepeatBlock(size, use_extension=False)  # it needs tokens without padding
        generator.repeat_ngram_blocker = lambda x, *rest: blocker(x[:, : rest[-1] + 1], *rest)
        torch.testing.assert_close(actual, SequenceGenerator._generate(generator, sample))
    unblocked = toy.build_generator(task, [model], **options).generate([model], sample)
    assert [x[0]["tokens"].tolist() for x in actual] != [x[0]["tokens"].tolist() for x in unblocked]


def test_unigram_blocking_works_with_a_shortlist(build, tmp_path):
    model, task = build("none")
    (tmp_path / "shortlist").write_text("\t" + " ".join(toy.WORDS[4:]))
    overrides = {"shortlist": tmp_path / "shortlist", "no_repeat_ngram_size": 1}
    generator = toy.build_generator(task, [model], overrides, beam=2, min_len=7)
    for best, _ in generator.generate([model], toy.build_batch(task)):
        assert len(best["tokens"].unique()) == len(best["tokens"]) > 7


def test_deferred_sentences_get_the_same_hypotheses(build, monkeypatch):
    model, task = build("none")
    pipeline = toy.build_generator(task, [model], {"max_length": 30}, beam=2).pipeline
    sources = [[4 + i % 12, 4 + i // 12] for i in range(48)]
    expected, results = pipeline.generate_nbest(sources), []
    pipeline.ensemble.batch_size = 16
    monkeypatch.setattr(beam_search, "MAX_DEFERRED_SHARE", 0.9)
    run = beam_search.BeamSearch.run
    monkeypatch.setattr(
        beam_search.BeamSearch, "run", lambda *args: results.append(run(*args)) or results[-1]
    )
    for actual_row, expected_row in zip(pipeline.generate_nbest(sources), expected):
        assert [x.ids for x in actual_row] == [x.ids for x in expected_row]
    assert any([] in result for result in results)


def test_ensemble_with_decoding_weights(build):
    (first, task), (second, _) = build("dynamic"), build("gated", seed=2)
    sample, weights = (
        toy.build_batch(task, LENGTHS, left_pad=False),
        {"shallow_weight": 0.4, "ilm_weight": 0.2},
    )
    assert_same_search(task, [first, second], sample, overrides=weights)


def test_large_vocabulary_and_packed_weights(tmp_path):
    data = toy.write_dictionaries(tmp_path, [f"w{i}" for i in range(5000)])
    model, task, cfg = toy.build_model(data, f"{ARCH} --fusion none")
    model.prepare_for_inference_(cfg)
    assert_same_search(task, [model], toy.build_batch(task, LENGTHS))


def test_generator_uses_updated_weights_during_training(build):
    model, task = build("dynamic")
    sample, generator = toy.build_batch(task, LENGTHS), toy.build_generator(task, [model])
    generator.generate([model], sample)
    model.load_state_dict(build("dynamic", seed=3)[0].state_dict())
    fresh = toy.build_generator(task, [model])
    torch.testing.assert_close(generator.generate([model], sample), fresh.generate([model], sample))


def test_diverged_model_error_names_the_cause(build):
    model, task = build("none")
    model.decoder.translator.output_weight.data.fill_(float("nan"))
    with pytest.raises(InputError, match="diverged"):
        toy.build_generator(task, [model]).generate([model], toy.build_batch(task))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 3), st.integers(1, 4), st.integers(11, 1500), st.integers(1, 10))
def test_best_candidates_match_full_sort(batch_size, beam_size, vocabulary_size, k):
    torch.manual_seed(vocabulary_size)
    log_probs, scores = (
        torch.randn(batch_size * beam_size, vocabulary_size).double(),
        torch.randn(batch_size, beam_size),
    )
    totals, indices = (
        (log_probs.view(batch_size, beam_size, -1) + scores[:, :, None]).flatten(1).topk(k)
    )
    expected = totals, indices // vocabulary_size, indices % vocabulary_size
    torch.testing.assert_close(find_best_candidates(log_probs, scores, k), expected)
