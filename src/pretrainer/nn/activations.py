"""Activation functions by name."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from pretrainer.nn.config import Kernels
from pretrainer.nn.kernels import C_ACTIVATIONS, c_activation, use_c_kernel


def _relu2(inputs: Tensor) -> Tensor:
    return F.relu(inputs).square()


def _quick_gelu(inputs: Tensor) -> Tensor:
    return inputs * (1.702 * inputs).sigmoid()


def _linear(inputs: Tensor) -> Tensor:
    return inputs


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_fast": partial(F.gelu, approximate="tanh"),
    "quick_gelu": _quick_gelu,
    "relu": F.relu,
    "relu2": _relu2,
    "silu": F.silu,
    "linear": _linear,
}


def activate(name: str, inputs: Tensor, kernels: Kernels, up: Tensor | None = None) -> Tensor:
    """Apply the activation `name`. Given `up`, return `activation(inputs) * up`, as in SwiGLU."""
    if name in C_ACTIVATIONS and use_c_kernel(kernels, inputs):
        return c_activation(name, inputs, up)
    outputs = ACTIVATIONS[name](inputs)
    return outputs if up is None else outputs * up
