"""A file's text, with every kind of line end turned into a newline."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain

from pretrainer.core.errors import UserError
from pretrainer.data.config import Reading
from pretrainer.data.io import limits
from pretrainer.data.io.decompress import Bytes
from pretrainer.data.io.encodings import encoding_of

BOM = "\ufeff"
_DAMAGE = re.compile("[\0\ud800-\udfff]")


def _mark_bad_bytes(error: UnicodeError) -> tuple[str, int]:
    """Stand in a lone surrogate, which no valid text holds, for what cannot be decoded."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("pretrainer.mark", _mark_bad_bytes)


def find_damage(text: str) -> re.Match[str] | None:
    """Find a zero byte or an undecodable one, without the cost of a search in clean text."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        return _DAMAGE.search(text)
    return _DAMAGE.search(text) if "\0" in text else None


class Text:
    """Decodes a file, as often as asked. Damage stops it, unless `on_error` is `skip`."""

    delimiter: str | None = None  # of its cells, if its format fixes that

    def __init__(self, source: Bytes, reading: Reading) -> None:
        self.source, self.name = source, source.file.name
        self.strict = reading.on_error == "stop"
        self.encoding = encoding_of(source, reading.encoding)
        if self.encoding == "iso8859-1" and reading.version > 1:
            self.encoding = "cp1252"  # as in browsers: it has text where Latin-1 has control codes

    def start(self) -> str:
        """Return the first characters that are not white space."""
        return self.source.head(2**12).decode(self.encoding, "replace").lstrip(BOM).lstrip()

    def blocks(self) -> Iterator[str]:
        characters = codecs.getincrementaldecoder(self.encoding)("pretrainer.mark")
        decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        line, previous = 1, "\n"
        for block in chain(self.source.blocks(), [b""]):
            text = decoder.decode(block, final=not block)
            if BOM in text:  # files joined with `cat` keep a mark at each joint
                text = (previous + text).replace("\n" + BOM, "\n")[1:]
            if self.strict and (damage := find_damage(text)):
                raise self._refusal(line + text.count("\n", 0, damage.start()), damage[0])
            if text:
                line, previous = line + text.count("\n"), text[-1]
                yield text

    def lines(self) -> Iterator[str]:
        """Yield each line without its end. Only newlines split: U+2028 and form feeds are text."""
        unfinished: list[str] = []
        line, size = 1, 0
        for block in self.blocks():
            *whole, rest = block.split("\n")
            size += len(whole[0] if whole else rest)
            if size > limits.MAX_CHARS:
                raise limits.too_long(f"{self.name}, line {line}", "line")
            if whole:
                line, size = line + len(whole), len(rest)
                whole[0] = "".join([*unfinished, whole[0]])
                unfinished.clear()
                yield from whole
            unfinished.append(rest)
        if last := "".join(unfinished):
            yield last

    def _refusal(self, line: int, char: str) -> UserError:
        if char == "\0":
            problem = "a zero byte, so this is a binary file, a damaged one, or UTF-16"
        else:
            problem = f"byte 0x{ord(char) & 0xFF:02x} is not valid {self.encoding}"
        return UserError(
            f"{self.name}, line {line}: {problem}. Repair the file, set data.encoding to its "
            "real encoding, or set data.on_error=skip to leave such records out."
        )
