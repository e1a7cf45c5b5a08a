"""A mock CUDA device backed by CPU tensors, which runs the CUDA code paths without a GPU.

    pytest -p mock_cuda tests/cuda

Its tensors report device cuda:0 and carry CUDA's dispatch keys, so CUDA autocast applies. It raises
on operands from two devices and on synchronization during a capture. A graph is a list of
operations that is replayed on the same memory. It counts kernel launches and synchronizations, and
does not model timing, cuDNN, fused attention, streams or NCCL. It uses private torch APIs and
cannot be uninstalled.
"""

import contextlib
import dataclasses
import os
import subprocess
import types
from pathlib import Path

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
DEVICE_GUARD_SOURCE = """
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
using Guard = c10::impl::FakeGuardImpl<c10::kCUDA>;
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
// A CUDA build would ask the driver for streams. The base class is what a CPU build has.
struct Hooks : at::CUDAHooksInterface {
  long versionRuntimeCuDNN() const override { return 0; }
};
auto hooks = new ((void*)&at::detail::getCUDAHooks()) Hooks;
"""

ALLOCATION_OPS = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "detach_")
DYNAMIC_SHAPE_OPS = (
    "nonzero",
    "masked_select",
    "_unique",
    "unique",
    "repeat_interleave",
    "bincount",
)
HOST_READ_OPS = ("_local_scalar_dense", "equal", "is_nonzero")
MIXED_DEVICE_OPS = ("_to_copy", "copy_", "index", "_index_put", "_pack_padded", "new_", "_has_")


@dataclasses.dataclass
class OperationCounts:
    launches: int = 0  # kernel launches and graph replays
    synchronizations: int = 0
    captures: int = 0


class _DeviceState:
    counts = OperationCounts()
    captured_operations = None  # the operations of the graph being captured, or None
    backward_depth = 0


@contextlib.contextmanager
def count_operations():
    _DeviceState.counts = OperationCounts()
    yield _DeviceState.counts
    _DeviceState.counts = OperationCounts()


class MockCudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, classes, args=(), kwargs=None):
        return _execute(op, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("NumPy cannot read a tensor on the GPU")

    def __repr__(self):
        return f"{_to_cpu_argument(self)!r} on the mock CUDA device"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __deepcopy__(self, memo):
        memo[id(self)] = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            memo[id(self)] = torch.nn.Parameter(memo[id(self)], self.requires_grad)
        return memo[id(self)]


def _to_cpu_argument(value):
    """Convert an argument for a CPU kernel. A tensor keeps its storage."""
    if isinstance(value, MockCudaTensor):
        with no_dispatch():
            layout = value.storage_offset(), value.shape, value.stride()
            return torch.empty(0, dtype=value.dtype).set_(value.untyped_storage(), *layout)
    return CPU if isinstance(value, torch.device) else value


def _wrap_tensors(results):
    def wrap_tensor(tensor):
        return torch.Tensor._make_subclass(
            MockCudaTensor, tensor, False, dispatch_device=True, device_for_backend_keys=GPU
        )

    with no_dispatch():
        return tree_map_only(torch.Tensor, wrap_tensor, results)


def _execute(op, args, kwargs):
    if op is torch.ops.prim.device.default:
        return CPU if _DeviceState.backward_depth else GPU  # autograd would request CUDA streams
    operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    reads_gpu = any(isinstance(x, MockCudaTensor) for x in operands)
    if _DeviceState.backward_depth:
        writes_gpu = reads_gpu or not operands
    else:
        writes_gpu = kwargs["device"].type == "cuda" if kwargs.get("device") else reads_gpu
    if not (reads_gpu or writes_gpu):
        return op(*args, **kwargs)

    name = op.overloadpacket.__name__
    has_host_operand = any(x.dim() and not isinstance(x, MockCudaTensor) for x in operands)
    if has_host_operand and not name.startswith(MIXED_DEVICE_OPS):
        raise RuntimeError(f"{op} has operands on two devices")
    if _is_synchronizing(
        name, args, has_host_operand or reads_gpu != writes_gpu and bool(operands)
    ):
        if _DeviceState.captured_operations is not None:
            raise RuntimeError(f"{name} synchronizes with the GPU during graph capture")
        _DeviceState.counts.synchronizations += 1

    cpu_args, cpu_kwargs = tree_map(_to_cpu_argument, (args, kwargs))
    cpu_kwargs.pop("pin_memory", None)
    is_kernel = not (op.is_view or torch.Tag.inplace_view in op.tags)
    is_kernel &= not name.startswith(ALLOCATION_OPS + HOST_READ_OPS)
    results = _launch(CUDA_KERNELS.get(op, op), cpu_args, cpu_kwargs, is_kernel)
    if op._schema.is_mutable and any(result.alias_info for result in op._schema.returns):
        return _copy_layout(kwargs.get("out", args[0]), results)
    if name == "_pack_padded_sequence":  # the batch sizes stay on the host
        return _wrap_tensors(results[0]), results[1]
    return _wrap_tensors(results) if writes_gpu else results


def _is_synchronizing(name, args, crosses_devices):
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        return crosses_devices or any(i is not None and i.dtype == torch.bool for i in args[1])
    is_transfer = crosses_devices and name in ("_to_copy", "copy_")
    return is_transfer or name.startswith(DYNAMIC_SHAPE_OPS + HOST_READ_OPS)


def _launch(kernel, args, kwargs, is_kernel=True):
    with no_dispatch(), torch._C._DisableAutocast():
        results = kernel(*args, **kwargs)
        if is_kernel and _DeviceState.captured_operations is not None:
            outputs = [x.detach() for x in tree_leaves(results) if torch.is_tensor(x)]
            _DeviceState.captured_operations.append((lambda: kernel(*args, **kwargs), outputs))
        else:
            _DeviceState.counts.launches += is_kernel
    return results


def _copy_layout(tensor, result):
    """Copy the shape and strides of `result` to `tensor` after an in-place op like `squeeze_`."""
    if (tensor.shape, tensor.stride()) != (result.shape, result.stride()):
        layout = result.shape, result.stride(), result.storage_offset()
        cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
        with no_dispatch():
            aten.as_strided_.default.redispatch(cpu, tensor, *layout)
    return tensor


class MockCudaGraph:
    def capture_begin(self, pool, capture_error_mode):
        _DeviceState.captured_operations = self.operations = []
        _DeviceState.counts.captures += 1

    def capture_end(self):
        _DeviceState.captured_operations = None

    def replay(self):
        _DeviceState.counts.launches += 1
        with no_dispatch(), torch.no_grad(), torch._C._DisableAutocast():
            for run_kernel, outputs in self.operations:
                for output, value in zip(
                    outputs, filter(torch.is_tensor, tree_leaves(run_kernel()))
                ):
                    if output.data_ptr() != value.data_ptr():
                        output.copy_(value)


def _apply_lstm_gates(gates, cell):
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _run_lstm_cell(input_gates, hidden_gates, cell, *biases):
    """Emulate CUDA's fused LSTM cell. The workspace for the backward pass is the summed gates."""
    assert input_gates.dtype == hidden_gates.dtype == cell.dtype, "the fused cell needs one dtype"
    gates = sum(x.float() for x in (input_gates, hidden_gates, *biases) if x is not None)
    return tuple(x.to(cell.dtype) for x in (*_apply_lstm_gates(gates, cell.float()), gates))


def _run_lstm_cell_backward(hidden_grad, cell_grad, cell, _, gates, has_bias):
    grads = [torch.zeros_like(cell) if g is None else g for g in (hidden_grad, cell_grad)]
    gates_grad, previous_cell_grad = _compute_gradients(_apply_lstm_gates, [gates, cell], grads)
    return gates_grad, previous_cell_grad, gates_grad.sum(0) if has_bias else None


def _compute_gradients(function, inputs, output_grads):
    """Differentiate `function` in fp32, restoring the autograd dispatch keys to do so."""
    included, excluded = _DEFAULT_DISPATCH_KEYS
    with torch._C._ForceDispatchKeyGuard(included, excluded), no_dispatch(), torch.enable_grad():
        leaves = [x.detach().float().requires_grad_() for x in inputs]
        grads = torch.autograd.grad(function(*leaves), leaves, [g.float() for g in output_grads])
        return [grad.to(x.dtype) for grad, x in zip(grads, inputs)]


_DEFAULT_DISPATCH_KEYS = (
    torch._C._dispatch_tls_local_include_set(),
    torch._C._dispatch_tls_local_exclude_set(),
)

CUDA_KERNELS = {
    aten._thnn_fused_lstm_cell.default: _run_lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: _run_lstm_cell_backward,
}
for _forward, _backward in (
    (aten._softmax.default, aten._softmax_backward_data.default),
    (aten._log_softmax.default, aten._log_softmax_backward_data.default),
):  # only the CUDA kernels support fp16 input with fp32 output
    CUDA_KERNELS[_forward] = lambda x, dim, half_to_float, op=_forward: op(
        x.float() if half_to_float else x, dim, False
    )
    CUDA_KERNELS[_backward] = lambda g, y, dim, dtype, op=_backward: op(g, y, dim, y.dtype).to(
        dtype
    )


class _SequenceLSTM(torch.autograd.Function):
    """Counts one launch per forward and backward pass, like cuDNN. `lstm` takes float tensors."""

    @staticmethod
    def forward(ctx, lstm, is_training, *floats):
        assert len({(type(x) is torch.Tensor, x.dtype) for x in floats}) == 1, "cuDNN: mixed inputs"
        ctx.lstm, ctx.is_training, ctx.floats = (
            lstm,
            is_training,
            list(map(_to_cpu_argument, floats)),
        )

        def kernel(*inputs):
            return tuple(y.to(inputs[0].dtype) for y in lstm(*(x.float() for x in inputs)))

        return _wrap_tensors(_launch(kernel, ctx.floats, {}))

    @staticmethod
    def backward(ctx, *grads):
        assert ctx.is_training, "cuDNN has no gradient outside training"
        arguments = ctx.lstm, ctx.floats, list(map(_to_cpu_argument, grads))
        return None, None, *_wrap_tensors(_launch(_compute_gradients, arguments, {}))


def _wrap_lstm(original_lstm):
    def lstm(x, *arguments):
        if not isinstance(x, MockCudaTensor):
            return original_lstm(x, *arguments)
        is_packed = torch.is_tensor(arguments[0])
        sizes = arguments[:is_packed]
        state, weights, *options = arguments[is_packed:]

        def run_lstm(x, hidden, cell, *weights):
            return original_lstm(x, *sizes, (hidden, cell), weights, *options)

        return _SequenceLSTM.apply(run_lstm, options[3], x, *state, *weights)

    return lstm


class _FactoryDispatchMode(TorchDispatchMode):
    """Intercepts factory operations, which have a device argument but no tensor on that device."""

    def __torch_dispatch__(self, op, classes, args=(), kwargs=None):
        return _execute(op, args, kwargs or {})


def _track_backward_depth(run_backward):
    def run(*args, **kwargs):
        _DeviceState.backward_depth += 1
        try:
            return run_backward(*args, **kwargs)
        finally:
            _DeviceState.backward_depth -= 1

    return run


def _wrap_tensor_to(to):
    """Make `tensor.to(0)` select the mock device, because a CPU build has no accelerator."""

    def resolve_device(value):
        return GPU if type(value) is int else value

    return lambda self, *args, **kwargs: to(
        self, *map(resolve_device, args), **tree_map(resolve_device, kwargs)
    )


def _load_device_guard():
    """Compile and load the device guard that torch needs to select cuda:0 without a driver."""
    library = Path(__file__).parents[1] / ".pytest_cache" / f"cuda-guard-{torch.__version__}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        torch_directory = Path(torch.__file__).parent
        flags = f"-std=c++20 -shared -fPIC -x c++ - -lc10 -ltorch_cpu -o {library.name}".split()
        command = ["c++", "-I", torch_directory / "include", "-L", torch_directory / "lib", *flags]
        subprocess.run(
            command, input=DEVICE_GUARD_SOURCE, text=True, cwd=library.parent, check=True
        )
    torch.ops.load_library(library)


def install():
    import fairseq  # noqa: F401  (these probe for real GPUs on import)
    import torch._dynamo

    stream = types.SimpleNamespace(wait_stream=lambda other: None)
    properties = types.SimpleNamespace(name="mock", major=9, minor=0, total_memory=2**35)
    return_values = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "max_memory_allocated": 0,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_properties": properties,
        "Stream": stream,
        "current_stream": stream,
        "stream": contextlib.nullcontext(),
    }
    no_op_names = ("_lazy_init", "set_device", "synchronize", "empty_cache", "graph_pool_handle")
    no_op_names += ("manual_seed", "manual_seed_all", "reset_peak_memory_stats")
    no_op_names += ("get_sync_debug_mode", "set_sync_debug_mode")
    for name, value in {**return_values, **dict.fromkeys(no_op_names)}.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    torch.cuda.get_rng_state, torch.cuda.set_rng_state = torch.get_rng_state, torch.set_rng_state
    torch.cuda.is_current_stream_capturing = lambda: _DeviceState.captured_operations is not None
    torch.cuda.CUDAGraph = MockCudaGraph

    torch.backends.cudnn.enabled = False
    _load_device_guard()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.autograd._engine_run_backward = _track_backward_depth(torch.autograd._engine_run_backward)
    torch.Tensor.to = _wrap_tensor_to(torch.Tensor.to)
    torch.lstm = torch._VF.lstm = _wrap_lstm(torch.lstm)
    _FactoryDispatchMode().__enter__()
    os.environ["MOCK_CUDA"] = "1"  # inherited by the commands that a test runs


def pytest_sessionstart():
    install()
