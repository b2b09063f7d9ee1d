"""Reads JSON Lines, and JSON documents that hold a list of records."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pretrainer.core.errors import NotData, UserError, excerpt
from pretrainer.core.objects import line_unit
from pretrainer.data.config import Format, Reading
from pretrainer.data.io import limits
from pretrainer.data.io.fields import choose_field, find_field
from pretrainer.data.io.record_filter import RecordFilter
from pretrainer.data.io.records import AnyRecord, Record, SkippedRecord
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.io.text_stream import TextSource

_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


class _BrokenLine(NamedTuple):
    """Stands for the value of a line that is not JSON."""

    line: str
    problem: str


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        return "a deeply nested value"


class TextExtractor:
    """Takes the text from JSON values. The first record decides which field is read."""

    def __init__(
        self, name: str, reading: Reading, skips: SkipCounter, record_filter: RecordFilter
    ) -> None:
        self._unit, self._requested = f"{name}, {line_unit(name)}", reading.text_field
        self._skips, self._filter = skips, record_filter
        self.field: str | None = None

    def _choose_field(self, record: dict[str, Any], line: int) -> None:
        string_fields = [key for key, item in record.items() if isinstance(item, str | None)]
        place = f"{self._unit} {line}"
        self.field = choose_field(list(record), string_fields, self._requested, place)
        if self._requested == "auto" and self.field != "text":
            self._skips.remark(f"text comes from the field {self.field!r}")

    def _filtered_out(self, line: int, value: Any, reason: str) -> SkippedRecord:
        if isinstance(value, dict):
            field = self.field or find_field(list(value), self._requested)
            if isinstance(value.get(field), str):
                return SkippedRecord(line, value.pop(field), value, reason)
        return SkippedRecord(line, _as_json(value), {}, reason)

    def records(self, values: Iterable[tuple[int, Any]]) -> Iterator[AnyRecord]:
        is_neutral, reason_to_skip = self._filter.is_neutral, self._filter.reason_to_skip
        for line, value in values:
            if not is_neutral(value):
                if isinstance(value, _BrokenLine):
                    yield SkippedRecord(line, value.line, {}, "broken JSON", value.problem)
                    continue
                if reason := reason_to_skip(value, f"{self._unit} {line}"):
                    yield self._filtered_out(line, value, reason)
                    continue
            fields = {}
            if isinstance(value, dict):
                if self.field is None and value:
                    self._choose_field(value, line)
                if self.field not in value:
                    problem = f"the record has no field {self.field or 'text'!r}. Add it"
                    yield SkippedRecord(line, _as_json(value), {}, "no text field", problem)
                    continue
                fields, value = value, value.pop(self.field)
            if isinstance(value, str):
                yield Record(line, value, fields)
            elif value is None:
                yield Record(line, "", fields)
            else:
                raw = _as_json(value)
                where = f" in {self.field!r}" if self.field else ""
                problem = f"expected text{where}, not {excerpt(raw, 40)}. Correct it"
                yield SkippedRecord(line, raw, fields, "not text", problem)


def parse_lines(text: TextSource) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for each non-blank line, as `TextExtractor` takes them."""
    for number, line in enumerate(text.lines(), text.first_line):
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
            yield number, _BrokenLine(line, f"not JSON ({reason}). {fix}")


def read_json_lines(text: TextSource, skips: SkipCounter) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for each non-blank line, and reject lines that are not JSON."""
    for number, value in parse_lines(text):
        if isinstance(value, _BrokenLine):
            skips.reject("broken JSON", f"{text.name}, line {number}", value.problem)
        else:
            yield number, value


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
    with_fields: bool,
) -> Iterator[AnyRecord]:
    """Yield each record with the text of its text field."""
    if file_format == "jsonl":
        values = parse_lines(text)
    else:
        values = read_json_values(text, reading.text_field, skips)
    return TextExtractor(text.name, reading, skips, record_filter).records(values)
