"""The fused optimizer step, compared with fairseq's per-parameter implementation."""

import copy

import pytest
import torch
from fairseq.optim.adam import FairseqAdam, FairseqAdamConfig
from omegaconf import OmegaConf

from fairseq_dynfusion.integration.patches.optimizer import fuse_kernels


def build_adam(weights):
    options = {"lr": [0.05], "tpu": False, "weight_decay": 0.1, "adam_eps": 0.01}
    cfg = OmegaConf.create({**vars(FairseqAdamConfig()), **options})
    return FairseqAdam(cfg, [torch.nn.Parameter(weight.detach().clone()) for weight in weights])


def run_update(optimizer, step):
    """Run one update. The last parameter has no gradient at first; only large ones are clipped."""
    generator = torch.Generator().manual_seed(step)
    for parameter in list(optimizer.params)[: 3 if step > 1 else 2]:
        parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter.device)
    optimizer.multiply_grads(0.05 * (1 + step))
    norm = optimizer.clip_grad_norm(1.0)
    optimizer.step()
    optimizer.zero_grad()
    return float(norm)


def test_fused_step_matches_fairseq_and_states_are_interchangeable():
    weights = [torch.randn(shape).cuda() for shape in ((7, 5), (3,), (2, 4))]
    reference, fused = build_adam(weights), build_adam(weights)
    for steps in (range(4), range(4, 7)):
        fuse_kernels(fused)
        assert "step" in vars(fused.optimizer)
        for step in steps:
            assert run_update(fused, step) == pytest.approx(run_update(reference, step), rel=1e-5)
        torch.testing.assert_close(list(fused.params), list(reference.params), rtol=1e-4, atol=1e-5)
        states = [copy.deepcopy(optimizer.state_dict()) for optimizer in (fused, reference)]
        reference, fused = build_adam(fused.params), build_adam(reference.params)
        reference.load_state_dict(states[0])
        fused.load_state_dict(states[1])
