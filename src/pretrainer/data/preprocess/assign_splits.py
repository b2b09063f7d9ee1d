"""Assigns each record of a corpus to training or validation.

Tokenizing the data and training a tokenizer both read through `assign_splits`, so a tokenizer never
sees validation data.
"""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.files import value_digest
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.skip_counter import VALIDATION_COPY
from pretrainer.data.preprocess import validation_split_v1
from pretrainer.data.preprocess.validation_split import hold_out, split_tail
from pretrainer.data.readers.base import Candidate, FileReader, content_digest
from pretrainer.data.readers.pretokenized import PretokenizedReader
from pretrainer.data.schemas import schema_of
from pretrainer.data.store.cache import cached

MIN_LINE_CHARS = 20  # a shorter line in a document is too common to count as a duplicate
AssignedRecord = tuple[bool, int, Any]  # (whether it is held out, its digest, the record)


def open_reader(corpus_files: CorpusFiles, layout: Layout) -> FileReader:
    """Create the reader that the layout's schema names."""
    return schema_of(layout).load("reader")(corpus_files, layout)


def _long_lines(text: str) -> list[str]:
    if "\n" not in text:
        return []
    return [line for line in text.split("\n") if len(line) >= MIN_LINE_CHARS]


def _corpus_digests(corpus_files: CorpusFiles, layout: Layout) -> tuple[set[int], set[int]]:
    """Return the digests of a corpus's records, and of the long lines within its documents."""
    if layout not in corpus_files.digest_cache:
        reader: FileReader
        if corpus_files.corpus.format == "examples":
            reader = PretokenizedReader(corpus_files)
        else:
            reader = open_reader(corpus_files, layout)
        records, lines = set[int](), set[int]()
        # A test file often has no labels. It is only read to find duplicates, so ignore errors.
        with suppress(UserError) if corpus_files.corpus.split == "test" else nullcontext():
            for candidate in reader.candidates():
                records.add(candidate.digest)
                if reader.yields_documents:
                    lines.update(map(content_digest, _long_lines(candidate.record)))
        corpus_files.digest_cache[layout] = records, lines
    return corpus_files.digest_cache[layout]


def _drop_validation_lines(
    document: Candidate[str], validation_digests: set[int], reader: FileReader
) -> Candidate[str]:
    """Remove the lines of a document that are whole validation records.

    One file may have a document per line, while a copy has the same lines as a single document.
    """
    text = document.record
    copies = {line for line in _long_lines(text) if content_digest(line) in validation_digests}
    if not copies:
        return document
    kept = [line for line in text.split("\n") if line not in copies]
    for _ in range(text.count("\n") + 1 - len(kept)):
        reader.skips.skip(VALIDATION_COPY, reader.place)
    text = "\n".join(kept)
    return Candidate(text, content_digest(text), len(text))


def drop_validation_copies(
    reader: FileReader, corpus_files: CorpusFiles, layout: Layout
) -> Iterator[Candidate[Any]]:
    """Yield the records that do not also occur in `corpus_files.validation`."""
    if not corpus_files.validation or corpus_files.corpus.version == 1:
        yield from reader.candidates()
        return
    digests = [_corpus_digests(other, layout) for other in corpus_files.validation]
    record_digests, line_digests = digests[0]
    for other_records, other_lines in digests[1:]:
        record_digests, line_digests = record_digests | other_records, line_digests | other_lines
    for candidate in reader.candidates():
        if candidate.digest in record_digests or candidate.digest in line_digests:
            reader.skips.skip(VALIDATION_COPY, getattr(candidate.record, "place", reader.place))
            reader.num_records -= 1
        elif not reader.yields_documents or "\n" not in candidate.record:
            yield candidate
        elif (rest := _drop_validation_lines(candidate, record_digests, reader)).record.strip():
            yield rest
        else:
            reader.num_records -= 1


def find_marked_validation(corpus_files: CorpusFiles, layout: Layout) -> CorpusFiles | None:
    """Return the corpus as validation data, if a split field marks some of its records as such."""
    corpus = corpus_files.corpus
    if (
        corpus.version == 1
        or corpus.split != "train"
        or corpus.folds
        or corpus.format == "examples"
    ):
        return None
    if schema_of(layout).is_media or all(file.format == "text" for file in corpus_files.files):
        return None

    def build(folder: Path) -> None:
        (folder / "splits.txt").write_text(
            " ".join(open_reader(corpus_files, layout).find_splits())
        )

    def read(folder: Path) -> list[str]:
        return (folder / "splits.txt").read_text().split()

    key = value_digest(corpus_files.digest, layout)
    if "validation" not in cached("splits", key, f"reading {corpus.path}", build, read):
        return None
    validation = corpus.replace(split="validation", skip_records=0, max_records=None)
    return CorpusFiles(validation, corpus_files.files)


def assign_splits(
    reader: FileReader, corpus_files: CorpusFiles, layout: Layout
) -> Iterator[AssignedRecord]:
    """Yield (held out, digest, record). A long document may be cut, with its end held out."""
    candidates = drop_validation_copies(reader, corpus_files, layout)
    divisible = reader.yields_documents
    if not corpus_files.holds_out:
        yield from ((False, candidate.digest, candidate.record) for candidate in candidates)
        return
    if corpus_files.corpus.version == 1:
        yield from validation_split_v1.assign_splits(candidates, divisible)
        return
    total = max(1, corpus_files.size)
    decisions = hold_out(candidates, lambda: reader.position / total, divisible)
    for (record, digest, size, _), held_chars in decisions:
        if not held_chars or digest in corpus_files.trained_elsewhere:
            yield False, digest, record
        elif held_chars >= size:
            yield True, digest, record
        else:
            start, end = split_tail(record, held_chars)
            # The start gets another digest, so only a whole duplicate counts as trained on.
            yield False, digest ^ 1, start
            yield True, digest, end


def training_records(
    reader: FileReader, corpus_files: CorpusFiles, layout: Layout
) -> Iterator[Any]:
    """Yield the records that are not held out."""
    assigned = assign_splits(reader, corpus_files, layout)
    return (record for held_out, _, record in assigned if not held_out)
