"""Safetensors files a piece at a time. The library wants all of a file's tensors in memory."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pretrainer.pickles.byte_sources import Source, cut_short
from pretrainer.pickles.data import tensor_bytes
from pretrainer.pickles.limits import PastLimit, Unreadable, quoted
from pretrainer.pickles.values import DTYPES, Tensor

LONGEST_HEADER = 100_000_000  # the format's own limit
_DTYPES = {dtype.stored_as: dtype for dtype in reversed(DTYPES.values())}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


class Listed(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError
    return found


def _entry(facts: Any) -> tuple[int, Listed]:
    code, shape, (start, stop) = facts["dtype"], tuple(facts["shape"]), facts["data_offsets"]
    name = code.lower() if code in _PACKED_BITS else _DTYPES[code].name
    bits = _PACKED_BITS.get(code) or 8 * _DTYPES[code].size
    if len(shape) > 64 or any(type(x) is not int or x < 0 for x in (*shape, start, stop)):
        raise ValueError
    if math.prod(shape) * bits != 8 * (stop - start):
        raise ValueError
    return start, Listed(name, shape, stop - start)


def read_header(source: Source) -> dict[str, Listed]:
    """Return a file's tensors, once they are found to fill it exactly."""
    length = int.from_bytes(source.read(0, 8), "little")
    if length > LONGEST_HEADER:
        raise PastLimit(f"its header has over {LONGEST_HEADER:,} bytes")
    try:
        header = json.loads(source.read(8, length).decode(), object_pairs_hook=_unique)
        entries = {key: _entry(x) for key, x in header.items() if key != "__metadata__"}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise Unreadable("its safetensors header is damaged") from None
    end = 0
    for key, (start, listed) in sorted(entries.items(), key=lambda x: (x[1][0], x[1][1].size)):
        if start != end:
            raise Unreadable(f"its tensor {quoted(key)} overlaps another, or follows a gap")
        end += listed.size
    if (needed := 8 + length + end) > source.size:
        raise cut_short(needed, source.size)
    if needed < source.size:
        raise Unreadable(f"{source.size - needed:,} bytes follow its last tensor")
    return {key: listed for key, (_, listed) in entries.items()}


def header_bytes(entries: Mapping[str, tuple[str, tuple[int, ...], int]]) -> bytes:
    """Return what precedes the tensors, given the dtype, shape and bytes of each, in their order.

    Put the widest elements first, so that all are aligned.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, (dtype, shape, size) in entries.items():
        header[key], end = (
            {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]},
            end + size,
        )
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > LONGEST_HEADER:
        raise PastLimit(f"its tensors' names take over {LONGEST_HEADER:,} bytes")
    return len(text).to_bytes(8, "little") + text


def file_bytes(tensors: Mapping[str, Tensor]) -> Iterator[bytes]:
    order = dict(sorted(tensors.items(), key=lambda pair: -pair[1].dtype.size))
    yield header_bytes(
        {key: (x.dtype.stored_as, x.stored_shape, x.size) for key, x in order.items()}
    )
    for tensor in order.values():
        yield from tensor_bytes(tensor)
