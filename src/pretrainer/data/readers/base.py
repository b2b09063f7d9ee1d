"""The base class of all readers. It opens a corpus's files and detects their formats."""

import copy
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from xxhash import xxh3_64_intdigest

from pretrainer.core.errors import NotData, UserError
from pretrainer.data.config import Format, Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.decompress import ByteSource
from pretrainer.data.io.formats import FORMATS, File, is_markup_or_code
from pretrainer.data.io.record_filter import NoSplitField, RecordFilter, SplitSurvey
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.io.text_stream import TextSource

SURVEYED_FILES = 64
T = TypeVar("T")
OpenFile = tuple[ByteSource, Format, TextSource | None]


def content_digest(*texts: str) -> int:
    """Return a 64-bit hash of some texts that ignores the whitespace around each one."""
    content = texts[0].strip() if len(texts) == 1 else "\0".join(text.strip() for text in texts)
    return xxh3_64_intdigest(content.encode(errors="surrogatepass"))


class Candidate(NamedTuple, Generic[T]):
    """A record, with what is needed to assign it to training or validation."""

    record: T
    digest: int  # equal for duplicates
    size: int  # in characters
    label: str | None = None


def _detect_json(start: str) -> Format | None:
    """Return the JSON format that a file's first characters suggest, or None."""
    if re.match(r'\{[ \t]*"[^"\n]*"[ \t]*:', start):
        return "jsonl"
    return "json" if re.match(r'(\[\s*)?\{\s*"[^"\n]*"\s*:', start) else None


class FileReader:
    """Opens a corpus file by file, and counts the records that are read and skipped.

    A subclass yields its kind of record from `__iter__`, and implements `candidates` and
    `tokenizer_texts` for it.
    """

    yields_documents = False  # whether a record is a plain string, which may be cut into parts

    def __init__(self, corpus_files: CorpusFiles, layout: Layout = "documents") -> None:
        self.files = corpus_files.files
        self.has_several_files = len(self.files) > 1  # then one of them may be a stray file
        self.reading = corpus_files.corpus
        self.layout = layout
        self.skips = SkipCounter(strict=self.reading.on_error == "stop")
        self.record_filter = RecordFilter(self.reading, self.skips, self.find_splits)
        self.num_records = 0  # the number of records yielded
        self.num_passed_over = 0  # the number dropped by `data.skip_records`
        self._finished_bytes = 0
        self._source: ByteSource | None = None

    def candidates(self) -> Iterator[Candidate[Any]]:
        """Yield each record with the digest that identifies it and its duplicates."""
        raise NotImplementedError

    def tokenizer_texts(self, records: Iterable[Any], columns: Sequence[int]) -> Iterable[str]:
        """Return the texts in `records` that a tokenizer is trained on.

        `columns` selects the source (0), the target (1) or both, if the records have two parts.
        By default, the records are the texts.
        """
        return records

    @property
    def place(self) -> str:
        """The location of the latest record, for messages about records that do not carry one."""
        return self._source.file.name if self._source else self.reading.path

    @property
    def position(self) -> int:
        """The number of bytes on disk that have been read so far."""
        return self._finished_bytes + (self._source.position if self._source else 0)

    def take_range(self, records: Iterable[T]) -> Iterator[T]:
        """Apply `data.skip_records` and `data.max_records`, and count the records that remain."""
        records = iter(records)
        self.num_passed_over = sum(1 for _ in islice(records, self.reading.skip_records))
        for record in islice(records, self.reading.max_records):
            self.num_records += 1
            yield record

    def find_splits(self) -> set[str]:
        """Return the splits that the records' fields name.

        Training data may be huge, so it is searched only if a sample of its files names a split.
        """
        files = self._files_with_records()
        if self.reading.split == "train" and len(files) > SURVEYED_FILES:
            sample = files[:: math.ceil(len(files) / SURVEYED_FILES)]
            if not any(self._splits_in(file, reads_all=False) for file in sample):
                return set()
        splits: set[str] = set()
        for file in files:
            # The records of a JSON file need not have the same fields.
            may_vary = self.reading.split != "train" and file.format in ("json", "jsonl")
            splits |= self._splits_in(file, reads_all=may_vary or bool(splits))
        return splits

    def _files_with_records(self) -> Sequence[File]:
        """Return the files that may have a split field."""
        return self.files

    def _splits_in(self, file: File, reads_all: bool) -> set[str]:
        probe: Any = copy.copy(self)
        probe.files = [file]
        probe.skips = SkipCounter(strict=False)
        probe.record_filter = SplitSurvey(self.reading, probe.skips, reads_all)
        # A test file often has no labels, and is still read as far as possible to find duplicates.
        ignored = (NoSplitField, UserError) if self.reading.split == "test" else (NoSplitField,)
        with suppress(*ignored):
            next(iter(probe), None)  # the survey drops every record with fields, so this reads on
        return probe.record_filter.splits

    def open_files(self, files: Iterable[File] | None = None) -> Iterator[OpenFile]:
        """Yield (bytes, format, text) for each file. The text is None for a binary format."""
        for file in self.files if files is None else files:
            self._source = ByteSource(file)
            yield self._source, *self.detect_format(file, self._source)
            self._finished_bytes += file.size
            self._source = None

    def read_files(self, read: Callable[[File], Iterable[T]]) -> Iterator[T]:
        """Chain `read(file)` over all files, refusing or skipping any file that is not data."""
        self.record_filter.settle_split()
        for file in self.files:
            try:
                records = iter(read(file))
                first = list(islice(records, 1))
            except NotData as error:
                if not self.has_several_files:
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

    def detect_format(self, file: File, source: ByteSource) -> tuple[Format, TextSource | None]:
        """Return a file's format and text, going by `data.format`, its name and its content."""
        reading = self.reading
        file_format = file.format if reading.format == "auto" else reading.format
        if file_format is None and source.head(5) == b"PAR1\x15":
            file_format = "parquet"
        if file_format is not None and FORMATS[file_format].is_binary:
            return file_format, None
        if file_format == "xlsx":
            from pretrainer.data.io.xlsx import Sheet

            return "csv", Sheet(source, reading.sheet)
        text = TextSource(source, reading)
        if text.encoding != "utf-8":
            self.skips.remark(f"read as {text.encoding}; data.encoding overrides this")
        if reading.format != "auto" or (reading.version > 1 and is_markup_or_code(file.name)):
            return file_format or "text", text
        start = text.start()
        if reading.version > 1 and re.match(r"(?i)<!doctype html|<html[\s>]", start):
            raise NotData(
                f"{file.name} is a web page, such as a login or a preview. Fetch the raw file, or "
                "set data.format=text to train on the page's source."
            )
        if file_format in (None, "text") and (json_format := _detect_json(start)):
            if file_format == "text":
                raise UserError(
                    f"{file.name}, line 1: this looks like JSON under a plain-text name. "
                    f"Set data.format={json_format}, or data.format=text to train on it as it "
                    "stands."
                )
            file_format = json_format
        return file_format or "text", text
