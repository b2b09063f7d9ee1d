"""Stores arrays with a checksum, and puts token arrays together from ranges of other arrays."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save
from xxhash import xxh3_64_digest

from pretrainer.core import storage
from pretrainer.core.files import DamagedFile, name_full_disk, temporary_name
from pretrainer.engine.task_files import output_file, read_bytes

CHECKSUM_BYTES = 8
MAX_GAP_TOKENS = 2**16  # ranges that are closer than this are read with one request


@contextmanager
def unsynced_output(target: Path) -> Iterator[Path]:
    """Do what `output_file` does, without waiting for the disk, which dominates a small corpus.

    After a power failure, the file may be damaged. So it needs a checksum, or a later `fsync`.
    """
    if storage.is_remote(target):
        with output_file(target) as local:
            yield local
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(temporary_name(target.name))
    try:
        with name_full_disk(target):
            yield temporary
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], fields: Any = None) -> None:
    """Store `arrays` and the JSON value `fields` as safetensors, followed by a checksum."""
    tensors = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    content = save(tensors | {"fields": np.frombuffer(json.dumps(fields).encode(), np.uint8)})
    with unsynced_output(path) as local:
        local.write_bytes(content + xxh3_64_digest(content))


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], Any]:
    """Return the arrays and the fields that `write_arrays` stored, or raise `DamagedFile`."""
    try:
        stored = read_bytes(path)
    except FileNotFoundError:
        raise DamagedFile(f"{path} is missing.") from None
    content, checksum = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:]
    if xxh3_64_digest(content) != checksum:
        raise DamagedFile(f"{path} is damaged.")
    arrays = load(content)
    return arrays, json.loads(arrays.pop("fields").tobytes())


def offsets_of(counts: np.ndarray) -> np.ndarray:
    """Return where each of several consecutive items starts, and then their total."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def outside_ranges(ranges: np.ndarray, length: int) -> np.ndarray:
    """Return a mask of the positions in an array of `length` that none of `ranges` fills."""
    mask = np.ones(length, bool)
    for position, count, _ in ranges.tolist():
        mask[position : position + count] = False
    return mask


def splice(
    ranges: np.ndarray, rest: np.ndarray, read: Callable[[int, int], np.ndarray]
) -> np.ndarray:
    """Return an array that is filled from `ranges` of a source, and from `rest` in between.

    Each row of `ranges` is (position in the result, count, start in the source). `read(start,
    stop)` returns a slice of the source.
    """
    if not len(ranges):
        return rest
    result = np.empty(len(rest) + ranges[:, 1].sum(), rest.dtype)
    result[outside_ranges(ranges, len(result))] = rest
    ranges = ranges[np.argsort(ranges[:, 2])]
    gaps = ranges[1:, 2] - ranges[:-1, 2] - ranges[:-1, 1]
    for nearby in np.split(ranges, np.flatnonzero(gaps > MAX_GAP_TOKENS) + 1):
        first = int(nearby[0, 2])
        source = read(first, int((nearby[:, 2] + nearby[:, 1]).max()))
        for position, count, start in nearby.tolist():
            result[position : position + count] = source[start - first : start - first + count]
    return result
