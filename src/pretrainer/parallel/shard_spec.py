"""Describes how a tensor is sharded over ranks, and computes functions of the whole tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

Slices = tuple[range, ...]  # a box: the range of indices along each axis


def whole_box(shape: tuple[int, ...]) -> Slices:
    return tuple(map(range, shape))


def slices(box: Slices) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in box)


def volume(box: Slices) -> int:
    return math.prod(map(len, box))


def chunk_box(box: Slices, axis: int, index: int, count: int) -> Slices:
    """Return chunk `index` of `count` along `axis`. As in FSDP, the last may be short or empty."""
    if count == 1:
        return box
    span = box[axis]
    size = -(-len(span) // count)
    return (*box[:axis], span[index * size : (index + 1) * size], *box[axis + 1 :])


class LocalShard(NamedTuple):
    """One shard's values, and their `box` within a whole tensor of `shape`."""

    values: Tensor
    shape: tuple[int, ...]
    box: Slices


@dataclass(frozen=True)
class ShardSpec:
    """Says which part of a tensor each rank holds."""

    shape: tuple[int, ...]  # of the whole tensor
    boxes: tuple[Slices, ...]  # the shard of each rank in `group`
    index: int = 0  # this rank's position in `group`
    group: Any = None  # the process group whose shards make up the whole tensor
    replica_group: Any = None  # the process group of the replicas that hold this same shard
    is_primary: bool = True  # whether this replica is the one that is saved, and counted in norms

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "ShardSpec":
        return cls(tuple(shape), (whole_box(shape),))

    @property
    def box(self) -> Slices:
        return self.boxes[self.index]

    def local_shard(self, values: Tensor) -> LocalShard:
        return LocalShard(values, self.shape, self.box)

    def slice_of(self, whole: Tensor) -> Tensor:
        """Return this rank's shard of `whole`. An axis of length 1 is kept, for broadcasting."""
        axes = zip(slices(self.box), whole.shape, self.shape, strict=True)
        return whole[tuple(part if length == full else slice(None) for part, length, full in axes)]

    def mean(self, values: Tensor, axis: int | None = None) -> Tensor:
        """Return the whole tensor's mean, given its local `values`. A reduced `axis` is kept."""
        if self.group is None:
            return values.mean() if axis is None else values.mean(axis, keepdim=True)
        if axis is None:
            sums = values.sum()
        else:
            axis %= values.ndim
            sums = values.new_zeros(*self.shape[:axis], 1, *self.shape[axis + 1 :])
            if values.numel():
                self.slice_of(sums).copy_(values.sum(axis, keepdim=True))
        dist.all_reduce(sums, group=self.group)
        return sums / (math.prod(self.shape) // sums.numel())

    @property
    def num_ranks(self) -> int:
        """The number of ranks that hold a shard of this tensor, over all replicas."""
        return len(self.boxes) * (self.replica_group.size() if self.replica_group else 1)

    def map_whole_tensors(self, stack: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `function` to a stack of whole tensors, given and returned as local shards.

        Each whole tensor is assembled on only one rank, which spreads the work and the memory.
        """
        if self.replica_group is None:
            return self._map_within_replica(stack, function)
        if 2 * len(stack) < self.replica_group.size():
            # An all-gather would be mostly padding, with a matrix of zeros from each idle rank.
            results = torch.zeros_like(stack)
            rank = self.replica_group.rank()
            if rank < len(stack):
                results[rank : rank + 1] = self._map_within_replica(
                    stack[rank : rank + 1], function
                )
            dist.all_reduce(results, group=self.replica_group)
            return results
        per_replica = -(-len(stack) // self.replica_group.size())
        results = stack.new_zeros(self.replica_group.size(), per_replica, *stack.shape[1:])
        local = torch.zeros_like(results[0])
        share = stack[self.replica_group.rank() * per_replica :][:per_replica]
        if len(share):
            local[: len(share)] = self._map_within_replica(share, function)
        dist.all_gather(list(results), local, self.replica_group)
        return results.flatten(0, 1)[: len(stack)]

    def _map_within_replica(self, stack: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Assemble whole tensors by an all-to-all, apply `function`, and send the shards back."""
        if self.group is None:
            return function(stack)
        ranks = len(self.boxes)
        counts = [len(range(rank, len(stack), ranks)) for rank in range(ranks)]
        local_count = counts[self.index]
        shard_sizes = [count * volume(self.box) for count in counts]
        gathered_sizes = [local_count * volume(box) for box in self.boxes]
        flat = stack.new_empty(sum(gathered_sizes))
        dist.all_to_all_single(flat, stack.flatten(), gathered_sizes, shard_sizes, self.group)
        wholes = stack.new_empty(local_count, *self.shape)
        regions = [(slice(None), *slices(box)) for box in self.boxes]
        for region, values in zip(regions, flat.split(gathered_sizes), strict=True):
            wholes[region] = values.view_as(wholes[region])
        wholes = function(wholes) if local_count else wholes
        for region, values in zip(regions, flat.split(gathered_sizes), strict=True):
            values.view_as(wholes[region]).copy_(wholes[region])
        results = stack.new_empty(sum(shard_sizes))
        dist.all_to_all_single(results, flat, shard_sizes, gathered_sizes, self.group)
        return results.view_as(stack)
