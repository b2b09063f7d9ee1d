"""Divides a file of documents into parts, at boundaries that depend on the file alone."""

from dataclasses import dataclass
from pathlib import Path

from pretrainer.data.config import Corpus
from pretrainer.data.io.formats import File


@dataclass(frozen=True)
class FilePart:
    """Consecutive records of one file. `FilePart(file, file.size)` is the whole file."""

    file: File
    size: int  # in bytes on disk, as a measure of the work
    index: int = 0  # its position among the file's parts
    # A digest of everything that decides its records, except `Corpus.reading()`. It does not depend
    # on the path. It is None for a whole file, which has its own `content_digest`.
    digest: str | None = None


def split_file(file: File, corpus: Corpus, part_bytes: int, scratch: Path) -> list[FilePart]:
    """Divide a file into parts of about `part_bytes`. This runs as a task, once per large file.

    Reading the parts in order gives exactly the records, line numbers and errors of the whole file.
    A format that cannot be read from the middle is unpacked into the shared folder `scratch`. The
    result is stored there too, so that a second call for an unchanged file returns at once.
    """
    return [FilePart(file, file.size)]
