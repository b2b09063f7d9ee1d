"""The seam between the layers and the optional CPU kernels: our own in C, and oneDNN's matmul.

No other layer module imports `nn.native`. A layer that has several implementations is a
`KernelModule`, and chooses among them inside its `forward`.
"""

import torch
from torch import Tensor, nn

from pretrainer.nn.config import Kernels
from pretrainer.nn.native import activation, attention, library, loss, matmul, norm, rotary

C_ACTIVATIONS = activation.KINDS
c_activation = activation.Activation.apply
c_attention = attention.attend
c_cross_entropy = loss.cross_entropy_with_grad
c_distillation = loss.distillation_with_grad
c_matmul = matmul.multiply
c_norm = norm.Norm.apply
c_rotate = rotary.Rotate.apply


class KernelModule(nn.Module):
    """A module whose implementation depends on `Kernels`. It is plain PyTorch until they're set."""

    train_kernels = eval_kernels = Kernels()

    @property
    def kernels(self) -> Kernels:
        return self.train_kernels if self.training else self.eval_kernels


def set_kernels(model: nn.Module, kernels: Kernels) -> None:
    """Set the kernels of every `KernelModule` in `model`.

    Evaluation sees many batch shapes, so its blocks are never compiled. Nor does it use eager
    attention, which pays only in a compiled block or with dropout.
    """
    eval_attention = "auto" if kernels.attention == "eager" else kernels.attention
    eval_kernels = kernels.replace(compile=False, attention=eval_attention, recompute=False)
    for module in model.modules():
        if isinstance(module, KernelModule):
            module.train_kernels = kernels
            module.eval_kernels = eval_kernels


def use_c_kernel(kernels: Kernels, inputs: Tensor) -> bool:
    """Return whether a norm, an activation, a rotation or the loss should run in C."""
    return kernels.native and library.accepts(inputs)


def has_c_kernels() -> bool:
    return library.available()


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _cpu_matmul(left: Tensor, right: Tensor, backend: str) -> Tensor:
    if backend == "native":
        return c_matmul(left, right)
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()  # other strides fall back to a very slow reference kernel
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


# A custom operator is opaque to torch.compile, which can then fuse the code around it.
torch.library.define("pretrainer::matmul", "(Tensor left, Tensor right, str backend) -> Tensor")
torch.library.impl("pretrainer::matmul", "cpu", _cpu_matmul)
torch.library.register_fake(
    "pretrainer::matmul", lambda left, right, _: left.new_empty(*left.shape[:-1], right.shape[-1])
)


def cpu_matmul(left: Tensor, right: Tensor, backend: str) -> Tensor:
    """Return `left @ right` in fp32 from the `native` or `onednn` backend, without a gradient."""
    if backend == "onednn" and not left.is_contiguous():
        # oneDNN needs a row-major left operand, so copy whichever operand is smaller.
        if right.numel() < left.numel():
            return torch.ops.pretrainer.matmul(right.T.contiguous(), left.T, backend).T
        left = left.contiguous()
    return torch.ops.pretrainer.matmul(left, right, backend)
