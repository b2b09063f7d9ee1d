"""A buffered read position in a pickle, and decoders for the arguments of opcodes."""

import codecs
import re
import warnings

from pretrainer.pickles import limits
from pretrainer.pickles.byte_sources import Source
from pretrainer.pickles.limits import LimitExceeded, Unreadable, quoted

FIRST_WINDOW, MAX_WINDOW = 2**16, 2**22
MAX_LINE_BYTES = 2**28
_DECIMAL = re.compile(rb"-?(0|[1-9][0-9]*)")


class Cursor:
    """Reads a source through a sliding window, since gigabytes of tensors may follow a pickle."""

    def __init__(self, source: Source, position: int = 0) -> None:
        self.source = source
        self.position = position
        self._window_start = position
        self._window = b""

    @property
    def left(self) -> int:
        return self.source.size - self.position

    def take(self, length: int) -> bytes:
        start = self.position - self._window_start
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

    def _slide(self, min_length: int) -> None:
        length = max(min_length, min(max(FIRST_WINDOW, 2 * len(self._window)), MAX_WINDOW))
        self._window = self.source.read_up_to(self.position, length)
        self._window_start = self.position

    def integer(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def take_sized(self, size: int, signed: bool = False) -> bytes:
        """Read a length of `size` bytes, and then that many bytes."""
        return self.take(self.integer(size, signed))

    def line(self) -> bytes:
        while (end := self._window.find(b"\n", self.position - self._window_start)) < 0:
            seen = max(0, self._window_start + len(self._window) - self.position)
            if seen == self.left:
                raise Unreadable("it is cut short inside a line of its pickle")
            if seen >= MAX_LINE_BYTES:
                raise LimitExceeded(f"it has a line of over {MAX_LINE_BYTES:,} bytes")
            self._slide(2 * seen)
        return self.take(self._window_start + end + 1 - self.position)[:-1]

    def long(self, size: int) -> int:
        """Read the argument of LONG1 or LONG4: a length of `size` bytes, and then an integer."""
        length = self.integer(size, signed=size == 4)
        if length > limits.MAX_INTEGER_BYTES:
            raise _long_integer()
        return self.integer(length, signed=True)


def _long_integer() -> LimitExceeded:
    return LimitExceeded(f"it has an integer of over {limits.MAX_INTEGER_BYTES:,} bytes")


def parse_decimal(line: bytes) -> int:
    """Parse an integer exactly as pickle writes it. Unpicklers disagree on forms such as `010`."""
    if not _DECIMAL.fullmatch(line):
        raise Unreadable(f"it has {quoted(line)} where an integer belongs")
    if len(line) > 2.4 * limits.MAX_INTEGER_BYTES:
        raise _long_integer()
    return int(line)


def parse_float(line: bytes) -> float:
    try:
        return float(line)
    except ValueError:
        raise Unreadable(f"it has {quoted(line)} where a number belongs") from None


def decode_text(data: bytes, encoding: str = "utf-8") -> str:
    try:
        return data.decode(encoding, "surrogatepass" if encoding == "utf-8" else "strict")
    except UnicodeDecodeError:
        raise Unreadable(f"it has the text {quoted(data)}, which is not {encoding}") from None


def decode_py2_string(data: bytes) -> str | bytes:
    """Decode a Python 2 `str`, which may be text or bytes: as text if it is valid UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def decode_py2_literal(line: bytes) -> str | bytes:
    """Decode the quoted Python 2 string literal that the STRING opcode takes."""
    if len(line) >= 2 and line[0] == line[-1] and line[0] in b"'\"":
        try:
            with warnings.catch_warnings(action="ignore"):
                return decode_py2_string(codecs.escape_decode(line[1:-1])[0])  # type: ignore[arg-type]
        except ValueError:
            pass
    raise Unreadable(f"it has {quoted(line)} where a quoted string belongs")
