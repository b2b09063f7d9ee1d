"""Tensor parallelism (Shoeybi et al., 2019): each rank computes some heads or some MLP units.

An attention or feed-forward module gets the same input on every rank, and its last layer
all-reduces the ranks' partial sums. In between all tensors are plain local ones, so every kernel
works unchanged.
"""

from typing import Any

from torch import Tensor, nn

from pretrainer.core.errors import UserError
from pretrainer.nn.linear import Linear, linear

# The axis along which each weight is split. The output layer's bias is replicated.
_SPLIT_AXES = {"output.weight": 1} | {
    f"{layer}.{key}": 0
    for layer in ("query", "key", "value", "gate", "up")
    for key in ("weight", "bias")
}


def copy_to_tp_region(inputs: Tensor, tp_mesh: Any) -> Tensor:
    """Return `inputs` unchanged, but all-reduce their gradient over `tp_mesh` if there is one."""
    if tp_mesh is None:
        return inputs
    from torch.distributed.tensor import DTensor, Partial, Replicate

    replicated = DTensor.from_local(inputs, tp_mesh, [Replicate()])
    return replicated.to_local(grad_placements=[Partial()])


class RowParallelLinear(Linear):
    """A linear layer that holds some input columns, and all-reduces its partial outputs."""

    tp_mesh: Any = None

    def forward(self, inputs: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Partial

        partial = linear(inputs, self.weight, None, self.kernels.matmul)
        outputs = DTensor.from_local(partial, self.tp_mesh, [Partial()]).full_tensor()
        return outputs if self.bias is None else outputs + self.bias


def split_module(module: Any, tp_mesh: Any) -> dict[str, int]:
    """Shrink an attention or feed-forward module on the meta device to one rank's share.

    Return the axis along which each split parameter is cut. The module must have a `tp_mesh`
    attribute and pass its input through `copy_to_tp_region`, or its gradients would be wrong.
    """
    if not hasattr(module, "tp_mesh"):
        raise UserError(
            f"parallel.tensor: {type(module).__name__} does not support tensor parallelism. "
            "Remove parallel.tensor."
        )
    whole = module.output
    module.output = RowParallelLinear(whole.in_features, whole.out_features, device="meta")
    module.output.weight, module.output.bias = whole.weight, whole.bias
    for child in module.modules():
        if hasattr(child, "tp_mesh"):
            child.tp_mesh = tp_mesh
    axes = {name: _SPLIT_AXES[name] for name, _ in module.named_parameters() if name in _SPLIT_AXES}
    for name, axis in axes.items():
        weight = module.get_parameter(name)
        shard = weight.chunk(tp_mesh.size(), axis)[0].contiguous()
        layer, key = name.split(".")
        setattr(getattr(module, layer), key, nn.Parameter(shard, weight.requires_grad))
    return axes
