"""Files whose records have named fields, whatever their format."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from pretrainer.core.errors import NotData
from pretrainer.data.discovery.corpus_files import File
from pretrainer.data.io.columns import same_names
from pretrainer.data.io.text_stream import Text
from pretrainer.data.readers.tabular import JSON_KINDS, TableReader, first_rows


class ObjectReader(TableReader):
    def _with_header(self, text: Text, kind: str) -> Iterator[tuple[str, Any]]:
        if kind == "text" and "\t" not in next(iter(text.lines()), ""):
            if any(line.strip() for line in text.lines()):
                raise NotData(
                    f"{text.name} is plain text, and this objective reads records with fields. "
                    "Save them as JSON Lines, or use objective=lm."
                )
            return
        rows = self.rows(text, kind)
        start = first_rows(rows)
        wide = [n for n, (_, cells) in enumerate(start) if sum(bool(x.strip()) for x in cells) > 1]
        titles = wide[0] if wide and not self.reading.columns else 0  # each is a lone cell
        for place, _ in start[:titles]:
            self.skips.skip("above the header", place)
        yield from self._under(list(self.reading.columns or ()), chain(start[titles:], rows))

    @property
    def row_holds(self) -> str:
        return "several columns"

    def _under(
        self, names: list[str], rows: Iterable[tuple[str, list[str]]]
    ) -> Iterator[tuple[str, Any]]:
        """Without `names`, the first row has them."""
        for place, cells in rows:
            if not names:
                names = cells
            elif same_names(cells, names):
                self.skips.skip("repeated header", place)
            elif any(cell.strip() for cell in cells[len(names) :]):
                problem = f"{len(cells)} columns where {len(names)} are expected. Correct the row"
                self.skips.reject("wrong number of columns", place, problem)
            else:
                yield place, dict(zip(names, map(str.strip, cells), strict=False))

    def objects(
        self, own_lists: Sequence[str], files: Sequence[File] | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Yield each record with its place. A JSON file with one of `own_lists` is one record."""
        if files is None:
            return self.from_files(lambda file: self.objects(own_lists, [file]))
        found = self._objects(own_lists, files)
        return (entry for entry in found if self.selection.keeps(entry[1], entry[0]))

    def _objects(
        self, own_lists: Sequence[str], files: Sequence[File]
    ) -> Iterator[tuple[str, Any]]:
        for source, kind, text in self.opened(files):
            if text is not None and kind not in JSON_KINDS:
                yield from self._with_header(text, kind)
                continue
            values = self.values(source, kind, text, "auto", own_lists)
            for count, (place, value) in enumerate(values, 1):
                # A whole JSON list may stand on one line.
                yield place + f", record {count}" * (kind == "json"), value
