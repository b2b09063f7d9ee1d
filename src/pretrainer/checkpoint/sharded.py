"""Saves tensors as shards from any number of ranks, and reads them back in any other sharding.

The files are safetensors, with each shard's offsets where PyTorch's Distributed Checkpoint looks
for them. That library's reader silently leaves missing values unfilled, so this one counts them.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pretrainer.checkpoint.shard_index import SHARDING_KEY, ShardIndex, read_exactly
from pretrainer.checkpoint.store import Entry
from pretrainer.checkpoint.tensors import require_finite
from pretrainer.core import storage
from pretrainer.core.files import DamagedFile
from pretrainer.core.safetensors_header import header_bytes, layer_order
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.shard_spec import LocalShard, Slices, slices, volume, whole_box

MAX_GAP_BYTES = 2**20  # reading this much in vain is quicker than another request to a store
MAX_LOCAL_GAP_BYTES = 2**16
# Tensors are read ahead in windows that are large enough for one worthwhile read of each file.
WINDOW_BYTES_PER_FILE = 2**23
LOCAL_WINDOW_BYTES_PER_FILE = 2**20
MAX_WINDOW_BYTES = 2**32
MAX_OPEN_WINDOWS = 3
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


def _bytes_of(tensor: Tensor) -> np.ndarray:
    """View a contiguous CPU tensor as bytes, with a last axis for the bytes of each value."""
    return tensor.view(-1).view(torch.uint8).numpy().reshape(*tensor.shape, tensor.itemsize)


def file_header(shards: Mapping[str, LocalShard]) -> tuple[bytes, list[str]]:
    """Return the header of a file of shards, and their names in the file's order.

    Wider dtypes come first, which keeps every tensor aligned. Tensors that every rank will read,
    such as the optimizer's step counts, lie together. The rest follow in the order of the layers.
    """

    def position(name: str) -> tuple[object, ...]:
        values, shape, _ = shards[name]
        return -values.itemsize, values.shape != shape, values.ndim > 0, layer_order(name)

    codes = {dtype: code for code, dtype in DTYPES.items()}
    names = sorted((name for name, x in shards.items() if x.values.numel()), key=position)
    tensors, sharding = {}, {}
    for name in names:
        values, shape, box = shards[name]
        tensors[name] = (codes[values.dtype], tuple(values.shape), values.nbytes)
        sharding[name] = {"saved_offsets": [axis.start for axis in box], "shape": shape}
    unsharded = all(shards[name].values.shape == shards[name].shape for name in names)
    metadata = None if unsharded else {SHARDING_KEY: json.dumps(sharding, separators=(",", ":"))}
    return header_bytes(tensors, metadata), names


def save_shards(shards: Mapping[str, LocalShard], path: Path) -> Entry:
    """Write one rank's shards to a file, each in its own dtype, and return its size and checksum.

    Empty shards are left out, and values that are not finite are refused.
    """
    header, names = file_header(shards)
    digest = hashlib.sha256(header)
    with path.open("wb") as file:
        file.write(header)
        for name in names:
            require_finite(name, shards[name].values)
            content = _bytes_of(shards[name].values.detach().cpu().contiguous()).data
            digest.update(content)
            file.write(content)
        return {"size": file.tell(), "sha256": digest.hexdigest()}


class _Rows(NamedTuple):
    """Whole rows of a stored shard, which are contiguous in its file, and where they go."""

    file: int
    start: int
    stop: int
    shape: tuple[int, ...]  # as bytes
    wanted: tuple[slice, ...]  # the part of them that fills `target`
    target: np.ndarray


def _relative_slices(box: Slices, origin: Slices) -> tuple[slice, ...]:
    """Return the slices that select `box` from a tensor that holds the box `origin`."""
    pairs = zip(box, origin, strict=True)
    return slices(tuple(range(x.start - by.start, x.stop - by.start) for x, by in pairs))


def _coalesce(pieces: list[_Rows], max_gap: int) -> list[list[_Rows]]:
    """Group the pieces that lie close together in a file, so that one request reads each group."""
    requests: list[list[_Rows]] = []
    for piece in sorted(pieces, key=lambda piece: piece[:2]):
        if (
            requests
            and requests[-1][0].file == piece.file
            and piece.start - requests[-1][-1].stop <= max_gap
            and piece.stop - requests[-1][0].start <= storage.MAX_REQUEST_BYTES
        ):
            requests[-1].append(piece)
        else:
            requests.append([piece])
    return requests


class StoredShards(Mapping[str, Tensor]):
    """The tensors in a checkpoint's verified files, which are read by few, parallel requests.

    Looking a tensor up also reads its neighbours, in bounded windows, so go through the layers in
    order. `read` reads only the rows that it is asked for, unless `read_ahead` has announced more.
    """

    def __init__(self, paths: Sequence[Path], comm: Comm = SINGLE_PROCESS) -> None:
        """Index the files. All ranks of `comm` must call this, and each reads only some headers."""
        self._paths = paths
        self._remote = any(map(storage.is_remote, paths[:1]))
        self._index = ShardIndex(paths, comm)
        self.shapes = self._index.shapes
        for name, dtype in self._index.dtypes.items():
            if dtype not in DTYPES:
                raise DamagedFile(f"{paths[0].parent} holds {name} in the unknown dtype {dtype}.")
        self._windows: list[dict[str, Slices]] = []
        self._window_of: dict[tuple[str, Slices], int] = {}
        self._unclaimed: dict[int, dict[str, Tensor]] = {}  # what is left of each open window

    def _dtype(self, name: str) -> torch.dtype:
        return DTYPES[self._index.dtypes.get(name, "F32")]

    def _pieces(self, name: str, box: Slices, target: np.ndarray) -> Iterator[_Rows]:
        """Yield the stored rows that fill `target`, and raise unless they fill all of it."""
        itemsize = target.shape[-1]
        num_found = 0
        for file, start, held in self._index.find(name, box):
            if not box:
                num_found += 1
                yield _Rows(file, start, start + itemsize, (itemsize,), (), target)
                continue
            pairs = zip(box, held, strict=True)
            overlap = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
            num_found += volume(overlap)
            row_shape = (*map(len, held[1:]), itemsize)
            row_bytes = math.prod(row_shape)
            wanted = (slice(None), *_relative_slices(overlap[1:], held[1:]))
            max_rows = max(1, storage.MAX_REQUEST_BYTES // row_bytes)
            for skipped in range(0, len(overlap[0]), max_rows):
                rows = overlap[0][skipped : skipped + max_rows]
                first = start + (rows.start - held[0].start) * row_bytes
                part = target[_relative_slices((rows, *overlap[1:]), box)]
                stop = first + len(rows) * row_bytes
                yield _Rows(file, first, stop, (len(rows), *row_shape), wanted, part)
        if num_found != volume(box):
            raise DamagedFile(
                f"{self._paths[-1].parent} holds {num_found:,} of {volume(box):,} values of "
                f"{name}, so a file is missing from it and from its manifest. Restore the "
                "checkpoint, or delete it."
            )

    def _fetch(self, request: list[_Rows]) -> None:
        file, start, _, shape, _, target = request[0]
        if len(request) == 1 and target.shape == shape and target.flags.c_contiguous:
            read_exactly(self._paths[file], start, target.reshape(-1).data)
            return
        buffer = np.empty(request[-1].stop - start, np.uint8)
        read_exactly(self._paths[file], start, buffer.data)
        for piece in request:
            rows = buffer[piece.start - start : piece.stop - start].reshape(piece.shape)
            np.copyto(piece.target, rows[piece.wanted])

    def _read_all(self, boxes: Mapping[str, Slices]) -> dict[str, Tensor]:
        tensors = {}
        pieces: list[_Rows] = []
        for name, box in boxes.items():
            tensors[name] = torch.empty(tuple(map(len, box)), dtype=self._dtype(name), device="cpu")
            if volume(box):
                pieces += self._pieces(name, box, _bytes_of(tensors[name]))
        max_gap = MAX_GAP_BYTES if self._remote else MAX_LOCAL_GAP_BYTES
        storage.in_parallel(self._fetch, _coalesce(pieces, max_gap))
        return tensors

    def read_ahead(self, boxes: Mapping[str, Slices]) -> None:
        """Announce the parts that `read` will be asked for, in about this order."""
        files = {shard.file for name, box in boxes.items() for shard in self._index.find(name, box)}
        limit = max(len(files) * LOCAL_WINDOW_BYTES_PER_FILE, storage.MAX_REQUEST_BYTES)
        if self._remote:
            busy = storage.MAX_PARALLEL_REQUESTS * storage.MAX_REQUEST_BYTES
            limit = max(len(files) * WINDOW_BYTES_PER_FILE, busy)
        self._windows, self._window_of, self._unclaimed = [], {}, {}
        room = -1
        for name, box in boxes.items():
            size = volume(box) * self._dtype(name).itemsize
            if size > room:
                self._windows.append({})
                room = min(limit, MAX_WINDOW_BYTES)
            room -= size
            self._windows[-1][name] = box
            self._window_of[name, box] = len(self._windows) - 1

    def _open_window(self, number: int) -> None:
        """Read a window. One that makes way for it is not read ahead again, as that was in vain."""
        if len(self._unclaimed) == MAX_OPEN_WINDOWS:
            oldest = next(iter(self._unclaimed))
            del self._unclaimed[oldest]
            for part in self._windows[oldest].items():
                del self._window_of[part]
        self._unclaimed[number] = self._read_all(self._windows[number])

    def read(self, name: str, box: Slices) -> Tensor:
        """Return the part `box` of a tensor in its stored dtype, from every shard it overlaps."""
        number = self._window_of.get((name, box))
        if number is not None and number not in self._unclaimed:
            self._open_window(number)
        if number is None or name not in self._unclaimed[number]:
            return self._read_all({name: box})[name]
        values = self._unclaimed[number].pop(name)
        if not self._unclaimed[number]:
            del self._unclaimed[number]
        return values

    def __getitem__(self, name: str) -> Tensor:
        if not self._windows:
            self.read_ahead({x: whole_box(self.shapes[x]) for x in sorted(self, key=layer_order)})
        return self.read(name, whole_box(self.shapes[name]))

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)
