"""Reads Parquet files, and the Arrow files that `datasets` saves."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow
import pyarrow.parquet

from pretrainer.core.errors import UserError, excerpt
from pretrainer.data.config import Format, Reading
from pretrainer.data.io.arrow_batches import Section, arrow_stream, read_batches, translate_errors
from pretrainer.data.io.decompress import ByteSource
from pretrainer.data.io.fields import choose_field
from pretrainer.data.io.record_filter import RecordFilter
from pretrainer.data.io.records import AnyRecord, Record, SkippedRecord
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.io.text_stream import without_surrogates

_UNCONVERTIBLE = (ValueError, OverflowError, KeyError, pyarrow.ArrowException)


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


def read_texts(
    source: ByteSource,
    file_format: Format,
    reading: Reading,
    skips: SkipCounter,
    record_filter: RecordFilter,
    with_fields: bool,
    section: Section | None = None,
) -> Iterator[AnyRecord]:
    """Yield each row. Without `with_fields`, only the text, split and weight columns are read."""
    name = source.file.name
    first_row = section.rows.start if section else 1
    skips = SkipCounter() if first_row > 1 else skips  # the file's first section makes the remarks

    def choose(schema: Any) -> list[str]:
        text = _text_column(schema, reading.text_field, name, skips)
        others = schema.names if with_fields else record_filter.filter_fields(schema.names)
        return [text, *(x for x in others if x != text and schema.names.count(x) == 1)]

    with translate_errors(source, file_format):
        for batch in read_batches(source, file_format, choose, section):
            names = batch.schema.names
            columns = {x: _plain_values(batch[x]) for x in names[1:]}
            is_json = _is_json(batch[0].type)
            texts = map(_parse_json, batch[0].to_pylist()) if is_json else _strings(batch[0])
            is_filtered = record_filter.filter_fields(names[1:]) or record_filter.drops_unmarked
            for row, (text, *values) in enumerate(
                zip(texts, *columns.values(), strict=True), first_row
            ):
                fields = dict(zip(columns, values, strict=True)) if values else {}
                if is_json and not isinstance(text, str | None):
                    problem = f"expected text, not {excerpt(repr(text), 40)}. Correct it"
                    raw = json.dumps(text, ensure_ascii=False)
                    yield SkippedRecord(row, raw, fields, "not text", problem)
                elif is_filtered and (
                    reason := record_filter.reason_to_skip(fields, f"{name}, row {row}")
                ):
                    yield SkippedRecord(row, text or "", fields, reason)
                else:
                    yield Record(row, text or "", fields)
            first_row += len(batch)


def _plain_values(column: Any) -> list[Any]:
    """Convert a column of metadata to Python values. No value in it makes the file unreadable."""
    dtype = column.type
    if getattr(dtype, "unit", None) == "ns":  # Python's own types end at microseconds
        if pyarrow.types.is_timestamp(dtype):
            dtype = pyarrow.timestamp("us", dtype.tz)
        else:
            dtype = pyarrow.time64("us") if pyarrow.types.is_time(dtype) else pyarrow.duration("us")
        column = column.cast(dtype, safe=False)
    with suppress(*_UNCONVERTIBLE):
        values = column.to_pylist()
        return [_decode_value(x, dtype) for x in values] if _needs_decoding(dtype) else values
    if len(column) > 1:
        return [_plain_values(column.slice(row, 1))[0] for row in range(len(column))]
    with suppress(*_UNCONVERTIBLE):
        return [without_surrogates(next(_strings(getattr(column, "storage", column))))]
    return [None]


def _strings(column: Any) -> Iterator[str]:
    if pyarrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    # Decode in Python, so that invalid UTF-8 is reported with its row, as in other formats.
    for value in column.cast(pyarrow.large_string()).cast("large_binary").to_pylist():
        yield (value or b"").decode(errors="surrogateescape")


def _parse_json(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        shown = excerpt(repr(text), 40)
        raise pyarrow.ArrowInvalid(f"a JSON column holds {shown}, which is not JSON") from None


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
    with translate_errors(source, file_format):
        for batch in read_batches(source, file_format, lambda schema: schema.names):
            encoded = [x for x in batch.schema if reading.version > 1 and _needs_decoding(x.type)]
            for record in batch.to_pylist():
                row += 1
                for column in encoded:
                    record[column.name] = _decode_value(record[column.name], column.type)
                yield row, record


def read_class_names(source: ByteSource, file_format: str) -> dict[str, list[str]]:
    """Return the class names of each `ClassLabel` column, from the metadata of `datasets`."""
    with translate_errors(source, file_format):
        if file_format == "parquet":
            with source.open_raw() as file:
                schema = pyarrow.parquet.ParquetFile(file).schema_arrow
        else:
            with arrow_stream(source) as raw:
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
