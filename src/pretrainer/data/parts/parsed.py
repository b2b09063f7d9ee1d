"""Parses a file in one pass and spools its records, for formats in which no cut point can be found.

These are CSV, whose cells may hold line breaks, JSON, workbooks, and text that is not UTF-8.
"""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from pretrainer.core.errors import UserError
from pretrainer.data.config import Format
from pretrainer.data.io import limits
from pretrainer.data.io.formats import FORMATS
from pretrainer.data.io.records import AnyRecord, Record, SkippedRecord
from pretrainer.data.io.text_stream import TextSource
from pretrainer.data.parts.part import Extent, FilePart, Refusal
from pretrainer.data.parts.spool import UntilError, consume, read_spool, spool_path
from pretrainer.data.readers.documents import DocumentReader

MAX_RECORDS_PER_WRITE = 1024
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
_decode = json.JSONDecoder().raw_decode


class _Spooler:
    """Writes a file's records part by part, and notes where `train` would have stopped."""

    def __init__(self, text: TextSource, file_format: Format, reader: DocumentReader) -> None:
        self._text, self._format, self._filter = text, file_format, reader.record_filter
        read_texts = FORMATS[file_format].parser().read_texts
        self._source: UntilError[AnyRecord] = UntilError(
            read_texts(text, file_format, reader.reading, reader.skips, self._filter, True)
        )
        self._records = iter(self._source)
        self._noted: set[UserError | None] = {None}
        self._refusals: list[Refusal] = []
        self._position = self._number = 0

    def _note_refusals(self) -> None:
        for error, is_skippable in (
            (self._text.first_damage, True),
            (self._filter.first_refusal, False),
        ):
            if error not in self._noted:
                self._noted.add(error)
                self._refusals.append(Refusal(self._position, str(error), is_skippable))

    def _lines(self, first: AnyRecord, part_bytes: int) -> Iterator[bytes]:
        size = 0
        for record in chain([first], self._records):
            if self._text.first_damage or self._filter.first_refusal:
                self._note_refusals()
            self._position += 1
            self._number = record.number
            line = f"{_encode(record)}\n".encode(errors="surrogatepass")
            yield line
            size += len(line)
            if size >= part_bytes:
                return

    def write(self, part_bytes: int, folder: Path) -> list[Extent]:
        extents = []
        for index, first in enumerate(self._records):
            self._position, self._refusals = 0, []
            batches = limits.batched(self._lines(first, part_bytes), MAX_RECORDS_PER_WRITE, len)
            length, checksum = consume(map(b"".join, batches), spool_path(folder, index))
            extent = Extent(
                kind="records",
                format=self._format,
                numbers=(first.number, self._number + 1),
                length=length,
                checksum=checksum,
                is_spooled=True,
                refusals=tuple(self._refusals),
            )
            extents.append(extent)
        if extents:
            self._note_refusals()
            ending = {"refusals": tuple(self._refusals), "error": self._source.error}
            extents[-1] = extents[-1].model_copy(update=ending)
        return extents


def survey_records(
    text: TextSource, file_format: Format, reader: DocumentReader, part_bytes: int, folder: Path
) -> list[Extent]:
    """Return the parts of a file, which are spooled into `folder`."""
    return _Spooler(text, file_format, reader).write(part_bytes, folder)


def read_parsed(part: FilePart) -> Iterator[AnyRecord]:
    assert part.spool
    for line in read_spool(part.spool, by_line=True):
        values = _decode(line.decode(errors="surrogatepass"))[0]
        yield Record(*values) if len(values) == len(Record._fields) else SkippedRecord(*values)
