"""Cuts UTF-8 plain text and JSON Lines at line ends, without parsing them, and reads the parts."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from pretrainer.core.errors import UserError
from pretrainer.data.config import Format
from pretrainer.data.io import decompress, json, plain_text
from pretrainer.data.io.decompress import ByteSource
from pretrainer.data.io.formats import FileChanged
from pretrainer.data.io.records import AnyRecord
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.io.text_stream import TextSource
from pretrainer.data.parts.part import Extent, FilePart, Refusal
from pretrainer.data.parts.spool import UntilError, consume, read_spool, spool_path
from pretrainer.data.readers.documents import DocumentReader

_LINE_END = re.compile(rb"\r\n?|\n")
_BLANK_LINE = re.compile(rb"(?>\r\n?|\n)[ \t]*+(?:\r\n?|\n)")


def _with_whole_line_ends(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Move a CR at the end of a block to the next block, where an LF may follow it."""
    carried = b""
    for block in blocks:
        joined = carried + block
        carried = b"\r" if joined.endswith(b"\r") else b""
        yield joined[:-1] if carried else joined
    yield carried


def _cut(
    blocks: Iterable[bytes], boundary: re.Pattern[bytes], part_bytes: int
) -> Iterator[tuple[int, bytes]]:
    """Yield (part index, chunk). A part ends at the first boundary after `part_bytes`."""
    index = size = 0
    for block in _with_whole_line_ends(blocks):
        start = 0
        while match := boundary.search(block, start + max(0, part_bytes - size)):
            yield index, block[start : match.end()]
            index, size, start = index + 1, 0, match.end()
        if start < len(block):
            yield index, block[start:]
            size += len(block) - start


def _count_line_ends(chunk: bytes) -> int:
    lone_returns = chunk.count(b"\r") - chunk.count(b"\r\n") if b"\r" in chunk else 0
    return chunk.count(b"\n") + lone_returns


def _find_text_field(text: TextSource, reader: DocumentReader) -> tuple[str | None, int]:
    """Return the field that the first record of a JSON Lines file decides on, and its line."""
    extractor = json.TextExtractor(text.name, reader.reading, SkipCounter(), reader.record_filter)
    for record in extractor.records(json.parse_lines(text)):
        if extractor.field is not None:
            return extractor.field, record.number
    return None, 0


def survey_lines(
    text: TextSource, file_format: Format, reader: DocumentReader, part_bytes: int, folder: Path
) -> list[Extent]:
    """Return the parts of a file. Those of a compressed file are spooled into `folder`."""
    documents, field, field_line = "auto", None, 0
    refusals = []
    if file_format == "jsonl":
        field, field_line = _find_text_field(text, reader)
    elif (documents := plain_text.document_unit(text, reader.reading, reader.skips)) == "file":
        return []
    elif text.first_damage:  # it was met in the search for a blank line, before any document
        refusals.append(Refusal(0, str(text.first_damage), is_skippable=True))
    is_spooled = text.source.is_compressed()
    blocks = UntilError(text.source.blocks())
    chunks = _cut(blocks, _BLANK_LINE if documents == "blank_line" else _LINE_END, part_bytes)
    extents = []
    line, offset = 1, 0

    def counted(numbered: Iterable[tuple[int, bytes]]) -> Iterator[bytes]:
        nonlocal line
        for _, chunk in numbered:
            line += _count_line_ends(chunk)
            yield chunk

    for index, numbered in groupby(chunks, itemgetter(0)):
        first_line = line
        length, checksum = consume(
            counted(numbered), spool_path(folder, index) if is_spooled else None
        )
        extent = Extent(
            kind="lines",
            format=file_format,
            numbers=(first_line, line),
            length=length,
            checksum=checksum,
            spans=() if is_spooled else ((offset, offset + length),),
            is_spooled=is_spooled,
            documents=documents,
            text_field=field if first_line > field_line else None,
            refusals=() if index else tuple(refusals),
        )
        extents.append(extent)
        offset += length
    if extents:
        extents[-1] = extents[-1].model_copy(update={"error": blocks.error})
    return extents


class _PartBytes(ByteSource):
    """The bytes of one part."""

    def __init__(self, part: FilePart, extent: Extent) -> None:
        super().__init__(part.file)
        self._spool, self._extent = part.spool, extent

    def _read_in_place(self, start: int, stop: int) -> Iterator[bytes]:
        try:
            with self.open_raw() as raw:
                raw.seek(start)
                while missing := stop - raw.tell():
                    if not (block := raw.read(min(missing, decompress.BLOCK_BYTES))):
                        raise FileChanged.of(self.file)
                    yield block
        except OSError as error:
            raise self.file.read_failure(error) from None

    def blocks(self) -> Iterator[bytes]:
        if self._spool:
            yield from read_spool(self._spool)
        else:
            yield from self._read_in_place(*self._extent.spans[0])
        if self._extent.error:  # raised here, so that an unfinished record is not taken as whole
            raise UserError(self._extent.error)


def read_lines(part: FilePart, extent: Extent, reader: DocumentReader) -> Iterator[AnyRecord]:
    reading, skips, record_filter = reader.reading, reader.skips, reader.record_filter
    text = TextSource(_PartBytes(part, extent), reading, "utf-8")
    text.first_line = extent.numbers[0]
    if extent.format == "jsonl":
        extractor = json.TextExtractor(text.name, reading, skips, record_filter)
        extractor.field = extent.text_field
        return extractor.records(json.parse_lines(text))
    reading = reading.replace(documents=extent.documents)
    return plain_text.read_texts(text, extent.format, reading, skips, record_filter, False)
