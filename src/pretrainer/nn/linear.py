"""The linear layer, and matmuls through the backend that is fastest on this CPU.

PyTorch sends fp32 matmuls to MKL, which is slow on AMD processors. There oneDNN is faster with
AVX-512, and our C kernel with AVX2. Neither has a gradient, so this module adds one.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.nn.kernels import KernelModule, c_matmul, cpu_matmul, has_c_kernels, has_onednn
from pretrainer.nn.lora import add_adapter

MIN_MULTIPLY_ADDS = {
    "native": 2**22,
    "onednn": 2**26,
}  # below this, set-up costs more than it saves
MAX_FUSED_INPUT_SIZE = 512


def matmul_backend_available(backend: str) -> bool:
    """Return whether this machine has a matmul backend."""
    if backend == "onednn":
        return has_onednn()
    return backend == "torch" or has_c_kernels()


def _backend_applies(backend: str, left: Tensor, right: Tensor) -> bool:
    return (
        backend != "torch"
        and left.device.type == "cpu"
        and left.dtype == right.dtype == torch.float32
        and left.numel() * right.shape[-1] >= MIN_MULTIPLY_ADDS[backend]
        and (backend == "native" or left.ndim == 2)
    )


def raw_matmul(left: Tensor, right: Tensor, backend: str) -> Tensor:
    """Return `left @ right` for two matrices or two batches of matrices, outside autograd."""
    if _backend_applies(backend, left, right):
        return cpu_matmul(left, right, backend)
    return left @ right


@cache
def _has_fp32_output(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether a matmul of 16-bit matrices can add its result to an fp32 matrix.

    That depends on the GPU and on PyTorch's build, which refuses before it launches a kernel.
    """
    if device.type in ("cpu", "mps") or dtype.itemsize != 2:
        return False
    matrix = torch.zeros(16, 16, dtype=dtype, device=device)
    try:
        total = torch.mm(matrix.T, matrix, out_dtype=torch.float32)
        torch.addmm(total, matrix.T, matrix, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return True


def add_matmul(total: Tensor | None, left: Tensor, right: Tensor, backend: str) -> Tensor:
    """Add `left @ right` to the fp32 `total` in place, without a temporary where possible."""
    if _has_fp32_output(left.device, left.dtype):
        if total is None:
            return torch.mm(left, right, out_dtype=torch.float32)
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    if total is None:
        return raw_matmul(left, right, backend).float()
    if backend == "native" and _backend_applies(backend, left, right):
        return c_matmul(left, right, total)
    if backend == "torch" and left.dtype == total.dtype:
        return total.addmm_(left, right)
    return total.add_(raw_matmul(left, right, backend))


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.backend = backend
        ctx.transposed = right.stride(-1) != 1
        return raw_matmul(left, right, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        left, right = ctx.saved_tensors
        backend = ctx.backend
        left_grad = raw_matmul(grad, right.mT, backend) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return left_grad, None, None
        if ctx.transposed:  # a transposed weight, whose gradient should have the same strides
            return left_grad, raw_matmul(grad.mT, left, backend).mT, None
        return left_grad, raw_matmul(left.mT, grad, backend), None


def matmul(left: Tensor, right: Tensor, backend: str) -> Tensor:
    """Return `left @ right` like `raw_matmul`, but with a gradient."""
    if _backend_applies(backend, left, right) and not torch.is_autocast_enabled("cpu"):
        return _Matmul.apply(left, right, backend)
    return left @ right


@torch.library.custom_op("pretrainer::cast_and_matmul", mutates_args=())
def _cast_and_matmul(left: Tensor, right: Tensor, backend: str) -> Tensor:
    """Hide the cast from torch.compile, which would keep its result for the backward pass."""
    return raw_matmul(left, right.to(left.dtype), backend).contiguous()


_cast_and_matmul.register_fake(lambda left, right, _: left.new_empty(len(left), right.shape[1]))


class _FrozenLinear(torch.autograd.Function):
    """Casts a frozen 16-bit weight to the inputs' dtype in each pass, and keeps no such copy."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, backend: str
    ) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.backend = backend
        return linear(inputs, weight.to(inputs.dtype), bias, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
        (weight,) = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        if torch.compiler.is_compiling() and type(grad) is Tensor:
            input_grad = _cast_and_matmul(rows, weight, ctx.backend)
        else:
            input_grad = raw_matmul(rows, weight.to(grad.dtype), ctx.backend)
        bias_grad = rows.sum(0) if ctx.needs_input_grad[2] else None
        return input_grad.unflatten(0, grad.shape[:-1]), None, bias_grad, None


def matmul_dtype(inputs: Tensor) -> torch.dtype:
    """Return the dtype in which a linear layer would multiply `inputs`."""
    device = inputs.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    """Compute `F.linear` with a matmul backend."""
    if weight.itemsize == 2 and not weight.requires_grad:
        dtype = matmul_dtype(inputs)
        if weight.dtype != dtype:
            return _FrozenLinear.apply(inputs.to(dtype), weight, bias, backend)
    if backend == "torch":
        return F.linear(inputs, weight, bias)
    outputs = matmul(inputs.flatten(0, -2), weight.T, backend)
    if bias is not None:  # oneDNN's result may be a view, which must not be changed in place
        outputs = outputs.add_(bias) if backend == "native" else outputs + bias
    return outputs.unflatten(0, inputs.shape[:-1])


class Linear(nn.Linear, KernelModule):
    """An `nn.Linear` that uses the chosen CPU matmul backend, and applies its LoRA adapter."""

    applies_adapter = True

    def forward(self, inputs: Tensor) -> Tensor:
        # The CPU backends cannot read a tensor subclass, such as a DTensor.
        backend = self.kernels.matmul if type(self.weight) is nn.Parameter else "torch"
        return add_adapter(self, inputs, linear(inputs, self.weight, self.bias, backend))


def _can_skip_forward(layer: nn.Module) -> bool:
    """Return whether `layer` is an unmodified `Linear`, so that nothing else runs in its call."""
    every_module = nn.modules.module
    hooks = (
        *(layer._forward_hooks, layer._forward_pre_hooks),
        *(layer._backward_hooks, layer._backward_pre_hooks),
        *(every_module._global_forward_hooks, every_module._global_forward_pre_hooks),
    )
    if type(layer) is not Linear or any(map(len, hooks)):
        return False
    return type(layer.weight) is nn.Parameter and "forward" not in layer.__dict__


def _concatenate(tensors: list[Tensor]) -> Tensor:
    if all(tensor.dtype == torch.float32 for tensor in tensors):
        return torch.cat(tensors)
    with torch.autocast("cpu", enabled=False):  # which refuses a 16-bit dtype other than its own
        return torch.cat(tensors)


def project(inputs: Tensor, layers: Sequence[Any]) -> Sequence[Tensor]:
    """Apply several linear layers to the same inputs, on a CPU as one fused matmul if that pays.

    The weights stay separate parameters, as sharding, LoRA and Muon need. Concatenating them costs
    a copy, which pays only with more input rows than input features, and only for narrow layers:
    wide ones already multiply at full speed. With the uncompiled C kernels it would cost a second
    copy, of the gradients. Layers that have hooks or another class are always called one by one.
    """
    input_size = inputs.shape[-1]
    narrow = input_size <= min(inputs.numel() // input_size, MAX_FUSED_INPUT_SIZE)
    fuse = narrow and inputs.device.type == "cpu" and all(map(_can_skip_forward, layers))
    if not fuse or (layers[0].kernels.native and not layers[0].kernels.compile):
        return [layer(inputs) for layer in layers]
    weight = _concatenate([layer.weight for layer in layers])
    sizes = [len(layer.weight) for layer in layers]
    bias = None
    if any(layer.bias is not None for layer in layers):
        bias = _concatenate(
            [weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in layers]
        )
    parts = linear(inputs, weight, bias, layers[0].kernels.matmul).split(sizes, dim=-1)
    return [add_adapter(layer, inputs, part) for layer, part in zip(layers, parts, strict=True)]
