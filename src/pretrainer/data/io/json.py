"""JSON Lines, and JSON documents that hold a list of records."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pretrainer.core.errors import NotData, UserError
from pretrainer.data.config import Reading
from pretrainer.data.io import limits
from pretrainer.data.io.fields import choose_field, find_field
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.io.text_stream import Text
from pretrainer.data.readers.record_filter import Selection

_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


def _texts(
    values: Iterable[tuple[int, Any]], name: str, wanted: str, tally: SkipCounter
) -> Iterator[tuple[int, str]]:
    """Take each record's text from the field that the first record shows."""
    field = None
    for line, value in values:
        if isinstance(value, dict):
            if field is None and value:
                textual = [key for key, item in value.items() if isinstance(item, str)]
                field = choose_field(list(value), textual, wanted, f"{name}, line {line}")
                if wanted == "auto" and field != "text":
                    tally.remark(f"text comes from the field {field!r}")
            if field not in value:
                problem = f"the record has no field {field or 'text'!r}. Add it"
                tally.reject("no text field", f"{name}, line {line}", problem)
                continue
            value = value[field]
        if isinstance(value, str | None):
            yield line, value or ""
        else:
            problem = f"expected text, not {json.dumps(value)[:40]}. Correct it"
            tally.reject("not text", f"{name}, line {line}", problem)


def json_lines(text: Text, tally: SkipCounter) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text.lines(), 1):
        if not line or line.isspace():
            continue
        try:
            # `decode` spends as long on the white space around a short record as on the record.
            value, end = _DECODER.raw_decode(line) if line[0] == "{" else (None, 0)
            yield number, value if end == len(line) else _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            reason = "nested too deeply or too long a number"
            if isinstance(error, json.JSONDecodeError):
                reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            fix = "Correct the line"
            if line.strip() in ("[", "{"):
                fix = "If records span lines, set data.format=json"
            tally.reject(
                "broken JSON", f"{text.name}, line {number}", f"not JSON ({reason}). {fix}"
            )


class _Scanner:
    """Walks a JSON document while holding little more than the value at hand."""

    def __init__(self, text: Text) -> None:
        self._name, self._blocks = text.name, text.blocks()
        self._buffer, self._at = "", 0
        self.line = 1

    def _read_more(self) -> bool:
        parts = [self._buffer[self._at :]]
        if len(parts[0]) > limits.MAX_CHARS:
            fix = "Save the records as JSON Lines or as a bare list, and split any long one"
            raise limits.too_long(f"{self._name}, line {self.line}", "value", fix)
        # Doubling keeps the retries on one long value linear.
        wanted = min(len(parts[0]), limits.MAX_CHARS - len(parts[0]))
        for block in self._blocks:
            parts.append(block)
            if (wanted := wanted - len(block)) <= 0:
                break
        self._buffer, self._at = "".join(parts), 0
        return len(parts) > 1

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """Return the next character that is not white space, or nothing at the end."""
        while not (match := _NOT_SPACE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match[0]

    def take(self, char: str) -> bool:
        found = self.peek() == char
        self._at += found
        return found

    def refuse(self, reason: str) -> UserError:
        return NotData(f"{self._name}, line {self.line}: not JSON ({reason}). Correct it there.")

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut_short = "Unterminated" in error.msg or error.pos > len(self._buffer) - 16
                offset = error.pos - self._at
                if cut_short and self._read_more():
                    continue
                self._advance(self._at + offset)
                raise self.refuse(error.msg.removesuffix(" at")) from None
            except (ValueError, RecursionError):
                raise self.refuse("nested too deeply or too long a number") from None
            line = self.line
            self._advance(end)
            return line, value


def _by_columns(value: dict[str, Any]) -> list[Any]:
    """Return the rows of {"text": {"0": ..., "1": ...}}, as pandas writes a table by default."""
    if not value or not all(isinstance(column, dict) for column in value.values()):
        return []
    index = next(iter(value.values())).keys()
    if not all(map(str.isdecimal, index)) or any(x.keys() != index for x in value.values()):
        return []
    return [{name: column[row] for name, column in value.items()} for row in index]


def _unwrapped(value: Any, wanted: str, place: str, tally: SkipCounter) -> list[Any]:
    """Return the records in {"data": [...]} or {"text": [...]}; anything else is one record."""
    if not isinstance(value, dict):
        return [value]
    if rows := _by_columns(value):
        return rows
    field = find_field(list(value), wanted)
    if field and isinstance(value[field], list):
        return value[field]
    lists = [
        key
        for key, items in value.items()
        if isinstance(items, list) and items and all(isinstance(item, dict) for item in items)
    ]
    if len(lists) != 1 or field == "text" or (field and wanted != "auto"):
        return [value]
    if field and not find_field(list(value[lists[0]][0]), wanted):
        return [value]
    if field:
        raise UserError(
            f"{place}: it is ambiguous whether the text is in {field!r} or in the records of "
            f"{lists[0]!r}. Name its field with data.text_field."
        )
    tally.remark(f"the records are those in the list {lists[0]!r}")
    return value[lists[0]]


def json_values(
    text: Text, wanted: str, tally: SkipCounter, own_lists: Sequence[str] = ()
) -> Iterator[tuple[int, Any]]:
    """An object that has one of `own_lists` is a record, and not a wrapper of records."""
    scanner, first = _Scanner(text), True
    while scanner.peek():
        if scanner.take("["):
            while not scanner.take("]"):
                yield scanner.value()
                if not scanner.take(",") and scanner.peek() != "]":
                    raise scanner.refuse("expected a comma or the end of the list")
        else:
            line, value = scanner.value()
            alone = first and not scanner.peek()  # among several, each object is a record
            alone = alone and not (isinstance(value, dict) and value.keys() & own_lists)
            place = f"{text.name}, line {line}"
            for record in _unwrapped(value, wanted, place, tally) if alone else [value]:
                yield line, record
        first = False


def read_json(
    text: Text, reading: Reading, tally: SkipCounter, selection: Selection, kind: str
) -> Iterator[tuple[int, str]]:
    wanted = reading.text_field
    values = json_lines(text, tally) if kind == "jsonl" else json_values(text, wanted, tally)
    return _texts(selection.kept(values, f"{text.name}, line"), text.name, wanted, tally)
