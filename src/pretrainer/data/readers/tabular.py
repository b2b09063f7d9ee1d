"""Corpora whose records have several fields: a source and a target, or a label and its texts."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from pretrainer.core.errors import UserError
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles, File
from pretrainer.data.io.columns import Columns, by_name, by_position, is_header, same_names
from pretrainer.data.io.csv import (
    Header,
    balanced_rows,
    declared_delimiter,
    first_lines,
    split_row,
)
from pretrainer.data.io.decompress import Bytes
from pretrainer.data.io.fields import not_a_record
from pretrainer.data.io.json import json_lines, json_values
from pretrainer.data.io.limits import SAMPLE_CHARS, batches
from pretrainer.data.io.text_stream import Text, find_damage
from pretrainer.data.readers.documents import FileReader
from pretrainer.data.readers.unused_fields import UnusedFields

SAMPLE_ROWS = 400
JSON_KINDS = ("json", "jsonl")
_ERROR = re.compile(r"#(N/A|N/D|NV|DIV/0!|[A-ZÀ-Ý¡¿]{3,}[!?])|Err:5\d\d")  # in several languages
Cells = Iterator[tuple[str, Columns, Sequence[Any]]]  # with the place of the row


class Record(NamedTuple):
    text: str
    pair: str  # may be empty beside a label
    label: str
    place: str


def spelt_label(value: Any) -> str | None:
    """Spell a label one way, whether a program or a spreadsheet wrote it."""
    if not isinstance(value, str | int | float) or value != value:
        return None
    text = json.dumps(value) if isinstance(value, bool) else str(value).strip()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text) or None


def formula_error(label: str | None) -> str | None:
    """Return the problem, if a spreadsheet left its complaint where a label should be."""
    if label and _ERROR.fullmatch(label):
        return f"the label {label} is a spreadsheet's error. Correct the cell"
    return None


def _flat(record: Mapping[str, Any]) -> dict[str, Any]:
    """Open {"translation": {"en": ..., "de": ...}}, as `datasets` stores parallel text."""
    inner = record.get("translation")
    if not isinstance(inner, dict):
        return dict(record)
    return {key: value for key, value in record.items() if key != "translation"} | inner


def trimmed(cells: list[str]) -> list[str]:
    """Drop the empty columns that a spreadsheet adds on the right."""
    return cells[: max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def first_rows(rows: Iterator[tuple[str, list[str]]]) -> list[tuple[str, list[str]]]:
    """Take the rows by which a table is judged."""
    return next(batches(rows, SAMPLE_ROWS, lambda row: sum(map(len, row[1])), SAMPLE_CHARS), [])


class TableReader(FileReader):
    """Yields every record once, in file order. What it leaves out is in `tally`."""

    def __init__(self, located: CorpusFiles, layout: Layout) -> None:
        super().__init__(located)
        self.layout = layout

    def __iter__(self) -> Iterator[Record]:
        return self.wanted(self.from_files(self._records))

    def _records(self, file: File) -> Iterator[Record]:
        for source, kind, text in self.opened([file]):
            if text is None or kind in JSON_KINDS:
                values = self.values(source, kind, text, self.reading.text_field)
                rows = self._named(values)
                if text is None and self.layout == "labelled" and self.reading.version > 1:
                    from pretrainer.data.io.parquet import class_names

                    rows = self._named(values, class_names(source, kind))
            else:
                rows = self._delimited(text, kind)
            yield from self._checked(rows)

    def values(
        self, source: Bytes, kind: str, text: Text | None, field: str, own_lists: Sequence[str] = ()
    ) -> Iterator[tuple[str, Any]]:
        """Yield the records of a JSON or columnar file, each with its place."""
        numbered: Iterable[tuple[int, Any]]
        if text is None:
            from pretrainer.data.io.parquet import read_records

            numbered = read_records(source, kind, self.reading)
        elif kind == "jsonl":
            numbered = json_lines(text, self.skips)
        else:
            numbered = json_values(text, field, self.skips, own_lists)
        unit = f"{source.file.name}, {'row' if text is None else 'line'}"
        return ((f"{unit} {number}", value) for number, value in numbered)

    def _checked(self, rows: Cells) -> Iterator[Record]:
        first_with: dict[bool, str] = {}
        for place, columns, cells in rows:
            text, pair, label = (
                cells[n] if n is not None and n < len(cells) else None for n in columns
            )
            text, pair, label = (
                "" if text is None else text,
                "" if pair is None else pair,
                spelt_label(label),
            )
            if not isinstance(text, str) or not isinstance(pair, str):
                shown = repr(pair if isinstance(text, str) else text)[:40]
                self.skips.reject("not text", place, f"expected text, not {shown}. Correct it")
            elif damage := find_damage(text + pair + (label or "")):
                problem = f"the text holds {damage[0]!a}, which is not a character. Remove it"
                self.skips.reject("undecodable", place, problem)
            elif not text.strip() or (self.layout == "pairs" and not pair.strip()):
                self.skips.skip("empty", place)
            elif self.layout == "labelled" and label is None:
                self.skips.reject("no label", place, "the record needs one label. Give it one")
            elif complaint := formula_error(label):
                self.skips.reject("no label", place, complaint)
            else:
                first_with.setdefault(bool(pair.strip()), place)
                yield Record(text.strip(), pair.strip(), label or "", place)
        if len(first_with) == 2:
            self.skips.remark(
                f"some records have one text (first: {first_with[False]}) and some two "
                f"(first: {first_with[True]})"
            )

    def _unused_fields(self, names: Sequence[str], columns: Columns) -> UnusedFields:
        used = [names[number] for number in columns if number is not None]
        free_key = "pair_field" if columns.pair is None else ""
        return UnusedFields(self.reading, names, used, free_key)

    def _named(
        self, values: Iterable[tuple[str, Any]], classes: Mapping[str, list[str]] | None = None
    ) -> Cells:
        """`classes` has the names that a column's numbers stand for."""
        names: list[str] = []
        for place, value in values:
            if not isinstance(value, dict):
                self.skips.reject_for(not_a_record(value), place)
                continue
            if not self.selection.keeps(record := _flat(value), place):
                continue
            if not record.keys() <= set(names):  # a second text may first appear further down
                names += [name for name in record if name not in names]
                quiet = type(self.skips)() if len(names) > len(record) else self.skips
                columns = by_name(names, self.layout, self.reading, place, quiet)
                unused = self._unused_fields(names, columns)
            if same_names(list(record.values()), list(record)):
                self.skips.skip("repeated header", place)
                continue
            used = columns[:2] if self.layout == "pairs" else (columns.text, columns.label)
            if missing := [names[n] for n in used if n is not None and names[n] not in record]:
                problem = f"the record has no field {missing[0]!r}. Add it"
                self.skips.reject("missing field", place, problem)
                continue
            unused.check(record, place)
            cells: list[Any] = [record.get(name) for name in names]
            if classes and (at := columns.label) is not None and names[at] in classes:
                known = classes[names[at]]  # `datasets` writes -1 for a missing label
                cells[at] = known[cells[at]] if cells[at] in range(len(known)) else None
            yield place, columns, cells

    @property
    def row_holds(self) -> str:
        return "a source and a target" if self.layout == "pairs" else "a label and a text"

    def _delimiter(self, lines: list[tuple[int, str]], name: str, kind: str) -> str:
        if self.reading.delimiter != "auto":
            return self.reading.delimiter
        if any("\t" in line for _, line in lines) and kind != "csv":
            return "\t"

        def regular_rows(delimiter: str) -> int:
            widths = [len(split_row(line, delimiter)) for _, line in lines]
            return max((widths.count(width) for width in set(widths) - {1}), default=0)

        best = max("\t;,|", key=regular_rows)
        if kind == "csv" and regular_rows(best):
            return best
        likely = 2 * regular_rows(best) > len(lines)
        fix = f"If another character separates them, set 'data.delimiter={best if likely else 'X'}'"
        if run := likely and re.search(f"{re.escape(best)}{{2,}}", lines[0][1]):
            fix = f"If {run[0]} separates them, replace it with a tab"
        mark = "comma" if kind == "csv" else "tab"
        raise UserError(
            f"{name}, line {lines[0][0]}: expected {self.row_holds} with a {mark} between them, "
            f"and there is no {mark}. {fix}."
        )

    def rows(self, text: Text, kind: str, gaps: bool = False) -> Iterator[tuple[str, list[str]]]:
        """Yield the rows that are not blank and, given `gaps`, the blank ones before them."""
        blanks: list[tuple[str, list[str]]] = []
        start = first_lines(text, SAMPLE_ROWS)
        if not start:
            return
        declared = declared_delimiter(start)
        delimiter = text.delimiter or declared or self._delimiter(start, text.name, kind)
        widths = {len(line.split(delimiter)) for _, line in start[:1]} | {2, 3}
        table = Header(delimiter, [], start[0][0] if declared else 0, widths=frozenset(widths))
        for number, cells in balanced_rows(text, table, self.reading, self.skips):
            place = f"{text.name}, line {number}"
            if trimmed(cells):
                yield from [*blanks, (place, cells)]
                blanks = []
            elif gaps:
                blanks.append((place, cells))

    def _delimited(self, text: Text, kind: str) -> Cells:
        rows, layout, reading = self.rows(text, kind), self.layout, self.reading
        start = first_rows(rows)
        wide = [(place, trimmed(cells)) for place, cells in start if len(trimmed(cells)) > 1]
        sample, names = [cells for _, cells in wide], list(reading.columns or ())
        header = None
        if sample and is_header(sample, layout, reading, wide[0][0]):
            header = sample.pop(0)
            while (place := start.pop(0)[0]) != wide[0][0]:
                self.skips.skip("above the header", place)
            names = names or header
            if reading.header == "auto":
                self.skips.remark("the first row is taken as a header; data.header overrides this")
        if names:
            columns = by_name(names, layout, reading, wide[0][0] if wide else text.name, self.skips)
            least = most = len(names)
            unused = self._unused_fields(names, columns)
        else:
            columns = Columns(0, 1)
            if sample:
                columns = by_position(sample, layout, wide[0][0], self.skips)
            least, most = 2, 2 if layout == "pairs" else 3
        for place, cells in chain(start, rows):
            if any(same_names(cells, x) for x in (header, names) if x):
                self.skips.skip("repeated header", place)
            elif len(cells) < least or len(trimmed(cells)) > most:
                wanted = f"{least} or {most}" if least < most else most
                problem = (
                    f"{len(cells)} column{'s' * (len(cells) > 1)} where {wanted} are expected. "
                    "Correct the row, name the columns with data.columns"
                )
                if len(trimmed(cells)) == 1 and wide and place == start[0][0]:
                    problem = f"{cells[0]!r:.40} looks like a title above the table. Remove it"
                self.skips.reject("wrong number of columns", place, problem)
            elif not names:
                yield place, columns, cells
            elif self.selection.keeps(record := dict(zip(names, cells, strict=False)), place):
                unused.check(record, place)
                yield place, columns, cells
