"""Cross-entropy computed in chunks of rows, so that only one chunk's logits are in memory."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .precision import get_accumulation_dtype, log_softmax, softmax
from .tensor_tree import TensorTree, tree_map

MAX_LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**25}  # maximum number of logits per chunk


class DistillationTeacher(NamedTuple):
    """Adds ``weight * temperature**2 * KL(teacher || model)``, both at that ``temperature``."""

    compute_logits: Callable[[TensorTree], Tensor]  # a chunk of ``inputs`` -> (chunk_size, V)
    inputs: TensorTree
    weight: float
    temperature: float


class NoiseSample(NamedTuple):
    """Selects the NCE loss, which discriminates each target from noise tokens among C columns."""

    counts: Tensor  # (C,) number of times each token was sampled as noise
    log_odds_offsets: Tensor  # (C,) the logit at which noise and target are equally likely


def compute_chunked_cross_entropy(
    compute_logits: Callable[[Tensor, TensorTree], Tensor],
    states: Tensor,
    constants: TensorTree,
    targets: Tensor,
    loss_mask: Tensor,
    *,
    smoothing: float,
    width: int,
    parameters: Sequence[Tensor],
    loss_scale: Tensor,
    teacher: DistillationTeacher | None = None,
    noise: NoiseSample | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the summed, differentiable loss and the summed negative log-likelihood.

    ``compute_logits`` scores a chunk of ``states`` (N, H) and of ``constants``, which get no
    gradient. It may use any of ``parameters``, and tensors of up to ``width`` columns. Only rows
    where ``loss_mask`` is True contribute.

    Each chunk is differentiated immediately. That precedes the optimizer's loss scaling against
    fp16 underflow, so ``loss_scale`` is applied here. A different scale only changes the rounding.
    """
    needs_gradients = torch.is_grad_enabled() and bool(parameters)
    max_entries = MAX_LOGITS_PER_CHUNK.get(states.device.type, MAX_LOGITS_PER_CHUNK["cpu"])
    chunk_count = -(-len(states) // max(max_entries // width, 256))
    chunk_size = -(-len(states) // chunk_count)

    all_rows = states, constants, targets, loss_mask, teacher.inputs if teacher else ()
    chunk_losses = []
    state_grads: list[Tensor] = []
    grad_sums: dict[int, Tensor] = {}
    for start in range(0, len(states), chunk_size):
        rows = tree_map(itemgetter(slice(start, start + chunk_size)), all_rows)
        chunk, chunk_constants, chunk_targets, chunk_mask, teacher_inputs = rows
        chunk = chunk.detach().requires_grad_(needs_gradients)
        logits = compute_logits(chunk, chunk_constants)
        with torch.no_grad():
            weight = chunk_mask.to(get_accumulation_dtype(logits))[:, None]
            loss, nll, gradient = _compute_cross_entropy(
                logits, chunk_targets, smoothing, needs_gradients
            )
            if noise is not None:
                loss, gradient = _compute_nce_loss(logits, chunk_targets, noise)
            if teacher is not None:
                teacher_logits = teacher.compute_logits(teacher_inputs)
                loss = loss + _compute_distillation_loss(logits, teacher_logits, teacher, gradient)
            chunk_losses.append((torch.cat([loss, nll], 1) * weight).sum(0))
        if needs_gradients and gradient is not None:
            gradient = gradient.mul_((weight * loss_scale).to(gradient.dtype)).to(logits.dtype)
            # retain_graph: the chunks share cached transforms of the weights.
            state_grad, *grads = torch.autograd.grad(
                logits, [chunk, *parameters], gradient, retain_graph=True, allow_unused=True
            )
            state_grads.append(state_grad)
            for index, grad in enumerate(grads):
                if grad is not None:
                    total = grad_sums.get(index)
                    grad_sums[index] = grad.contiguous() if total is None else total.add_(grad)
            del grads
        del logits, gradient

    loss, nll = torch.stack(chunk_losses).sum(0)
    if needs_gradients:
        inputs = [states, *(parameters[index] for index in grad_sums)]
        grads = [torch.cat(state_grads), *grad_sums.values()]
        loss = attach_gradients(loss, inputs, grads, loss_scale)
    return loss, nll


def _compute_cross_entropy(
    logits: Tensor, targets: Tensor, smoothing: float, needs_gradient: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return fairseq's label-smoothed loss (N, 1), the NLL (N, 1) and the (N, V) loss gradient."""
    non_target_weight = smoothing / (logits.size(1) - 1)
    target_weight = 1 - smoothing - non_target_weight
    dtype, target_columns = get_accumulation_dtype(logits), targets[:, None]
    # The gradient needs the probabilities, and their maximum yields the log-normalizer.
    probs = softmax(logits if needs_gradient else logits.to(dtype))
    log_normalizer = logits.amax(1, keepdim=True) - probs.amax(1, keepdim=True).to(dtype).log()
    loss = nll = log_normalizer - logits.gather(1, target_columns)
    if smoothing:
        # Take the mean in the dtype of the logits, which avoids an fp32 copy of them.
        smoothing_loss = (log_normalizer - logits.mean(1, keepdim=True)) * logits.size(1)
        loss = target_weight * nll + non_target_weight * smoothing_loss
    if not needs_gradient:
        return loss, nll, None
    target_values = probs.gather(1, target_columns).to(dtype) - (1 - smoothing)
    gradient = probs.sub_(non_target_weight) if smoothing else probs
    return loss, nll, gradient.scatter_(1, target_columns, target_values.to(gradient.dtype))


def _compute_nce_loss(logits: Tensor, targets: Tensor, noise: NoiseSample) -> tuple[Tensor, Tensor]:
    """Return the NCE loss (N, 1) and its (N, C) gradient."""
    log_odds = logits.to(get_accumulation_dtype(logits)) - noise.log_odds_offsets
    target_values = log_odds.gather(1, targets[:, None])
    loss = softplus(log_odds).mul_(noise.counts).sum(1, keepdim=True) + softplus(-target_values)
    gradient = log_odds.sigmoid_().mul_(noise.counts)
    return loss, gradient.scatter_add_(1, targets[:, None], target_values.sigmoid() - 1)


def _compute_distillation_loss(
    logits: Tensor, teacher_logits: Tensor, teacher: DistillationTeacher, gradient: Tensor | None
) -> Tensor:
    """Return the distillation loss (N, 1), and add its gradient to ``gradient`` in place."""
    dtype, temperature = get_accumulation_dtype(logits), teacher.temperature
    student_log_probs, teacher_log_probs = (
        log_softmax(scores.to(dtype) / temperature) for scores in (logits, teacher_logits)
    )
    probs = teacher_log_probs.exp()
    divergence = teacher_log_probs.sub_(student_log_probs).mul_(probs).sum(1, keepdim=True)
    if gradient is not None:
        gradient.add_(student_log_probs.exp_().sub_(probs), alpha=teacher.weight * temperature)
    return teacher.weight * temperature**2 * divergence


def attach_gradients(
    value: Tensor, inputs: Sequence[Tensor], grads: Sequence[Tensor], scale: Tensor
) -> Tensor:
    """Make scalar ``value`` differentiable in ``inputs``; ``grads`` are for ``scale * value``."""
    return _PrecomputedGradients.apply(value, [scale, *grads], *inputs)


class _PrecomputedGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, scale_and_grads: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*scale_and_grads)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        scale, *grads = ctx.saved_tensors
        factor = output_grad / scale
        return None, None, *(grad * factor for grad in grads)
