"""Parquet, and the Arrow files that `datasets` keeps."""

import json
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow
import pyarrow.parquet

from pretrainer.core.errors import UserError, first_line
from pretrainer.data.config import Reading
from pretrainer.data.io.arrow_sizes import check_arrow_stream, plan_parquet, small_slices
from pretrainer.data.io.decompress import BLOCK, Bytes
from pretrainer.data.io.fields import choose_field
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.readers.record_filter import Selection

Choice = Callable[[Any], list[str]]  # picks the columns to read from a schema


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _is_text(kind: Any) -> bool:
    if pyarrow.types.is_dictionary(kind):
        return _is_text(kind.value_type)
    return kind in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view())


def _text_column(schema: Any, wanted: str, name: str, tally: SkipCounter) -> str:
    textual = [column.name for column in schema if _is_text(column.type)]
    field = choose_field(schema.names, textual, wanted, name)
    if field not in textual and not _is_json(schema.field(field).type):
        raise UserError(
            f"{name}: the column {field!r} holds {schema.field(field).type}, not text. "
            "Name a column of strings with data.text_field."
        )
    if wanted == "auto" and field != "text":
        tally.remark(f"text comes from the column {field!r}")
    return field


def _parquet_batches(source: Bytes, choose: Choice) -> Iterator[Any]:
    size, done = source.file.path.stat().st_size, 0
    with source.file.path.open("rb") as raw:
        file = pyarrow.parquet.ParquetFile(raw)
        names, footer = choose(file.schema_arrow), file.metadata
        rows, encoded = plan_parquet(raw, footer, names, source.file.name)
        file = pyarrow.parquet.ParquetFile(
            raw, metadata=footer, read_dictionary=encoded, buffer_size=BLOCK, pre_buffer=False
        )
        for batch in file.iter_batches(rows, columns=names, use_threads=False):
            done += len(batch)
            source.position = size * done // footer.num_rows
            yield batch


@contextmanager
def _arrow_stream(source: Bytes) -> Iterator[Any]:
    """Open an Arrow file at its stream. The file form has that between a mark and an index."""
    with source.file.path.open("rb") as raw:
        raw.seek(8 if raw.read(6) == b"ARROW1" else 0)
        yield raw


def _arrow_batches(source: Bytes, choose: Choice) -> Iterator[Any]:
    with _arrow_stream(source) as raw:
        check_arrow_stream(raw, source.file.name)
    with _arrow_stream(source) as raw:
        stream = pyarrow.ipc.open_stream(raw)
        names = choose(stream.schema)
        for batch in stream:
            source.position = raw.tell()
            yield batch.select(names)


def _batches(source: Bytes, kind: str, choose: Choice) -> Iterator[Any]:
    """Yield small batches of the columns that `choose` picks from the schema."""
    row = 1
    for batch in (_parquet_batches if kind == "parquet" else _arrow_batches)(source, choose):
        yield from small_slices(batch, source.file.name, row)
        row += len(batch)


@contextmanager
def _explained(source: Bytes, kind: str) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, struct.error) as error:
        raise UserError(
            f"{source.file.name} cannot be read as {kind}: {first_line(error)}. "
            "If it is cut short, fetch it again; if it is another format, set data.format."
        ) from None


def read_columnar(
    source: Bytes, reading: Reading, tally: SkipCounter, selection: Selection, kind: str
) -> Iterator[tuple[int, str]]:
    name, first_row = source.file.name, 1

    def choose(schema: Any) -> list[str]:
        text = _text_column(schema, reading.text_field, name, tally)
        return [text, *(x for x in selection.fields_among(schema.names) if x != text)]

    with _explained(source, kind):
        for batch in _batches(source, kind, choose):
            if _is_json(batch[0].type):
                texts = _json_texts(batch[0], first_row, name, tally)
            else:
                texts = enumerate(_strings(batch[0]), first_row)
            if batch.num_columns == 1:
                yield from texts
            else:
                marks = batch.select(range(1, batch.num_columns)).to_pylist()
                for row, text in texts:
                    if selection.keeps(marks[row - first_row], f"{name}, row {row}"):
                        yield row, text
            first_row += len(batch)


def _strings(column: Any) -> Iterator[str]:
    if pyarrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    # As bytes, so that invalid UTF-8 is reported like any other damage.
    for value in column.cast(pyarrow.large_string()).cast("large_binary").to_pylist():
        yield (value or b"").decode(errors="surrogateescape")


def _json_texts(
    column: Any, first_row: int, name: str, tally: SkipCounter
) -> Iterator[tuple[int, str]]:
    for row, value in enumerate(map(_parsed, column.to_pylist()), first_row):
        if isinstance(value, str | None):
            yield row, value or ""
        else:
            problem = f"expected text, not {value!r:.40}. Correct it"
            tally.reject("not text", f"{name}, row {row}", problem)


def _parsed(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        raise pyarrow.ArrowInvalid(f"a JSON column holds {text!r:.40}, which is not JSON") from None


def _needs_decoding(kind: Any) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    if _is_json(kind) or pyarrow.types.is_map(kind) or pyarrow.types.is_struct(kind):
        return True
    return any(map(_needs_decoding, inner))


def _decoded(value: Any, kind: Any, nested: bool = False) -> Any:
    """Return a value as JSON Lines would hold it: JSON text is parsed, and a map is a dict."""
    if value is None or not _needs_decoding(kind):
        return value
    if _is_json(kind):
        return _parsed(value)
    if pyarrow.types.is_map(kind):
        return {str(key): _decoded(item, kind.item_type, True) for key, item in value}
    if pyarrow.types.is_struct(kind):
        # Arrow gives every struct of a column the keys of all the others, as nulls.
        present = (x for x in kind if value[x.name] is not None or not nested)
        return {x.name: _decoded(value[x.name], x.type, True) for x in present}
    if isinstance(value, list):
        return [_decoded(item, kind.value_type, True) for item in value]
    return value


def read_records(
    source: Bytes, kind: str, reading: Reading
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row with its number. Version 1 of the data rules leaves JSON columns as text."""
    row = 0
    with _explained(source, kind):
        for batch in _batches(source, kind, lambda schema: schema.names):
            encoded = [x for x in batch.schema if reading.version > 1 and _needs_decoding(x.type)]
            for record in batch.to_pylist():
                row += 1
                for column in encoded:
                    record[column.name] = _decoded(record[column.name], column.type)
                yield row, record


def class_names(source: Bytes, kind: str) -> dict[str, list[str]]:
    """Return the names of each column's classes, where `datasets` has noted them."""
    with _explained(source, kind):
        if kind == "parquet":
            with source.file.path.open("rb") as file:
                schema = pyarrow.parquet.ParquetFile(file).schema_arrow
        else:
            with _arrow_stream(source) as raw:
                schema = pyarrow.ipc.open_stream(raw).schema
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        features = {k: x.get("feature", x) for k, x in features.items() if isinstance(x, dict)}
        named = {
            column: x for column, x in features.items() if isinstance(x, dict) and "names" in x
        }
        return {column: list(map(str, x["names"])) for column, x in named.items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
