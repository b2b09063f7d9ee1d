"""A corpus as a stream of documents, whatever the format of its files."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from pretrainer.core.errors import UserError
from pretrainer.data import limits
from pretrainer.data.config import Corpus, Format
from pretrainer.data.formats.delimited import read_delimited
from pretrainer.data.formats.jsons import read_json, read_jsonl
from pretrainer.data.formats.plain import read_plain
from pretrainer.data.lines import Text, find_damage
from pretrainer.data.locate import File, Located, locate
from pretrainer.data.streams import Bytes
from pretrainer.data.tally import Tally

T = TypeVar("T")


def _kind_of_json(text: Text) -> Format | None:
    """Recognise JSON records by how the file starts, whatever it is called."""
    start = next(text.blocks(), "").lstrip()
    if re.match(r'\{[ \t]*"[^"\n]*"[ \t]*:', start):
        return "jsonl"
    return "json" if re.match(r'(\[\s*)?\{\s*"[^"\n]*"\s*:', start) else None


class FileReader:
    """Opens a corpus file by file, and keeps the counts."""

    def __init__(self, located: Located) -> None:
        self.files, self.reading = located.files, located.corpus
        self.tally = Tally(strict=self.reading.on_error == "stop")
        self.records = 0
        self._finished = 0
        self._source: Bytes | None = None

    @property
    def position(self) -> int:
        """Bytes on disk read so far."""
        return self._finished + (self._source.position if self._source else 0)

    def wanted(self, records: Iterable[T]) -> Iterator[T]:
        """Yield and count those in the range that the config asks for."""
        first, most = self.reading.skip_records, self.reading.max_records
        for record in islice(records, first, most and first + most):
            self.records += 1
            yield record

    def opened(
        self, files: Iterable[File] | None = None
    ) -> Iterator[tuple[Bytes, Format, Text | None]]:
        """Yield each file with its format and, unless that is binary, its text."""
        for file in self.files if files is None else files:
            self._source = Bytes(file)
            yield self._source, *self._recognise(file, self._source)
            self._finished, self._source = self._finished + file.path.stat().st_size, None

    def _recognise(self, file: File, source: Bytes) -> tuple[Format, Text | None]:
        reading = self.reading
        kind = file.format if reading.format == "auto" else reading.format
        if kind is None and source.head(5) == b"PAR1\x15":
            kind = "parquet"
        if kind in ("parquet", "arrow"):
            return kind, None
        text = Text(source, reading)
        if text.remark:
            self.tally.remark(text.remark)
        unsure = reading.format == "auto" and kind in (None, "text")
        if unsure and (found := _kind_of_json(text)):
            if kind == "text":
                raise UserError(
                    f"{file.name}, line 1: this looks like JSON under a plain-text name. "
                    f"Set data.format={found}, or data.format=text to train on it as it stands."
                )
            kind = found
        return kind or "text", text


class Reader(FileReader):
    """Yields every document once, in file order. What it leaves out is in `tally`."""

    def __iter__(self) -> Iterator[str]:
        return self.wanted(self._read())

    def _read(self) -> Iterator[str]:
        for source, kind, decoded in self.opened():
            unit = f"{source.file.name}, {'line' if decoded else 'row'}"
            for number, text in self._texts(source, kind, decoded):
                if not text or text.isspace():
                    self.tally.skip("empty", f"{unit} {number}")
                elif len(text) > limits.MOST_CHARS:
                    raise limits.too_long(f"{unit} {number}", "document")
                elif damage := find_damage(text):
                    problem = f"the text holds {damage[0]!a}, which is not a character. Remove it"
                    self.tally.reject("undecodable", f"{unit} {number}", problem)
                else:
                    yield text

    def _texts(self, source: Bytes, kind: Format, text: Text | None) -> Iterator[tuple[int, str]]:
        reading, tally = self.reading, self.tally
        if text is None:
            from pretrainer.data.formats.columnar import read_columnar

            return read_columnar(source, reading, tally, kind)
        if kind in ("csv", "tsv"):
            return read_delimited(text, reading, tally, "," if kind == "csv" else "\t")
        return {"jsonl": read_jsonl, "json": read_json}.get(kind, read_plain)(text, reading, tally)


def every_line(path: str, key: str) -> list[str]:
    """Return the lines of text files, blank ones too, so that results line up with them."""
    lines: list[str] = []
    for source, kind, text in FileReader(locate(Corpus(path=path), key)).opened():
        if text is None or kind != "text":
            raise UserError(f"{key}: {source.file.name} is {kind}. Save one text on each line.")
        lines += text.lines()
    return lines
