"""Normalisation layers. Their statistics are always computed in fp32."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pretrainer.nn.config import NormConfig
from pretrainer.nn.kernels import KernelModule, c_norm, use_c_kernel


class _RmsNorm(torch.autograd.Function):
    """RMSNorm for a CPU, whose backward pass reads memory half as often as autograd's does."""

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
        projection = (grad * outputs).mean(-1, keepdim=True)
        return torch.addcmul(grad, outputs, projection, value=-1).mul_(scale), None


def rms_norm(inputs: Tensor, eps: float) -> Tensor:
    """Apply RMSNorm without a weight, and return the dtype of `inputs`."""
    fp32 = inputs.float()
    if torch.compiler.is_compiling() or inputs.device.type != "cpu":
        return torch.rms_norm(fp32, fp32.shape[-1:], eps=eps).type_as(inputs)
    return _RmsNorm.apply(fp32, eps).type_as(inputs)


def _in_fp32(parameter: Tensor | None) -> Tensor | None:
    """Upcast a weight or a bias, which FSDP may have all-gathered in bf16."""
    return None if parameter is None else parameter.float()


class _Norm(KernelModule):
    c_kernel = True  # whether this layer may use the C kernel

    def _runs_in_c(self, inputs: Tensor) -> bool:
        allowed = self.c_kernel and inputs.dtype == torch.float32
        return allowed and use_c_kernel(self.kernels, inputs)


class RmsNorm(_Norm):
    def __init__(self, size: int, eps: float, has_weight: bool) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(size)) if has_weight else None

    def forward(self, inputs: Tensor) -> Tensor:
        if self._runs_in_c(inputs):
            return c_norm(inputs, _in_fp32(self.weight), None, False, self.eps)
        if self.weight is not None and not inputs.is_cpu and inputs.dtype == torch.float32:
            # Given the weight, a GPU's fused kernel saves only its input for the backward pass.
            return torch.rms_norm(inputs, inputs.shape[-1:], self.weight.float(), self.eps)
        outputs = rms_norm(inputs, self.eps)
        return outputs if self.weight is None else outputs * self.weight


class QKNorm(RmsNorm):
    """RMSNorm over each head of the queries or the keys, which keeps their dtype."""

    def forward(self, inputs: Tensor) -> Tensor:
        if use_c_kernel(self.kernels, inputs):
            return c_norm(inputs, _in_fp32(self.weight), None, False, self.eps)
        outputs = rms_norm(inputs, self.eps)
        if self.weight is None:
            return outputs
        return (outputs * self.weight).type_as(inputs)


class HeadSplit(NamedTuple):
    """Which share of an attention layer's heads a rank has."""

    rank: int
    num_ranks: int
    gather: Callable[[Tensor], Tensor]  # concatenates all ranks' tensors along the last axis


class AcrossHeadsNorm(QKNorm):
    """RMSNorm over all heads of a token's queries or keys together, as in OLMoE."""

    split: HeadSplit | None = None  # under tensor or context parallelism

    def forward(self, heads: Tensor) -> Tensor:
        features = heads.flatten(-2)
        if self.split is None:
            return super().forward(features).view_as(heads)
        index, count, gather = self.split
        squares = gather(features.float().square().mean(-1, keepdim=True))
        outputs = (features * (squares.mean(-1, keepdim=True) + self.eps).rsqrt()).view_as(heads)
        if self.weight is not None:
            # With too few key heads, several ranks have a copy of the same one.
            by_head = self.weight.view(-1, heads.shape[-1])
            copies = heads.shape[-2] * count // len(by_head)
            outputs = outputs * by_head.repeat_interleave(copies, 0).chunk(count)[index]
        return outputs.type_as(heads)


class LayerNorm(nn.LayerNorm, _Norm):
    def forward(self, inputs: Tensor) -> Tensor:
        weight, bias = _in_fp32(self.weight), _in_fp32(self.bias)
        if self._runs_in_c(inputs):
            return c_norm(inputs, weight, bias, True, self.eps)
        return torch.layer_norm(inputs, self.normalized_shape, weight, bias, self.eps)


def build_norm(config: NormConfig, size: int, c_kernel: bool = True) -> nn.Module:
    """Build the norm that `config` describes. Without `c_kernel` it always runs in PyTorch."""
    norm: _Norm
    if config.kind == "layer":
        norm = LayerNorm(size, config.eps, bias=config.bias)
    else:
        norm = RmsNorm(size, config.eps, has_weight=config.kind == "rms")
    norm.c_kernel = c_kernel
    return norm
