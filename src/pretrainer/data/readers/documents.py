"""Reads a corpus as a stream of documents, whatever the format of its files."""

from collections.abc import Iterator
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.objects import line_unit
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.io import limits
from pretrainer.data.io.formats import FORMATS, File
from pretrainer.data.io.record_filter import NO_SPLIT
from pretrainer.data.io.records import AnyRecord, Record, SkippedRecord
from pretrainer.data.io.text_stream import find_damage
from pretrainer.data.readers.base import Candidate, FileReader, content_digest


class DocumentReader(FileReader):
    """Yields the text of each document, in file order."""

    yields_documents = True
    with_fields = False  # whether `records` must give each record's other fields
    _unit = ""  # as in "a.txt, line"
    _number = 0
    _format = ""

    def __iter__(self) -> Iterator[str]:
        return self.take_range(self.read_files(self._read))

    def candidates(self) -> Iterator[Candidate[Any]]:
        return (Candidate(text, content_digest(text), len(text)) for text in self)

    @property
    def place(self) -> str:
        return f"{self._unit} {self._number}"

    def parse(self, file: File) -> Iterator[AnyRecord]:
        """Yield a file's records as its format's parser finds them."""
        for source, file_format, decoded in self.open_files([file]):
            self._format = file_format
            self._unit = f"{file.name}, {line_unit(file.name) if decoded else 'row'}"
            yield from (
                FORMATS[file_format]
                .parser()
                .read_texts(
                    decoded or source,
                    file_format,
                    self.reading,
                    self.skips,
                    self.record_filter,
                    self.with_fields,
                )
            )

    def records(self, file: File) -> Iterator[AnyRecord]:
        """Yield each record of a file, as a `SkippedRecord` if it is not to be trained on."""
        self.record_filter.settle_split()
        for record in self.parse(file):
            self._number, text = record.number, record.text
            if not isinstance(record, Record):
                yield record
            elif self.record_filter.drops_unmarked and self._format == "text":
                yield SkippedRecord(*record, NO_SPLIT)
            elif not text or text.isspace():
                yield SkippedRecord(*record, "empty")
            elif len(text) > limits.MAX_CHARS:
                raise limits.too_long(self.place, "document")
            elif damage := find_damage(text):
                problem = f"the text holds {damage[0]!a}, which is not a character. Remove it"
                yield SkippedRecord(*record, "undecodable", problem)
            else:
                yield record

    def _read(self, file: File) -> Iterator[str]:
        for record in self.records(file):
            if isinstance(record, Record):
                yield record.text
            elif record.problem:
                self.skips.reject(record.reason, self.place, record.problem)
            else:
                self.skips.skip(record.reason, self.place)


def read_all_lines(path: str, key: str) -> list[str]:
    """Return all lines of text files, including blank ones, so that outputs line up with inputs."""
    lines: list[str] = []
    for source, file_format, text in FileReader(locate(Corpus(path=path), key)).open_files():
        if text is None or file_format != "text":
            raise UserError(
                f"{key}: {source.file.name} is {file_format}. Save one text on each line."
            )
        lines += text.lines()
    return lines
