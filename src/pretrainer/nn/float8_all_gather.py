"""Makes FSDP all-gather the weights of float8 layers in float8, with one scale for each weight.

This halves the traffic of bf16, and each rank casts only its own shard. FSDP's all-gather extension
is attached to the plain local tensors, which the optimizer and the checkpoints go on using.
torchao's tensor subclass would hide those, and fails on shards of unequal size.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torchao.float8 import Float8TrainingTensor, GemmInputRole
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

from pretrainer.nn.float8 import Float8Layer
from pretrainer.parallel.mesh import Mesh, placements


class _ShardedWeight:
    """This rank's rows of a layer's weight, and the scale that all ranks cast their rows with."""

    def __init__(self, layer: Any, mesh: Mesh) -> None:
        self.shard: Tensor = layer.weight._local_tensor
        self.scale = torch.ones((), device=self.shard.device)
        self.dtype = layer.config.cast_config_weight.target_dtype
        self._linear_mm_config = layer.linear_mm_config
        self._group = mesh.groups["dp_shard"]
        self._rows = len(layer.weight)  # of what FSDP gathers
        if (tp := placements(layer.weight).get("tp")) and tp.is_shard(0):
            self._rows //= mesh.dims.tp

    def _padded_shard(self) -> Tensor:
        missing = -(-self._rows // self._group.size()) - len(self.shard)
        return F.pad(self.shard, (0, 0, 0, missing)) if missing else self.shard

    def pre_all_gather(self, mesh: Any, size: Any, stride: Any, module: Any, policy: Any) -> Any:
        rounded = to_fp8_saturated(self._padded_shard().float() * self.scale, self.dtype)
        return (rounded.view(torch.uint8),), None  # not every backend sends float8

    def post_all_gather(
        self, outputs: Sequence[Tensor], metadata: None, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        if out is not None:  # the weight from the first call, whose data and scale are up to date
            return None
        data, role = outputs[0].view(self.dtype), GemmInputRole.WEIGHT
        return Float8TrainingTensor(data, self.scale, dtype, self._linear_mm_config, role), ()

    def gather(self, dtype: torch.dtype) -> Tensor:
        """All-gather the weight in `dtype`, without rounding it to float8."""
        shard = self._padded_shard().to(dtype)
        whole = shard.new_empty(self._group.size() * len(shard), shard.shape[1])
        dist.all_gather(list(whole.split(len(shard))), shard, group=self._group)
        return whole[: self._rows]


class Float8AllGather:
    """Switches sharded layers to float8 all-gathers.

    Create it before the model's first forward pass, and call `update_scales` before each step.
    """

    def __init__(self, layers: Sequence[Float8Layer], mesh: Mesh) -> None:
        self._group = mesh.groups["dp_shard"]
        self._weights = [_ShardedWeight(layer, mesh) for layer in layers]
        for layer, weight in zip(layers, self._weights, strict=True):
            shard: Any = weight.shard
            shard.fsdp_pre_all_gather = weight.pre_all_gather
            shard.fsdp_post_all_gather = weight.post_all_gather
            layer.gather_weight = weight.gather

    @torch.no_grad()
    def update_scales(self) -> None:
        """Compute the scales of all weights with one all-reduce. None may be gathered now."""
        weights = self._weights
        shards = [x.shard if len(x.shard) else x.shard.new_zeros(1) for x in weights]
        maxima = torch.stack(torch._foreach_norm(shards, math.inf)).float()
        dist.all_reduce(maxima, dist.ReduceOp.MAX, self._group)
        scales = amax_to_scale(maxima, weights[0].dtype)
        torch._foreach_copy_([x.scale for x in weights], scales.unbind())
