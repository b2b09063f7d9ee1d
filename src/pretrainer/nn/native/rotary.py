"""Rotary positions."""

from typing import Any

import torch
from torch import Tensor

from pretrainer.nn.native.library import by_rows, call


def _turned(heads: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    out, size = heads.new_empty(heads.shape), (*heads.shape[:2], heads.shape[3] // 2)
    angles = (x[:, :, 0, 1].expand(size) for x in (cos, sin))
    call("rotary", heads.dtype, by_rows(heads), *angles, direction, out)
    return out


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(heads, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(grad, cos, sin, -1.0), None, None
