"""Parquet, and the Arrow files that `datasets` keeps."""

from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.parquet

from pretrainer.core.errors import UserError, first_line
from pretrainer.data.config import Reading
from pretrainer.data.records import Tally, choose_field
from pretrainer.data.streams import BLOCK, Bytes

ROWS_AT_ONCE = 256


def _is_text(kind: Any) -> bool:
    if pyarrow.types.is_dictionary(kind):
        return _is_text(kind.value_type)
    return kind in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view())


def _text_column(schema: Any, wanted: str, name: str, tally: Tally) -> str:
    textual = [column.name for column in schema if _is_text(column.type)]
    field = choose_field(schema.names, textual, wanted, name)
    if field not in textual:
        raise UserError(
            f"{name}: the column {field!r} holds {schema.field(field).type}, not text. "
            "Name a column of strings with data.text_field."
        )
    if wanted == "auto" and field != "text":
        tally.remark(f"text comes from the column {field!r}")
    return field


def _columns(source: Bytes, kind: str, wanted: str, tally: Tally) -> Iterator[Any]:
    name, size = source.file.name, source.file.path.stat().st_size
    with source.file.path.open("rb") as raw:
        if kind == "parquet":
            table = pyarrow.parquet.ParquetFile(raw, buffer_size=BLOCK, pre_buffer=False)
            field = _text_column(table.schema_arrow, wanted, name, tally)
            done = 0
            for batch in table.iter_batches(ROWS_AT_ONCE, columns=[field], use_threads=False):
                done += len(batch)
                source.position = size * done // table.metadata.num_rows
                yield batch[field]
        else:
            if raw.peek(6).startswith(b"ARROW1"):
                raw.seek(8)  # the file form is the stream form between a mark and an index
            stream = pyarrow.ipc.open_stream(raw)
            field = _text_column(stream.schema, wanted, name, tally)
            for batch in stream:
                source.position = raw.tell()
                yield batch[field]


def read_columnar(
    source: Bytes, reading: Reading, tally: Tally, kind: str
) -> Iterator[tuple[int, str]]:
    row = 0
    try:
        for column in _columns(source, kind, reading.text_field, tally):
            # As bytes, so that invalid UTF-8 is reported like any other damage.
            for value in (
                column.cast(pyarrow.large_string()).cast(pyarrow.large_binary()).to_pylist()
            ):
                row += 1
                yield row, (value or b"").decode(errors="surrogateescape")
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(
            f"{source.file.name} cannot be read as {kind}: {first_line(error)}. "
            "If it is cut short, fetch it again; if it is another format, set data.format."
        ) from None
