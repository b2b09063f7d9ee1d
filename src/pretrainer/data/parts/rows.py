"""Cuts Parquet files between row groups, and Arrow files between batches, and reads the parts."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import pyarrow.parquet

from pretrainer.data.config import Format
from pretrainer.data.discovery.digests import content_digest
from pretrainer.data.io import parquet
from pretrainer.data.io.arrow_batches import Section, arrow_stream, row_groups, translate_errors
from pretrainer.data.io.arrow_sizes import scan_arrow_stream
from pretrainer.data.io.decompress import ByteSource
from pretrainer.data.io.records import AnyRecord
from pretrainer.data.parts.part import Extent, FilePart
from pretrainer.data.readers.documents import DocumentReader

# Each part of a row group decodes the group from its start, which this keeps from being quadratic.
MAX_PARTS_PER_ROW_GROUP = 16


class _Run(NamedTuple):
    """Consecutive rows that stay together."""

    num_rows: int
    length: int  # in bytes, after decompression
    span: range = range(0)  # for Arrow, their bytes in the file


def _parquet_runs(source: ByteSource, part_bytes: int) -> Iterator[_Run]:
    """Yield the row groups. One that is several parts long, as pandas writes them, is divided."""
    with source.open_raw() as raw:
        footer = pyarrow.parquet.ParquetFile(raw).metadata
    for number, rows in row_groups(footer).items():
        length = max(1, footer.row_group(number).total_byte_size)
        pieces = max(1, min(length // part_bytes, MAX_PARTS_PER_ROW_GROUP, len(rows)))
        for start, stop in pairwise(len(rows) * piece // pieces for piece in range(pieces + 1)):
            yield _Run(stop - start, length // pieces)


def _arrow_runs(source: ByteSource) -> tuple[range, list[_Run]]:
    """Return the bytes of the schema with any dictionaries, and the batches."""
    runs: list[_Run] = []
    with arrow_stream(source) as raw:
        header = range(raw.tell(), raw.tell())
        for message in scan_arrow_stream(raw, source.file.name):
            if message.num_rows is not None:
                runs.append(_Run(message.num_rows, message.size, message.span))
            elif runs:  # a dictionary changes, so a batch may depend on any message before it
                return header, []
            else:
                header = range(header.start, message.span.stop)
    return header, runs


def _joined(runs: Iterable[_Run], part_bytes: int) -> list[_Run]:
    joined: list[_Run] = []
    for run in runs:
        if joined and (joined[-1].length < part_bytes or not joined[-1].num_rows):
            last = joined[-1]
            span = range(last.span.start, run.span.stop)
            joined[-1] = _Run(last.num_rows + run.num_rows, last.length + run.length, span)
        else:
            joined.append(run)
    return joined


def survey_rows(source: ByteSource, file_format: Format, part_bytes: int) -> list[Extent]:
    """Return the parts of a file. For Parquet, only the footer is read."""
    with translate_errors(source, file_format):
        if file_format == "parquet":
            header, runs = range(0), list(_parquet_runs(source, part_bytes))
        else:
            header, runs = _arrow_runs(source)
    extents = []
    row = 1
    for run in _joined(runs, part_bytes):
        extent = Extent(
            kind="rows",
            format=file_format,
            numbers=(row, row + run.num_rows),
            length=run.length,
            checksum=content_digest(source.file),
            spans=tuple((span.start, span.stop) for span in (header, run.span) if span),
        )
        extents.append(extent)
        row += run.num_rows
    return extents


def read_rows(part: FilePart, extent: Extent, reader: DocumentReader) -> Iterator[AnyRecord]:
    section = Section(range(*extent.numbers), tuple(range(*span) for span in extent.spans))
    options = reader.reading, reader.skips, reader.record_filter, reader.with_fields
    return parquet.read_texts(ByteSource(part.file), extent.format, *options, section)
