"""The loss and search in CUDA graphs, compared with float64 on CPU and with fairseq's search."""

import copy

import pytest
import torch
import toy
from fairseq import utils
from fairseq.sequence_generator import SequenceGenerator

from fairseq_dynfusion.fusion import FUSIONS
from fairseq_dynfusion.nn.cuda_graphs import CudaGraphRunner

ARCH = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --dropout 0"
FUSION_FLAGS = [f"--fusion {name}" for name in ["none", *FUSIONS]]
ARCHITECTURE_FLAGS = [
    "--attention additive --encoder-layers 2 --decoder-layers 2",
    "--attention none --reverse-source --encoder-hidden-size 10 --decoder-hidden-size 20",
    "--share-decoder-input-output-embed --decoder-hidden-size 24",
]
TRANSFORMER = (
    "--arch fusion_transformer --encoder-layers 1 --decoder-layers 2 --encoder-ffn-embed-dim 24 "
    "--encoder-attention-heads 2 --decoder-attention-heads 2 --activation-fn gelu"
)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    torch.backends.cudnn.allow_tf32 = False
    data = toy.write_dictionaries(tmp_path_factory.mktemp("cuda"))
    lm = toy.save_lm(data / "lm", toy.WORDS[::-1])
    model, _, cfg = toy.build_model(data, f"{ARCH} --fusion none")
    baseline = toy.save_checkpoint(model, cfg, data / "baseline.pt")

    def build(flags):
        init_flags = f"--init-from {baseline}" * ("deep" in flags)
        model, task, cfg = toy.build_model(data, f"{ARCH} --fusion-lm {lm} {flags} {init_flags}")
        toy.vary_hypothesis_lengths(model, task)
        return model.cuda(), task, cfg

    return build


def compute_loss_and_gradients(model, sample):
    if next(model.parameters()).is_cuda:
        sample = utils.move_to_cuda(sample)
    loss, _ = model(**sample["net_input"], target=sample["target"], label_smoothing=0.1)
    grads = torch.autograd.grad(2 * loss, [p for p in model.parameters() if p.requires_grad])
    return [value.double().cpu() for value in (loss, *grads)]


def assert_relative_close(actual, expected, tolerance):
    for value, expected_value in zip(actual, expected):
        assert (value - expected_value).norm() <= tolerance * expected_value.norm()


@pytest.mark.parametrize(
    "flags",
    [
        *FUSION_FLAGS,
        *ARCHITECTURE_FLAGS,
        "--precision bf16",
        TRANSFORMER,
        f"{TRANSFORMER} --precision bf16",
    ],
)
def test_replay_handles_new_batches_shapes_and_weights(build, flags):
    model, task, _ = build(flags)
    model.train()
    for seed, (size, max_length) in enumerate(
        [(30, 9), (29, 9), (9, 3), (30, 9), (70, 21), (9, 3)]
    ):
        sample = toy.build_batch(task, [(1 + i % 5, 1 + i % max_length) for i in range(size)], seed)
        expected = compute_loss_and_gradients(copy.deepcopy(model).cpu().double(), sample)
        assert_relative_close(
            compute_loss_and_gradients(model, sample), expected, 0.1 if "bf16" in flags else 1e-3
        )
        for parameter in model.parameters():
            parameter.data.mul_(0.97)
    assert len(model._graphs[True][1].graphed.graphs) == 3


def test_dropout_is_seeded_and_gradient_uses_same_mask(build):
    model, task, _ = build("--fusion dynamic --dropout 0.3")
    sample = toy.build_batch(task, [(1 + i % 5, 1 + i % 9) for i in range(30)])

    def compute_with_seed(seed):
        torch.manual_seed(seed)
        return compute_loss_and_gradients(model.train(), sample)

    first, other_seed, repeated = compute_with_seed(1), compute_with_seed(2), compute_with_seed(1)
    assert_relative_close(repeated, first, 1e-5)
    assert abs(other_seed[0] - first[0]) > 0.1

    trainable = [p for p in model.parameters() if p.requires_grad]
    norm, perturbed_losses = sum(grad.square().sum() for grad in first[1:]).sqrt(), []
    for step in (0.005, -0.01):
        for parameter, grad in zip(trainable, first[1:]):
            parameter.data.add_((grad / norm).to(parameter), alpha=step)
        perturbed_losses.append(2 * compute_with_seed(1)[0])
    assert float(perturbed_losses[0] - perturbed_losses[1]) / 0.01 == pytest.approx(
        float(norm), rel=0.02
    )


