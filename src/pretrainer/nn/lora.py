"""Low-rank adapters on linear layers (Hu et al., 2021)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.nn.config import Lora
from pretrainer.nn.dropout import dropout

DOWN, UP = "lora_A", "lora_B"  # a layer's two new parameters, under peft's names


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP))


def transposed(layer: nn.Module) -> bool:
    """GPT-2's layers in `transformers` hold their weight as (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D"


def adapted(layer: Any, inputs: Tensor, outputs: Tensor) -> Tensor:
    """Add to a layer's outputs those of its adapter, if it has one."""
    if (lora := getattr(layer, "lora", None)) is None:
        return outputs
    scale, rate = lora
    narrow = F.linear(dropout(inputs, rate * layer.training), getattr(layer, DOWN))
    return outputs + F.linear(narrow * scale, getattr(layer, UP))


def _after_forward(layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
    return adapted(layer, inputs[0], outputs)


def attach(layer: Any, lora: Lora) -> None:
    outputs, inputs = layer.weight.shape[:: -1 if transposed(layer) else 1]
    for name, size in ((DOWN, (lora.rank, inputs)), (UP, (outputs, lora.rank))):
        layer.register_parameter(name, nn.Parameter(torch.empty(size, device=layer.weight.device)))
    layer.lora = lora.scale, lora.dropout
    layer.register_forward_hook(_after_forward)


def first_values(name: str, like: Tensor, generator: torch.Generator) -> Tensor:
    """As in peft, an adapter starts with no effect."""
    bound = like.shape[1] ** -0.5 * name.endswith(DOWN)
    return torch.empty(like.shape).uniform_(-bound, bound, generator=generator)


def merged(model: nn.Module, read: Callable[[str], Tensor]) -> Callable[[str], Tensor]:
    """Turn a reader of the weights of `model` into one of an equal model without adapters."""
    layers: dict[str, Any] = {name: x for name, x in model.named_modules() if hasattr(x, "lora")}

    def read_merged(name: str) -> Tensor:
        owner = name.removesuffix(".weight")
        if owner not in layers:
            return read(name)
        change = read(f"{owner}.{UP}") @ read(f"{owner}.{DOWN}") * layers[owner].lora[0]
        return read(name) + (change.T if transposed(layers[owner]) else change)

    return read_merged
