"""Reads records with several columns: a source and a target, or a label and its texts."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from pretrainer.core.errors import BadRecord, UserError
from pretrainer.core.objects import line_unit
from pretrainer.data.config import Format
from pretrainer.data.io.columns import (
    Columns,
    columns_by_name,
    columns_by_position,
    is_header,
    repeats_header,
)
from pretrainer.data.io.csv import (
    Header,
    declared_delimiter,
    first_lines,
    read_valid_rows,
    split_row,
)
from pretrainer.data.io.decompress import ByteSource
from pretrainer.data.io.fields import not_a_record
from pretrainer.data.io.formats import ARROW_FORMATS, FORMATS, File
from pretrainer.data.io.limits import SAMPLE_CHARS, batched
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.io.text_stream import TextSource, find_damage
from pretrainer.data.readers.base import Candidate, FileReader, content_digest
from pretrainer.data.readers.unnamed_fields import with_field_names
from pretrainer.data.readers.unused_fields import UnusedFields

SAMPLE_ROWS = 400
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))")  # 1,000 could be a thousand
# Errors such as #N/A and #REF!, in several languages.
_SPREADSHEET_ERROR = re.compile(r"#(N/A|N/D|NV|DIV/0!|[A-ZÀ-Ý¡¿]{3,}[!?])|Err:5\d\d")
RowCells = Iterator[tuple[str, Columns, Sequence[Any]]]  # (place, the columns in use, cells)


class TableRecord(NamedTuple):
    """One row of a `pairs` or `labelled` corpus."""

    text: str
    pair: str  # may be empty in a labelled record
    label: str
    place: str


def normalize_label(value: Any) -> str | None:
    """Return a label as a string, so that `1`, `1.0` and `" 1"` are equal. None means missing."""
    if not isinstance(value, str | int | float) or value != value:
        return None
    text = json.dumps(value) if isinstance(value, bool) else str(value).strip()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text) or None


def parse_number(value: Any, name: str) -> float:
    """Parse a finite number, which a spreadsheet may have written with a decimal comma."""
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value.strip()):
        value = value.replace(",", ".")
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRecord("not a number", f"expected a number in {name}, not {value!r:.40}. Correct it")


def formula_error(label: str | None) -> str | None:
    """Return an error message if a label is a spreadsheet error such as `#N/A`."""
    if label and _SPREADSHEET_ERROR.fullmatch(label):
        return f"the label {label} is a spreadsheet's error. Correct the cell"
    return None


def _flatten_translation(record: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten {"translation": {"en": ..., "de": ...}}, the parallel text of `datasets`."""
    inner = record.get("translation")
    if not isinstance(inner, dict):
        return dict(record)
    return {key: value for key, value in record.items() if key != "translation"} | inner


