"""Kernel launch and synchronization counts compared with fairseq's, on the mock CUDA device."""

import os

import pytest
import toy
from fairseq import utils
from fairseq.sequence_generator import SequenceGenerator
from mock_cuda import count_operations

pytestmark = pytest.mark.skipif("MOCK_CUDA" not in os.environ, reason="needs the mock CUDA device")

FAIRSEQ_FLAGS = "--arch lstm --encoder-bidirectional --decoder-out-embed-dim 16"
PLUGIN_FLAGS = (
    "--arch dynamic_fusion_lstm --fusion gated --criterion fusion_cross_entropy --fusion-lm"
)


@pytest.fixture(scope="module")
def systems(tmp_path_factory):
    data = toy.write_dictionaries(tmp_path_factory.mktemp("launches"))
    flags = FAIRSEQ_FLAGS, f"{PLUGIN_FLAGS} {toy.save_lm(data / 'lm')}"
    return [
        toy.build_model(data, f"{model_flags} {toy.TINY_FLAGS} --dropout 0.3", init_std=0.1)
        for model_flags in flags
    ]


def count_after_warmup(action):
    """Return the counts of the fourth call of `action`, after graph capture and verification."""
    for _ in range(4):
        with count_operations() as counts:
            action()
    return counts


def count_update_operations(model, task, cfg):
    criterion, model = task.build_criterion(cfg.criterion), model.cuda().train()
    sample = utils.move_to_cuda(toy.build_batch(task, [(29, 29)] * 4))
    return count_after_warmup(lambda: criterion(model, sample)[0].backward())


def count_search_operations(model, task, _):
    sample, model = utils.move_to_cuda(toy.build_batch(task, [(9, 1)] * 4)), model.cuda().eval()
    generator = toy.build_generator(task, [model], beam=5, min_len=23, max_len_b=23)
    assert (type(generator) is SequenceGenerator) == (type(model).__name__ == "LSTMModel")
    return count_after_warmup(lambda: generator.generate([model], sample))


def test_update_needs_tenth_of_fairseq_launches(systems, monkeypatch):
    fairseq_counts, plugin_counts = (count_update_operations(*system) for system in systems)
    monkeypatch.setenv("DYNFUSION_CUDA_GRAPHS", "0")
    eager_counts = count_update_operations(*systems[1])
    print(
        "update: fairseq", fairseq_counts, "plugin", plugin_counts, "without graphs", eager_counts
    )
    assert plugin_counts.launches < fairseq_counts.launches / 10 and (
        plugin_counts.synchronizations,
        plugin_counts.captures,
    ) == (0, 0)
    assert eager_counts.launches < 0.7 * fairseq_counts.launches


def test_search_needs_fraction_of_fairseq_launches_and_synchronizations(systems):
    fairseq_counts, plugin_counts = (count_search_operations(*system) for system in systems)
    print("search: fairseq", fairseq_counts, "plugin", plugin_counts)
    assert (
        plugin_counts.launches < fairseq_counts.launches / 5
        and plugin_counts.synchronizations < fairseq_counts.synchronizations / 10
    )
    assert plugin_counts.captures == 0
