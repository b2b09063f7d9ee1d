"""Writes a table that is already in Arrow's format, such as a `datasets.Dataset`, as Parquet."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from xxhash import xxh3_128

from pretrainer.core.errors import UserError, first_line
from pretrainer.core.objects import is_instance
from pretrainer.data.io.limits import batched
from pretrainer.data.objects.store import ObjectWriter

BATCH_ROWS = 256  # few enough for rows that hold images
ROW_GROUP_BYTES = 2**24
_FEATURES = b"huggingface"  # the key of the schema's metadata that has the names of class labels


def _slices(table: Any) -> Iterator[Any]:
    """Yield a table's rows in order, as small Arrow tables."""
    if is_instance(table, "datasets", "Dataset"):
        shown = table.format["columns"]
        if table.format["output_all_columns"]:
            shown = table.column_names
        columns = [name for name in table.column_names if name in shown]
        schema = table.select_columns(columns).features.arrow_schema
        for rows in table.with_format("arrow", columns).iter(BATCH_ROWS):
            yield rows.select(columns).replace_schema_metadata(schema.metadata)
        return
    is_polars = is_instance(table, "polars", "DataFrame")
    table = table if is_polars else pyarrow.table(table)
    for start in range(0, len(table), BATCH_ROWS):
        rows = table.slice(start, BATCH_ROWS)
        yield rows.to_arrow() if is_polars else rows


def _plain_column(column: Any) -> Any:
    """Copy a column into one array, in a form that does not depend on how it was built."""
    dtype = column.type
    if pyarrow.types.is_dictionary(dtype):
        dtype = dtype.value_type
    if dtype in (pyarrow.string(), pyarrow.string_view()):
        dtype = pyarrow.large_string()
    return pyarrow.concat_arrays(column.cast(dtype).chunks)


def _batches(table: Any) -> Iterator[Any]:
    for rows in _slices(table):
        metadata = {k: v for k, v in (rows.schema.metadata or {}).items() if k == _FEATURES}
        columns = [_plain_column(column) for column in rows.columns]
        yield pyarrow.record_batch(columns, names=rows.column_names, metadata=metadata)


class _HashingFile(io.RawIOBase):
    """A file that keeps only a hash of what is written to it."""

    def __init__(self) -> None:
        self.hash = xxh3_128()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.hash.update(data)
        return len(data)


def _digest(table: Any, place: str) -> str:
    file = _HashingFile()
    batch = None
    for batch in _batches(table):
        with pyarrow.ipc.new_stream(file, batch.schema) as stream:
            stream.write_batch(batch)
    if batch is None:
        raise UserError(f"{place} has no rows. Pass one that has.")
    for column in batch.schema:
        try:
            pyarrow.parquet.write_table(pyarrow.table(batch.select([column.name])), io.BytesIO())
        except (pyarrow.ArrowException, KeyError) as error:
            raise UserError(
                f"{place}: cannot store the column {column.name!r}: {first_line(error)}. Remove it."
            ) from None
    return file.hash.hexdigest()


def _write(table: Any, name: str, folder: Path) -> None:
    schema = next(_batches(table)).schema
    with pyarrow.parquet.ParquetWriter(folder / name, schema) as file:
        for group in batched(_batches(table), 2**12, lambda batch: batch.nbytes, ROW_GROUP_BYTES):
            file.write_table(pyarrow.Table.from_batches(group))


def add_table(writer: ObjectWriter, table: Any, split: str, place: str) -> None:
    """Add a table as the file of one split. `place` names it in errors."""
    name = f"{split}.parquet"
    writer.defer(f"{name} {_digest(table, place)}", partial(_write, table, name))
