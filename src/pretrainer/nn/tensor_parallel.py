"""Tensor parallelism (Shoeybi et al., 2019): each rank computes some heads or hidden units.

A branch takes the same input on every rank and gives each a part of a sum. Between these two ends
all tensors are plain and local, so every fast path serves unchanged.
"""

from typing import Any

from torch import Tensor, nn

from pretrainer.nn.linear import apply_linear, linear

# The axis along which a branch's weights are cut. The output's bias stays whole.
AXES = {
    **{
        f"{x}.{kind}": 0
        for x in ("query", "key", "value", "gate", "up")
        for kind in ("weight", "bias")
    },
    "output.weight": 1,
}


def copy_to_tp_region(inputs: Tensor, mesh: Any) -> Tensor:
    """Return `inputs`, whose gradient is then added up over the ranks of `mesh`, if any."""
    if mesh is None:
        return inputs
    from torch.distributed.tensor import DTensor, Partial, Replicate

    return DTensor.from_local(inputs, mesh, [Replicate()]).to_local(grad_placements=[Partial()])


def reduce_from_tp_region(layer: nn.Linear, inputs: Tensor, mesh: Any, backend: str) -> Tensor:
    """Apply a branch's last layer, and add up the ranks' parts."""
    if mesh is None:
        return apply_linear(layer, inputs, backend)
    from torch.distributed.tensor import DTensor, Partial

    part = linear(inputs, layer.weight, None, backend)
    outputs = DTensor.from_local(part, mesh, [Partial()]).full_tensor()
    return outputs if layer.bias is None else outputs + layer.bias
