"""Estimates the decoded size of Parquet and Arrow data before decoding it.

A small file can expand to gigabytes, through compression or by referring to one value many times.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from pretrainer.core.errors import UserError
from pretrainer.data.io import limits

MAX_BATCH_ROWS, MAX_BATCH_BYTES = 256, 2**24
VALUE_BYTES = 8  # the size that is counted for even an empty value


def _row_too_large(place: str) -> UserError:
    return UserError(f"{place}: a row has over {limits.MAX_BYTES >> 20} MiB. Split it.")


def _check_expansion(unpacked: int, packed: int, name: str) -> None:
    limits.check_expansion(unpacked, packed, name, "save it without compression")


def _longest_in_dictionary(raw: BinaryIO, footer: Any, group: int, column: str) -> int:
    """Read one row with its column's dictionary, and return the size of the largest entry."""
    file = pyarrow.parquet.ParquetFile(
        raw, metadata=footer, read_dictionary=[column], buffer_size=2**16, pre_buffer=False
    )
    arrays = next(file.iter_batches(1, [group], [column], use_threads=False)).columns
    while not pyarrow.types.is_dictionary(arrays[0].type):
        arrays = _children(arrays[0])
        if not arrays:
            return footer.row_group(group).total_byte_size
    return int(value_sizes(arrays[0].dictionary).max(initial=0))


