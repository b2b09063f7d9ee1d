"""Writes the rows of a list or a DataFrame as JSON Lines, or as Parquet if they hold images."""

import datetime
import decimal
import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core.errors import UserError, first_line
from pretrainer.core.objects import is_instance
from pretrainer.data.io.limits import batched

PARQUET_ROWS, PARQUET_BYTES = 2**16, 2**26  # the limits of one file
_PLAIN_TYPES = (str, int, bool, type(None))
_ENCODER = json.JSONEncoder(ensure_ascii=False)


class _Unstorable(Exception):
    """A value has no form in a data file. The argument is the name of its type."""


def _is_image(value: object) -> bool:
    return is_instance(value, "PIL.Image", "Image")


def _as_png(image: Any) -> bytes:
    file = io.BytesIO()
    exif = image.getexif()  # it says which side is up
    if image.mode in ("CMYK", "YCbCr", "HSV"):  # PNG has no such modes
        image = image.convert("RGB")
    image.save(file, "png", exif=exif, compress_level=1)
    return file.getvalue()


def _plain(value: Any) -> Any:
    """Convert a value to JSON's types or to bytes. NaN and its relatives become None."""
    if type(value) in _PLAIN_TYPES or isinstance(value, str | bytes):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.datetime64 | np.timedelta64):
        return None if np.isnat(value) else str(value)
    if hasattr(value, "tolist"):  # an array, a tensor or one of their scalars
        return _plain(value.tolist())
    if hasattr(value, "as_py"):  # an Arrow scalar
        return _plain(value.as_py())
    if is_instance(value, "pandas.api.typing", "NAType", "NaTType"):
        return None
    if isinstance(value, float | decimal.Decimal):
        return None if value != value else float(value)
    if isinstance(value, int):  # an `IntEnum`
        return int(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    if isinstance(value, datetime.timedelta | uuid.UUID):
        return str(value)
    if is_instance(value, "pandas", "Period", "Interval"):
        return str(value)
    if _is_image(value):
        return _as_png(value)
    raise _Unstorable(type(value).__name__)


def _as_record(row: Any) -> Any:
    """Return a row as a mapping of fields, or as a sequence whose fields the objective names."""
    if hasattr(row, "_asdict"):  # a named tuple
        return row._asdict()
    if isinstance(row, Mapping):
        return row
    if isinstance(row, bytes) or _is_image(row):
        return {"image": row}
    if isinstance(row, list | tuple) or (isinstance(row, np.ndarray) and row.ndim):
        is_chat = len(row) and all(isinstance(turn, Mapping) for turn in row)
        return {"messages": row} if is_chat else row
    return {"text": row}


def _plain_records(rows: Iterable[Any], place: str) -> Iterator[Any]:
    for number, row in enumerate(rows, 1):
        record = _as_record(row.as_py() if hasattr(row, "as_py") else row)
        fields = {}
        for name, value in record.items() if isinstance(record, Mapping) else enumerate(record):
            try:
                fields[str(name)] = _plain(value)
            except (_Unstorable, RecursionError) as error:
                what = f"a {error}" if isinstance(error, _Unstorable) else "itself"
                raise UserError(
                    f"{place}, row {number}: the column {name!r} holds {what}, which a data file "
                    "cannot. Convert it to text, numbers, lists or dicts, or drop the column."
                ) from None
        yield fields if isinstance(record, Mapping) else list(fields.values())


def _byte_count(value: Any) -> int:
    """Return the size of the files that a record holds."""
    if isinstance(value, dict | list):
        return sum(map(_byte_count, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes) else 0


def _write_json_lines(records: Iterable[Any], path: Path, place: str) -> None:
    # A lone surrogate becomes a JSON escape, which the reader reports with its row.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for number, record in enumerate(records, 1):
            try:
                file.write(f"{_ENCODER.encode(record)}\n")
            except TypeError:
                fields = record if isinstance(record, dict) else dict(enumerate(record))
                name = max(fields, key=lambda name: _byte_count(fields[name]))
                raise UserError(
                    f"{place}, row {number}: the column {name!r} holds bytes or an image, and the "
                    "first row has none. Decode them to text, or remove the rows without them."
                ) from None


def _write_parquet(records: Iterable[Any], folder: Path, split: str, place: str) -> None:
    import pyarrow
    import pyarrow.parquet

    first_row = 1
    for rows in batched(records, PARQUET_ROWS, _byte_count, PARQUET_BYTES):
        if not all(isinstance(row, dict) for row in rows):
            raise UserError(
                f"{place}: give the images' columns names, as in [{{'image': ..., 'label': ...}}]."
            )
        columns = {}
        for name in dict.fromkeys(chain.from_iterable(rows)):
            try:
                columns[name] = pyarrow.array([row.get(name) for row in rows])
            except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
                raise UserError(
                    f"{place}, rows {first_row} to {first_row + len(rows) - 1}: cannot store the "
                    f"column {name!r}: {first_line(error)}. Give its values one type."
                ) from None
        path = folder / f"{split}-{first_row:012}.parquet"
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
        first_row += len(rows)


def dataframe_rows(frame: Any, place: str) -> Iterator[dict[str, Any]]:
    """Yield the rows of a pandas DataFrame. An index is a column only if it has a name."""
    if frame.columns.nlevels > 1:
        raise UserError(f"{place} has several levels of column names. Flatten them to one.")
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    names = [str(name) for name in (*frame.columns, *levels)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{place}: two columns are named {repeated[0]!r}. Rename one.")
    columns = [column for _, column in frame.items()]
    columns += [frame.index.get_level_values(name) for name in levels]
    return (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def write_records(rows: Iterable[Any], folder: Path, split: str, place: str) -> None:
    """Write rows as the files of one split, one row at a time. `place` names them in errors."""
    records = _plain_records(rows, place)
    if (first := next(records, None)) is None:
        raise UserError(f"{place} has no rows. Pass one that has.")
    if _byte_count(first):
        _write_parquet(chain([first], records), folder, split, place)
    else:
        _write_json_lines(chain([first], records), folder / f"{split}.jsonl", place)
