"""The C kernel for rotary positions."""

from typing import Any

import torch
from torch import Tensor

from pretrainer.nn.native.library import call, contiguous_rows


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    out = heads.new_empty(heads.shape)
    size = *heads.shape[:2], heads.shape[3] // 2
    angles = (x[:, :, 0, 1].expand(size) for x in (cos, sin))
    call("rotary", heads.dtype, contiguous_rows(heads), *angles, direction, out)
    return out


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(heads, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, -1.0), None, None
