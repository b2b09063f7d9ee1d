"""Reads CSV and TSV files, detecting their delimiter, header and quoting."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from pretrainer.core.config import value_or
from pretrainer.core.errors import NotData, UserError, excerpt
from pretrainer.data.config import Format, Reading
from pretrainer.data.io import limits
from pretrainer.data.io.columns import MIN_SAMPLE_ROWS, repeats_header
from pretrainer.data.io.fields import choose_field, find_field
from pretrainer.data.io.record_filter import RecordFilter
from pretrainer.data.io.records import AnyRecord, Record, SkippedRecord
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.io.text_stream import TextSource

MAX_HEADER_LINE = 20
_NUMBER = re.compile(r"[-+.\deE]*")  # R and Python do not quote numbers
_UNBALANCED = "unbalanced quotes. Correct them, set data.quoting=false if they are text"


@dataclass(frozen=True)
class Header:
    """The delimiter and the column names of a table."""

    delimiter: str
    names: list[str]
    line: int  # the header's line number; rows start on the next line
    text: str = ""  # the header line as written
    widths: frozenset[int] = frozenset()  # the other column counts that a row may have
    titles: tuple[tuple[int, str], ...] = ()  # the numbered lines of text above the header

    def fits(self, cells: list[str]) -> bool:
        """Return whether a row is blank or has an expected number of cells."""
        return len(cells) in (len(self.names), *self.widths) or not "".join(cells).strip()

    @property
    def quoted(self) -> bool:
        return self.text.startswith('"')

    @property
    def padded(self) -> bool:
        """Whether a space follows the delimiter, as in files typed by hand."""
        return f"{self.delimiter} " in self.text


def first_lines(text: TextSource, count: int) -> list[tuple[int, str]]:
    """Return (line number, line) for the non-blank lines among the first `count`.

    Fewer lines are read if they are very long.
    """
    lines = next(limits.batched(text.lines(), count, len, limits.SAMPLE_CHARS), [])
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def declared_delimiter(start: Sequence[tuple[int, str]]) -> str | None:
    """Return the delimiter from a first line such as `sep=;`, which Excel reads and writes."""
    declared = re.fullmatch(r'"?sep=(.)"?', start[0][1]) if start else None
    return declared[1] if declared else None


def split_row(line: str, delimiter: str) -> list[str]:
    """Split one line into cells. A line that is not valid CSV becomes a single cell."""
    csv.field_size_limit(limits.MAX_CHARS)
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [line]


def _fold_case(names: Sequence[str]) -> list[str]:
    return [name.strip().casefold() for name in names]


def _find_header(text: TextSource, reading: Reading, default_delimiter: str) -> Header | None:
    """Find the first line that names the text column, and its delimiter; None if empty."""
    delimiters = [default_delimiter, *(other for other in ",;\t|" if other != default_delimiter)]
    start = first_lines(text, MAX_HEADER_LINE)
    if declared := declared_delimiter(start):
        delimiters, start = [declared], start[1:]
    if reading.delimiter != "auto":
        delimiters = [reading.delimiter]
    if text.delimiter:
        delimiters = [text.delimiter]
    if not start:
        return None
    first_number, first = start[0]
    if reading.columns:
        fitting = [d for d in delimiters if len(split_row(first, d)) == len(reading.columns)]
        delimiter = (fitting if len(reading.columns) > 1 and fitting else delimiters)[0]
        repeated = _fold_case(split_row(first, delimiter)) == _fold_case(reading.columns)
        has_header = value_or(reading.header, repeated)
        header_line = first_number if has_header else first_number - 1
        return Header(delimiter, list(reading.columns), header_line)
    for index, (number, line) in enumerate(start):
        for delimiter in delimiters:
            names = split_row(line, delimiter)
            # Only one-cell titles may precede a header. Below a wider row, this row is data.
            above = [
                (n, [x for x in split_row(row, delimiter) if x.strip()]) for n, row in start[:index]
            ]
            names_text = find_field(names, reading.text_field) is not None
            # In a table of several columns, a line with only "content" is part of a cell.
            if index and len(names) == 1 and any(len(split_row(first, d)) > 1 for d in delimiters):
                continue
            if names_text and all(len(cells) < max(2, len(names)) for _, cells in above):
                titles = tuple(start[n] for n, (_, cells) in enumerate(above) if cells)
                return Header(delimiter, names, number, line, titles=titles)
    names = max((split_row(first, delimiter) for delimiter in delimiters), key=len)
    shown = [excerpt(name, 30) for name in names[:20]]
    raise NotData(
        f"{text.name}, line {first_number}: no text column among {shown}. "
        "Name it with data.text_field, or, if the file has no header, name all the columns, "
        "as in data.columns=[label,text]."
    )


def read_rows(
    text: TextSource, header: Header, quoting: bool
) -> Iterator[tuple[int, list[str] | str]]:
    """Yield (line number, cells) for each row below the header.

    A row with unbalanced quotes gives each of its lines as a string, since it may have swallowed
    lines that were rows of their own.
    """
    lines = islice(text.lines(), header.line, None)
    if not quoting:
        yield from enumerate((line.split(header.delimiter) for line in lines), header.line + 1)
        return
    csv.field_size_limit(limits.MAX_CHARS)  # this also bounds what an unclosed quote swallows
    row_lines: list[str] = []

    def remember(line: str) -> str:
        row_lines.append(line)
        return line + "\n"

    reader = csv.reader(
        map(remember, lines),
        delimiter=header.delimiter,
        skipinitialspace=header.padded,
        strict=True,
    )
    while True:
        number = header.line + reader.line_num + 1
        row_lines.clear()
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error:
            yield from enumerate(row_lines, number)


def uses_quotes(text: TextSource, header: Header) -> bool:
    """Return whether a TSV file quotes its cells, or uses `"` as an ordinary character."""
    first_quoted_line = 0  # the first line on which a cell starts with a quote
    rows_fit = True  # without quoting, every row has the right number of cells
    has_escapes = False
    has_bare_text = False  # some text is outside quotes
    enclosed = 0
    for number, cells in read_rows(text, header, quoting=False):
        assert isinstance(cells, list)
        rows_fit = rows_fit and header.fits(cells)
        for cell in cells:
            closed = len(cell) > 1 and cell[0] == cell[-1] == '"'
            enclosed += closed
            has_bare_text = has_bare_text or not (closed or _NUMBER.fullmatch(cell))
            if cell.startswith('"'):
                first_quoted_line = first_quoted_line or number
                has_escapes = has_escapes or '""' in cell[1:-1]
            elif rows_fit and not first_quoted_line and '"' in cell:
                return False  # a writer that quotes would have quoted this cell
    if not first_quoted_line:
        return False
    parses = all(
        isinstance(cells, list) and header.fits(cells)
        for _, cells in read_rows(text, header, quoting=True)
    )
    quoted_throughout = enclosed >= MIN_SAMPLE_ROWS and not has_bare_text
    if parses and (has_escapes or header.quoted or quoted_throughout or not rows_fit):
        return True
    if rows_fit and not parses and not has_escapes:
        return False
    raise UserError(
        f"{text.name}, line {first_quoted_line}: it is ambiguous whether these quotes enclose a "
        "cell or belong to the text. Set data.quoting=true if a spreadsheet or a CSV library "
        "wrote the file, else data.quoting=false."
    )


def _has_quoting(text: TextSource, header: Header, reading: Reading) -> bool:
    quoting = True if text.delimiter else reading.quoting
    if quoting == "auto":
        return header.delimiter != "\t" or uses_quotes(text, header)
    return quoting


def read_valid_rows(
    text: TextSource, header: Header, reading: Reading, skips: SkipCounter
) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows as `read_rows` does, but detect the quoting and reject unbalanced quotes."""
    for number, cells in read_rows(text, header, _has_quoting(text, header, reading)):
        if isinstance(cells, str):
            skips.reject("unbalanced quotes", f"{text.name}, line {number}", _UNBALANCED)
        else:
            yield number, cells


