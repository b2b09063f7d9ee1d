"""A layout as a device mesh, and this rank's place in it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pretrainer.parallel.config import RankLayout
from pretrainer.parallel.shard_spec import Part, cut, whole_box
from pretrainer.parallel.watchdog import NEVER

AXES = ("pipeline", "replicas", "shards", "tensor")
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


class Grid:
    """Beside its axes it has the groups `model` (shards by tensor) and `ends` (of a pipeline)."""

    def __init__(self, device: torch.device, layout: RankLayout | None = None) -> None:
        self.device, self.layout = device, layout or RankLayout()
        self.mesh: Any = None
        self.groups: dict[str, Any] = {}  # of more than one rank
        self.stage = self.replica = self.shard = self.tensor = 0
        if self.layout != RankLayout():
            self._connect(self.layout)
        self.data_rank = self.replica * self.layout.shards + self.shard
        self.last = self.stage == self.layout.pipeline - 1
        self.scores = self.last and not self.tensor  # whether its losses are the ones that count

    def _connect(self, layout: RankLayout) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        sizes = tuple(getattr(layout, axis) for axis in AXES)
        self.mesh = init_device_mesh(self.device.type, sizes, mesh_dim_names=AXES)
        self.stage, self.replica, self.shard, self.tensor = self.mesh.get_coordinate()
        self.groups = {x: self.mesh.get_group(x) for x in AXES if getattr(layout, x) > 1}
        stage = layout.ranks // layout.pipeline
        if layout.tensor > 1:
            self.groups["model"] = dist.new_subgroups(layout.shards * layout.tensor)[0]
        if layout.pipeline > 1:
            ends = [[rank, layout.ranks - stage + rank] for rank in range(stage)]
            self.groups["ends"] = dist.new_subgroups_by_enumeration(ends)[0]
        # NCCL connects at a group's first call, and that is where a wrong network hangs.
        for group in filter(None, (dist.group.WORLD, *self.groups.values())):
            if dist.get_backend(group) != "fake":  # which never waits, and refuses a timeout
                group.set_timeout(NEVER)
            dist.all_reduce(probe := torch.ones(1, device=self.device), group=group)
            probe.item()

    def part(self, shape: tuple[int, ...], axis: int | None, first: bool = True) -> Part:
        """Describe a weight that tensor parallelism cuts along `axis`, and sharding by rows."""
        layout, whole = self.layout, whole_box(shape)
        ways = 1 if axis is None else layout.tensor
        boxes = tuple(
            cut(cut(whole, axis or 0, way, ways), 0, shard, layout.shards)
            for shard in range(layout.shards)
            for way in range(ways)
        )
        return Part(
            tuple(shape),
            boxes,
            self.shard * ways + self.tensor % ways,
            self.groups.get("model" if ways > 1 else "shards"),
            self.groups.get("replicas"),
            first and not self.replica and self.tensor < ways,
        )

    def total(self, values: Tensor, counted: bool = True) -> Tensor:
        """Return the sum over all ranks whose values are `counted`; the same on each."""
        if self.layout.ranks > 1:
            dist.all_reduce(values := values.clone() if counted else torch.zeros_like(values))
        return values

    def add_up(self, tensors: Sequence[Tensor], group: str) -> None:
        """Replace each tensor by its sum over a group."""
        for bucket in _buckets(tensors) if group in self.groups else ():
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            dist.all_reduce(flat, group=self.groups[group])
            for tensor, total in zip(bucket, flat.split([x.numel() for x in bucket]), strict=True):
                tensor.copy_(total.view_as(tensor))
