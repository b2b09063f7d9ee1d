"""Decodes a file into text, with every kind of line ending converted to a newline."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain

from pretrainer.core.errors import UserError
from pretrainer.data.config import Reading
from pretrainer.data.io import limits
from pretrainer.data.io.decompress import ByteSource
from pretrainer.data.io.encodings import detect_encoding

BOM = "\ufeff"
_DAMAGE = re.compile("[\0\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def _mark_bad_bytes(error: UnicodeError) -> tuple[str, int]:
    """Replace undecodable bytes with a lone surrogate, which valid text never contains."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("pretrainer.mark", _mark_bad_bytes)


def without_surrogates(text: str) -> str:
    """Replace undecodable bytes and lone surrogates with U+FFFD, so the text can be stored."""
    return _SURROGATE.sub("\ufffd", text) if find_damage(text) else text


def find_damage(text: str) -> re.Match[str] | None:
    """Find a zero byte or an undecodable byte. Clean text is recognized without a regex search."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        return _DAMAGE.search(text)
    return _DAMAGE.search(text) if "\0" in text else None


class TextSource:
    """The decoded text of a file. It can be read any number of times.

    Undecodable bytes raise an error. Under `data.on_error=skip`, they are marked for `find_damage`
    instead.
    """

    delimiter: str | None = None  # set by a subclass whose format fixes the cell delimiter
    first_line = 1  # the number of its first line, which is higher for a later part of a file
    first_damage: UserError | None = None  # what `data.on_error=stop` would have raised by now

    def __init__(self, source: ByteSource, reading: Reading, encoding: str = "") -> None:
        self.source, self.name = source, source.file.name
        self.strict = reading.on_error == "stop"
        self.encoding = encoding or detect_encoding(source, reading.encoding)
        if self.encoding == "iso8859-1" and reading.version > 1:
            self.encoding = "cp1252"  # as in browsers: it has text where Latin-1 has control codes

    def start(self) -> str:
        """Return the start of the text, without leading whitespace."""
        return self.source.head(2**12).decode(self.encoding, "replace").lstrip(BOM).lstrip()

    def blocks(self) -> Iterator[str]:
        characters = codecs.getincrementaldecoder(self.encoding)("pretrainer.mark")
        decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        line = self.first_line
        previous = "\n"
        for block in chain(self.source.blocks(), [b""]):
            text = decoder.decode(block, final=not block)
            if BOM in text:  # files joined with `cat` keep a byte order mark at each joint
                text = (previous + text).replace("\n" + BOM, "\n")[1:]
            if (self.strict or not self.first_damage) and (damage := find_damage(text)):
                # The text before it comes first, so errors are met in the order of their lines.
                clean, text = text[: damage.start()], text[damage.start() :]
                if clean:
                    line += clean.count("\n")
                    yield clean
                self.first_damage = self._damage_error(line, damage[0])
                if self.strict:
                    raise self.first_damage
            if text:
                line += text.count("\n")
                previous = text[-1]
                yield text

    def lines(self) -> Iterator[str]:
        """Yield each line without its newline. U+2028 and form feeds do not end a line."""
        unfinished: list[str] = []
        line = self.first_line
        size = 0
        for block in self.blocks():
            *complete, rest = block.split("\n")
            size += len(complete[0] if complete else rest)
            if size > limits.MAX_CHARS:
                raise limits.too_long(f"{self.name}, line {line}", "line")
            if complete:
                line += len(complete)
                size = len(rest)
                complete[0] = "".join([*unfinished, complete[0]])
                unfinished.clear()
                yield from complete
            unfinished.append(rest)
        if last := "".join(unfinished):
            yield last

    def _damage_error(self, line: int, char: str) -> UserError:
        if char == "\0":
            problem = "a zero byte, so this is a binary file, a damaged one, or UTF-16"
        else:
            problem = f"byte 0x{ord(char) & 0xFF:02x} is not valid {self.encoding}"
        return UserError(
            f"{self.name}, line {line}: {problem}. Repair the file, set data.encoding to its "
            "real encoding, or set data.on_error=skip to leave such records out."
        )
