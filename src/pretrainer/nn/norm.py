"""Normalisation layers. Their statistics are always computed in fp32."""

from typing import Any

import torch
from torch import Tensor, nn

from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import Kernels
from pretrainer.nn.native import library
from pretrainer.nn.native.norm import Norm


class _RmsNorm(torch.autograd.Function):
    """On a CPU, autograd's derivative of this makes twice as many passes over memory."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        scale = (length.square() / inputs.shape[-1] + eps).rsqrt()
        outputs = inputs * scale
        ctx.save_for_backward(outputs, scale)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        outputs, scale = ctx.saved_tensors
        along = (grad * outputs).mean(-1, keepdim=True)
        return torch.addcmul(grad, outputs, along, value=-1).mul_(scale), None


def rms_norm(inputs: Tensor, eps: float, native: bool = False) -> Tensor:
    if native and library.takes(inputs):
        return Norm.apply(inputs, None, None, False, eps)
    wide = inputs.float()
    if torch.compiler.is_compiling() or inputs.device.type != "cpu":
        return torch.rms_norm(wide, wide.shape[-1:], eps=eps).type_as(inputs)
    return _RmsNorm.apply(wide, eps).type_as(inputs)


class RmsNorm(nn.Module):
    def __init__(self, width: int, eps: float, gain: bool) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width)) if gain else None

    def forward(self, inputs: Tensor) -> Tensor:
        if self.weight is not None and not inputs.is_cpu and inputs.dtype == torch.float32:
            # Given the weight, a GPU's fused kernel saves only its input for the backward pass.
            return torch.rms_norm(inputs, inputs.shape[-1:], self.weight.float(), self.eps)
        outputs = rms_norm(inputs, self.eps)
        return outputs if self.weight is None else outputs * self.weight


class LayerNorm(nn.LayerNorm):
    """Sharding may hand it its gain and bias in bf16."""

    def forward(self, inputs: Tensor) -> Tensor:
        gain, bias = (x if x is None else x.float() for x in (self.weight, self.bias))
        return torch.layer_norm(inputs, self.normalized_shape, gain, bias, self.eps)


def make_norm(arch: Architecture, width: int | None = None) -> nn.Module:
    width = width or arch.hidden_size
    if arch.norm.kind == "layer":
        return LayerNorm(width, arch.norm.eps, bias=arch.norm.bias)
    return RmsNorm(width, arch.norm.eps, gain=arch.norm.kind == "rms")


def normed(norm: nn.Module, inputs: Tensor, kernels: Kernels) -> Tensor:
    """Apply one of these layers, or the identity in its place."""
    native = kernels.native and library.takes(inputs) and inputs.dtype == torch.float32
    if not native or not isinstance(norm, RmsNorm | LayerNorm):
        return norm(inputs)
    weights = (x if x is None else x.float() for x in (norm.weight, getattr(norm, "bias", None)))
    return Norm.apply(inputs, *weights, isinstance(norm, LayerNorm), norm.eps)
