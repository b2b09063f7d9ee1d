"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from pretrainer.core.config import value_or
from pretrainer.core.errors import NotData, UserError
from pretrainer.data.config import Reading
from pretrainer.data.io import limits
from pretrainer.data.io.columns import MIN_TO_JUDGE, same_names
from pretrainer.data.io.fields import choose_field, find_field
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.io.text_stream import Text
from pretrainer.data.readers.record_filter import Selection

HEADER_WITHIN = 20  # lines
_NUMBER = re.compile(r"[-+.\deE]*")  # which R and Python leave outside quotes


@dataclass(frozen=True)
class Header:
    delimiter: str
    names: list[str]
    line: int  # rows start below it
    text: str = ""
    widths: frozenset[int] = frozenset()  # of rows that have no names

    def fits(self, cells: list[str]) -> bool:
        return len(cells) in (len(self.names), *self.widths) or not "".join(cells).strip()

    @property
    def quoted(self) -> bool:
        return self.text.startswith('"')

    @property
    def padded(self) -> bool:
        """Whether a space follows each delimiter, as in files typed by hand."""
        return f"{self.delimiter} " in self.text


def first_lines(text: Text, most: int) -> list[tuple[int, str]]:
    """Return, with their numbers, those of the first lines that are not blank. Fewer, if long."""
    lines = next(limits.batches(text.lines(), most, len, limits.SAMPLE_CHARS), [])
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def declared_delimiter(start: Sequence[tuple[int, str]]) -> str | None:
    """Excel reads and writes a first line such as `sep=;`."""
    declared = re.fullmatch(r'"?sep=(.)"?', start[0][1]) if start else None
    return declared[1] if declared else None


def split_row(line: str, delimiter: str) -> list[str]:
    csv.field_size_limit(limits.MAX_CHARS)
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [line]


def _plain(names: Sequence[str]) -> list[str]:
    return [name.strip().casefold() for name in names]


def _find_header(text: Text, reading: Reading, usual: str, tally: SkipCounter) -> Header | None:
    """Find the first line that names the text column, and the delimiter that shows it."""
    delimiters = [usual, *(other for other in ",;\t|" if other != usual)]
    start = first_lines(text, HEADER_WITHIN)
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
        repeated = _plain(split_row(first, delimiter)) == _plain(reading.columns)
        return Header(
            delimiter,
            list(reading.columns),
            first_number - (not value_or(reading.header, repeated)),
        )
    for index, (number, line) in enumerate(start):
        for delimiter in delimiters:
            names = split_row(line, delimiter)
            # A title is a lone cell; a row with more cells above this one makes this one data.
            above = [
                (n, [x for x in split_row(row, delimiter) if x.strip()]) for n, row in start[:index]
            ]
            named = find_field(names, reading.text_field) is not None
            # In a table of several columns, a lone "content" below is a line of some cell.
            if index and len(names) == 1 and any(len(split_row(first, d)) > 1 for d in delimiters):
                continue
            if named and all(len(cells) < max(2, len(names)) for _, cells in above):
                for title in (n for n, cells in above if cells):
                    tally.skip("above the header", f"{text.name}, line {title}")
                return Header(delimiter, names, number, line)
    names = max((split_row(first, delimiter) for delimiter in delimiters), key=len)
    raise NotData(
        f"{text.name}, line {first_number}: no text column among {[x[:30] for x in names[:20]]}. "
        "Name it with data.text_field, or, if the file has no header, name all the columns, "
        "as in data.columns=[label,text]."
    )


def read_rows(text: Text, header: Header, quoting: bool) -> Iterator[tuple[int, list[str] | None]]:
    """Yield each row below the header with its first line; None stands for unbalanced quotes."""
    lines = islice(text.lines(), header.line, None)
    if not quoting:
        yield from enumerate((line.split(header.delimiter) for line in lines), header.line + 1)
        return
    csv.field_size_limit(limits.MAX_CHARS)  # a quote that is never closed swallows no more
    reader = csv.reader(
        (line + "\n" for line in lines),
        delimiter=header.delimiter,
        skipinitialspace=header.padded,
        strict=True,
    )
    while True:
        number = header.line + reader.line_num + 1
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error:
            yield number, None
            # The row may have swallowed lines that were rows of their own.
            for lost in range(number + 1, header.line + reader.line_num + 1):
                yield lost, None


def uses_quotes(text: Text, header: Header) -> bool:
    """Tell a TSV whose writer quoted cells from one in which a quote is an ordinary character."""
    opened = 0  # the first line on which a cell starts with a quote
    escaped, regular, enclosed = False, True, 0
    bare = False  # whether any text stands outside quotes
    for number, cells in read_rows(text, header, quoting=False):
        cells = cells or []
        regular = regular and header.fits(cells)
        for cell in cells:
            closed = len(cell) > 1 and cell[0] == cell[-1] == '"'
            enclosed, bare = enclosed + closed, bare or not (closed or _NUMBER.fullmatch(cell))
            if cell.startswith('"'):
                opened = opened or number
                escaped = escaped or '""' in cell[1:-1]
            elif regular and not opened and '"' in cell:
                return False  # a writer that quotes would have quoted this cell
    if not opened:
        return False
    parses = all(
        cells is not None and header.fits(cells)
        for _, cells in read_rows(text, header, quoting=True)
    )
    throughout = enclosed >= MIN_TO_JUDGE and not bare
    if parses and (escaped or header.quoted or throughout or not regular):
        return True
    if regular and not parses and not escaped:
        return False
    raise UserError(
        f"{text.name}, line {opened}: it is ambiguous whether these quotes enclose a cell or "
        "belong to the text. Set data.quoting=true if a spreadsheet or a CSV library wrote the "
        "file, else data.quoting=false."
    )


def balanced_rows(
    text: Text, header: Header, reading: Reading, tally: SkipCounter
) -> Iterator[tuple[int, list[str]]]:
    """Like `read_rows`, but it decides on quoting, and rejects the rows that break it."""
    quoting = True if text.delimiter else reading.quoting
    if quoting == "auto":
        quoting = header.delimiter != "\t" or uses_quotes(text, header)
    for number, cells in read_rows(text, header, quoting):
        if cells is None:
            problem = "unbalanced quotes. Correct them, set data.quoting=false if they are text"
            tally.reject("unbalanced quotes", f"{text.name}, line {number}", problem)
        else:
            yield number, cells


def read_delimited(
    text: Text, reading: Reading, tally: SkipCounter, selection: Selection, usual: str
) -> Iterator[tuple[int, str]]:
    header = _find_header(text, reading, usual, tally)
    if header is None:
        return
    names = header.names
    field = choose_field(names, names, reading.text_field, f"{text.name}, line {header.line or 1}")
    if reading.text_field == "auto" and field != "text":
        tally.remark(f"text comes from the column {field!r}")
    column, needed = names.index(field), max(i for i, name in enumerate(names, 1) if name.strip())
    selects = selection.fields_among(names)
    for number, cells in balanced_rows(text, header, reading, tally):
        place = f"{text.name}, line {number}"
        if not any(cell.strip() for cell in cells):
            continue
        if same_names(cells, names):
            tally.skip("repeated header", place)
        elif len(cells) < needed or any(cell.strip() for cell in cells[needed:]):
            problem = f"{len(cells)} columns where {needed} are named. Correct the row"
            tally.reject("wrong number of columns", place, problem)
        elif not selects or selection.keeps(dict(zip(names, cells, strict=False)), place):
            yield number, cells[column]
