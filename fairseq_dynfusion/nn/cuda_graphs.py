"""CUDA graph capture and replay, which avoids the kernel launch overhead of recurrent models."""

import contextlib
import functools
import gc
import logging
import os
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from .loss import attach_gradients
from .tensor_tree import flatten_tree, tree_map

logger = logging.getLogger(__name__)

MAX_GRAPHS = 512  # further input shapes run eagerly
VERIFIED_REPLAY_COUNT = 2  # per graph; the second replay verifies that the graph reads new inputs
REPLAY_TOLERANCE = 0.02  # relative to an output's norm; GPU summation order is nondeterministic


def can_use_cuda_graphs(tensor: Tensor) -> bool:
    """Return whether ``tensor`` is on a CUDA device and DYNFUSION_CUDA_GRAPHS is not 0."""
    return tensor.is_cuda and os.environ.get("DYNFUSION_CUDA_GRAPHS") != "0"


def round_up_to_bucket(size: int, step: int) -> int:
    """Round ``size`` up to a multiple of ``step``; large sizes share buckets up to 25% larger."""
    step = max(step, 1 << max(size.bit_length() - 3, 0))
    return -(-size // step) * step


@dataclass
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any
    remaining_checks: int = VERIFIED_REPLAY_COUNT

    def replay(self, input_tensors: list[Tensor]) -> Any:
        torch._foreach_copy_(self.inputs, input_tensors)
        self.graph.replay()
        return self.outputs


class CudaGraphRunner:
    """Replays ``function`` from a CUDA graph, captured once per combination of input shapes.

    ``function`` must not synchronize with the GPU or branch on tensor values. The next call
    overwrites the outputs, so an instance is not thread-safe. If a capture fails or a verified
    replay differs from eager execution, a warning is logged and all later calls run eagerly.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.graphs: dict[Hashable, _CapturedGraph] = {}
        self.has_failed = False
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = _get_capture_stream(torch.cuda.current_device())

    def __call__(self, *inputs: Any) -> Any:
        input_tensors = flatten_tree(inputs)
        key = tuple((tensor.shape, tensor.dtype) for tensor in input_tensors)
        capture = self.graphs.get(key)
        if capture is not None and not capture.remaining_checks:
            return capture.replay(input_tensors)
        if self.has_failed or (capture is None and len(self.graphs) >= MAX_GRAPHS):
            return self.function(*inputs)
        # Clone the inputs, which may be graph outputs that the replay overwrites.
        return self._run_and_verify(key, tree_map(torch.clone, inputs))

    def _run_and_verify(self, key: Hashable, inputs: Any) -> Any:
        """Return the eager result and compare a replay with it. Eager errors propagate."""
        initial_rng_state = torch.cuda.get_rng_state()  # both runs must use the same dropout masks
        try:
            expected = self.function(*inputs)
        except torch.cuda.OutOfMemoryError:
            if not self.graphs:
                raise
            expected = None
        if expected is None:  # outside the except block, the failed call's tensors are freed
            self._disable_graphs("the captured graphs use too much memory")
            torch.cuda.set_rng_state(initial_rng_state)
            return self.function(*inputs)
        final_rng_state = torch.cuda.get_rng_state()
        try:
            if key not in self.graphs:
                self.graphs[key] = self._capture(tree_map(torch.clone, inputs))
            torch.cuda.set_rng_state(initial_rng_state)
            self.graphs[key].remaining_checks -= 1
            if not _are_outputs_close(self.graphs[key].replay(flatten_tree(inputs)), expected):
                raise RuntimeError("a replay differed from eager execution")
        except RuntimeError as error:
            self._disable_graphs(str(error).partition("\n")[0])
        torch.cuda.set_rng_state(final_rng_state)
        return expected

    def _disable_graphs(self, reason: str) -> None:
        logger.warning("CUDA graphs are disabled; eager execution is slower: %s", reason)
        self.has_failed, self.graphs = True, {}
        try:  # a failed capture can leave the CUDA random generator unusable
            torch.rand(1, device="cuda")
        except RuntimeError as error:
            raise InputError(
                f"CUDA graph capture failed and torch cannot recover ({error}). Rerun the command "
                "with DYNFUSION_CUDA_GRAPHS=0."
            ) from None

    def _capture(self, inputs: Any) -> _CapturedGraph:
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), _disable_garbage_collection():
            if not self.graphs:  # warm-up: libraries initialize on their first use of a stream
                self.function(*inputs)
            torch.cuda.empty_cache()  # a capture cannot reuse memory cached by the eager run
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                with _forbid_synchronization():
                    outputs = self.function(*inputs)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        return _CapturedGraph(graph, flatten_tree(inputs), outputs)


def _are_outputs_close(actual: Any, expected: Any) -> bool:
    """Compare two tensor trees: integers exactly, floats by relative norm and finiteness."""
    checks = []
    for replayed, eager in zip(flatten_tree(actual), flatten_tree(expected)):
        if not eager.is_floating_point():
            checks.append((replayed == eager).all())
            continue
        checks.append(replayed.isfinite().all() == eager.isfinite().all())
        is_finite = replayed.isfinite() & eager.isfinite()
        replayed, eager = (tensor.float().where(is_finite, 0) for tensor in (replayed, eager))
        checks.append((replayed - eager).norm() <= REPLAY_TOLERANCE * eager.norm())
    return bool(torch.stack(checks).all())


@contextlib.contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Raise on a host-device synchronization before it reaches the GPU and breaks the capture."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that its detection is incomplete
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


@contextlib.contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector, because freeing an old graph would abort the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _get_capture_stream(device: int) -> torch.cuda.Stream:
    """Return the one capture stream of ``device``; cuBLAS retains a workspace for every stream."""
    return torch.cuda.Stream(device)


class CudaGraphLoss:
    """Computes the loss and all gradients of ``model`` in one CUDA graph and one autograd node.

    ``scale`` is the optimizer's loss scale, passed to ``compute_losses`` as a keyword argument. If
    ``model`` is in evaluation mode, the graph computes no gradients.
    """

    def __init__(
        self, model: nn.Module, compute_losses: Callable[..., tuple[Tensor, Tensor]]
    ) -> None:
        self.model, self.compute_losses = model, compute_losses
        self.parameters = [p for p in model.parameters() if p.requires_grad and model.training]
        self.parameter_sizes = [parameter.numel() for parameter in self.parameters]
        # Output buffer shared by all graphs.
        self.flat_grads = next(model.parameters()).new_empty(sum(self.parameter_sizes))
        self.graphed = CudaGraphRunner(self._compute_loss_and_gradients)

    def __call__(self, scale: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        loss, statistics, flat_grads = tree_map(torch.clone, self.graphed(scale, *inputs))
        if self.parameters:
            loss = attach_gradients(loss, self.parameters, self._unflatten(flat_grads), scale)
        return loss, statistics

    def _unflatten(self, flat_grads: Tensor) -> list[Tensor]:
        return list(map(Tensor.view_as, flat_grads.split(self.parameter_sizes), self.parameters))

    def _compute_loss_and_gradients(
        self, scale: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        with self._alias_parameters() as aliases:
            loss, statistics = self.compute_losses(*inputs, scale=scale)
        flat_grads = self.flat_grads
        if not torch.cuda.is_current_stream_capturing():  # the eager result must survive the replay
            flat_grads = torch.empty_like(flat_grads)
        if aliases:
            grads = torch.autograd.grad(loss, aliases, scale.to(loss.dtype))
            torch._foreach_copy_(self._unflatten(flat_grads), grads)
        return loss.detach(), statistics, flat_grads

    @contextlib.contextmanager
    def _alias_parameters(self) -> Iterator[list[Tensor]]:
        """Swap in detached aliases: autograd binds the real parameters to the default stream."""
        aliases = {id(p): p.detach().requires_grad_() for p in self.parameters}
        slots: list[tuple[Any, str, Tensor]] = [
            (module._parameters, name, parameter)
            for module in self.model.modules()
            for name, parameter in module._parameters.items()
            if parameter is not None and id(parameter) in aliases
        ]
        for module_parameters, name, parameter in slots:
            module_parameters[name] = aliases[id(parameter)]
        try:
            yield list(aliases.values())
        finally:
            for module_parameters, name, parameter in slots:
                module_parameters[name] = parameter
