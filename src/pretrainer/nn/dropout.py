"""Dropout. On a CPU its mask costs a third of PyTorch's: each random number serves 4 entries."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEVELS = 2**16  # on a CPU, the probability is rounded to a multiple of 1 / LEVELS


def dropout(inputs: Tensor, p: float) -> Tensor:
    if not p:
        return inputs
    if inputs.device.type != "cpu" or torch.compiler.is_compiling():
        return F.dropout(inputs, p)
    count = inputs.numel()
    dropped = min(round(p * LEVELS), LEVELS - 1)
    bits = torch.empty(-(-count // 4), dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[:count].view(inputs.shape)
    kept = torch.ge(draws, dropped - LEVELS // 2, out=torch.empty_like(draws))
    return inputs * kept.to(inputs.dtype).mul_(LEVELS / (LEVELS - dropped))


class Dropout(nn.Module):
    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, inputs: Tensor) -> Tensor:
        return dropout(inputs, self.p if self.training else 0.0)
