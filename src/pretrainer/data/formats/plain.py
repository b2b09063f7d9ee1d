"""Plain text."""

from collections.abc import Iterator

from pretrainer.data.config import Reading
from pretrainer.data.lines import Text
from pretrainer.data.records import Tally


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


def read_plain(text: Text, reading: Reading, tally: Tally) -> Iterator[tuple[int, str]]:
    layout = reading.documents
    if layout == "auto":
        layout = "blank_line" if _has_blank_line(text) else "line"
        rule = "a blank line ends a document" if layout == "blank_line" else "a line is a document"
        tally.remark(f"{rule}; data.documents overrides this")
    if layout == "file":
        yield 1, "".join(text.blocks()).strip("\n")
        return
    document: list[str] = []
    number = 0
    for number, line in enumerate(text.lines(), 1):
        if not line or line.isspace():
            if document:
                yield number - len(document), "\n".join(document)
                document.clear()
        elif layout == "line":
            yield number, line
        else:
            document.append(line)
    if document:
        yield number + 1 - len(document), "\n".join(document)