def _field_columns(names: Sequence[str], text_column: int) -> dict[str, int]:
    """Return each other column's position. A blank or repeated name gets the column's number."""
    columns: dict[str, int] = {}
    for position, written in enumerate(names):
        name = written.strip() or f"column_{position + 1}"
        while name in columns:
            name += f"_{position + 1}"
        if position != text_column:
            columns[name] = position
    return columns


def read_texts(
    text: TextSource,
    file_format: Format,
    reading: Reading,
    skips: SkipCounter,
    record_filter: RecordFilter,
    with_fields: bool,
) -> Iterator[AnyRecord]:
    """Yield each row with the text of its text column."""
    header = _find_header(text, reading, "," if file_format == "csv" else "\t")
    if header is None:
        return
    for number, title in header.titles:
        yield SkippedRecord(number, title, {}, "above the header")
    names, join = header.names, header.delimiter.join
    field = choose_field(names, names, reading.text_field, f"{text.name}, line {header.line or 1}")
    if reading.text_field == "auto" and field != "text":
        skips.remark(f"text comes from the column {field!r}")
    column = names.index(field)
    num_columns = max(i for i, name in enumerate(names, 1) if name.strip())
    field_columns = _field_columns(names[:num_columns], column) if with_fields else {}
    filter_fields = record_filter.filter_fields(names)
    for number, cells in read_rows(text, header, _has_quoting(text, header, reading)):
        if isinstance(cells, str):
            yield SkippedRecord(number, cells, {}, "unbalanced quotes", _UNBALANCED)
        elif not any(cell.strip() for cell in cells):
            continue
        elif repeats_header(cells, names):
            yield SkippedRecord(number, join(cells), {}, "repeated header")
        elif len(cells) < num_columns or any(cell.strip() for cell in cells[num_columns:]):
            problem = f"{len(cells)} columns where {num_columns} are named. Correct the row"
            yield SkippedRecord(number, join(cells), {}, "wrong number of columns", problem)
        else:
            fields = {name: cells[position] for name, position in field_columns.items()}
            reason = None
            if filter_fields or record_filter.drops_unmarked:
                row = dict(zip(names, cells, strict=False))
                reason = record_filter.reason_to_skip(row, f"{text.name}, line {number}")
            if reason:
                yield SkippedRecord(number, cells[column], fields, reason)
            else:
                yield Record(number, cells[column], fields)
