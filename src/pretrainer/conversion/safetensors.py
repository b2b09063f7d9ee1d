"""Validating and streaming safetensors files, whose library needs all tensors in memory to save."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pretrainer.core.safetensors_header import (
    HeaderEntry,
    HeaderTooLarge,
    header_bytes,
    read_header,
)
from pretrainer.pickles.byte_sources import Source, truncated_error
from pretrainer.pickles.data import tensor_bytes
from pretrainer.pickles.limits import LimitExceeded, Unreadable, quoted
from pretrainer.pickles.values import DTYPES, TensorView

_DTYPES = {dtype.stored_as: dtype for dtype in reversed(DTYPES.values())}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


class TensorInfo(NamedTuple):
    dtype: str  # as in PyTorch
    shape: tuple[int, ...]
    size: int  # in bytes


def _check_entry(entry: HeaderEntry) -> TensorInfo:
    """Check that a header entry has a known dtype, and a shape that matches its byte range."""
    code, shape, start, stop = entry
    name = code.lower() if code in _PACKED_BITS else _DTYPES[code].name
    bits = _PACKED_BITS.get(code) or 8 * _DTYPES[code].size
    if len(shape) > 64 or any(type(n) is not int or n < 0 for n in (*shape, start, stop)):
        raise ValueError
    if math.prod(shape) * bits != 8 * (stop - start):
        raise ValueError
    return TensorInfo(name, shape, stop - start)


def list_tensors(source: Source) -> dict[str, TensorInfo]:
    """Return an untrusted file's tensors, after checking that they fill the file exactly."""
    try:
        header = read_header(source.read)
        tensors = {key: _check_entry(entry) for key, entry in header.tensors.items()}
    except HeaderTooLarge as error:
        raise LimitExceeded(str(error)) from None
    except (ValueError, TypeError, KeyError):
        raise Unreadable("its safetensors header is damaged") from None
    end = 0
    for key, entry in sorted(header.tensors.items(), key=lambda x: (x[1].start, x[1].stop)):
        if entry.start != end:
            raise Unreadable(f"its tensor {quoted(key)} overlaps another, or follows a gap")
        end = entry.stop
    needed = header.data_start + end
    if needed > source.size:
        raise truncated_error(needed, source.size)
    if needed < source.size:
        raise Unreadable(f"{source.size - needed:,} bytes follow its last tensor")
    return tensors


def file_bytes(tensors: Mapping[str, TensorView]) -> Iterator[bytes]:
    """Yield the bytes of a safetensors file that holds `tensors`, in chunks."""
    ordered = dict(sorted(tensors.items(), key=lambda pair: -pair[1].dtype.size))
    entries = {key: (t.dtype.stored_as, t.stored_shape, t.size) for key, t in ordered.items()}
    try:
        yield header_bytes(entries)
    except HeaderTooLarge as error:
        raise LimitExceeded(str(error)) from None
    for tensor in ordered.values():
        yield from tensor_bytes(tensor)
