"""Reads JSON Lines, and JSON documents that hold a list of records."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pretrainer.core.errors import NotData, UserError
from pretrainer.data.config import Format, Reading
from pretrainer.data.io import limits
from pretrainer.data.io.fields import choose_field, find_field
from pretrainer.data.io.record_filter import RecordFilter
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.io.text_stream import TextSource

_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


def _extract_texts(
    values: Iterable[tuple[int, Any]], name: str, text_field: str, skips: SkipCounter
) -> Iterator[tuple[int, str]]:
    """Yield (line number, text) for each record. The first record decides which field is read."""
    field = None
    for line, value in values:
        if isinstance(value, dict):
            if field is None and value:
                string_fields = [key for key, item in value.items() if isinstance(item, str)]
                field = choose_field(list(value), string_fields, text_field, f"{name}, line {line}")
                if text_field == "auto" and field != "text":
                    skips.remark(f"text comes from the field {field!r}")
            if field not in value:
                problem = f"the record has no field {field or 'text'!r}. Add it"
                skips.reject("no text field", f"{name}, line {line}", problem)
                continue
            value = value[field]
        if isinstance(value, str | None):
            yield line, value or ""
        else:
            problem = f"expected text, not {json.dumps(value)[:40]}. Correct it"
            skips.reject("not text", f"{name}, line {line}", problem)


def read_json_lines(text: TextSource, skips: SkipCounter) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for each non-blank line, and reject lines that are not JSON."""
    for number, line in enumerate(text.lines(), 1):
        if not line or line.isspace():
            continue
        try:
            # `raw_decode` skips the whitespace scan, which doubles the time for a short record.
            value, end = _DECODER.raw_decode(line) if line[0] == "{" else (None, 0)
            yield number, value if end == len(line) else _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            reason = "nested too deeply or too long a number"
            if isinstance(error, json.JSONDecodeError):
                reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            fix = "Correct the line"
            if line.strip() in ("[", "{"):
                fix = "If records span lines, set data.format=json"
            skips.reject(
                "broken JSON", f"{text.name}, line {number}", f"not JSON ({reason}). {fix}"
            )


class _Scanner:
    """Parses a JSON document incrementally, holding little more than one value in memory."""

    def __init__(self, text: TextSource) -> None:
        self._name, self._blocks = text.name, text.blocks()
        self._buffer, self._position = "", 0
        self.line = 1

    def _read_more(self) -> bool:
        """Extend the buffer. Return False at the end of the file."""
        parts = [self._buffer[self._position :]]
        if len(parts[0]) > limits.MAX_CHARS:
            fix = "Save the records as JSON Lines or as a bare list, and split any long one"
            raise limits.too_long(f"{self._name}, line {self.line}", "value", fix)
        # Doubling the buffer keeps the total time for reparsing one long value linear.
        missing = min(len(parts[0]), limits.MAX_CHARS - len(parts[0]))
        for block in self._blocks:
            parts.append(block)
            if (missing := missing - len(block)) <= 0:
                break
        self._buffer, self._position = "".join(parts), 0
        return len(parts) > 1

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._position, to)
        self._position = to

    def peek(self) -> str:
        """Return the next character that is not whitespace, or "" at the end of the file."""
        while not (match := _NOT_SPACE.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match[0]

    def consume(self, char: str) -> bool:
        """Move past the next character if it is `char`, and return whether it was."""
        if self.peek() != char:
            return False
        self._position += 1
        return True

    def error(self, reason: str) -> UserError:
        return NotData(f"{self._name}, line {self.line}: not JSON ({reason}). Correct it there.")

    def read_value(self) -> tuple[int, Any]:
        """Parse the next value, and return it with its line number."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                cut_short = "Unterminated" in error.msg or error.pos > len(self._buffer) - 16
                offset = error.pos - self._position
                if cut_short and self._read_more():
                    continue
                self._advance(self._position + offset)
                raise self.error(error.msg.removesuffix(" at")) from None
            except (ValueError, RecursionError):
                raise self.error("nested too deeply or too long a number") from None
            line = self.line
            self._advance(end)
            return line, value


def _rows_from_columns(value: dict[str, Any]) -> list[Any]:
    """Return the rows of {"text": {"0": ..., "1": ...}}, which is pandas' default JSON format."""
    if not value or not all(isinstance(column, dict) for column in value.values()):
        return []
    index = next(iter(value.values())).keys()
    if not all(map(str.isdecimal, index)) or any(x.keys() != index for x in value.values()):
        return []
    return [{name: column[row] for name, column in value.items()} for row in index]


def _unwrap_records(value: Any, text_field: str, place: str, skips: SkipCounter) -> list[Any]:
    """Return the records in {"data": [...]}, in {"text": [...]} or in a dict of columns.

    Any other value is one record.
    """
    if not isinstance(value, dict):
        return [value]
    if rows := _rows_from_columns(value):
        return rows
    field = find_field(list(value), text_field)
    if field and isinstance(value[field], list):
        return value[field]
    lists = [
        key
        for key, items in value.items()
        if isinstance(items, list) and items and all(isinstance(item, dict) for item in items)
    ]
    if len(lists) != 1 or field == "text" or (field and text_field != "auto"):
        return [value]
    if field and not find_field(list(value[lists[0]][0]), text_field):
        return [value]
    if field:
        raise UserError(
            f"{place}: it is ambiguous whether the text is in {field!r} or in the records of "
            f"{lists[0]!r}. Name its field with data.text_field."
        )
    skips.remark(f"the records are those in the list {lists[0]!r}")
    return value[lists[0]]


def read_json_values(
    text: TextSource, text_field: str, skips: SkipCounter, list_fields: Sequence[str] = ()
) -> Iterator[tuple[int, Any]]:
    """Yield (line number, record) from a JSON list, a wrapper object or a series of objects.

    An object that has one of `list_fields` is a record itself, and not a wrapper of records.
    """
    scanner = _Scanner(text)
    first = True
    while scanner.peek():
        if scanner.consume("["):
            while not scanner.consume("]"):
                yield scanner.read_value()
                if not scanner.consume(",") and scanner.peek() != "]":
                    raise scanner.error("expected a comma or the end of the list")
        else:
            line, value = scanner.read_value()
            alone = first and not scanner.peek()  # among several, each object is a record
            alone = alone and not (isinstance(value, dict) and value.keys() & list_fields)
            place = f"{text.name}, line {line}"
            records = _unwrap_records(value, text_field, place, skips) if alone else [value]
            for record in records:
                yield line, record
        first = False


def read_records(
    text: TextSource,
    file_format: Format,
    reading: Reading,
    skips: SkipCounter,
    text_field: str,
    list_fields: Sequence[str] = (),
) -> Iterator[tuple[int, Any]]:
    """Yield (line number, record) from a JSON or JSON Lines file."""
    if file_format == "jsonl":
        return read_json_lines(text, skips)
    return read_json_values(text, text_field, skips, list_fields)


def read_texts(
    text: TextSource,
    file_format: Format,
    reading: Reading,
    skips: SkipCounter,
    record_filter: RecordFilter,
) -> Iterator[tuple[int, str]]:
    """Yield (line number, text) from the text field of each record."""
    records = read_records(text, file_format, reading, skips, reading.text_field)
    records = record_filter.filter_numbered(records, f"{text.name}, line")
    return _extract_texts(records, text.name, reading.text_field, skips)
