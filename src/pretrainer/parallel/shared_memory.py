"""Collectives through shared memory, for CPU ranks on one machine.

Gloo sends through TCP sockets even there, which takes several times as long. No core is free to
hide that time behind the backward pass. Gloo still provides the barriers, so a rank that dies is
noticed as in any other collective.
"""

import mmap
import os
import secrets
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pretrainer.core.memory_files import create_memory_file

WINDOW_BYTES = 2**24  # what one rank writes between two barriers, at most


def _map_if_same_file(pid: int, descriptor: int, token: int, size: int) -> mmap.mmap | None:
    """Map another process's memory file, unless that process is on another machine."""
    path = f"/proc/{pid}/fd/{descriptor}"
    try:
        if f"pretrainer-{token}" not in os.readlink(path):
            return None
        with open(path, "r+b") as file:
            return mmap.mmap(file.fileno(), size)
    except OSError:
        return None


class SharedMemoryGroup:
    """Reduce-scatter, all-gather and all-reduce. Sums are in a fixed order, so runs repeat."""

    def __init__(self, group: dist.ProcessGroup, memory: mmap.mmap) -> None:
        self._group = group
        self._rank, self._size = group.rank(), group.size()
        # With two sets of windows used in turn, a round needs one barrier instead of two.
        self._windows = torch.frombuffer(memory, dtype=torch.uint8).view(2, self._size, -1)
        self._turn = 0

    @classmethod
    def connect(cls, group: dist.ProcessGroup) -> "SharedMemoryGroup | None":
        """Return the shared memory of a group's ranks, or None if they cannot all map it.

        The memory has no name in /dev/shm, which is small in containers, and it ends with the job.
        """
        if dist.get_backend(group) == "fake":
            return None
        size = 2 * group.size() * WINDOW_BYTES
        address = torch.zeros(3, dtype=torch.int64)
        descriptor = None
        if group.rank() == 0 and sys.platform == "linux":
            token = secrets.randbits(62)
            descriptor = create_memory_file(f"pretrainer-{token}")
            os.ftruncate(descriptor, size)
            address = torch.tensor([os.getpid(), descriptor, token])
        dist.all_reduce(address, group=group)
        pid, number, token = address.tolist()
        memory = _map_if_same_file(pid, number, token, size)
        mapped = torch.tensor([int(memory is not None)])
        dist.all_reduce(mapped, group=group)
        if descriptor is not None:
            os.close(descriptor)
        return cls(group, memory) if memory is not None and mapped == group.size() else None

    def _next_windows(self, dtype: torch.dtype) -> Tensor:
        self._turn = 1 - self._turn
        return self._windows[self._turn].view(dtype)

    def _barrier(self) -> None:
        dist.all_reduce(torch.zeros(1), group=self._group)

    def _peers(self) -> list[int]:
        return [rank for rank in range(self._size) if rank != self._rank]

    def reduce_scatter_(self, parts: Sequence[Tensor]) -> None:
        """Add the other ranks' `parts[r]` to that of rank r. The first part must be the longest."""
        own = parts[self._rank]
        step = WINDOW_BYTES // own.itemsize // self._size
        for start in range(0, len(parts[0]), step):
            windows = self._next_windows(own.dtype)
            for peer in self._peers():
                piece = parts[peer][start : start + step]
                windows[self._rank].narrow(0, peer * step, len(piece)).copy_(piece)
            self._barrier()
            total = own[start : start + step]
            for peer in self._peers():
                total += windows[peer].narrow(0, self._rank * step, len(total))

    def all_gather_(self, parts: Sequence[Tensor]) -> None:
        """Fill `parts[r]` with that of rank r. The first part must be the longest."""
        own = parts[self._rank]
        step = WINDOW_BYTES // own.itemsize
        for start in range(0, len(parts[0]), step):
            windows = self._next_windows(own.dtype)
            piece = own[start : start + step]
            windows[self._rank, : len(piece)].copy_(piece)
            self._barrier()
            for peer in self._peers():
                piece = parts[peer][start : start + step]
                piece.copy_(windows[peer, : len(piece)])

    def all_reduce_(self, values: Tensor) -> None:
        parts = values.tensor_split(self._size)
        self.reduce_scatter_(parts)
        self.all_gather_(parts)


class _FsdpCollective:
    """The interface of FSDP's `set_custom_all_gather` and `set_custom_reduce_scatter`."""

    def __init__(self, shared: SharedMemoryGroup) -> None:
        self._shared = shared

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class FsdpAllGather(_FsdpCollective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        parts = output_tensor.tensor_split(group.size())
        if parts[group.rank()].data_ptr() != input_tensor.data_ptr():
            parts[group.rank()].copy_(input_tensor)
        self._shared.all_gather_(parts)


class FsdpReduceScatter(_FsdpCollective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        parts = input_tensor.tensor_split(group.size())
        self._shared.reduce_scatter_(parts)
        output_tensor.copy_(parts[group.rank()])
