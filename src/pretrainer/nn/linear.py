"""Matrix products, through the code that is fastest on this CPU.

PyTorch sends fp32 products to MKL, which is slow on AMD processors. With AVX-512, the oneDNN that
PyTorch also ships is faster there, and with AVX2 our own kernel is. Neither comes with a gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.nn.config import Kernels
from pretrainer.nn.lora import adapted
from pretrainer.nn.native import library
from pretrainer.nn.native.matmul import multiply

# Multiply-adds below which a backend's set-up costs more than it saves.
SMALLEST = {"native": 2**22, "onednn": 2**26}
WIDEST_JOINED = 512


def available(backend: str) -> bool:
    if backend == "onednn":
        mkldnn = torch.ops.mkldnn
        return torch.backends.mkldnn.is_available() and hasattr(mkldnn, "_linear_pointwise")
    return backend == "torch" or library.available()


def _product(left: Tensor, right: Tensor, backend: str) -> Tensor:
    if backend == "native":
        return multiply(left, right)
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()  # other strides fall back to a very slow reference kernel
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


# As an operator of our own, the call is opaque to the compiler, which can then fuse around it.
torch.library.define("pretrainer::product", "(Tensor left, Tensor right, str backend) -> Tensor")
torch.library.impl("pretrainer::product", "cpu", _product)
torch.library.register_fake(
    "pretrainer::product", lambda left, right, _: left.new_empty(*left.shape[:-1], right.shape[-1])
)


def _suits(backend: str, left: Tensor, right: Tensor) -> bool:
    return (
        backend != "torch"
        and left.device.type == "cpu"
        and left.dtype == right.dtype == torch.float32
        and left.numel() * right.shape[-1] >= SMALLEST[backend]
        and (backend == "native" or left.ndim == 2)
    )


def raw_matmul(left: Tensor, right: Tensor, backend: str) -> Tensor:
    """Return `left @ right` for two matrices or two stacks of them, outside autograd."""
    if not _suits(backend, left, right):
        return left @ right
    if backend == "onednn" and not left.is_contiguous():
        # oneDNN needs its left side by rows, so copy whichever side is smaller.
        if right.numel() < left.numel():
            return torch.ops.pretrainer.product(right.T.contiguous(), left.T, backend).T
        left = left.contiguous()
    return torch.ops.pretrainer.product(left, right, backend)


def add_matmul(total: Tensor | None, left: Tensor, right: Tensor, backend: str) -> Tensor:
    """Add a product to an fp32 `total`, without forming it apart where a backend can."""
    if total is None:
        return raw_matmul(left, right, backend).float()
    if backend == "native" and _suits(backend, left, right):
        return multiply(left, right, total)
    if backend == "torch" and left.dtype == total.dtype:
        return total.addmm_(left, right)
    return total.add_(raw_matmul(left, right, backend))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.backend, ctx.transposed = backend, right.stride(-1) != 1
        return raw_matmul(left, right, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (left, right), backend = ctx.saved_tensors, ctx.backend
        left_grad = raw_matmul(grad, right.mT, backend) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return left_grad, None, None
        if ctx.transposed:  # as a weight is; its gradient should have its layout
            return left_grad, raw_matmul(grad.mT, left, backend).mT, None
        return left_grad, raw_matmul(left.mT, grad, backend), None


def matmul(left: Tensor, right: Tensor, backend: str) -> Tensor:
    """Like `product`, with a gradient."""
    if _suits(backend, left, right) and not torch.is_autocast_enabled("cpu"):
        return _Product.apply(left, right, backend)
    return left @ right


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    if backend == "torch":
        return F.linear(inputs, weight, bias)
    outputs = matmul(inputs.flatten(0, -2), weight.T, backend)
    if bias is not None:  # oneDNN's result may be a view, which autograd will not have changed
        outputs = outputs.add_(bias) if backend == "native" else outputs + bias
    return outputs.unflatten(0, inputs.shape[:-1])


def apply_linear(layer: nn.Linear, inputs: Tensor, backend: str) -> Tensor:
    return adapted(layer, inputs, linear(inputs, layer.weight, layer.bias, backend))


def project(inputs: Tensor, layers: Sequence[nn.Linear], kernels: Kernels) -> Sequence[Tensor]:
    """Apply several layers to the same inputs; on a CPU, as one product.

    The weights stay separate parameters, as sharding, adapters and Muon want them. Joining them
    costs a copy, which pays only while there are more rows of input than of weights to copy,
    and only for narrow layers: wide ones multiply at full speed apart. Beside the kernels in C
    it would cost a second copy, of the parts' gradients.
    """
    rows, backend = inputs.numel() // inputs.shape[-1], kernels.matmul
    pays = inputs.shape[-1] <= min(rows, WIDEST_JOINED) and inputs.device.type == "cpu"
    if not pays or (kernels.native and not kernels.compile):
        return [apply_linear(layer, inputs, backend) for layer in layers]
    weight = torch.cat([layer.weight for layer in layers])
    bias = None
    if any(layer.bias is not None for layer in layers):
        bias = torch.cat(
            [weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in layers]
        )
    parts = linear(inputs, weight, bias, backend).split([len(x.weight) for x in layers], dim=-1)
    return [adapted(layer, inputs, part) for layer, part in zip(layers, parts, strict=True)]
