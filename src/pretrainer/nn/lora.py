"""LoRA: low-rank adapters on linear layers (Hu et al., 2021)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.nn.config import Lora
from pretrainer.nn.dropout import dropout
from pretrainer.nn.param_spec import ParamSpec
from pretrainer.parallel.shard_spec import Slices

LORA_A, LORA_B = "lora_A", "lora_B"  # an adapter's two parameters, named as in peft


def is_adapter(name: str) -> bool:
    return name.endswith((LORA_A, LORA_B))


def is_transposed(layer: nn.Module) -> bool:
    """Return whether `layer` stores its weight as (inputs, outputs), as GPT-2's `Conv1D` does."""
    return type(layer).__name__ == "Conv1D"


def add_adapter(layer: Any, inputs: Tensor, outputs: Tensor) -> Tensor:
    """Add the output of the layer's adapter, if it has one, to the layer's `outputs`."""
    if (lora := getattr(layer, "lora", None)) is None:
        return outputs
    scale, dropout_p = lora
    low_rank = F.linear(
        dropout(inputs, dropout_p if layer.training else 0.0), getattr(layer, LORA_A)
    )
    return outputs + F.linear(low_rank * scale, getattr(layer, LORA_B))


def _adapter_hook(layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
    return add_adapter(layer, inputs[0], outputs)


def attach_adapter(layer: Any, lora: Lora) -> None:
    """Give a linear layer an uninitialised adapter."""
    outputs, inputs = layer.weight.T.shape if is_transposed(layer) else layer.weight.shape
    for name, size in ((LORA_A, (lora.rank, inputs)), (LORA_B, (outputs, lora.rank))):
        layer.register_parameter(name, nn.Parameter(torch.empty(size, device=layer.weight.device)))
    layer.lora = lora.scale, lora.dropout
    layer.param_specs = dict.fromkeys((LORA_A, LORA_B), ParamSpec("vector"))  # too narrow for Muon
    if not getattr(layer, "applies_adapter", False):
        layer.register_forward_hook(_adapter_hook)


def merging_reader(model: nn.Module, read: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a reader of the weights of `model`, so that it merges each adapter into its layer.

    The result is in fp32. Like `read`, the new reader takes a name and, optionally, a box.
    """
    layers: dict[str, Any] = {name: x for name, x in model.named_modules() if hasattr(x, "lora")}

    def read_merged(name: str, box: Slices | None = None) -> Tensor:
        owner = name.removesuffix(".weight")
        if owner not in layers:
            return read(name, box)
        layer = layers[owner]
        transposed = is_transposed(layer)
        up_box = down_box = None
        if box is not None:
            outputs, inputs = reversed(box) if transposed else box
            ranks = range(len(getattr(layer, LORA_A)))
            up_box, down_box = (outputs, ranks), (ranks, inputs)
        up, down = read(f"{owner}.{LORA_B}", up_box), read(f"{owner}.{LORA_A}", down_box)
        delta = up @ down * layer.lora[0]
        return read(name, box) + (delta.T if transposed else delta)

    return read_merged
