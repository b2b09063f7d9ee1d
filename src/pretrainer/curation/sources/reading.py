"""Finds a corpus's files, divides them into parts, and reads each part's documents."""

from collections.abc import Iterator
from pathlib import Path

from pretrainer.curation.document import Document
from pretrainer.curation.sources.config import ExtractionKeys
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.discovery.locate import locate
from pretrainer.data.io.formats import File
from pretrainer.data.parts.records import Record, read_records
from pretrainer.data.parts.split import FilePart, split_file

RULES = {
    "empty": "It has no text.",
    "broken_record": "The record cannot be read.",
    "broken_file": "The file, or the rest of it, cannot be read.",
}


def find_sources(corpus: Corpus) -> CorpusFiles:
    """List the files to read, in a fixed order, without downloading those on an object store."""
    return locate(corpus, "data.train")


def split_source(file: File, corpus: Corpus, part_bytes: int, scratch: Path) -> list[FilePart]:
    """Divide a large file into parts. A file that cannot be divided, or is broken, is one part."""
    return split_file(file, corpus, part_bytes, scratch)


def may_crash(file: File) -> bool:
    """Return whether native code parses this file, so that it could kill its process."""
    return False


def read_documents(part: FilePart, corpus: Corpus, keys: ExtractionKeys) -> Iterator[Document]:
    """Yield a part's documents. A broken file or record is yielded with its rule, not raised."""
    name = part.file.name
    for record in read_records(part, corpus):
        assert isinstance(record, Record)
        yield Document(record.text, f"{name}:{record.number}", name, record.fields)
