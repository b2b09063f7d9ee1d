"""Reads a Parquet or Arrow file, or a section of one, in batches of a bounded size."""

import io
import struct
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import pyarrow
import pyarrow.parquet

from pretrainer.core.errors import UserError, first_line
from pretrainer.data.io.arrow_sizes import plan_row_group, scan_arrow_stream, slice_by_size
from pretrainer.data.io.decompress import BLOCK_BYTES, ByteSource

ColumnChooser = Callable[[Any], list[str]]  # picks the columns to read from a schema


class Section(NamedTuple):
    """Consecutive rows of a Parquet or Arrow file."""

    rows: range  # counted from 1
    spans: tuple[range, ...] = ()  # for Arrow, the bytes of the schema and of these rows' batches


def row_groups(footer: Any) -> dict[int, range]:
    """Return the row numbers, counted from 1, of each row group that has rows."""
    groups = {}
    first_row = 1
    for number in range(footer.num_row_groups):
        if count := footer.row_group(number).num_rows:
            groups[number] = range(first_row, first_row + count)
            first_row += count
    return groups


def _parquet_batches(
    source: ByteSource, choose: ColumnChooser, section: Section | None
) -> Iterator[Any]:
    with source.open_raw() as raw:
        file = pyarrow.parquet.ParquetFile(raw)
        names, footer = choose(file.schema_arrow), file.metadata
        wanted = section.rows if section else range(1, sys.maxsize)
        for number, rows in row_groups(footer).items():
            if rows.stop <= wanted.start:
                continue
            batch_rows, encoded = plan_row_group(
                raw, footer, number, names, source.file.name, rows.start
            )
            file = pyarrow.parquet.ParquetFile(
                raw,
                metadata=footer,
                read_dictionary=encoded,
                buffer_size=BLOCK_BYTES,
                pre_buffer=False,
            )
            row = rows.start
            # A row group can only be decoded from its start.
            for batch in file.iter_batches(batch_rows, [number], names, use_threads=False):
                start, stop = max(0, wanted.start - row), min(len(batch), wanted.stop - row)
                row += len(batch)
                source.position = source.file.size * (row - 1) // max(1, footer.num_rows)
                if start < stop:
                    yield batch.slice(start, stop - start)
                if row >= wanted.stop:
                    return


class _JoinedSpans(io.RawIOBase):
    """Reads some byte ranges of a file as one stream."""

    def __init__(self, raw: BinaryIO, spans: Sequence[range]) -> None:
        self._raw, self._spans = raw, [span for span in spans if span]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._spans:
            return 0
        span = self._spans.pop(0)
        self._raw.seek(span.start)
        data = self._raw.read(min(len(span), len(buffer)))
        if rest := span[len(data) :]:
            self._spans.insert(0, rest)
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def arrow_stream(source: ByteSource) -> Iterator[Any]:
    """Open an Arrow file at the start of its stream, which follows any `ARROW1` magic bytes."""
    with source.open_raw() as raw:
        raw.seek(8 if raw.read(6) == b"ARROW1" else 0)
        yield raw


def _arrow_batches(
    source: ByteSource, choose: ColumnChooser, section: Section | None
) -> Iterator[Any]:
    if section is None:  # a file that has sections was scanned to find them
        with arrow_stream(source) as raw:
            deque(scan_arrow_stream(raw, source.file.name), maxlen=0)
    with arrow_stream(source) as raw:
        joined = io.BufferedReader(_JoinedSpans(raw, section.spans)) if section else raw
        stream = pyarrow.ipc.open_stream(joined)
        names = choose(stream.schema)
        for batch in stream:
            source.position = raw.tell()
            yield batch.select(names)


def read_batches(
    source: ByteSource, file_format: str, choose: ColumnChooser, section: Section | None = None
) -> Iterator[Any]:
    """Yield small batches of the columns that `choose` picks from the schema."""
    row = section.rows.start if section else 1
    read = _parquet_batches if file_format == "parquet" else _arrow_batches
    for batch in read(source, choose, section):
        yield from slice_by_size(batch, source.file.name, row)
        row += len(batch)


@contextmanager
def translate_errors(source: ByteSource, file_format: str) -> Iterator[None]:
    """Turn pyarrow's errors into a `UserError` that names the file."""
    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, struct.error) as error:
        if isinstance(error, OSError) and error.errno:
            raise source.file.read_failure(error) from None
        raise UserError(
            f"{source.file.name} cannot be read as {file_format}: {first_line(error)}. "
            "If it is cut short, fetch it again; if it is another format, set data.format."
        ) from None
