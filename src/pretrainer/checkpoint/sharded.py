"""Saves tensors as shards from any number of ranks, and reads them back in any other sharding.

The files are safetensors, with each shard's offsets where PyTorch's Distributed Checkpoint looks
for them. That library's reader silently leaves missing values unfilled, so this one counts them.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretrainer.checkpoint.tensors import save_tensors
from pretrainer.core.files import DamagedFile
from pretrainer.core.safetensors_header import read_header
from pretrainer.core.storage import read_into
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.shard_spec import LocalShard, Slices, slices, volume, whole_box

SHARDING_KEY = "DCP_SHARDING_INFO"
DTYPES = {  # by their names in safetensors
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BOOL": torch.bool,
}


def save_shards(shards: Mapping[str, LocalShard], path: Path) -> None:
    """Write one rank's shards to a file, each in its own dtype. Empty shards are left out."""
    shards = {name: shard for name, shard in shards.items() if shard.values.numel()}
    sharding = {
        name: {"saved_offsets": [axis.start for axis in shard.box], "shape": shard.shape}
        for name, shard in shards.items()
    }
    unsharded = all(shard.values.shape == shard.shape for shard in shards.values())
    tensors = {name: shard.values for name, shard in shards.items()}
    save_tensors(tensors, path, {} if unsharded else {SHARDING_KEY: json.dumps(sharding)})


class _StoredShard(NamedTuple):
    path: Path
    start: int  # its first byte in the file
    box: Slices


def _read_exactly(path: Path, start: int, buffer: memoryview) -> memoryview:
    if read_into(buffer, path, start) != len(buffer):
        raise DamagedFile(f"{path} is cut short.")
    return buffer


def _relative_slices(box: Slices, origin: Slices) -> tuple[slice, ...]:
    """Return the slices that select `box` from a tensor that holds the box `origin`."""
    pairs = zip(box, origin, strict=True)
    return slices(tuple(range(x.start - by.start, x.stop - by.start) for x, by in pairs))


def _list_shards(path: Path) -> list[list[Any]]:
    """List each shard's name, dtype, first byte, offsets and lengths, and its tensor's shape."""
    header = read_header(
        lambda start, size: bytes(_read_exactly(path, start, memoryview(bytearray(size))))
    )
    sharding = json.loads(header.metadata.get(SHARDING_KEY, "{}"))
    shards = []
    for name, entry in header.tensors.items():
        dtype, lengths = entry.dtype, list(entry.shape)
        if dtype not in DTYPES:
            raise DamagedFile(f"{path} holds {name} in the unknown dtype {dtype}.")
        placement = sharding.get(name, {})
        offsets = placement.get("saved_offsets", [0] * len(lengths))
        start = header.data_start + entry.start
        shards.append([name, dtype, start, offsets, lengths, placement.get("shape", lengths)])
    return shards


class StoredShards(Mapping[str, Tensor]):
    """The tensors in a checkpoint's verified files. Only the rows that are asked for are read."""

    def __init__(self, paths: Sequence[Path], comm: Comm = SINGLE_PROCESS) -> None:
        """Index the files. All ranks of `comm` must call this, and each reads only some headers."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._shards: dict[str, list[_StoredShard]] = defaultdict(list)
        local_headers = [_list_shards(path) for path in paths[comm.rank :: comm.size]]
        for rank, headers in enumerate(comm.all_gather_object(local_headers)):
            for path, header in zip(paths[rank :: comm.size], headers, strict=True):
                for name, dtype, start, offsets, lengths, shape in header:
                    box = tuple(range(x, x + n) for x, n in zip(offsets, lengths, strict=True))
                    self.shapes[name] = tuple(shape)
                    self._dtypes[name] = DTYPES[dtype]
                    self._shards[name].append(_StoredShard(path, start, box))

    def read(self, name: str, box: Slices) -> Tensor:
        """Return the part `box` of a tensor in its stored dtype, from every shard it overlaps."""
        values = torch.empty(tuple(map(len, box)), dtype=self._dtypes.get(name))
        num_read = 0
        for shard in self._shards.get(name, ()):
            pairs = zip(box, shard.box, strict=True)
            overlap = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
            if not volume(overlap):
                continue
            band = (*overlap[:1], *shard.box[1:])  # whole rows are contiguous in the file
            rows = values if band == box else values.new_empty(tuple(map(len, band)))
            first_row = band[0].start - shard.box[0].start if box else 0
            start = shard.start + first_row * math.prod(rows.shape[1:]) * rows.itemsize
            _read_exactly(shard.path, start, rows.view(-1).view(torch.uint8).numpy().data)
            if rows is not values:
                values[_relative_slices(overlap, box)] = rows[_relative_slices(overlap, band)]
            num_read += volume(overlap)
        if num_read != volume(box):
            folder = next(x for shards in self._shards.values() for x in shards).path.parent
            raise DamagedFile(
                f"{folder} holds {num_read:,} of {volume(box):,} values of {name}, so a file is "
                "missing from it and from its manifest. Restore the checkpoint, or delete it."
            )
        return values

    def __getitem__(self, name: str) -> Tensor:
        return self.read(name, whole_box(self.shapes[name]))

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)
