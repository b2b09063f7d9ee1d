"""Dropout whose masks cost a CPU a third of PyTorch's: each random number serves four entries."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEVELS = 2**16  # a rate is rounded to this many steps


def dropout(inputs: Tensor, rate: float) -> Tensor:
    if not rate:
        return inputs
    if inputs.device.type != "cpu" or torch.compiler.is_compiling():
        return F.dropout(inputs, rate)
    count, dropped = inputs.numel(), min(round(rate * LEVELS), LEVELS - 1)
    bits = torch.empty(-(-count // 4), dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[:count].view(inputs.shape)
    kept = torch.ge(draws, dropped - LEVELS // 2, out=torch.empty_like(draws))
    return inputs * kept.to(inputs.dtype).mul_(LEVELS / (LEVELS - dropped))


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, inputs: Tensor) -> Tensor:
        return dropout(inputs, self.rate * self.training)
