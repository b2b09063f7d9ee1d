"""Tensors that are stored in pieces, by any number of ranks, and read in any other pieces.

The files are safetensors, with each piece's offsets where PyTorch's Distributed Checkpoint looks
for them. Its own reader leaves unfilled what no file holds, so this one counts what it finds.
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
from pretrainer.core.storage import read_into
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.shard_spec import LocalShard, Slices, slices, volume, whole_box

PLACES = "DCP_SHARDING_INFO"


def save_shards(pieces: Mapping[str, LocalShard], path: Path) -> None:
    pieces = {name: piece for name, piece in pieces.items() if piece.values.numel()}
    places = {
        name: {"saved_offsets": [axis.start for axis in piece.box], "shape": piece.shape}
        for name, piece in pieces.items()
    }
    whole = all(piece.values.shape == piece.shape for piece in pieces.values())
    tensors = {name: piece.values for name, piece in pieces.items()}
    save_tensors(tensors, path, {} if whole else {PLACES: json.dumps(places)})


class _Stored(NamedTuple):
    path: Path
    start: int
    box: Slices


def _read(path: Path, start: int, buffer: memoryview) -> memoryview:
    if read_into(buffer, path, start) != len(buffer):
        raise DamagedFile(f"{path} is cut short.")
    return buffer


def _shifted(box: Slices, origin: Slices) -> tuple[slice, ...]:
    pairs = zip(box, origin, strict=True)
    return slices(tuple(range(x.start - by.start, x.stop - by.start) for x, by in pairs))


def _contents(path: Path) -> list[list[Any]]:
    """Read a file's header: each piece's name, first byte, offsets, lengths and whole shape."""
    size = int.from_bytes(_read(path, 0, memoryview(bytearray(8))), "little")
    header = json.loads(bytes(_read(path, 8, memoryview(bytearray(size)))))
    places = json.loads(header.pop("__metadata__", {}).get(PLACES, "{}"))
    pieces = []
    for name, entry in header.items():
        if entry["dtype"] != "F32":
            raise DamagedFile(f"{path} holds {name} as {entry['dtype']}, not as F32.")
        place, lengths = places.get(name, {}), entry["shape"]
        offsets = place.get("saved_offsets", [0] * len(lengths))
        start = 8 + size + entry["data_offsets"][0]
        pieces.append([name, start, offsets, lengths, place.get("shape", lengths)])
    return pieces


class StoredShards(Mapping[str, Tensor]):
    """fp32 tensors in files that have been verified. Only the rows that are asked for are read."""

    def __init__(self, paths: Sequence[Path], comm: Comm = SINGLE_PROCESS) -> None:
        """All ranks of `comm` must make this call. Each header is read by just one of them."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._pieces: dict[str, list[_Stored]] = defaultdict(list)
        shares = comm.all_gather_object([_contents(path) for path in paths[comm.rank :: comm.size]])
        for rank, share in enumerate(shares):
            for path, pieces in zip(paths[rank :: comm.size], share, strict=True):
                for name, start, offsets, lengths, shape in pieces:
                    box = tuple(range(x, x + n) for x, n in zip(offsets, lengths, strict=True))
                    self.shapes[name] = tuple(shape)
                    self._pieces[name].append(_Stored(path, start, box))

    def read(self, name: str, box: Slices) -> Tensor:
        values, found = torch.empty(tuple(map(len, box))), 0
        for piece in self._pieces.get(name, ()):
            pairs = zip(box, piece.box, strict=True)
            common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
            if not volume(common):
                continue
            band = (*common[:1], *piece.box[1:])  # whole rows lie together
            rows = values if band == box else torch.empty(tuple(map(len, band)))
            skipped = (band[0].start - piece.box[0].start) * math.prod(rows.shape[1:]) if box else 0
            _read(
                piece.path, piece.start + 4 * skipped, rows.view(-1).view(torch.uint8).numpy().data
            )
            if rows is not values:
                values[_shifted(common, box)] = rows[_shifted(common, band)]
            found += volume(common)
        if found != volume(box):
            folder = next(x for pieces in self._pieces.values() for x in pieces).path.parent
            raise DamagedFile(
                f"{folder} holds {found:,} of {volume(box):,} values of {name}, so a file is "
                "missing from it and from its manifest. Restore the checkpoint, or delete it."
            )
        return values

    def __getitem__(self, name: str) -> Tensor:
        return self.read(name, whole_box(self.shapes[name]))

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)
