"""How much memory Parquet and Arrow data takes once it is decoded, found before decoding it.

A small file can stand for gigabytes, through compression or by referring to one value many times.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from pretrainer.core.errors import UserError
from pretrainer.data.io import limits

MAX_BATCH_ROWS, MAX_BATCH_BYTES = 256, 2**24
VALUE_BYTES = 8  # what even an empty value takes


def _row_too_large(place: str) -> UserError:
    return UserError(f"{place}: a row has over {limits.MAX_BYTES >> 20} MiB. Split it.")


def _require_modest_expansion(unpacked: int, packed: int, name: str) -> None:
    limits.check_expansion(unpacked, packed, name, "save it without compression")


def _longest_in_dictionary(raw: BinaryIO, footer: Any, group: int, column: str) -> int:
    """Read one row with its column's dictionary, and return the size of the largest entry."""
    file = pyarrow.parquet.ParquetFile(
        raw, metadata=footer, read_dictionary=[column], buffer_size=2**16, pre_buffer=False
    )
    arrays = next(file.iter_batches(1, [group], [column], use_threads=False)).columns
    while not pyarrow.types.is_dictionary((array := arrays[0]).type):
        if not (arrays := _children(array)):
            return footer.row_group(group).total_byte_size
    return int(value_sizes(array.dictionary).max(initial=0))


def plan_parquet(
    raw: BinaryIO, footer: Any, columns: Sequence[str], name: str
) -> tuple[int, list[str]]:
    """Return how many rows to decode at once, and the columns to keep dictionary-encoded.

    The footer gives each column's size after decompression. That counts a dictionary's entry, or
    a shared prefix, only once, however many rows repeat it.
    """
    rows, encoded, first = MAX_BATCH_ROWS, set[str](), 1
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        chunks = [
            chunk
            for chunk in map(group.column, range(group.num_columns))
            if {chunk.path_in_schema, chunk.path_in_schema.split(".")[0]} & {*columns}
        ]
        if not group.num_rows:
            continue
        unpacked = sum(chunk.total_uncompressed_size for chunk in chunks)
        row_bytes = (unpacked + VALUE_BYTES * sum(x.num_values for x in chunks)) // group.num_rows
        if row_bytes > limits.MAX_BYTES:
            raise _row_too_large(f"{name}, from row {first}")
        _require_modest_expansion(unpacked, sum(x.total_compressed_size for x in chunks), name)
        rows = min(rows, MAX_BATCH_BYTES // max(1, row_bytes))
        for chunk in (x for x in chunks if x.physical_type == "BYTE_ARRAY"):
            longest, per_row = chunk.total_uncompressed_size, -(-chunk.num_values // group.num_rows)
            if longest * per_row * min(rows, group.num_rows) <= limits.MAX_BYTES // 4:
                continue
            if "DELTA_BYTE_ARRAY" not in chunk.encodings:
                if not chunk.has_dictionary_page:
                    continue
                longest = _longest_in_dictionary(raw, footer, number, chunk.path_in_schema)
                if longest * per_row > limits.MAX_BYTES:
                    encoded.add(chunk.path_in_schema)
            rows = min(rows, limits.MAX_BYTES // 4 // max(1, longest * per_row))
        first += group.num_rows
    return max(1, rows), sorted(encoded)


def _field(data: bytes, table: int, number: int) -> int | None:
    """Return the position of a field of a FlatBuffers table, or None if it is absent."""
    index = table - struct.unpack_from("<i", data, table)[0]
    if 4 + 2 * number >= struct.unpack_from("<H", data, index)[0]:
        return None
    offset = struct.unpack_from("<H", data, index + 4 + 2 * number)[0]
    return table + offset if offset else None


def _follow(data: bytes, table: int | None, number: int) -> int | None:
    """Return the position of the table or vector that a field points to."""
    position = None if table is None else _field(data, table, number)
    return position and position + struct.unpack_from("<I", data, position)[0]


def _unpacked_size(message: Any) -> int:
    """Sum the sizes that the buffers of a compressed batch declare, which pyarrow does not show.

    The field numbers are those of `Message.fbs` in the Arrow format.
    """
    data = message.metadata.to_pybytes()
    batch = _follow(data, struct.unpack_from("<I", data)[0], 2)
    if message.type == "dictionary":
        batch = _follow(data, batch, 1)
    buffers, compression = _follow(data, batch, 2), _follow(data, batch, 3)
    if buffers is None or compression is None:
        return 0
    count = struct.unpack_from("<I", data, buffers)[0]
    spans = struct.iter_unpack("<qq", data[buffers + 4 : buffers + 4 + 16 * count])
    return sum(max(0, struct.unpack_from("<q", message.body, at)[0]) for at, size in spans if size)


def check_arrow_stream(stream: Any, name: str) -> None:
    """Refuse an Arrow stream with a batch that unpacks hugely. A batch can only be read whole."""
    for message in pyarrow.ipc.MessageReader.open_stream(stream):
        if message.type in ("record batch", "dictionary"):
            _require_modest_expansion(_unpacked_size(message), message.body.size, name)


def _children(array: Any) -> list[Any]:
    if isinstance(array, pyarrow.ExtensionArray):
        return [array.storage]
    if isinstance(array, pyarrow.StructArray):
        return array.flatten()
    return [array.values] if hasattr(array, "values") else []


def value_sizes(array: Any) -> np.ndarray:
    """Return about how many bytes each value of an array has once nothing in it is shared."""
    kind, types = array.type, pyarrow.types
    if isinstance(array, pyarrow.ExtensionArray):
        return value_sizes(array.storage)
    if types.is_dictionary(kind):
        sizes = pyarrow.array(value_sizes(array.dictionary)).take(array.indices)
        return sizes.fill_null(VALUE_BYTES).to_numpy()
    if types.is_struct(kind):
        return sum(map(value_sizes, array.flatten()), np.full(len(array), VALUE_BYTES))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_map(kind):
        offsets = array.offsets.to_numpy().astype(np.int64)
        items = array.values[offsets[0] : offsets[-1]]
        if types.is_primitive(items.type):
            return VALUE_BYTES * (1 + np.diff(offsets))
        ends = np.concatenate([[0], value_sizes(items).cumsum()])
        return VALUE_BYTES + np.diff(ends[offsets - offsets[0]])
    if kind in (pyarrow.string_view(), pyarrow.binary_view()):
        views = np.frombuffer(array.buffers()[1], "<i4", 4 * (array.offset + len(array)))
        return VALUE_BYTES + views[4 * array.offset :: 4].astype(np.int64)
    if kind in (pyarrow.string(), pyarrow.large_string(), pyarrow.binary(), pyarrow.large_binary()):
        lengths = pyarrow.compute.binary_length(array).fill_null(0)
        return VALUE_BYTES + lengths.to_numpy().astype(np.int64)
    return np.full(len(array), VALUE_BYTES)


def small_slices(batch: Any, name: str, first_row: int) -> Iterator[Any]:
    """Cut a batch into slices that are small enough to be turned into Python values."""
    sizes = sum(map(value_sizes, batch.columns), np.full(len(batch), VALUE_BYTES))
    if (too_large := np.flatnonzero(sizes > limits.MAX_BYTES)).size:
        raise _row_too_large(f"{name}, row {first_row + too_large[0]}")
    ends, start = sizes.cumsum(), 0
    while start < len(batch):
        room = ends[start] - sizes[start] + MAX_BATCH_BYTES
        stop = max(start + 1, int(ends.searchsorted(room, "right")))
        yield batch.slice(start, stop - start)
        start = stop
