"""Reads a sheet of an Excel workbook as if it were a CSV file with the same cells."""

import csv
import datetime
import io
import re
import warnings
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL

from pretrainer.core.errors import NotData, PretrainerError, UserError, first_line, suggest
from pretrainer.data.io import limits
from pretrainer.data.io.decompress import ByteSource
from pretrainer.data.io.text_stream import TextSource

MAX_ROWS = 2**20  # as in Excel
# A workbook of any size may unpack to this much. It is lower than for text, since XML is slow to
# parse and all of a workbook's strings are held in memory.
ALWAYS_ALLOWED_BYTES = 2**25
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # how Excel stores a carriage return
_NEVER_CALCULATED = re.compile(rb'fullCalcOnLoad="(1|true)"')

warnings.filterwarnings("ignore", module="openpyxl")  # about styles and other parts that it drops


def _cell_text(cell: Any) -> str:
    """Format a cell as a CSV export would, but with dates in ISO 8601 and numbers unrounded."""
    match value := cell.value:
        case None:
            return ""
        case str():
            text = _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), value)
            return text.replace("\r\n", "\n").replace("\r", "\n")
        case bool():
            return str(value).upper()
        case int() | float():
            text = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel's precision
            padded = text.isdecimal() and not cell.number_format.strip("0")  # as in 007
            return text.zfill(len(cell.number_format)) if padded else text
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
    return str(value)


class Sheet(TextSource):
    """One worksheet as CSV text. Each "line" is one row, even if a cell contains a line break."""

    delimiter = ","

    def __init__(self, source: ByteSource, sheet_name: str) -> None:
        self.source, self.name = source, source.file.name
        self._size = source.file.size
        with self._translate_errors():
            self._file = source.open_raw()
            weakref.finalize(self, self._file.close)
            with zipfile.ZipFile(self._file) as archive:
                self._check_expansion(sum(entry.file_size for entry in archive.infolist()))
            self._sheet = self._choose_sheet(self._open_workbook(values=True), sheet_name)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except PretrainerError:
            raise
        except Exception as error:  # zipfile, the XML parser and openpyxl raise many kinds
            raise NotData(
                f"{self.name} cannot be read as an .xlsx workbook: {first_line(error)}. If it has "
                "a password, or is damaged or of another format, save it again as .xlsx or CSV."
            ) from None

    def _check_expansion(self, unpacked: int) -> None:
        fix = "save it as CSV"
        limits.check_expansion(unpacked, self._size, self.name, fix, ALWAYS_ALLOWED_BYTES)

    def _open_workbook(self, values: bool) -> Any:
        book = openpyxl.load_workbook(
            self._file, read_only=True, data_only=values, keep_links=False
        )
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some writers state too few rows, and the rest would be lost
        return book

    def _choose_sheet(self, book: Any, sheet_name: str) -> Any:
        """Return the sheet that `data.sheet` names, or else the only visible sheet with content."""
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        if sheet_name != "auto":
            if sheet_name not in sheets:
                raise UserError(
                    f"{self.name} has no sheet {sheet_name!r} (data.sheet). "
                    f"{suggest(sheet_name, sheets)}"
                )
            return sheets[sheet_name]
        non_empty = [
            name
            for name, sheet in sheets.items()
            if sheet.sheet_state == "visible"
            and any(cell.value is not None for row in self._rows(sheet) for cell in row)
        ]
        if len(non_empty) > 1:
            raise UserError(
                f"{self.name} has several sheets: {non_empty[:20]}. Name one, as in "
                f"'data.sheet={non_empty[0]}'."
            )
        return sheets[non_empty[0]] if non_empty else book.worksheets[0]

    def _rows(self, sheet: Any) -> Iterator[Any]:
        cells = 0
        for number, row in enumerate(sheet.iter_rows(), 1):
            if number > MAX_ROWS:
                raise UserError(f"{self.name} has over {MAX_ROWS:,} rows. Save it as CSV.")
            cells += len(row)  # openpyxl fills in the gaps of a row, so they count too
            self._check_expansion(cells)
            yield row

    @cached_property
    def _uncomputed_values(self) -> tuple[Any, ...]:
        """The values that a formula has in a file that no spreadsheet program has calculated."""
        with zipfile.ZipFile(self._file) as archive:
            names = [name for name in archive.namelist() if name.endswith("/workbook.xml")]
            placeholders = any(_NEVER_CALCULATED.search(archive.read(name)) for name in names)
        return (None, 0) if placeholders else (None,)

    @cached_property
    def _formulas(self) -> Any:
        return self._open_workbook(values=False)[self._sheet.title]

    def _computed_rows(self) -> Iterator[Any]:
        """Yield the rows, and raise an error at a formula whose result is not stored."""
        formula_rows = None
        rows_read = 0
        for number, row in enumerate(self._rows(self._sheet), 1):
            suspect_columns = [
                column
                for column, cell in enumerate(row)
                if cell is not EMPTY_CELL
                and cell.data_type == "n"
                and cell.value in self._uncomputed_values
            ]
            if suspect_columns:
                formula_rows = formula_rows or self._formulas.iter_rows()
                formulas = next(islice(formula_rows, number - rows_read - 1, None))
                rows_read = number
                for cell in (formulas[n] for n in suspect_columns if formulas[n].data_type == "f"):
                    raise UserError(
                        f"{self.name}, cell {cell.coordinate}: the formula {cell.value!r:.40} has "
                        "no stored result. Open the file in a spreadsheet program and save it."
                    )
            yield row

    def lines(self) -> Iterator[str]:
        width = characters = 0
        with self._translate_errors():
            for row in self._computed_rows():
                cells = [_cell_text(cell) for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                width = max(width, len(cells))
                line = io.StringIO()
                if cells:
                    csv.writer(line, lineterminator="\n").writerow(
                        cells + [""] * (width - len(cells))
                    )
                # Many cells may refer to one long string.
                characters += line.tell()
                self._check_expansion(characters)
                yield line.getvalue().removesuffix("\n")

    def blocks(self) -> Iterator[str]:
        return (line + "\n" for line in self.lines())
