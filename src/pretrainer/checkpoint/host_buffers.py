"""Host memory that a background save copies its tensors into, pinned if they are on a GPU."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pretrainer.core.console import warn
from pretrainer.core.errors import first_line
from pretrainer.parallel.shard_spec import LocalShard

Shards = dict[str, LocalShard]  # by tensor name
Files = dict[str, Shards]  # by file name
ALIGNMENT = 512
SLAB_BYTES = 2**30


def pack(sizes: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """Place buffers in slabs. Return each slab's size, and each buffer's slab and first byte.

    PyTorch rounds every pinned allocation up to a power of two. Slabs have such sizes already, so
    they waste far less than one allocation for each tensor would.
    """
    aligned = [max(1, -(-size // ALIGNMENT)) * ALIGNMENT for size in sizes]
    remaining = sum(aligned)
    slabs: list[int] = []
    used: list[int] = []
    places = [(0, 0)] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -aligned[index]):
        size = aligned[index]
        slab = next((n for n in range(len(slabs)) if used[n] + size <= slabs[n]), len(slabs))
        if slab == len(slabs):
            fillable = min(SLAB_BYTES, 1 << (remaining.bit_length() - 1))
            slabs.append(max(fillable, 1 << (size - 1).bit_length()))
            used.append(0)
        places[index] = slab, used[slab]
        used[slab] += size
        remaining -= size
    return slabs, places


def _pinned_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    sizes, places = pack([tensor.nbytes for tensor in tensors])
    slabs = [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True) for size in sizes]
    return [
        slabs[slab][start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for tensor, (slab, start) in zip(tensors, places, strict=True)
    ]


def _is_on_cuda(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _free_pinned_cache() -> None:
    """Give unused pinned memory back to the system. Only a private function does so in 2.10."""
    if empty_cache := getattr(torch._C, "_host_emptyCache", None):
        empty_cache()


class HostBuffers:
    """Buffers that stay allocated between saves, since new memory costs more than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, str], Tensor] = {}
        self._pinned: set[tuple[str, str]] = set()
        self._may_pin = True

    def _allocate(self, tensors: Mapping[tuple[str, str], Tensor]) -> None:
        on_cuda = {key: tensor for key, tensor in tensors.items() if _is_on_cuda(tensor)}
        if on_cuda and self._may_pin:
            try:
                self._buffers.update(zip(on_cuda, _pinned_like([*on_cuda.values()]), strict=True))
                self._pinned.update(on_cuda)
            except RuntimeError as error:
                self._may_pin = False
                warn(f"host memory cannot be pinned, so saves are slower: {first_line(error)}.")
            if not self._may_pin:  # only now has the traceback let go of the first slabs
                _free_pinned_cache()
        for key, tensor in tensors.items():
            if key not in self._buffers:
                self._buffers[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")

    def copy(self, files: Files) -> Files:
        """Return `files` with copies of their values, which are valid until the next call."""
        tensors = {(file, name): x.values for file in files for name, x in files[file].items()}
        self._allocate({key: x for key, x in tensors.items() if key not in self._buffers})
        for key, tensor in tensors.items():
            self._buffers[key].copy_(tensor, non_blocking=key in self._pinned)
        for device in {tensor.device for key, tensor in tensors.items() if key in self._pinned}:
            torch.cuda.synchronize(device)
        return {
            file: {name: x._replace(values=self._buffers[file, name]) for name, x in shards.items()}
            for file, shards in files.items()
        }

    def release(self) -> None:
        self._buffers.clear()
        if self._pinned:
            self._pinned.clear()
            _free_pinned_cache()