def plan_row_group(
    raw: BinaryIO, footer: Any, number: int, columns: Sequence[str], name: str, first_row: int
) -> tuple[int, list[str]]:
    """Return how many rows to decode at once, and the columns to keep dictionary-encoded.

    The footer gives each column's size after decompression. That counts a dictionary's entry, or
    a shared prefix, only once, however many rows repeat it.
    """
    group = footer.row_group(number)
    chunks = [
        chunk
        for chunk in map(group.column, range(group.num_columns))
        if {chunk.path_in_schema, chunk.path_in_schema.split(".")[0]} & {*columns}
    ]
    unpacked = sum(chunk.total_uncompressed_size for chunk in chunks)
    row_bytes = (unpacked + VALUE_BYTES * sum(x.num_values for x in chunks)) // group.num_rows
    if row_bytes > limits.MAX_BYTES:
        raise _row_too_large(f"{name}, from row {first_row}")
    _check_expansion(unpacked, sum(x.total_compressed_size for x in chunks), name)
    batch_rows = min(MAX_BATCH_ROWS, MAX_BATCH_BYTES // max(1, row_bytes))
    keep_encoded = []
    for chunk in (x for x in chunks if x.physical_type == "BYTE_ARRAY"):
        longest = chunk.total_uncompressed_size
        per_row = -(-chunk.num_values // group.num_rows)
        if longest * per_row * min(batch_rows, group.num_rows) <= limits.MAX_BYTES // 4:
            continue
        if "DELTA_BYTE_ARRAY" not in chunk.encodings:
            if not chunk.has_dictionary_page:
                continue
            longest = _longest_in_dictionary(raw, footer, number, chunk.path_in_schema)
            if longest * per_row > limits.MAX_BYTES:
                keep_encoded.append(chunk.path_in_schema)
        batch_rows = min(batch_rows, limits.MAX_BYTES // 4 // max(1, longest * per_row))
    return max(1, batch_rows), keep_encoded


def _field_position(data: bytes, table: int, number: int) -> int | None:
    """Return the position of a field of a FlatBuffers table, or None if it is absent."""
    index = table - struct.unpack_from("<i", data, table)[0]
    if 4 + 2 * number >= struct.unpack_from("<H", data, index)[0]:
        return None
    offset = struct.unpack_from("<H", data, index + 4 + 2 * number)[0]
    return table + offset if offset else None


def _follow_field(data: bytes, table: int | None, number: int) -> int | None:
    """Return the position of the table or vector that a field points to."""
    position = None if table is None else _field_position(data, table, number)
    return position and position + struct.unpack_from("<I", data, position)[0]


def _unpacked_size(message: Any) -> int:
    """Return the decompressed size of a batch, as its buffers declare it.

    pyarrow does not expose this size. The field numbers come from Arrow's `Message.fbs`.
    """
    data = message.metadata.to_pybytes()
    batch = _follow_field(data, struct.unpack_from("<I", data)[0], 2)
    if message.type == "dictionary":
        batch = _follow_field(data, batch, 1)
    buffers, compression = _follow_field(data, batch, 2), _follow_field(data, batch, 3)
    if buffers is None or compression is None:
        return 0
    count = struct.unpack_from("<I", data, buffers)[0]
    spans = struct.iter_unpack("<qq", data[buffers + 4 : buffers + 4 + 16 * count])
    return sum(
        max(0, struct.unpack_from("<q", message.body, offset)[0]) for offset, size in spans if size
    )


def _num_rows(message: Any) -> int:
    data = message.metadata.to_pybytes()
    batch = _follow_field(data, struct.unpack_from("<I", data)[0], 2)
    position = batch and _field_position(data, batch, 0)
    return struct.unpack_from("<q", data, position)[0] if position else 0


class ArrowMessage(NamedTuple):
    """The schema, a dictionary or a batch in an Arrow stream."""

    span: range  # its bytes in the stream
    size: int  # after decompression
    num_rows: int | None  # None unless it is a batch


def scan_arrow_stream(stream: Any, name: str) -> Iterator[ArrowMessage]:
    """Describe each message. Refuse a batch that expands too much, as it can only be read whole."""
    start = stream.tell()
    for message in pyarrow.ipc.MessageReader.open_stream(stream):
        span = range(start, stream.tell())
        size = len(span)
        if message.type in ("record batch", "dictionary"):
            size = max(size, _unpacked_size(message))
            _check_expansion(size, len(span), name)
        yield ArrowMessage(
            span, size, _num_rows(message) if message.type == "record batch" else None
        )
        start = span.stop


def _children(array: Any) -> list[Any]:
    if isinstance(array, pyarrow.ExtensionArray):
        return [array.storage]
    if isinstance(array, pyarrow.StructArray):
        return array.flatten()
    return [array.values] if hasattr(array, "values") else []


def value_sizes(array: Any) -> np.ndarray:
    """Estimate each value's size in bytes, counting a shared value at each of its uses."""
    dtype = array.type
    types = pyarrow.types
    if isinstance(array, pyarrow.ExtensionArray):
        return value_sizes(array.storage)
    if types.is_dictionary(dtype):
        sizes = pyarrow.array(value_sizes(array.dictionary)).take(array.indices)
        return sizes.fill_null(VALUE_BYTES).to_numpy()
    if types.is_struct(dtype):
        return sum(map(value_sizes, array.flatten()), np.full(len(array), VALUE_BYTES))
    if types.is_list(dtype) or types.is_large_list(dtype) or types.is_map(dtype):
        offsets = array.offsets.to_numpy().astype(np.int64)
        items = array.values[offsets[0] : offsets[-1]]
        if types.is_primitive(items.type):
            return VALUE_BYTES * (1 + np.diff(offsets))
        ends = np.concatenate([[0], value_sizes(items).cumsum()])
        return VALUE_BYTES + np.diff(ends[offsets - offsets[0]])
    if dtype in (pyarrow.string_view(), pyarrow.binary_view()):
        views = np.frombuffer(array.buffers()[1], "<i4", 4 * (array.offset + len(array)))
        return VALUE_BYTES + views[4 * array.offset :: 4].astype(np.int64)
    if dtype in (
        pyarrow.string(),
        pyarrow.large_string(),
        pyarrow.binary(),
        pyarrow.large_binary(),
    ):
        lengths = pyarrow.compute.binary_length(array).fill_null(0)
        return VALUE_BYTES + lengths.to_numpy().astype(np.int64)
    return np.full(len(array), VALUE_BYTES)


def slice_by_size(batch: Any, name: str, first_row: int) -> Iterator[Any]:
    """Cut a batch into slices that are small enough to be turned into Python values."""
    sizes = sum(map(value_sizes, batch.columns), np.full(len(batch), VALUE_BYTES))
    if (too_large := np.flatnonzero(sizes > limits.MAX_BYTES)).size:
        raise _row_too_large(f"{name}, row {first_row + too_large[0]}")
    ends = sizes.cumsum()
    start = 0
    while start < len(batch):
        limit = ends[start] - sizes[start] + MAX_BATCH_BYTES
        stop = max(start + 1, int(ends.searchsorted(limit, "right")))
        yield batch.slice(start, stop - start)
        start = stop
