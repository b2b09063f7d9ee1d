"""Reads the documents of one part of a file."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pretrainer.data.config import Corpus
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.parts.split import FilePart
from pretrainer.data.readers.documents import DocumentReader


class Record(NamedTuple):
    """A document with the other fields of its record."""

    number: int  # its line or row in the whole file; several records may share a line
    text: str
    fields: dict[str, Any]


class SkippedRecord(NamedTuple):
    """A record that `train` would skip, or refuse under `data.on_error=stop`."""

    number: int
    text: str  # its text, or the raw line if that cannot be parsed; always valid Unicode
    fields: dict[str, Any]
    reason: str  # as `SkipCounter` counts it
    problem: str | None  # the cause, if the record is broken


def document_reader(part: FilePart, corpus: Corpus) -> DocumentReader:
    """Return a reader of a part's texts, which skips, counts and raises as it does for a file.

    The caller applies `data.skip_records` and `data.max_records`, so they must be unset here.
    """
    return DocumentReader(CorpusFiles(corpus, [part.file]))


def read_records(part: FilePart, corpus: Corpus) -> Iterator[Record | SkippedRecord]:
    """Yield every record of a part with its fields, whatever `data.on_error` says.

    A file that cannot be read any further raises a `UserError` after its last good record.
    """
    reader = document_reader(part, corpus)
    for text in reader:
        yield Record(reader._number, text, {})
