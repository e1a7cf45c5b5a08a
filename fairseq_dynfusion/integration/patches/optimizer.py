"""Replaces an optimizer's per-parameter loops by fused kernels, with the same formulas and state.

On a GPU, fairseq's kernel launches for scaling, clipping and stepping take longer than the replayed
forward and backward pass.

Reason: this patches one instance, for ``fusion_cross_entropy`` only. A subclass in the optimizer
registry would also change the training of stock models, and would be needed for every
``--optimizer``, under the class name that its checkpoints store.
"""

import functools
import math
from collections import defaultdict
from typing import Any

import torch
from fairseq.optim import FairseqOptimizer
from fairseq.optim.adam import Adam
from torch import Tensor


def fuse_kernels(optimizer: Any) -> None:
    """Patch ``optimizer``, or the fp32 optimizer that it wraps under ``--fp16`` or ``--amp``."""
    optimizer = getattr(optimizer, "fp32_optimizer", optimizer)
    method_names = "multiply_grads", "clip_grad_norm"
    if any(getattr(type(optimizer), n) is not getattr(FairseqOptimizer, n) for n in method_names):
        return
    if not all(p.is_cuda and p.dtype == torch.float32 for p in optimizer.params):
        return
    optimizer.multiply_grads = functools.partial(_multiply_grads, optimizer)
    optimizer.clip_grad_norm = functools.partial(_clip_grad_norm, optimizer)
    torch_optimizer: Any = getattr(optimizer, "_optimizer", None)
    if type(torch_optimizer) is Adam and not getattr(optimizer.cfg, "use_old_adam", False):
        torch_optimizer.step = functools.partial(_step_adam, torch_optimizer)


def _get_gradients(optimizer: Any) -> list[Tensor]:
    return [p.grad for p in optimizer.params if p.grad is not None]


def _multiply_grads(optimizer: Any, factor: float | Tensor) -> None:
    if grads := _get_gradients(optimizer):
        torch._foreach_mul_(grads, float(factor))


def _clip_grad_norm(optimizer: Any, max_norm: float, aggregate_norm_fn: Any = None) -> Tensor:
    """Return the norm on the CPU, where the trainer's checks and meters launch no kernel."""
    if aggregate_norm_fn is not None or not (grads := _get_gradients(optimizer)):
        return FairseqOptimizer.clip_grad_norm(optimizer, max_norm, aggregate_norm_fn)
    norm = torch.stack(torch._foreach_norm(grads)).norm().cpu()
    if 0 < max_norm < float(norm):
        _multiply_grads(optimizer, max_norm / (float(norm) + 1e-6))
    return norm


@torch.no_grad()
def _step_adam(adam: Any, closure: Any = None) -> Any:
    if closure is not None:
        return Adam.step(adam, closure)
    for group in adam.param_groups:
        entries_by_step = defaultdict(list)
        for p in group["params"]:
            if p.grad is None:
                continue
            if not (state := adam.state[p]):
                state.update(step=0, exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
            state["step"] += 1
            entry = p, p.grad, state["exp_avg"], state["exp_avg_sq"]
            entries_by_step[state["step"]].append(entry)
        beta1, beta2 = group["betas"]
        for step, entries in entries_by_step.items():
            weights, grads, exp_avgs, exp_avg_sqs = zip(*entries)
            steps = [weights[0].new_full((), step)] * len(entries)
            torch._fused_adamw_(
                *(weights, grads, exp_avgs, exp_avg_sqs, [], steps),
                lr=group["lr"],
                beta1=beta1,
                beta2=beta2,
                weight_decay=group["weight_decay"],
                eps=group["eps"] / math.sqrt(1 - beta2**step),  # added before bias correction
                amsgrad=False,
                maximize=False,
            )
    return None