def trim_row(cells: list[str]) -> list[str]:
    """Drop the empty columns that a spreadsheet adds on the right."""
    return cells[: max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def sample_rows(rows: Iterator[tuple[str, list[str]]]) -> list[tuple[str, list[str]]]:
    """Consume and return the first rows, from which a table's structure is detected."""
    return next(batched(rows, SAMPLE_ROWS, lambda row: sum(map(len, row[1])), SAMPLE_CHARS), [])


class TableReader(FileReader):
    """Yields a `TableRecord` for each row of a `pairs` or `labelled` corpus, in file order."""

    def __iter__(self) -> Iterator[TableRecord]:
        return self.take_range(self.read_files(self._read_file))

    def candidates(self) -> Iterator[Candidate[Any]]:
        """The digest leaves out the label, so a text with two labels stays in one split."""
        for row in self:
            size = len(row.text) + len(row.pair)
            yield Candidate(row, content_digest(row.text, row.pair), size, row.label or None)

    def tokenizer_texts(self, records: Iterable[Any], columns: Sequence[int]) -> Iterable[str]:
        return (row[column] for row in records for column in columns)

    def _read_file(self, file: File) -> Iterator[TableRecord]:
        for source, file_format, text in self.open_files([file]):
            if text is None or FORMATS[file_format].has_records:
                values = self.values(source, file_format, text, self.reading.text_field)
                rows = self._cells_by_name(values)
                is_arrow = file_format in ARROW_FORMATS
                if is_arrow and self.layout == "labelled" and self.reading.version > 1:
                    from pretrainer.data.io.parquet import read_class_names

                    rows = self._cells_by_name(values, read_class_names(source, file_format))
            else:
                rows = self._delimited_cells(text, file_format)
            yield from self._to_records(rows)

    def values(
        self,
        source: ByteSource,
        file_format: Format,
        text: TextSource | None,
        field: str,
        list_fields: Sequence[str] = (),
    ) -> Iterator[tuple[str, Any]]:
        """Yield (place, record) from a file whose format has named fields."""
        read_records = FORMATS[file_format].parser().read_records
        numbered = read_records(
            text or source, file_format, self.reading, self.skips, field, list_fields
        )
        name = source.file.name
        unit = f"{name}, {'row' if text is None else line_unit(name)}"
        records = ((f"{unit} {number}", value) for number, value in numbered)
        return with_field_names(records, self.reading, self.layout)

    def _to_records(self, rows: RowCells) -> Iterator[TableRecord]:
        """Validate the cells of each row, and yield them as records."""
        first_place: dict[bool, str] = {}  # by whether the record has a second text
        for place, columns, cells in rows:
            text, pair, label_cell = (
                cells[n] if n is not None and n < len(cells) else None for n in columns
            )
            text = "" if text is None else text
            pair = "" if pair is None else pair
            label = normalize_label(label_cell)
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
            elif label_problem := formula_error(label):
                self.skips.reject("no label", place, label_problem)
            else:
                first_place.setdefault(bool(pair.strip()), place)
                yield TableRecord(text.strip(), pair.strip(), label or "", place)
        if len(first_place) == 2:
            self.skips.remark(
                f"some records have one text (first: {first_place[False]}) and some two "
                f"(first: {first_place[True]})"
            )

    def _unused_fields(self, names: Sequence[str], columns: Columns) -> UnusedFields:
        used = [names[number] for number in columns if number is not None]
        free_key = "pair_field" if columns.pair is None else ""
        return UnusedFields(self.reading, names, used, free_key)

    def _cells_by_name(
        self, values: Iterable[tuple[str, Any]], label_names: Mapping[str, list[str]] | None = None
    ) -> RowCells:
        """Yield the cells of dictionary records. `label_names` names each column's class ids."""
        names: list[str] = []
        for place, value in values:
            if not isinstance(value, dict):
                self.skips.reject_for(not_a_record(value), place)
                continue
            if not self.record_filter.keeps(record := _flatten_translation(value), place):
                continue
            if not record.keys() <= set(names):  # a second text may first appear further down
                names += [name for name in record if name not in names]
                # Report the choice of columns only the first time.
                remarks = SkipCounter() if len(names) > len(record) else self.skips
                columns = columns_by_name(names, self.layout, self.reading, place, remarks)
                unused = self._unused_fields(names, columns)
            if repeats_header(list(record.values()), list(record)):
                self.skips.skip("repeated header", place)
                continue
            used = columns[:2] if self.layout == "pairs" else (columns.text, columns.label)
            if missing := [names[n] for n in used if n is not None and names[n] not in record]:
                problem = f"the record has no field {missing[0]!r}. Add it"
                self.skips.reject("missing field", place, problem)
                continue
            unused.check(record, place)
            cells: list[Any] = [record.get(name) for name in names]
            at = columns.label
            if label_names and at is not None and names[at] in label_names:
                classes = label_names[names[at]]  # `datasets` writes -1 for a missing label
                cells[at] = classes[cells[at]] if cells[at] in range(len(classes)) else None
            yield place, columns, cells

    @property
    def row_description(self) -> str:
        """What a row should contain, for error messages."""
        return "a source and a target" if self.layout == "pairs" else "a label and a text"

    def _detect_delimiter(self, lines: list[tuple[int, str]], name: str, file_format: str) -> str:
        """Return the delimiter of a table, or raise an error that suggests one."""
        if self.reading.delimiter != "auto":
            return self.reading.delimiter
        if any("\t" in line for _, line in lines) and file_format != "csv":
            return "\t"

        def regular_rows(delimiter: str) -> int:
            widths = [len(split_row(line, delimiter)) for _, line in lines]
            return max((widths.count(width) for width in set(widths) - {1}), default=0)

        best = max("\t;,|", key=regular_rows)
        if file_format == "csv" and regular_rows(best):
            return best
        likely = 2 * regular_rows(best) > len(lines)
        fix = f"If another character separates them, set 'data.delimiter={best if likely else 'X'}'"
        if run := likely and re.search(f"{re.escape(best)}{{2,}}", lines[0][1]):
            fix = f"If {run[0]} separates them, replace it with a tab"
        expected = "comma" if file_format == "csv" else "tab"
        raise UserError(
            f"{name}, line {lines[0][0]}: expected {self.row_description} with a {expected} "
            f"between them, and there is no {expected}. {fix}."
        )

    def rows(
        self, text: TextSource, file_format: str, keep_blank: bool = False
    ) -> Iterator[tuple[str, list[str]]]:
        """Yield (place, cells) for each row.

        `keep_blank` keeps blank rows, except trailing ones.
        """
        blanks: list[tuple[str, list[str]]] = []
        start = first_lines(text, SAMPLE_ROWS)
        if not start:
            return
        declared = declared_delimiter(start)
        delimiter = (
            text.delimiter or declared or self._detect_delimiter(start, text.name, file_format)
        )
        widths = {len(line.split(delimiter)) for _, line in start[:1]} | {2, 3}
        header = Header(delimiter, [], start[0][0] if declared else 0, widths=frozenset(widths))
        for number, cells in read_valid_rows(text, header, self.reading, self.skips):
            place = f"{text.name}, line {number}"
            if trim_row(cells):
                yield from [*blanks, (place, cells)]
                blanks = []
            elif keep_blank:
                blanks.append((place, cells))

    def _delimited_cells(self, text: TextSource, file_format: str) -> RowCells:
        """Yield the cells of a delimited table, after finding its header and its columns."""
        layout, reading = self.layout, self.reading
        rows = self.rows(text, file_format)
        start = sample_rows(rows)
        wide = [(place, trim_row(cells)) for place, cells in start if len(trim_row(cells)) > 1]
        sample = [cells for _, cells in wide]
        names = list(reading.columns or ())
        header = None
        if sample and is_header(sample, layout, reading, wide[0][0]):
            header = sample.pop(0)
            while (place := start.pop(0)[0]) != wide[0][0]:
                self.skips.skip("above the header", place)
            names = names or header
            if reading.header == "auto":
                self.skips.remark("the first row is taken as a header; data.header overrides this")
        if names:
            columns = columns_by_name(
                names, layout, reading, wide[0][0] if wide else text.name, self.skips
            )
            min_columns = max_columns = len(names)
            unused = self._unused_fields(names, columns)
        else:
            columns = Columns(0, 1)
            if sample:
                columns = columns_by_position(sample, layout, wide[0][0], self.skips)
            min_columns = 2
            max_columns = 2 if layout == "pairs" else 3
        for place, cells in chain(start, rows):
            if any(repeats_header(cells, x) for x in (header, names) if x):
                self.skips.skip("repeated header", place)
            elif len(cells) < min_columns or len(trim_row(cells)) > max_columns:
                expected = (
                    f"{min_columns} or {max_columns}" if min_columns < max_columns else max_columns
                )
                noun = "columns" if len(cells) > 1 else "column"
                problem = (
                    f"{len(cells)} {noun} where {expected} are expected. "
                    "Correct the row, name the columns with data.columns"
                )
                if len(trim_row(cells)) == 1 and wide and place == start[0][0]:
                    problem = f"{cells[0]!r:.40} looks like a title above the table. Remove it"
                self.skips.reject("wrong number of columns", place, problem)
            elif not names:
                if self.record_filter.keeps(cells, place):
                    yield place, columns, cells
            elif self.record_filter.keeps(record := dict(zip(names, cells, strict=False)), place):
                unused.check(record, place)
                yield place, columns, cells
