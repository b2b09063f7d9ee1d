"""Matrix products, through the library that is fastest on this CPU.

PyTorch sends fp32 products to MKL, which is slow on AMD processors. The oneDNN that PyTorch also
ships is up to twice as fast there, but is reachable only as an operator without a gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Below this many multiply-adds, oneDNN's set-up costs more than it saves.
SMALLEST_ONEDNN_PRODUCT = 2**26


def onednn_available() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _onednn_mm(left: Tensor, right: Tensor) -> Tensor:
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()  # other strides fall back to a very slow reference kernel
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


# An operator of our own is opaque to the compiler, which treats oneDNN's as inference-only.
torch.library.define("pretrainer::onednn_mm", "(Tensor left, Tensor right) -> Tensor")
torch.library.impl("pretrainer::onednn_mm", "cpu", _onednn_mm)
torch.library.register_fake(
    "pretrainer::onednn_mm", lambda left, right: left.new_empty(left.shape[0], right.shape[1])
)


def _suits_onednn(left: Tensor, columns: int) -> bool:
    return (
        left.device.type == "cpu"
        and left.dtype == torch.float32
        and left.numel() * columns >= SMALLEST_ONEDNN_PRODUCT
    )


def product(left: Tensor, right: Tensor, backend: str) -> Tensor:
    """Return `left @ right` for two matrices, outside autograd."""
    if backend != "torch" and _suits_onednn(left, right.shape[1]):
        return torch.ops.pretrainer.onednn_mm(left, right)
    return left @ right


def weight_gradient(grad: Tensor, inputs: Tensor, backend: str) -> Tensor:
    """Return `grad.T @ inputs`. oneDNN needs its left side by rows, so the narrower is copied."""
    if backend != "onednn" or not _suits_onednn(inputs, grad.shape[1]):
        return grad.T @ inputs
    if grad.shape[1] <= inputs.shape[1]:
        return product(grad.T.contiguous(), inputs, backend)
    return product(inputs.T.contiguous(), grad, backend).T


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.backend = backend
        return product(inputs, weight.T, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs, weight = ctx.saved_tensors
        grad = grad.contiguous()
        return (
            product(grad, weight, ctx.backend) if ctx.needs_input_grad[0] else None,
            weight_gradient(grad, inputs, ctx.backend) if ctx.needs_input_grad[1] else None,
            None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    if backend == "torch" or torch.is_autocast_enabled(inputs.device.type):
        return F.linear(inputs, weight, bias)
    outputs = _Linear.apply(inputs.flatten(0, -2), weight, backend).unflatten(0, inputs.shape[:-1])
    return outputs if bias is None else outputs + bias


def project(inputs: Tensor, layers: Sequence[nn.Linear], backend: str) -> Sequence[Tensor]:
    """Apply several layers to the same inputs; on a CPU, as one product.

    The weights stay separate parameters, as sharding, adapters and Muon want them. Joining them
    costs a copy, which pays only while there are more rows of input than of weights to copy.
    """
    rows = inputs.numel() // inputs.shape[-1]
    if len(layers) == 1 or inputs.device.type != "cpu" or rows < inputs.shape[-1]:
        return [linear(inputs, layer.weight, layer.bias, backend) for layer in layers]
    weight = torch.cat([layer.weight for layer in layers])
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return linear(inputs, weight, bias, backend).split([x.out_features for x in layers], dim=-1)
