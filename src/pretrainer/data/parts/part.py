"""Describes one part of a file, with everything that a task needs to read it alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from pretrainer.data.config import Format
from pretrainer.data.io.formats import File


class Refusal(NamedTuple):
    """An error that `train` raises at a point in a part, and that `curate` reads past."""

    position: int  # the number of the part's records that precede it
    message: str
    is_skippable: bool  # `data.on_error=skip` reads past it too


class Extent(BaseModel):
    """Where a part's records are, and what the survey of the whole file has settled for it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # "lines" is UTF-8 text, "rows" is Parquet or Arrow, and "records" is parsed already.
    kind: Literal["lines", "rows", "records"]
    format: Format
    numbers: tuple[int, int]  # its first line or row, and the one after its last
    length: int  # in bytes, after decompression
    checksum: str  # of its bytes, or of the whole file's
    spans: tuple[tuple[int, int], ...] = ()  # the byte ranges of the file that hold it
    is_spooled: bool = False
    documents: str = "auto"  # the value of `data.documents` for plain text
    text_field: str | None = None  # for JSON Lines, if an earlier part has decided it
    remarks: tuple[str, ...] = ()  # about the whole file, so only its first part has them
    refusals: tuple[Refusal, ...] = ()
    error: str | None = None  # raised after its last record, as the file cannot be read further


@dataclass(frozen=True)
class FilePart:
    """Consecutive records of one file. `FilePart(file, file.size)` is the whole file."""

    file: File
    size: int  # its share of the file's bytes on disk, as a measure of the work
    index: int = 0  # its position among the file's parts
    # A digest of everything that decides its records, except `Corpus.reading()`. It does not depend
    # on the path. It is None for a whole file, which has its own `content_digest`.
    digest: str | None = None
    extent: Extent | None = None  # None for a whole file
    spool: Path | None = None  # the file that holds its content, if it is not read in place
