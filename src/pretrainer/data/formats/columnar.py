"""Parquet, and the Arrow files that `datasets` keeps."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow
import pyarrow.parquet

from pretrainer.core.errors import UserError, first_line
from pretrainer.data import limits
from pretrainer.data.config import Reading
from pretrainer.data.fields import choose_field
from pretrainer.data.streams import BLOCK, Bytes
from pretrainer.data.tally import Tally

ROWS_AT_ONCE, BYTES_AT_ONCE = 256, 2**24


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


def _rows_at_once(about: Any, names: list[str], file: str) -> int:
    """Go by the footer, which says how large each group's columns are once unpacked."""
    largest, first = 1, 1
    for group in map(about.row_group, range(about.num_row_groups)):
        columns = map(group.column, range(group.num_columns))
        used = (x for x in columns if {x.path_in_schema, x.path_in_schema.split(".")[0]} & {*names})
        size = sum(x.total_uncompressed_size for x in used) // max(1, group.num_rows)
        if size > limits.MOST_BYTES:
            raise UserError(
                f"{file}, from row {first}: a row has over {limits.MOST_BYTES >> 20} MiB. Split it."
            )
        largest, first = max(largest, size), first + group.num_rows
    return max(1, min(ROWS_AT_ONCE, BYTES_AT_ONCE // largest))


def _batches(source: Bytes, kind: str, choose: Callable[[Any], list[str]]) -> Iterator[Any]:
    """Yield batches of the columns that `choose` picks from the schema."""
    size = source.file.path.stat().st_size
    with source.file.path.open("rb") as raw:
        if kind == "parquet":
            table = pyarrow.parquet.ParquetFile(raw, buffer_size=BLOCK, pre_buffer=False)
            names, done = choose(table.schema_arrow), 0
            rows = _rows_at_once(table.metadata, names, source.file.name)
            for batch in table.iter_batches(rows, columns=names, use_threads=False):
                done += len(batch)
                source.position = size * done // table.metadata.num_rows
                yield batch
        else:
            if raw.peek(6).startswith(b"ARROW1"):
                raw.seek(8)  # the file form is the stream form between a mark and an index
            stream = pyarrow.ipc.open_stream(raw)
            names = choose(stream.schema)
            for batch in stream:
                source.position = raw.tell()
                yield batch.select(names)


@contextmanager
def _explained(source: Bytes, kind: str) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"{source.file.name} cannot be read as {kind}: {first_line(error)}. "
            "If it is cut short, fetch it again; if it is another format, set data.format."
        ) from None


def read_columnar(
    source: Bytes, reading: Reading, tally: Tally, kind: str
) -> Iterator[tuple[int, str]]:
    def choose(schema: Any) -> list[str]:
        return [_text_column(schema, reading.text_field, source.file.name, tally)]

    row = 0
    with _explained(source, kind):
        for batch in _batches(source, kind, choose):
            # As bytes, so that invalid UTF-8 is reported like any other damage.
            column = batch[0].cast(pyarrow.large_string()).cast(pyarrow.large_binary())
            for value in column.to_pylist():
                row += 1
                yield row, (value or b"").decode(errors="surrogateescape")


def read_records(source: Bytes, kind: str) -> Iterator[tuple[int, dict[str, Any]]]:
    with _explained(source, kind):
        batches = _batches(source, kind, lambda schema: schema.names)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def class_names(source: Bytes, kind: str) -> dict[str, list[str]]:
    """Return the names of each column's classes, where `datasets` has noted them."""
    schemas = []

    def choose(schema: Any) -> list[str]:
        schemas.append(schema)
        return []

    with _explained(source, kind):
        next(_batches(source, kind, choose), None)
    try:
        features = json.loads(schemas[0].metadata[b"huggingface"])["info"]["features"]
        features = {k: x.get("feature", x) for k, x in features.items() if isinstance(x, dict)}
        named = {
            column: x for column, x in features.items() if isinstance(x, dict) and "names" in x
        }
        return {column: list(map(str, x["names"])) for column, x in named.items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
