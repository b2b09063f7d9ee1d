"""Finds the files and the bytes that hold any part of a sharded checkpoint's tensors.

Most ranks save files that differ only in where their shards lie in the whole tensors. The index
holds the table of contents of such files once, so its size is that of the tensors plus that of the
files, and not their product.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pretrainer.core import storage
from pretrainer.core.files import DamagedFile, value_digest
from pretrainer.core.safetensors_header import read_header
from pretrainer.parallel.comm import Comm

if TYPE_CHECKING:  # that module imports torch, which reading a shard does not need
    from pretrainer.parallel.shard_spec import Slices

SHARDING_KEY = "DCP_SHARDING_INFO"


class StoredShard(NamedTuple):
    file: int  # an index into the paths
    start: int  # its first byte in the file
    box: Slices


class _File(NamedTuple):
    """One file's shards. Those with the same shape, lengths and offsets have the same placement."""

    contents: str  # the digest of its table of contents
    data_start: int
    offsets: list[list[int]]  # for each placement


def read_exactly(path: Path, start: int, buffer: memoryview) -> memoryview:
    if storage.read_into(buffer, path, start) != len(buffer):
        raise DamagedFile(f"{path} is cut short.")
    return buffer


def _describe(path: Path) -> tuple[_File, list[Any]]:
    """Describe a file, and list each shard's name, dtype, start, placement, lengths and shape."""
    header = read_header(
        lambda start, size: bytes(read_exactly(path, start, memoryview(bytearray(size))))
    )
    sharding = json.loads(header.metadata.get(SHARDING_KEY, "{}"))
    placements: dict[tuple[Any, ...], int] = {}
    contents = []
    for name, entry in header.tensors.items():
        location = sharding.get(name, {})
        offsets = tuple(location.get("saved_offsets", [0] * len(entry.shape)))
        shape = tuple(location.get("shape", entry.shape))
        placement = placements.setdefault((offsets, entry.shape, shape), len(placements))
        contents.append((name, entry.dtype, entry.start, placement, entry.shape, shape))
    all_offsets = [list(offsets) for offsets, *_ in placements]
    return _File(value_digest(contents), header.data_start, all_offsets), contents


class ShardIndex:
    """The shards in some safetensors files. `shapes` and `dtypes` are the whole tensors'."""

    def __init__(self, paths: Sequence[Path], comm: Comm) -> None:
        """Index the files. All ranks of `comm` must call this, and each reads only some headers."""
        tables: dict[str, list[Any]] = {}

        def describe(path: Path) -> _File:
            file, contents = _describe(path)
            tables.setdefault(file.contents, contents)
            return file

        def all_tables() -> dict[str, list[Any]]:
            unread = [paths[files[0]] for key, files in self._alike.items() if key not in tables]
            storage.in_parallel(describe, unread)
            return {key: tables[key] for key in self._alike}

        local_files = storage.in_parallel(describe, paths[comm.rank :: comm.size])
        by_rank = comm.all_gather_object(local_files)
        self._files = [_File(*by_rank[n % comm.size][n // comm.size]) for n in range(len(paths))]
        self._alike: dict[str, list[int]] = defaultdict(list)
        for number, file in enumerate(self._files):
            self._alike[file.contents].append(number)

        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self._shards: dict[str, list[tuple[str, int, int, Sequence[int]]]] = defaultdict(list)
        self._overlaps: dict[tuple[str, int, Slices], list[tuple[int, Slices]]] = {}
        for key, contents in comm.broadcast_object(all_tables).items():
            for name, dtype, start, placement, lengths, shape in contents:
                self.shapes[name] = tuple(shape)
                self.dtypes[name] = dtype
                self._shards[name].append((key, start, placement, lengths))

    def _overlapping(
        self, key: str, placement: int, lengths: Sequence[int], box: Slices
    ) -> Iterator[tuple[int, Slices]]:
        for number in self._alike[key]:
            offsets = self._files[number].offsets[placement]
            held = tuple(range(x, x + n) for x, n in zip(offsets, lengths, strict=True))
            pairs = zip(box, held, strict=True)
            if all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in pairs):
                yield number, held

    def find(self, name: str, box: Slices) -> Iterator[StoredShard]:
        """Yield the shards of a tensor that overlap `box`."""
        for key, start, placement, lengths in self._shards.get(name, ()):
            query = key, placement, box  # every layer asks the same
            if query not in self._overlaps:
                self._overlaps[query] = list(self._overlapping(key, placement, lengths, box))
            for number, held in self._overlaps[query]:
                yield StoredShard(number, self._files[number].data_start + start, held)
