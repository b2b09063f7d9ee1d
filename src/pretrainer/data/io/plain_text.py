"""Splits plain-text files into documents."""

from collections.abc import Iterator
from contextlib import suppress

from pretrainer.data.config import Format, Reading
from pretrainer.data.io import limits
from pretrainer.data.io.decompress import DamagedStream
from pretrainer.data.io.formats import is_markup_or_code
from pretrainer.data.io.record_filter import RecordFilter
from pretrainer.data.io.records import Record
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.io.text_stream import TextSource

_TOO_LONG_FIX = "Split it, or set data.documents=line"


def _has_blank_line(text: TextSource) -> bool:
    """Return whether a blank line separates two lines of text, and not just pads the file."""
    started = gap = False
    with suppress(DamagedStream):  # it is raised after the documents that precede the damage
        for line in text.lines():
            if not line or line.isspace():
                gap = started
            elif gap:
                return True
            else:
                started = True
    return False


def _read_whole(text: TextSource) -> str:
    blocks = []
    size = 0
    for block in text.blocks():
        size += len(block)
        if size > limits.MAX_CHARS:
            raise limits.too_long(text.name, "document", _TOO_LONG_FIX)
        blocks.append(block)
    return "".join(blocks).strip("\n")


def _join_and_clear(lines: list[str]) -> str:
    """Join the lines and empty the list, to free its memory before the document is processed."""
    document = "\n".join(lines)
    lines.clear()
    return document


def document_unit(text: TextSource, reading: Reading, skips: SkipCounter) -> str:
    """Return the value of `data.documents` for this file, with `auto` resolved."""
    if reading.documents != "auto":
        return reading.documents
    if reading.version > 1 and is_markup_or_code(text.name):
        skips.remark("a file of markup or code is one document; data.documents overrides this")
        return "file"
    unit = "blank_line" if _has_blank_line(text) else "line"
    rule = "a blank line ends a document" if unit == "blank_line" else "a line is a document"
    skips.remark(f"{rule}; data.documents overrides this")
    return unit


def read_texts(
    text: TextSource,
    file_format: Format,
    reading: Reading,
    skips: SkipCounter,
    record_filter: RecordFilter,
    with_fields: bool,
) -> Iterator[Record]:
    """Yield each document under its first line number, splitting as `data.documents` says."""
    unit = document_unit(text, reading, skips)
    if unit == "file":
        whole = _read_whole(text)
        blank_end = whole.find("\n", len(whole.rstrip())) if reading.version > 1 else -1
        yield Record(1, whole[:blank_end] if blank_end > 0 else whole, {})
        return
    document: list[str] = []
    first_line = size = 0
    for number, line in enumerate(text.lines(), text.first_line):
        if not line or line.isspace():
            if document:
                yield Record(first_line, _join_and_clear(document), {})
        elif unit == "line":
            yield Record(number, line, {})
        else:
            if not document:
                first_line = number
                size = -1
            size += len(line) + 1
            if size > limits.MAX_CHARS:
                raise limits.too_long(f"{text.name}, line {first_line}", "document", _TOO_LONG_FIX)
            document.append(line)
    if document:
        yield Record(first_line, _join_and_clear(document), {})
