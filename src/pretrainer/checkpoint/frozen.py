"""Separates the weights that are not trained, and tells whether a saved copy is still current."""

import hashlib
from collections.abc import Set

import torch
from torch import Tensor

from pretrainer.checkpoint.host_buffers import Shards

MIN_FROZEN_FRACTION = 0.1  # of a rank's weights; less than this is not worth a file of its own


def split_frozen(shards: Shards, untrained: Set[str]) -> tuple[Shards, Shards]:
    """Return the shards to write at every save, and those to write once."""
    frozen = {name: x for name, x in shards.items() if name in untrained and x.values.numel()}
    total = sum(shard.values.nbytes for shard in shards.values())
    if sum(shard.values.nbytes for shard in frozen.values()) < MIN_FROZEN_FRACTION * total:
        return shards, {}
    return {name: x for name, x in shards.items() if name not in frozen}, frozen


def _row_sums(values: Tensor) -> Tensor:
    """Sum each row's bit patterns as integers, which is exact on any device and in any order."""
    rows = values.contiguous().view(len(values) if values.ndim else 1, -1).view(torch.uint8)
    words = (torch.int64, torch.int32, torch.int16, torch.uint8)  # a narrow one is cast in a copy
    sizes = rows.shape[1], int(rows.storage_offset())
    word = next(x for x in words if not any(size % x.itemsize for size in sizes))
    return rows.view(word).sum(1, dtype=torch.int64)


def fingerprint(shards: Shards) -> str:
    """Return a digest of the shards' names, places, dtypes and values, computed on their device.

    A frozen weight may still change, as when a callback writes to it. This takes one pass over the
    device's memory, whereas a checksum would need a copy on the host.
    """
    names = sorted(shards)
    places = [(x, str(shards[x].values.dtype), shards[x].shape, shards[x].box) for x in names]
    sums = torch.cat([_row_sums(shards[name].values) for name in names])
    return hashlib.sha256(repr(places).encode() + sums.cpu().numpy().tobytes()).hexdigest()