def get_search_graph(generator):
    pipeline = generator.pipeline
    (graph,) = pipeline.ensemble.search_cache.get_entry(pipeline.models)[1].values()
    return graph


@pytest.mark.parametrize("flags", FUSION_FLAGS + ARCHITECTURE_FLAGS)
def test_graphed_search_matches_fairseq_search(build, flags):
    model, task, cfg = build(flags)
    weights = {"ilm_weight": 0.1, "shallow_weight": 0.2} if "gated" in flags else {}
    model.prepare_for_inference_(cfg)
    generator = toy.build_generator(task, [model], weights, beam=4, max_len_b=20, min_len=2)
    for seed, size in enumerate((9, 150, 1, 9)):
        sample = utils.move_to_cuda(
            toy.build_batch(task, [(1 + i % 7, 1) for i in range(size)], seed)
        )
        actual = generator.generate([model], sample)
        with torch.no_grad():
            expected = SequenceGenerator._generate(generator, sample)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_device=False)
    assert get_search_graph(generator).graphs


def test_validation_reuses_graphs_after_weight_updates(build):
    model, task, _ = build("--fusion dynamic")
    generator, sample = toy.build_generator(task, [model], beam=3), toy.build_batch(task)
    on_gpu, graph_runners = utils.move_to_cuda(sample), []
    for _ in range(4):  # two verified and two unverified replays
        cpu_model = copy.deepcopy(model).cpu()
        with torch.no_grad():
            actual = model(**on_gpu["net_input"], target=on_gpu["target"])[0]
            expected = cpu_model(**sample["net_input"], target=sample["target"])[0]
        assert float(actual) == pytest.approx(float(expected), rel=1e-4)
        actual = generator.generate([model], on_gpu)
        expected = toy.build_generator(task, [cpu_model], beam=3).generate([cpu_model], sample)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_device=False)
        graph_runners.append((model._graphs[False][1].graphed, get_search_graph(generator)))
        for parameter in model.parameters():
            parameter.data.mul_(0.9)
    assert all(graphed.graphs for graphed in graph_runners[0]) and len(set(graph_runners)) == 1


def test_changing_decoding_weights_reuses_graph(build):
    model, task, cfg = build("--fusion gated")
    model.prepare_for_inference_(cfg)
    sample = utils.move_to_cuda(toy.build_batch(task))
    graph_runners = set()
    for weight in (0.1, 0.7, 0.3):
        weights = {"shallow_weight": weight, "ilm_weight": weight / 2}
        generator = toy.build_generator(task, [model], weights, beam=3)
        actual = generator.generate([model], sample)
        with torch.no_grad():
            expected = SequenceGenerator._generate(generator, sample)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_device=False)
        graph_runners.add(get_search_graph(generator))
    assert len(graph_runners) == 1 and graph_runners.pop().graphs


def test_uncapturable_function_runs_eagerly(caplog):
    graphed = CudaGraphRunner(lambda x: x * x.sum().item())
    assert [graphed(torch.full((2,), size).cuda()).tolist() for size in (1.0, 2.0)] == [
        [2, 2],
        [8, 8],
    ]
    assert caplog.text.count("CUDA graphs are disabled") == 1


def test_out_of_memory_disables_graphs(caplog):
    def double(x):
        if len(x) > 1 and graphed.graphs:
            raise torch.cuda.OutOfMemoryError
        return 2 * x

    graphed = CudaGraphRunner(double)
    assert [graphed(torch.ones(size).cuda()).tolist() for size in (1, 2)] == [[2], [2, 2]]
    assert "too much memory" in caplog.text


def test_mismatching_replay_is_never_used(caplog):
    factor = [1]
    graphed = CudaGraphRunner(lambda x: x * factor[0])  # a graph freezes the captured factor
    for factor[0] in (2, 3, 4):
        assert graphed(torch.ones(1).cuda()).item() == factor[0]
    assert "a replay differed" in caplog.text
