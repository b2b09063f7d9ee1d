"""Reads Parquet files, and the Arrow files that `datasets` saves."""

import json
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow
import pyarrow.parquet

from pretrainer.core.errors import UserError, first_line
from pretrainer.data.config import Format, Reading
from pretrainer.data.io.arrow_sizes import check_arrow_stream, plan_parquet, slice_by_size
from pretrainer.data.io.decompress import BLOCK_BYTES, ByteSource
from pretrainer.data.io.fields import choose_field
from pretrainer.data.io.record_filter import RecordFilter
from pretrainer.data.io.skip_counter import SkipCounter

ColumnChooser = Callable[[Any], list[str]]  # picks the columns to read from a schema


def _is_json(dtype: Any) -> bool:
    return getattr(dtype, "extension_name", None) == "arrow.json"


def _is_text(dtype: Any) -> bool:
    if pyarrow.types.is_dictionary(dtype):
        return _is_text(dtype.value_type)
    return dtype in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view())


def _text_column(schema: Any, text_field: str, name: str, skips: SkipCounter) -> str:
    """Return the name of the text column, after checking that it holds strings."""
    string_columns = [column.name for column in schema if _is_text(column.type)]
    field = choose_field(schema.names, string_columns, text_field, name)
    if field not in string_columns and not _is_json(schema.field(field).type):
        raise UserError(
            f"{name}: the column {field!r} holds {schema.field(field).type}, not text. "
            "Name a column of strings with data.text_field."
        )
    if text_field == "auto" and field != "text":
        skips.remark(f"text comes from the column {field!r}")
    return field


def _parquet_batches(source: ByteSource, choose: ColumnChooser) -> Iterator[Any]:
    size = source.file.path.stat().st_size
    rows_read = 0
    with source.file.path.open("rb") as raw:
        file = pyarrow.parquet.ParquetFile(raw)
        names, footer = choose(file.schema_arrow), file.metadata
        rows, encoded = plan_parquet(raw, footer, names, source.file.name)
        file = pyarrow.parquet.ParquetFile(
            raw, metadata=footer, read_dictionary=encoded, buffer_size=BLOCK_BYTES, pre_buffer=False
        )
        for batch in file.iter_batches(rows, columns=names, use_threads=False):
            rows_read += len(batch)
            source.position = size * rows_read // footer.num_rows
            yield batch


@contextmanager
def _arrow_stream(source: ByteSource) -> Iterator[Any]:
    """Open an Arrow file at the start of its stream, which follows any `ARROW1` magic bytes."""
    with source.file.path.open("rb") as raw:
        raw.seek(8 if raw.read(6) == b"ARROW1" else 0)
        yield raw


def _arrow_batches(source: ByteSource, choose: ColumnChooser) -> Iterator[Any]:
    with _arrow_stream(source) as raw:
        check_arrow_stream(raw, source.file.name)
    with _arrow_stream(source) as raw:
        stream = pyarrow.ipc.open_stream(raw)
        names = choose(stream.schema)
        for batch in stream:
            source.position = raw.tell()
            yield batch.select(names)


def _read_batches(source: ByteSource, file_format: str, choose: ColumnChooser) -> Iterator[Any]:
    """Yield small batches of the columns that `choose` picks from the schema."""
    row = 1
    read = _parquet_batches if file_format == "parquet" else _arrow_batches
    for batch in read(source, choose):
        yield from slice_by_size(batch, source.file.name, row)
        row += len(batch)


@contextmanager
def _translate_errors(source: ByteSource, file_format: str) -> Iterator[None]:
    """Turn pyarrow's errors into a `UserError` that names the file."""
    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, struct.error) as error:
        raise UserError(
            f"{source.file.name} cannot be read as {file_format}: {first_line(error)}. "
            "If it is cut short, fetch it again; if it is another format, set data.format."
        ) from None


