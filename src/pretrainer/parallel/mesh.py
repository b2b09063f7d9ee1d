"""A layout as a device mesh, and this rank's place in it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pretrainer.parallel.config import ParallelDims
from pretrainer.parallel.shard_spec import ShardSpec, cut, whole_box
from pretrainer.parallel.watchdog import NEVER

AXES = ("pp", "dp_replicate", "dp_shard", "tp")
BUCKET = 2**24  # entries that are added up in one call


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.numel() > BUCKET:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    yield from [bucket] * bool(bucket)


class Mesh:
    """Beside its axes it has the groups `model` (shards by tensor) and `ends` (of a pipeline)."""

    def __init__(self, device: torch.device, layout: ParallelDims | None = None) -> None:
        self.device, self.dims = device, layout or ParallelDims()
        self.device_mesh: Any = None
        self.groups: dict[str, Any] = {}  # of more than one rank
        self.pp_rank = self.dp_replicate_rank = self.dp_shard_rank = self.tp_rank = 0
        if self.dims != ParallelDims():
            self._connect(self.dims)
        self.dp_rank = self.dp_replicate_rank * self.dims.dp_shard + self.dp_shard_rank
        self.is_last_stage = self.pp_rank == self.dims.pp - 1
        self.is_loss_rank = (
            self.is_last_stage and not self.tp_rank
        )  # whether its losses are the ones that count

    def _connect(self, layout: ParallelDims) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        sizes = tuple(getattr(layout, axis) for axis in AXES)
        self.device_mesh = init_device_mesh(self.device.type, sizes, mesh_dim_names=AXES)
        self.pp_rank, self.dp_replicate_rank, self.dp_shard_rank, self.tp_rank = (
            self.device_mesh.get_coordinate()
        )
        self.groups = {x: self.device_mesh.get_group(x) for x in AXES if getattr(layout, x) > 1}
        stage = layout.world_size // layout.pp
        if layout.tp > 1:
            self.groups["model"] = dist.new_subgroups(layout.dp_shard * layout.tp)[0]
        if layout.pp > 1:
            ends = [[rank, layout.world_size - stage + rank] for rank in range(stage)]
            self.groups["pp_ends"] = dist.new_subgroups_by_enumeration(ends)[0]
        # NCCL connects at a group's first call, and that is where a wrong network hangs.
        for group in filter(None, (dist.group.WORLD, *self.groups.values())):
            if dist.get_backend(group) != "fake":  # which never waits, and refuses a timeout
                group.set_timeout(NEVER)
            dist.all_reduce(probe := torch.ones(1, device=self.device), group=group)
            probe.item()

    def shard_spec(self, shape: tuple[int, ...], axis: int | None, first: bool = True) -> ShardSpec:
        """Describe a weight that tensor parallelism cuts along `axis`, and sharding by rows."""
        layout, whole = self.dims, whole_box(shape)
        ways = 1 if axis is None else layout.tp
        boxes = tuple(
            cut(cut(whole, axis or 0, way, ways), 0, shard, layout.dp_shard)
            for shard in range(layout.dp_shard)
            for way in range(ways)
        )
        return ShardSpec(
            tuple(shape),
            boxes,
            self.dp_shard_rank * ways + self.tp_rank % ways,
            self.groups.get("model" if ways > 1 else "dp_shard"),
            self.groups.get("dp_replicate"),
            first and not self.dp_replicate_rank and self.tp_rank < ways,
        )

    def global_sum(self, values: Tensor, counted: bool = True) -> Tensor:
        """Return the sum over all ranks whose values are `counted`; the same on each."""
        if self.dims.world_size > 1:
            dist.all_reduce(values := values.clone() if counted else torch.zeros_like(values))
        return values

    def all_reduce_(self, tensors: Sequence[Tensor], group: str) -> None:
        """Replace each tensor by its sum over a group."""
        for bucket in _buckets(tensors) if group in self.groups else ():
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            dist.all_reduce(flat, group=self.groups[group])
            for tensor, total in zip(bucket, flat.split([x.numel() for x in bucket]), strict=True):
                tensor.copy_(total.view_as(tensor))
