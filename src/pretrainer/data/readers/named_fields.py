"""Reads records with named fields from any format, as dictionaries."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from pretrainer.core.errors import NotData
from pretrainer.data.io.columns import repeats_header
from pretrainer.data.io.formats import FORMATS, File
from pretrainer.data.io.text_stream import TextSource
from pretrainer.data.readers.tabular import TableReader, sample_rows


class ObjectReader(TableReader):
    """The base class of readers that parse dictionaries: conversations, media and task items."""

    def _read_table(self, text: TextSource, file_format: str) -> Iterator[tuple[str, Any]]:
        """Yield (place, record) from a delimited table, skipping any titles above its header."""
        if file_format == "text" and "\t" not in next(iter(text.lines()), ""):
            if any(line.strip() for line in text.lines()):
                raise NotData(
                    f"{text.name} is plain text, and this objective reads records with fields. "
                    "Save them as JSON Lines, or use objective=lm."
                )
            return
        rows = self.rows(text, file_format)
        start = sample_rows(rows)
        wide = [n for n, (_, cells) in enumerate(start) if sum(bool(x.strip()) for x in cells) > 1]
        # A title has only one cell.
        num_titles = wide[0] if wide and not self.reading.columns else 0
        for place, _ in start[:num_titles]:
            self.skips.skip("above the header", place)
        yield from self._rows_to_records(
            list(self.reading.columns or ()), chain(start[num_titles:], rows)
        )

    @property
    def row_description(self) -> str:
        return "several columns"

    def _rows_to_records(
        self, names: list[str], rows: Iterable[tuple[str, list[str]]]
    ) -> Iterator[tuple[str, Any]]:
        """Turn rows into dictionaries. If `names` is empty, the first row is the header."""
        for place, cells in rows:
            if not names:
                names = cells
            elif repeats_header(cells, names):
                self.skips.skip("repeated header", place)
            elif any(cell.strip() for cell in cells[len(names) :]):
                problem = f"{len(cells)} columns where {len(names)} are expected. Correct the row"
                self.skips.reject("wrong number of columns", place, problem)
            else:
                yield place, dict(zip(names, map(str.strip, cells), strict=False))

    def read_records(
        self, list_fields: Sequence[str], files: Sequence[File] | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Yield (place, record) for `files`, or for the whole corpus.

        A JSON object that has one of `list_fields` is a record itself, and not a wrapper of
        records.
        """
        if files is None:
            return self.read_files(lambda file: self.read_records(list_fields, [file]))
        records = self._objects(list_fields, files)
        return (entry for entry in records if self.record_filter.keeps(entry[1], entry[0]))

    def _objects(
        self, list_fields: Sequence[str], files: Sequence[File]
    ) -> Iterator[tuple[str, Any]]:
        for source, file_format, text in self.open_files(files):
            if text is not None and not FORMATS[file_format].has_records:
                yield from self._read_table(text, file_format)
                continue
            values = self.values(source, file_format, text, "auto", list_fields)
            for count, (place, value) in enumerate(values, 1):
                # A whole JSON list may stand on one line.
                yield f"{place}, record {count}" if file_format == "json" else place, value
