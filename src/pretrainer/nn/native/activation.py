"""The C kernel for activation functions, which may also multiply by a gated MLP's `up`."""

from typing import Any

import torch
from torch import Tensor

from pretrainer.nn.native.library import call

KINDS = ("gelu", "gelu_fast", "quick_gelu", "relu", "relu2", "silu")  # as in activation.c


def _run(kind: str, inputs: Tensor, *others: Tensor | None) -> None:
    flat = (None if x is None else x.view(-1) for x in (inputs, *others))
    call("activation", inputs.dtype, KINDS.index(kind), *flat)


class Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: str, inputs: Tensor, up: Tensor | None) -> Tensor:
        inputs = inputs.contiguous()
        up = None if up is None else up.type_as(inputs).contiguous()
        outputs = torch.empty_like(inputs)
        _run(kind, inputs, up, None, outputs, None)
        ctx.kind = kind
        ctx.save_for_backward(outputs if kind == "relu" and up is None else inputs, up)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor | None]:
        inputs, up = ctx.saved_tensors
        input_grad = torch.empty_like(inputs)
        up_grad = None if up is None else torch.empty_like(up)
        _run(ctx.kind, inputs, up, grad.contiguous(), input_grad, up_grad)
        return None, input_grad, up_grad
