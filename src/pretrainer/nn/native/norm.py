"""Layer and RMS normalisation over the last dimension."""

from typing import Any

import torch
from torch import Tensor

from pretrainer.nn.native.library import by_rows, call

SHARES = 64  # of the rows, whose sums are kept apart so that threads never change their order


class Norm(torch.autograd.Function):
    """The gain and the bias are fp32, and a bias comes only with a gain."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, gain: Tensor | None, bias: Tensor | None, centre: bool, eps: float
    ) -> Tensor:
        rows, outputs = by_rows(inputs.flatten(0, -2)), inputs.new_empty(inputs.shape)
        ctx.rule = centre, float(eps)
        call("norm", rows.dtype, rows, gain, bias, *ctx.rule, outputs.view(rows.shape))
        ctx.save_for_backward(rows, gain)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, gain = ctx.saved_tensors
        given, found = by_rows(grad.flatten(0, -2)), rows.new_empty(rows.shape)
        sums = torch.zeros(min(SHARES, len(rows)), 2, rows.shape[1], dtype=torch.float32)
        call("norm_backward", rows.dtype, rows, gain, given, *ctx.rule, found, sums)
        wanted = (sums[:, n].sum(0) if ctx.needs_input_grad[1 + n] else None for n in range(2))
        return found.view(grad.shape), *wanted, None, None
