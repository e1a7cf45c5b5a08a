"""Dropout with fast mask generation on CPU."""

import torch
from fairseq.modules import FairseqDropout
from torch import Tensor


class Dropout(FairseqDropout):
    """Thresholds uniform samples, which takes a third of the CPU time of ``torch.bernoulli_``."""

    def forward(self, x: Tensor, inplace: bool = False) -> Tensor:
        is_active = 0 < self.p < 1 and (self.training or self.apply_during_inference)
        if not is_active or x.device.type != "cpu":
            return super().forward(x, inplace)
        return x * torch.rand(x.shape).ge_(self.p).div_(1 - self.p).to(x.dtype)
