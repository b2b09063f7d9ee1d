"""A rank's part of a tensor that is spread over several, and sums and functions of the whole."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

Slices = tuple[range, ...]  # the indexes along each axis


def whole_box(shape: tuple[int, ...]) -> Slices:
    return tuple(map(range, shape))


def slices(box: Slices) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in box)


def volume(box: Slices) -> int:
    return math.prod(map(len, box))


def cut(box: Slices, axis: int, index: int, count: int) -> Slices:
    """Return one of `count` chunks, as FSDP cuts them: the last may be short or empty."""
    span, size = box[axis], -(-len(box[axis]) // count)
    return (*box[:axis], span[index * size : (index + 1) * size], *box[axis + 1 :])


class LocalShard(NamedTuple):
    """The values in `box` of a tensor of `shape`."""

    values: Tensor
    shape: tuple[int, ...]
    box: Slices


@dataclass(frozen=True)
class ShardSpec:
    shape: tuple[int, ...]  # of the whole
    boxes: tuple[Slices, ...]  # of each rank in `group`
    index: int = 0
    group: Any = None  # the ranks that together hold it once
    copies: Any = None  # the ranks that hold this very part, and share the work on it
    first: bool = True  # whether this is the copy that is counted and saved

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "ShardSpec":
        return cls(tuple(shape), (whole_box(shape),))

    @property
    def box(self) -> Slices:
        return self.boxes[self.index]

    def piece(self, values: Tensor) -> LocalShard:
        return LocalShard(values, self.shape, self.box)

    def of(self, whole: Tensor) -> Tensor:
        """Return this part of `whole`, whose axes of length 1 may stand for longer ones."""
        axes = zip(slices(self.box), whole.shape, self.shape, strict=True)
        return whole[tuple(part if length == full else slice(None) for part, length, full in axes)]

    def mean(self, values: Tensor, axis: int | None = None) -> Tensor:
        """Return the whole tensor's mean, or all its means along `axis`, which is kept."""
        if self.group is None:
            return values.mean() if axis is None else values.mean(axis, keepdim=True)
        if axis is None:
            sums = values.sum()
        else:
            axis %= values.ndim
            sums = values.new_zeros(*self.shape[:axis], 1, *self.shape[axis + 1 :])
            if values.numel():
                self.of(sums).copy_(values.sum(axis, keepdim=True))
        dist.all_reduce(sums, group=self.group)
        return sums / (math.prod(self.shape) // sums.numel())

    @property
    def workers(self) -> int:
        return len(self.boxes) * (self.copies.size() if self.copies else 1)

    def on_wholes(self, stack: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `function` to a stack of whole tensors, given and returned as parts like this.

        Each whole exists on one rank only, so the work and the memory are shared.
        """
        if self.copies is None:
            return self._on_wholes(stack, function)
        if 2 * len(stack) < self.copies.size():
            # An all-gather would be mostly padding, with a matrix of zeros from each idle rank.
            results, rank = torch.zeros_like(stack), self.copies.rank()
            if rank < len(stack):
                results[rank : rank + 1] = self._on_wholes(stack[rank : rank + 1], function)
            dist.all_reduce(results, group=self.copies)
            return results
        each = -(-len(stack) // self.copies.size())
        results = stack.new_zeros(self.copies.size(), each, *stack.shape[1:])
        own = torch.zeros_like(results[0])
        if len(share := stack[self.copies.rank() * each :][:each]):
            own[: len(share)] = self._on_wholes(share, function)
        dist.all_gather(list(results), own, self.copies)
        return results.flatten(0, 1)[: len(stack)]

    def _on_wholes(self, stack: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        if self.group is None:
            return function(stack)
        ranks = len(self.boxes)
        counts = [len(range(rank, len(stack), ranks)) for rank in range(ranks)]
        own = counts[self.index]
        given = [count * volume(self.box) for count in counts]
        taken = [own * volume(box) for box in self.boxes]
        flat = stack.new_empty(sum(taken))
        dist.all_to_all_single(flat, stack.flatten(), taken, given, self.group)
        wholes = stack.new_empty(own, *self.shape)
        places = [(slice(None), *slices(box)) for box in self.boxes]
        for place, values in zip(places, flat.split(taken), strict=True):
            wholes[place] = values.view_as(wholes[place])
        wholes = function(wholes) if own else wholes
        for place, values in zip(places, flat.split(taken), strict=True):
            values.view_as(wholes[place]).copy_(wholes[place])
        dist.all_to_all_single(
            results := stack.new_empty(sum(given)), flat, given, taken, self.group
        )
        return results.view_as(stack)