def read_texts(
    source: ByteSource,
    file_format: Format,
    reading: Reading,
    skips: SkipCounter,
    record_filter: RecordFilter,
) -> Iterator[tuple[int, str]]:
    """Yield (row number, text), reading only the text column and any split or weight columns."""
    name = source.file.name
    first_row = 1

    def choose(schema: Any) -> list[str]:
        text = _text_column(schema, reading.text_field, name, skips)
        return [text, *(x for x in record_filter.filter_fields(schema.names) if x != text)]

    with _translate_errors(source, file_format):
        for batch in _read_batches(source, file_format, choose):
            if _is_json(batch[0].type):
                texts = _json_texts(batch[0], first_row, name, skips)
            else:
                texts = enumerate(_strings(batch[0]), first_row)
            if batch.num_columns == 1:
                yield from texts
            else:
                filter_values = batch.select(range(1, batch.num_columns)).to_pylist()
                for row, text in texts:
                    if record_filter.keeps(filter_values[row - first_row], f"{name}, row {row}"):
                        yield row, text
            first_row += len(batch)


def _strings(column: Any) -> Iterator[str]:
    if pyarrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    # Decode in Python, so that invalid UTF-8 is reported with its row, as in other formats.
    for value in column.cast(pyarrow.large_string()).cast("large_binary").to_pylist():
        yield (value or b"").decode(errors="surrogateescape")


def _json_texts(
    column: Any, first_row: int, name: str, skips: SkipCounter
) -> Iterator[tuple[int, str]]:
    for row, value in enumerate(map(_parse_json, column.to_pylist()), first_row):
        if isinstance(value, str | None):
            yield row, value or ""
        else:
            problem = f"expected text, not {value!r:.40}. Correct it"
            skips.reject("not text", f"{name}, row {row}", problem)


def _parse_json(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        raise pyarrow.ArrowInvalid(f"a JSON column holds {text!r:.40}, which is not JSON") from None


def _needs_decoding(dtype: Any) -> bool:
    inner = (dtype.field(number).type for number in range(dtype.num_fields))
    if _is_json(dtype) or pyarrow.types.is_map(dtype) or pyarrow.types.is_struct(dtype):
        return True
    return any(map(_needs_decoding, inner))


def _decode_value(value: Any, dtype: Any, nested: bool = False) -> Any:
    """Convert a value to what JSON Lines would give: JSON text is parsed, and a map is a dict."""
    if value is None or not _needs_decoding(dtype):
        return value
    if _is_json(dtype):
        return _parse_json(value)
    if pyarrow.types.is_map(dtype):
        return {str(key): _decode_value(item, dtype.item_type, True) for key, item in value}
    if pyarrow.types.is_struct(dtype):
        # Arrow gives every struct of a column the keys of all the others, as nulls.
        present = (x for x in dtype if value[x.name] is not None or not nested)
        return {x.name: _decode_value(value[x.name], x.type, True) for x in present}
    if isinstance(value, list):
        return [_decode_value(item, dtype.value_type, True) for item in value]
    return value


def read_records(
    source: ByteSource,
    file_format: Format,
    reading: Reading,
    skips: SkipCounter,
    text_field: str,
    list_fields: Sequence[str] = (),
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield (row number, record). Data version 1 leaves JSON columns as text."""
    row = 0
    with _translate_errors(source, file_format):
        for batch in _read_batches(source, file_format, lambda schema: schema.names):
            encoded = [x for x in batch.schema if reading.version > 1 and _needs_decoding(x.type)]
            for record in batch.to_pylist():
                row += 1
                for column in encoded:
                    record[column.name] = _decode_value(record[column.name], column.type)
                yield row, record


def read_class_names(source: ByteSource, file_format: str) -> dict[str, list[str]]:
    """Return the class names of each `ClassLabel` column, from the metadata of `datasets`."""
    with _translate_errors(source, file_format):
        if file_format == "parquet":
            with source.file.path.open("rb") as file:
                schema = pyarrow.parquet.ParquetFile(file).schema_arrow
        else:
            with _arrow_stream(source) as raw:
                schema = pyarrow.ipc.open_stream(raw).schema
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        names = {}
        for column, feature in features.items():
            if isinstance(feature, dict):
                feature = feature.get("feature", feature)  # a list of labels
            if isinstance(feature, dict) and "names" in feature:
                names[column] = list(map(str, feature["names"]))
        return names
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
