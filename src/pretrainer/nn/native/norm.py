"""The C kernel for LayerNorm and RMSNorm over the last dimension."""

from typing import Any

import torch
from torch import Tensor

from pretrainer.nn.native.library import call, contiguous_rows

ROW_GROUPS = 64  # each is summed separately, so the result does not depend on the thread count


class Norm(torch.autograd.Function):
    """LayerNorm if `centre`, else RMSNorm. Weight and bias are fp32; a bias needs a weight."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        centre: bool,
        eps: float,
    ) -> Tensor:
        rows = contiguous_rows(inputs.flatten(0, -2))
        outputs = inputs.new_empty(inputs.shape)
        ctx.options = centre, float(eps)
        call("norm", rows.dtype, rows, weight, bias, *ctx.options, outputs.view(rows.shape))
        ctx.save_for_backward(rows, weight)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        row_grads = contiguous_rows(grad.flatten(0, -2))
        input_grad = rows.new_empty(rows.shape)
        sums = torch.zeros(min(ROW_GROUPS, len(rows)), 2, rows.shape[1], dtype=torch.float32)
        call("norm_backward", rows.dtype, rows, weight, row_grads, *ctx.options, input_grad, sums)
        grads = (sums[:, n].sum(0) if ctx.needs_input_grad[1 + n] else None for n in range(2))
        return input_grad.view(grad.shape), *grads, None, None
