"""Linear layers whose three matmuls run in float8 while training, with torchao's dynamic scaling.

torchao's own `Float8Linear` replaces a layer, and so would lose its hooks, its LoRA adapter and its
place in FSDP. Here a layer only changes its class, and calls the same autograd function.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Shard
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_linear import matmul_with_hp_or_float8_args

from pretrainer.nn.linear import Linear, matmul_dtype
from pretrainer.nn.lora import add_adapter

Recipe = Literal["tensorwise", "rowwise"]
ROW_ALIGNMENT = 16


def _on_local_shards(
    multiply: Callable[[Tensor, Tensor], Tensor], inputs: Any, weight: Tensor
) -> Tensor:
    """Return `multiply(inputs, weight)`, computed from plain tensors under tensor parallelism.

    Each rank then scales its own shards. On DTensors, every scale would cost an all-reduce.
    """
    if not isinstance(weight, DTensor):
        return multiply(inputs, weight)
    placement: Any
    if weight.placements[0].is_shard(0):  # column-parallel
        local_inputs = inputs.to_local(grad_placements=[Partial()])
        placement = Shard(inputs.ndim - 1)
    else:
        local_inputs = inputs.to_local()
        placement = Partial()
    outputs = multiply(local_inputs, weight.to_local())
    return DTensor.from_local(outputs, weight.device_mesh, [placement], run_check=False)


class Float8Layer(nn.Linear):
    """An `nn.Linear` that multiplies in float8 in training mode, and as before in evaluation."""

    applies_adapter = False
    config: Float8LinearConfig
    linear_mm_config: Any
    # If FSDP all-gathers the weight in float8, evaluation calls this for an unrounded copy.
    gather_weight: Callable[[torch.dtype], Tensor] | None = None

    def _multiply_in_float8(self, inputs: Tensor, weight: Tensor) -> Tensor:
        rows = inputs.to(matmul_dtype(inputs)).reshape(-1, inputs.shape[-1])
        count = len(rows)
        # The weight's gradient sums over the rows, so their number must be aligned too. Rows of
        # zeros change neither a scale nor a sum.
        padding = -count % ROW_ALIGNMENT if count else ROW_ALIGNMENT
        if padding:
            rows = F.pad(rows, (0, 0, 0, padding))
        outputs = matmul_with_hp_or_float8_args.apply(
            rows, weight.t(), self.linear_mm_config, self.config
        )
        if padding:
            outputs = outputs[:count]
        # Autograd forbids changing a view from a custom function in place, as some models would.
        return torch.ops.aten._unsafe_view(outputs, (*inputs.shape[:-1], weight.shape[0]))

    def _multiply_unrounded(self, inputs: Tensor, weight: Tensor) -> Tensor:
        assert self.gather_weight is not None
        inputs = inputs.to(matmul_dtype(inputs))
        return F.linear(inputs, self.gather_weight(inputs.dtype))

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training and self.gather_weight is None:
            return super().forward(inputs)
        # A weight that this layer gathers for itself is unknown to FSDP, and can get no gradient.
        if self.training or torch.is_grad_enabled():
            outputs = _on_local_shards(self._multiply_in_float8, inputs, self.weight)
        else:
            outputs = _on_local_shards(self._multiply_unrounded, inputs, self.weight)
        if self.bias is not None:
            outputs = outputs + self.bias.to(outputs.dtype)
        return add_adapter(self, inputs, outputs) if self.applies_adapter else outputs


class NativeFloat8Layer(Float8Layer, Linear):
    """A converted `Linear`, which keeps its CPU backends for evaluation."""

    applies_adapter = True


def convert_to_float8(layers: Iterable[Any], recipe: Recipe, emulate: bool) -> None:
    """Convert layers of the class `Linear` or `nn.Linear` in place. Their parameters stay.

    With `emulate`, the operands are rounded to float8 but multiplied in fp32, on any device.
    """
    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate)
    # This also applies torchao's workarounds for the compiler.
    template = convert_to_float8_training(nn.Linear(1, 1, device="meta"), config=config)
    for layer in layers:
        layer.__class__ = {Linear: NativeFloat8Layer, nn.Linear: Float8Layer}[type(layer)]
        layer.config, layer.linear_mm_config = config, template.linear_mm_config
