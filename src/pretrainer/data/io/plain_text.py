"""Plain text."""

from collections.abc import Iterator

from pretrainer.data.config import Reading
from pretrainer.data.discovery.corpus_files import is_markup_or_code
from pretrainer.data.io import limits
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.io.text_stream import Text

_SHORTER = "Split it, or set data.documents=line"


def _has_blank_line(text: Text) -> bool:
    """Look between lines of text only: blank lines at either end of a file separate nothing."""
    started = gap = False
    for line in text.lines():
        if not line or line.isspace():
            gap = started
        elif gap:
            return True
        else:
            started = True
    return False


def _whole(text: Text) -> str:
    blocks, size = [], 0
    for block in text.blocks():
        if (size := size + len(block)) > limits.MAX_CHARS:
            raise limits.too_long(text.name, "document", _SHORTER)
        blocks.append(block)
    return "".join(blocks).strip("\n")


def _drained(lines: list[str]) -> str:
    """The lines are let go before the document is worked on."""
    document = "\n".join(lines)
    lines.clear()
    return document


def read_plain(text: Text, reading: Reading, tally: SkipCounter) -> Iterator[tuple[int, str]]:
    layout = reading.documents
    if layout == "auto" and reading.version > 1 and is_markup_or_code(text.name):
        layout = "file"
        tally.remark("a file of markup or code is one document; data.documents overrides this")
    if layout == "auto":
        layout = "blank_line" if _has_blank_line(text) else "line"
        rule = "a blank line ends a document" if layout == "blank_line" else "a line is a document"
        tally.remark(f"{rule}; data.documents overrides this")
    if layout == "file":
        whole = _whole(text)
        blank_end = whole.find("\n", len(whole.rstrip())) if reading.version > 1 else -1
        yield 1, whole[:blank_end] if blank_end > 0 else whole
        return
    document: list[str] = []
    first = size = 0
    for number, line in enumerate(text.lines(), 1):
        if not line or line.isspace():
            if document:
                yield first, _drained(document)
        elif layout == "line":
            yield number, line
        else:
            if not document:
                first, size = number, -1
            if (size := size + len(line) + 1) > limits.MAX_CHARS:
                raise limits.too_long(f"{text.name}, line {first}", "document", _SHORTER)
            document.append(line)
    if document:
        yield first, _drained(document)
