"""What a parser yields for each record of a file of documents."""

from typing import Any, NamedTuple


class Record(NamedTuple):
    """A document with the other fields of its record."""

    number: int  # its line or row in the whole file; several records may share a line
    text: str
    fields: dict[str, Any]


class SkippedRecord(NamedTuple):
    """A record that `train` would skip, or refuse under `data.on_error=stop`."""

    number: int
    text: str  # its text, or the raw line if that cannot be parsed
    fields: dict[str, Any]
    reason: str  # as `SkipCounter` counts it
    problem: str | None = None  # the cause and the fix, if the record is broken


AnyRecord = Record | SkippedRecord
