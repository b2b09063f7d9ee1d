"""Stores the input's own fields as Arrow columns that have one type in all output files.

A field keeps its type if all its values agree on one. Otherwise it becomes text, in which any value
that is not a string is written as JSON.
"""

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

MAX_FIELDS = 256  # the number of columns, and of the keys within one column
MAX_DEPTH = 16
OVERFLOW = "other_fields"  # a JSON object with the fields that get no column
_LARGE_INTEGERS = {b"large_integers": b""}  # marks a column that cannot become floating-point


def valid_text(text: str) -> str:
    """Escape lone surrogates, which file names and broken JSON may hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def string_array(values: Sequence[str | None]) -> pa.Array:
    try:
        return pa.array(values, pa.string())
    except UnicodeEncodeError:
        return pa.array([value and valid_text(value) for value in values], pa.string())


def as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def _has_bounded_keys(values: Sequence[Any]) -> bool:
    """Return whether nested values fit a struct, unlike word counts or other open mappings."""
    for _ in range(MAX_DEPTH):
        mappings = [value for value in values if isinstance(value, dict)]
        lists = [x for x in values if isinstance(x, list) and x and not isinstance(x[0], float)]
        if not mappings and not lists:
            return True
        if len(set[Any]().union(*mappings)) > MAX_FIELDS:
            return False
        values = list(chain(*map(dict.values, mappings), *lists))
    return False


def _leaf_types(data_type: pa.DataType) -> Iterator[pa.DataType]:
    if not data_type.num_fields:
        yield data_type
    for index in range(data_type.num_fields):
        yield from _leaf_types(data_type.field(index).type)


def _has_large_integers(array: pa.Array) -> bool:
    if pa.types.is_struct(array.type):
        return any(map(_has_large_integers, array.flatten()))
    if pa.types.is_list(array.type):
        return _has_large_integers(array.flatten())
    if not pa.types.is_integer(array.type):
        return False
    return any(abs(value or 0) > 2**53 for value in pc.min_max(array).as_py().values())


def _to_array(values: list[Any]) -> pa.Array:
    types = set(map(type, values)) - {type(None)}
    # Arrow would turn a mixture of booleans and numbers, or of strings and bytes, into one of them.
    is_uniform = len(types) < 2 or types == {int, float}
    if is_uniform and (types.isdisjoint((dict, list)) or _has_bounded_keys(values)):
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError, TypeError, ValueError):
            pass
    return string_array([as_text(value) for value in values])


def to_columns(records: Sequence[Mapping[str, Any]]) -> dict[str, pa.Array]:
    """Return a column for each field of a batch of records."""
    names = list(dict.fromkeys(chain.from_iterable(records)))
    if len(names) > MAX_FIELDS or OVERFLOW in names:
        names = [name for name in names if name != OVERFLOW][:MAX_FIELDS]
        own = set(names)
        rest = ({k: v for k, v in record.items() if k not in own} for record in records)
        overflow = {OVERFLOW: string_array([as_text(fields or None) for fields in rest])}
    else:
        overflow = {}
    columns = {
        valid_text(str(name)): _to_array([record.get(name) for record in records]) for name in names
    }
    return columns | overflow


def _common_field(first: pa.Field, second: pa.Field) -> pa.Field:
    """Return a field that can hold the values of both, which at worst is text."""
    metadata = first.metadata or second.metadata
    if first.type == second.type:
        return first.with_metadata(metadata) if metadata else first
    try:
        schemas = [pa.schema([first]), pa.schema([second])]
        common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.field(first.name, pa.string())
    leaves = list(_leaf_types(common))
    rounds_integers = any(
        field.metadata and _count_integers(field.type) > _count_integers(common)
        for field in (first, second)
    )
    has_text = pa.string() in (first.type, second.type)
    if len(leaves) > MAX_FIELDS or rounds_integers or has_text:
        return pa.field(first.name, pa.string())
    return pa.field(first.name, common, metadata=metadata)


def _count_integers(data_type: pa.DataType) -> int:
    return sum(map(pa.types.is_integer, _leaf_types(data_type)))


class FieldTypes:
    """The fields that have been seen so far, in order, each with a type for all of its values."""

    def __init__(self) -> None:
        self._fields: dict[str, pa.Field] = {}

    def _add(self, field: pa.Field) -> None:
        if field.name not in self._fields and len(self._fields) >= MAX_FIELDS:
            field = pa.field(OVERFLOW, pa.string())
        self._fields[field.name] = _common_field(self._fields.get(field.name, field), field)

    def add_columns(self, columns: Mapping[str, pa.Array]) -> None:
        for name, array in columns.items():
            metadata = _LARGE_INTEGERS if _has_large_integers(array) else None
            self._add(pa.field(name, array.type, metadata=metadata))

    def add_serialized(self, text: str) -> Self:
        for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text))):
            self._add(field)
        return self

    def serialize(self) -> str:
        return base64.b64encode(pa.schema(self._fields.values()).serialize()).decode()

    def final(self) -> dict[str, pa.DataType]:
        """Return the type to store for each field. Parquet has no struct without members."""
        return {
            name: pa.string() if pa.struct([]) in _leaf_types(field.type) else field.type
            for name, field in self._fields.items()
        }


def convert_columns(
    columns: Mapping[str, pa.Array], types: Mapping[str, pa.DataType], num_rows: int
) -> dict[str, pa.Array]:
    """Return a batch's columns with exactly the names and types of `types`."""
    extra = {name: array.to_pylist() for name, array in columns.items() if name not in types}
    columns = dict(columns)
    if extra:
        earlier = columns[OVERFLOW].to_pylist() if OVERFLOW in columns else [None] * num_rows
        merged = [
            json.loads(text or "{}") | {k: v[row] for k, v in extra.items() if v[row] is not None}
            for row, text in enumerate(earlier)
        ]
        columns[OVERFLOW] = string_array([as_text(fields or None) for fields in merged])
    converted = {}
    for name, data_type in types.items():
        array = columns.get(name)
        if array is None:
            array = pa.nulls(num_rows, data_type)
        elif array.type != data_type and data_type == pa.string():
            array = string_array([as_text(value) for value in array.to_pylist()])
        elif array.type != data_type:
            array = pa.array(array.to_pylist(), data_type)
        converted[name] = array
    return converted
