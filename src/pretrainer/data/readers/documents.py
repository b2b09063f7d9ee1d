"""A corpus as a stream of documents, whatever the format of its files."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from pretrainer.core.errors import NotData, UserError
from pretrainer.data.config import Corpus, Format
from pretrainer.data.discovery.corpus_files import CorpusFiles, File, is_markup_or_code
from pretrainer.data.discovery.locate import locate
from pretrainer.data.io import limits
from pretrainer.data.io.csv import read_delimited
from pretrainer.data.io.decompress import Bytes
from pretrainer.data.io.json import read_json
from pretrainer.data.io.plain_text import read_plain
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.io.text_stream import Text, find_damage
from pretrainer.data.readers.record_filter import Selection, Survey, Unmarked

T = TypeVar("T")
Opened = tuple[Bytes, Format, Text | None]


def _kind_of_json(start: str) -> Format | None:
    """Recognise JSON records by how the file starts, whatever it is called."""
    if re.match(r'\{[ \t]*"[^"\n]*"[ \t]*:', start):
        return "jsonl"
    return "json" if re.match(r'(\[\s*)?\{\s*"[^"\n]*"\s*:', start) else None


class FileReader:
    """Opens a corpus file by file, and keeps the counts."""

    def __init__(self, located: CorpusFiles) -> None:
        self.files, self.reading = located.files, located.corpus
        self.skips = SkipCounter(strict=self.reading.on_error == "stop")
        self.selection = Selection(self.reading, self.skips, self.named_splits)
        self.records = self.passed_over = 0
        self._finished = 0
        self._source: Bytes | None = None

    @property
    def place(self) -> str:
        """Where the last record stood, for those that do not say so themselves."""
        return self._source.file.name if self._source else self.reading.path

    @property
    def position(self) -> int:
        """Bytes on disk read so far."""
        return self._finished + (self._source.position if self._source else 0)

    def wanted(self, records: Iterable[T]) -> Iterator[T]:
        """Yield and count those in the range that the config asks for."""
        records = iter(records)
        self.passed_over = sum(1 for _ in islice(records, self.reading.skip_records))
        for record in islice(records, self.reading.max_records):
            self.records += 1
            yield record

    def named_splits(self) -> set[str]:
        """Return the splits that the records name. Unless an early one does, read no further."""
        probe: Any = copy.copy(self)
        probe.skips = SkipCounter(strict=False)
        probe.selection = Survey(self.reading, probe.skips)
        with suppress(Unmarked):
            next(iter(probe), None)  # the survey lets no record with fields through
        return probe.selection.found

    def opened(self, files: Iterable[File] | None = None) -> Iterator[Opened]:
        """Yield each file with its format and, unless that is binary, its text."""
        for file in self.files if files is None else files:
            self._source = Bytes(file)
            yield self._source, *self._recognise(file, self._source)
            self._finished, self._source = self._finished + file.path.stat().st_size, None

    def from_files(self, read: Callable[[File], Iterable[T]]) -> Iterator[T]:
        """Yield the records of each file. One that is not data is refused, or skipped whole."""
        for file in self.files:
            try:
                records = iter(read(file))
                first = list(islice(records, 1))
            except NotData as error:
                if len(self.files) == 1:
                    raise
                if self.skips.strict:
                    pattern = re.sub(r"[][*?!#\\]", r"\\\g<0>", os.path.basename(file.name))
                    raise UserError(
                        f"{error} If it is not part of the data, set 'data.exclude={pattern}'."
                    ) from None
                self.skips.skip("a file that is not data", str(error).partition(". ")[0])
                continue
            yield from first
            yield from records

    def _recognise(self, file: File, source: Bytes) -> tuple[Format, Text | None]:
        reading = self.reading
        kind = file.format if reading.format == "auto" else reading.format
        if kind is None and source.head(5) == b"PAR1\x15":
            kind = "parquet"
        if kind in ("parquet", "arrow"):
            return kind, None
        if kind == "xlsx":
            from pretrainer.data.io.xlsx import Sheet

            return "csv", Sheet(source, reading.sheet)
        text = Text(source, reading)
        if text.encoding != "utf-8":
            self.skips.remark(f"read as {text.encoding}; data.encoding overrides this")
        if reading.format != "auto" or (reading.version > 1 and is_markup_or_code(file.name)):
            return kind or "text", text
        start = text.start()
        if reading.version > 1 and re.match(r"(?i)<!doctype html|<html[\s>]", start):
            raise NotData(
                f"{file.name} is a web page, such as a login or a preview. Fetch the raw file, or "
                "set data.format=text to train on the page's source."
            )
        if kind in (None, "text") and (found := _kind_of_json(start)):
            if kind == "text":
                raise UserError(
                    f"{file.name}, line 1: this looks like JSON under a plain-text name. "
                    f"Set data.format={found}, or data.format=text to train on it as it stands."
                )
            kind = found
        return kind or "text", text


class DocumentReader(FileReader):
    """Yields every document once, in file order. What it leaves out is in `tally`."""

    _unit, _number = "", 0

    def __iter__(self) -> Iterator[str]:
        return self.wanted(self.from_files(self._read))

    @property
    def place(self) -> str:
        return f"{self._unit} {self._number}"

    def _read(self, file: File) -> Iterator[str]:
        for source, kind, decoded in self.opened([file]):
            self._unit = f"{source.file.name}, {'line' if decoded else 'row'}"
            for number, text in self._texts(source, kind, decoded):
                self._number = number
                if not text or text.isspace():
                    self.skips.skip("empty", self.place)
                elif len(text) > limits.MAX_CHARS:
                    raise limits.too_long(self.place, "document")
                elif damage := find_damage(text):
                    problem = f"the text holds {damage[0]!a}, which is not a character. Remove it"
                    self.skips.reject("undecodable", self.place, problem)
                else:
                    yield text

    def _texts(self, source: Bytes, kind: Format, text: Text | None) -> Iterator[tuple[int, str]]:
        reading, tally, selection = self.reading, self.skips, self.selection
        if text is None:
            from pretrainer.data.io.parquet import read_columnar

            return read_columnar(source, reading, tally, selection, kind)
        if kind in ("csv", "tsv"):
            return read_delimited(text, reading, tally, selection, "," if kind == "csv" else "\t")
        if kind in ("json", "jsonl"):
            return read_json(text, reading, tally, selection, kind)
        return read_plain(text, reading, tally)


def every_line(path: str, key: str) -> list[str]:
    """Return the lines of text files, blank ones too, so that results line up with them."""
    lines: list[str] = []
    for source, kind, text in FileReader(locate(Corpus(path=path), key)).opened():
        if text is None or kind != "text":
            raise UserError(f"{key}: {source.file.name} is {kind}. Save one text on each line.")
        lines += text.lines()
    return lines
