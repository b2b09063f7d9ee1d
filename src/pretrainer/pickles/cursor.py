"""A position in a pickle, and the encodings of its opcodes' arguments."""

import codecs
import re
import warnings

from pretrainer.pickles import limits
from pretrainer.pickles.byte_sources import Source
from pretrainer.pickles.limits import PastLimit, Unreadable, quoted

FIRST_WINDOW, LARGEST_WINDOW = 2**16, 2**22
LONGEST_LINE = 2**28
_DECIMAL = re.compile(rb"-?(0|[1-9][0-9]*)")


class Cursor:
    """Reads through a window, since a stream's pickles are followed by gigabytes of tensors."""

    def __init__(self, source: Source, position: int = 0) -> None:
        self.source, self.position = source, position
        self._first, self._window = position, b""

    @property
    def left(self) -> int:
        return self.source.size - self.position

    def take(self, length: int) -> bytes:
        start = self.position - self._first
        if length < 0:
            raise Unreadable("it gives a negative length")
        if start + length <= len(self._window):
            data = self._window[start : start + length]
        elif length > FIRST_WINDOW or length > self.left:
            data = self.source.read(self.position, length)
        else:
            self._slide(length)
            data = self._window[:length]
        self.position += length
        return data

    def _slide(self, least: int) -> None:
        length = max(least, min(max(FIRST_WINDOW, 2 * len(self._window)), LARGEST_WINDOW))
        self._first, self._window = self.position, self.source.upto(self.position, length)

    def integer(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def counted(self, size: int, signed: bool = False) -> bytes:
        """Return the bytes that follow their length."""
        return self.take(self.integer(size, signed))

    def line(self) -> bytes:
        while (end := self._window.find(b"\n", self.position - self._first)) < 0:
            seen = max(0, self._first + len(self._window) - self.position)
            if seen == self.left:
                raise Unreadable("it is cut short inside a line of its pickle")
            if seen >= LONGEST_LINE:
                raise PastLimit(f"it has a line of over {LONGEST_LINE:,} bytes")
            self._slide(2 * seen)
        return self.take(self._first + end + 1 - self.position)[:-1]

    def long(self, size: int) -> int:
        length = self.integer(size, signed=size == 4)
        if length > limits.INTEGER_BYTES:
            raise _long_integer()
        return self.integer(length, signed=True)


def _long_integer() -> PastLimit:
    return PastLimit(f"it has an integer of over {limits.INTEGER_BYTES:,} bytes")


def decimal(line: bytes) -> int:
    """Take only what pickle writes: its loaders disagree on the rest, such as `010`."""
    if not _DECIMAL.fullmatch(line):
        raise Unreadable(f"it has {quoted(line)} where an integer belongs")
    if len(line) > 2.4 * limits.INTEGER_BYTES:
        raise _long_integer()
    return int(line)


def real(line: bytes) -> float:
    try:
        return float(line)
    except ValueError:
        raise Unreadable(f"it has {quoted(line)} where a number belongs") from None


def text(data: bytes, encoding: str = "utf-8") -> str:
    try:
        return data.decode(encoding, "surrogatepass" if encoding == "utf-8" else "strict")
    except UnicodeDecodeError:
        raise Unreadable(f"it has the text {quoted(data)}, which is not {encoding}") from None


def old_string(data: bytes) -> str | bytes:
    """Python 2 had one type for text and bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def old_literal(line: bytes) -> str | bytes:
    if len(line) >= 2 and line[0] == line[-1] and line[0] in b"'\"":
        try:
            with warnings.catch_warnings(action="ignore"):
                return old_string(codecs.escape_decode(line[1:-1])[0])  # type: ignore[arg-type]
        except ValueError:
            pass
    raise Unreadable(f"it has {quoted(line)} where a quoted string belongs")
