"""Reading and writing the header of a safetensors file, so that its tensors can be streamed.

A file is the header's length in 8 bytes, the header as JSON, and then the tensors' bytes.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
METADATA_KEY = "__metadata__"


class HeaderTooLarge(ValueError):
    """The header is longer than MAX_HEADER_BYTES."""


class HeaderEntry(NamedTuple):
    dtype: str  # the format's code, such as "F32"
    shape: tuple[int, ...]
    start: int  # in bytes, counted from `Header.data_start`
    stop: int


class Header(NamedTuple):
    tensors: dict[str, HeaderEntry]
    metadata: Any
    data_start: int  # the offset in the file of the first byte after the header


def _reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("a key occurs twice")
    return mapping


def read_header(read: Callable[[int, int], bytes]) -> Header:
    """Parse a file's header, where `read(start, length)` returns bytes of the file.

    Malformed JSON or a missing field raises ValueError. The values are not validated, so a caller
    must check the dtypes, shapes and offsets of an untrusted file.
    """
    length = int.from_bytes(read(0, 8), "little")
    if length > MAX_HEADER_BYTES:
        raise HeaderTooLarge(f"its header has over {MAX_HEADER_BYTES:,} bytes")
    try:
        fields = json.loads(read(8, length).decode(), object_pairs_hook=_reject_duplicates)
        metadata = fields.pop(METADATA_KEY, {})
        tensors = {
            name: HeaderEntry(entry["dtype"], tuple(entry["shape"]), *entry["data_offsets"])
            for name, entry in fields.items()
        }
    except (TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError("its safetensors header is damaged") from error
    return Header(tensors, metadata, 8 + length)


def layer_order(name: str) -> list[Any]:
    """Return a sort key for a tensor's name, under which layer 2 comes before layer 10."""
    return [int(x) if index % 2 else x for index, x in enumerate(re.split(r"(\d+)", name))]


def header_bytes(
    tensors: Mapping[str, tuple[str, tuple[int, ...], int]],
    metadata: Mapping[str, str] | None = None,
) -> bytes:
    """Encode the header for tensors that are given, in file order, as (dtype code, shape, bytes).

    List the tensors with the largest element size first, so that all of them are aligned.
    """
    fields: dict[str, Any] = {METADATA_KEY: metadata or {"format": "pt"}}
    offset = 0
    for name, (dtype, shape, size) in tensors.items():
        fields[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise HeaderTooLarge(f"its tensors' names take over {MAX_HEADER_BYTES:,} bytes")
    return len(text).to_bytes(8, "little") + text
