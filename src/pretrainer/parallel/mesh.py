"""The device mesh, its process groups, and this rank's coordinates in it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pretrainer.parallel.config import ParallelDims
from pretrainer.parallel.shard_spec import ShardSpec, chunk_box, whole_box
from pretrainer.parallel.shared_memory import SharedMemoryGroup
from pretrainer.parallel.watchdog import NEVER

DIM_NAMES = ("pp", "dp_replicate", "dp_shard", "tp")
EXPERT_DIM_NAMES = ("pp", "expert_replicate", "expert_shard", "ep")
BUCKET_SIZE = 2**24  # the elements in one all-reduce


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.numel() > BUCKET_SIZE:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    if bucket:
        yield bucket


def placements(weight: Any) -> dict[str, Any]:
    """Return a DTensor's placement on each mesh dimension by name. A plain tensor has none."""
    if not hasattr(weight, "placements"):
        return {}
    return dict(zip(weight.device_mesh.mesh_dim_names, weight.placements, strict=True))


class Mesh:
    """The ranks as a mesh with the dimensions `pp`, `dp_replicate`, `dp_shard` and `tp`.

    `groups` has a process group for each dimension of more than one rank, and three more where
    they are needed. `dp_shard_tp` spans those two dimensions, `cp` has the neighbouring
    data-parallel ranks that split a sequence, and `pp_ends` has the first and the last stage.

    `connect_experts` adds a second mesh over the same ranks, with `EXPERT_DIM_NAMES`, and its
    groups. Of those, `expert_shard_ep` spans two dimensions, and so holds each expert once.
    """

    def __init__(self, device: torch.device, dims: ParallelDims | None = None) -> None:
        self.device = device
        self.dims = dims or ParallelDims()
        self.device_mesh: Any = None
        self.expert_mesh: Any = None
        self.groups: dict[str, Any] = {}
        self.pp_rank = self.dp_replicate_rank = self.dp_shard_rank = self.tp_rank = 0
        if self.dims != ParallelDims():
            self._connect(self.dims)
        weight_rank = self.dp_replicate_rank * self.dims.dp_shard + self.dp_shard_rank
        self.dp_rank, self.cp_rank = divmod(weight_rank, self.dims.cp)
        self.stages = range(self.pp_rank, self.dims.num_stages, self.dims.pp)  # on this rank
        self.is_last_stage = self.pp_rank == self.dims.pp - 1
        self.is_first_of_stage = not weight_rank and not self.tp_rank
        # The ranks that split a sequence compute the same loss, which must be counted only once.
        self.is_loss_rank = self.is_last_stage and not self.tp_rank and not self.cp_rank

    def _connect(self, dims: ParallelDims) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        sizes = tuple(getattr(dims, name) for name in DIM_NAMES)
        self.device_mesh = init_device_mesh(self.device.type, sizes, mesh_dim_names=DIM_NAMES)
        self.pp_rank, self.dp_replicate_rank, self.dp_shard_rank, self.tp_rank = (
            self.device_mesh.get_coordinate()
        )
        self.groups = {x: self.device_mesh.get_group(x) for x in DIM_NAMES if getattr(dims, x) > 1}
        if dims.tp > 1:
            self.groups["dp_shard_tp"] = dist.new_subgroups(dims.dp_shard * dims.tp)[0]
        if dims.cp > 1:
            members = torch.arange(dims.world_size).view(-1, dims.cp, dims.tp).mT.flatten(0, 1)
            self.groups["cp"] = dist.new_subgroups_by_enumeration(members.tolist())[0]
        if dims.pp > 1:
            stage_size = dims.world_size // dims.pp
            ends = [[rank, dims.world_size - stage_size + rank] for rank in range(stage_size)]
            self.groups["pp_ends"] = dist.new_subgroups_by_enumeration(ends)[0]
        self._open_groups([dist.group.WORLD, *self.groups.values()])

    def connect_experts(self) -> None:
        """Build the experts' mesh, unless it exists. All ranks must call this."""
        from torch.distributed.device_mesh import init_device_mesh

        if self.expert_mesh is not None:
            return
        dims, names = self.dims, EXPERT_DIM_NAMES
        sizes = tuple(getattr(dims, name) for name in names)
        self.expert_mesh = init_device_mesh(self.device.type, sizes, mesh_dim_names=names)
        groups = {x: self.expert_mesh.get_group(x) for x in names[1:] if getattr(dims, x) > 1}
        if dims.expert_shard * dims.ep > 1:
            groups["expert_shard_ep"] = dist.new_subgroups(dims.expert_shard * dims.ep)[0]
        self.groups |= groups
        self._open_groups(groups.values())

    def _open_groups(self, groups: Iterable[Any]) -> None:
        """Use each group once, since NCCL connects only then, and a wrong network hangs there."""
        for group in filter(None, groups):
            if dist.get_backend(group) != "fake":  # which never waits, and refuses a timeout
                group.set_timeout(NEVER)
            probe = torch.ones(1, device=self.device)
            dist.all_reduce(probe, group=group)
            probe.item()

    def shared_memory(self, group: str) -> SharedMemoryGroup | None:
        """Connect the named group through shared memory, if it has CPU ranks on one machine."""
        if self.device.type != "cpu" or group not in self.groups:
            return None
        return SharedMemoryGroup.connect(self.groups[group])

    def shard_spec(self, weight: Tensor, primary: bool = True) -> ShardSpec:
        """Describe a parameter's shards, which follow from its placements if it is a DTensor.

        FSDP divides what tensor parallelism has left on a rank. `primary` is false for the last
        pipeline stage's copy of a tied weight.
        """
        dims, shape = self.dims, tuple(weight.shape)
        whole = whole_box(shape)
        axes = {name: getattr(x, "dim", None) for name, x in placements(weight).items()}
        tp_axis, fsdp_axis = axes.get("tp"), axes.get("dp_shard") or 0
        tp_size = 1 if tp_axis is None else dims.tp
        tp_boxes = [chunk_box(whole, tp_axis or 0, rank, tp_size) for rank in range(tp_size)]
        boxes = tuple(
            chunk_box(box, fsdp_axis, shard, dims.dp_shard)
            for shard in range(dims.dp_shard)
            for box in tp_boxes
        )
        return ShardSpec(
            shape,
            boxes,
            self.dp_shard_rank * tp_size + self.tp_rank % tp_size,
            self.groups.get("dp_shard_tp" if tp_size > 1 else "dp_shard"),
            self.groups.get("dp_replicate"),
            primary and not self.dp_replicate_rank and self.tp_rank < tp_size,
        )

    def expert_shard_spec(self, weight: Tensor) -> ShardSpec:
        """Describe the shards of stacked experts, of which `weight` has this rank's experts."""
        dims = self.dims
        shape = (len(weight) * dims.ep, weight.shape[1])
        _, replica, shard_rank, ep_rank = self.expert_mesh.get_coordinate()
        owned = [chunk_box(whole_box(shape), 0, rank, dims.ep) for rank in range(dims.ep)]
        boxes = tuple(
            chunk_box(box, 0, shard, dims.expert_shard)
            for shard in range(dims.expert_shard)
            for box in owned
        )
        groups = self.groups.get("expert_shard_ep"), self.groups.get("expert_replicate")
        return ShardSpec(shape, boxes, shard_rank * dims.ep + ep_rank, *groups, not replica)

    def global_sum(self, values: Tensor, counted: bool = True) -> Tensor:
        """All-reduce `values` over all ranks. A rank that is not `counted` contributes zeros."""
        if self.dims.world_size > 1:
            values = values.clone() if counted else torch.zeros_like(values)
            dist.all_reduce(values)
        return values

    def all_reduce_(self, tensors: Sequence[Tensor], group: str) -> None:
        """Sum each tensor in place over the named group, in buckets, if the mesh has that group."""
        if group not in self.groups:
            return
        for bucket in _buckets(tensors):
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            dist.all_reduce(flat, group=self.groups[group])
            for tensor, total in zip(bucket, flat.split([x.numel() for x in bucket]), strict=True):
                tensor.copy_(total.view_as(tensor))
