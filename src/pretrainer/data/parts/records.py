"""Reads the documents of one part of a file."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.text_files import MAX_LEVELS
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.formats import File
from pretrainer.data.io.records import AnyRecord, Record, SkippedRecord
from pretrainer.data.io.text_stream import find_damage, without_surrogates
from pretrainer.data.parts.lines import read_lines
from pretrainer.data.parts.parsed import read_parsed
from pretrainer.data.parts.part import Extent, FilePart
from pretrainer.data.readers.documents import DocumentReader

__all__ = ["Record", "SkippedRecord", "document_reader", "read_records"]


class _PartReader(DocumentReader):
    """Reads one part as `DocumentReader` reads a file."""

    def __init__(
        self, part: FilePart, corpus: Corpus, splits: Collection[str] | None = None
    ) -> None:
        super().__init__(CorpusFiles(corpus, [part.file]))
        self._part, self._splits = part, splits

    def find_splits(self) -> set[str]:
        return super().find_splits() if self._splits is None else set(self._splits)

    @property
    def position(self) -> int:
        """The share of `part.size` that has been read so far."""
        if self._part.extent is None:
            return super().position
        first, end = self._part.extent.numbers
        num_read = min(max(0, self._number + 1 - first), end - first)
        return self._part.size * num_read // max(1, end - first)

    def parse(self, file: File) -> Iterator[AnyRecord]:
        extent = self._part.extent
        try:
            yield from super().parse(file) if extent is None else self._parse_extent(extent)
        except UserError:
            file.require_unchanged()  # if it has changed, then that is the cause
            raise
        file.require_unchanged()

    def _parse_extent(self, extent: Extent) -> Iterator[AnyRecord]:
        part, self._format = self._part, extent.format
        self._unit = f"{part.file.name}, {'row' if extent.kind == 'rows' else 'line'}"
        for remark in extent.remarks:
            self.skips.remark(remark)
        if extent.kind == "rows":
            from pretrainer.data.parts.rows import read_rows

            records = read_rows(part, extent, self)
        else:
            records = (
                read_lines(part, extent, self) if extent.kind == "lines" else read_parsed(part)
            )
        for position, message, is_skippable in extent.refusals:
            if self.skips.strict if is_skippable else self.record_filter.refuses_weights:
                yield from islice(records, position)
                raise UserError(message)
        yield from records
        if extent.error:
            raise UserError(extent.error)


def document_reader(
    part: FilePart, corpus: Corpus, among_files: bool = False, splits: Collection[str] | None = None
) -> DocumentReader:
    """Return a reader of a part's texts, which skips, counts and raises as it does for a file.

    The caller applies `data.skip_records` and `data.max_records`, so they must be unset here.
    `among_files` says that the corpus has other files, so this one may be a stray file. For
    validation or test data, `splits` is the result of `find_splits` for the whole corpus.
    """
    reader = _PartReader(part, corpus, splits)
    reader.has_several_files = among_files and part.index == 0
    return reader


def _is_storable(value: Any, depth: int = 0) -> bool:
    """Return whether all strings in a dict or a list are valid Unicode."""
    if depth > MAX_LEVELS:
        raise RecursionError
    is_storable = True
    for item in (*value, *value.values()) if type(value) is dict else value:
        if type(item) is str:
            if not item.isascii() and find_damage(item):
                is_storable = False
        elif (type(item) is dict or type(item) is list) and not _is_storable(item, depth + 1):
            is_storable = False
    return is_storable


def _storable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_storable(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_storable(item) for item in value]
    return without_surrogates(value) if isinstance(value, str) else value


def read_records(part: FilePart, corpus: Corpus) -> Iterator[AnyRecord]:
    """Yield every record of a part with its fields, whatever `data.on_error` says.

    All strings are valid Unicode. A weight that `train` refuses is a field like any other here. A
    file that cannot be read any further raises a `UserError` after its last good record.
    """
    reader = _PartReader(part, corpus.replace(on_error="skip"))
    reader.with_fields = True
    reader.record_filter.refuses_weights = False
    for record in reader.records(part.file):
        try:
            if record.fields and not _is_storable(record.fields):
                record = record._replace(fields=_storable(record.fields))
        except RecursionError:
            problem = f"a field is nested over {MAX_LEVELS} levels deep. Correct it"
            record = SkippedRecord(record.number, record.text, {}, "nested too deeply", problem)
        if isinstance(record, SkippedRecord):
            text, reason, problem = _storable([record.text, record.reason, record.problem])
            record = SkippedRecord(record.number, text, record.fields, reason, problem)
        yield record
