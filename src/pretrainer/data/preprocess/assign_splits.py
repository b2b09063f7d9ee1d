"""Dividing a corpus's records between training and validation.

Preparation and the training of a tokenizer both read through `divided`, so they agree on the sides.
"""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.files import value_digest
from pretrainer.data.config import MEDIA, PARTLY_SCORED, TASK_LAYOUTS, Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.skip_counter import VALIDATION_COPY
from pretrainer.data.media.reader import MediaReader
from pretrainer.data.preprocess import validation_split_v1
from pretrainer.data.preprocess.validation_split import (
    Candidate,
    content_digest,
    hold_out,
    split_tail,
)
from pretrainer.data.readers.chat import ConversationReader
from pretrainer.data.readers.documents import DocumentReader, FileReader
from pretrainer.data.readers.pretokenized import PretokenizedReader
from pretrainer.data.readers.tabular import TableReader
from pretrainer.data.store.cache import cached
from pretrainer.tasks.data.forms import task_reader
from pretrainer.tasks.data.reader import TaskReader

SHORTEST_LINE = 20  # characters; a shorter line within a document is no copy, but a commonplace
Side = tuple[bool, int, Any]  # whether a record is held out, its digest, and the record


def open_reader(located: CorpusFiles, layout: Layout) -> DocumentReader | TableReader:
    if layout in MEDIA:
        return MediaReader(located, layout)
    if layout in TASK_LAYOUTS:
        return task_reader(located, layout)
    if layout in PARTLY_SCORED:
        return ConversationReader(located, layout)
    return (
        TableReader(located, layout) if layout in ("pairs", "labelled") else DocumentReader(located)
    )


def _candidates(reader: Any) -> Iterator[Candidate[Any]]:
    """A label is no part of a digest, so that a text with two labels stays on one side."""
    if isinstance(reader, DocumentReader):
        return (Candidate(text, content_digest(text), len(text)) for text in reader)
    if isinstance(reader, PretokenizedReader):
        return (Candidate(x, content_digest(x.content), x.size, x.label) for x in reader)
    if isinstance(reader, ConversationReader):
        return (Candidate(x, content_digest(x.content), x.size) for x in reader)
    if isinstance(reader, TaskReader):
        return (Candidate(x, content_digest(*x.texts, x.target or ""), x.size) for x in reader)
    return (
        Candidate(x, content_digest(x.text, x.pair), len(x.text) + len(x.pair), x.label or None)
        for x in reader
    )


def _long_lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if len(line) >= SHORTEST_LINE] if "\n" in text else []


def _digests(located: CorpusFiles, layout: Layout) -> tuple[set[int], set[int]]:
    """Return the digests of a corpus's records, and of the lines within its documents."""
    if layout not in located.record_digests:
        ready = located.corpus.format == "examples"
        reader = PretokenizedReader(located) if ready else open_reader(located, layout)
        records, lines = set[int](), set[int]()
        # A test file often lacks its answers. That must not stop a run, which only avoids it.
        with suppress(UserError) if located.corpus.split == "test" else nullcontext():
            for candidate in _candidates(reader):
                records.add(candidate.digest)
                if isinstance(reader, DocumentReader):
                    lines.update(map(content_digest, _long_lines(candidate.record)))
        located.record_digests[layout] = records, lines
    return located.record_digests[layout]


def _without_lines(
    document: Candidate[str], scored: set[int], reader: FileReader
) -> Candidate[str]:
    """Remove the lines of a document that are whole validation records.

    One file may have a document on each line, and its copy the same lines as one document.
    """
    text = document.record
    copies = {line for line in _long_lines(text) if content_digest(line) in scored}
    if not copies:
        return document
    kept = [line for line in text.split("\n") if line not in copies]
    for _ in range(text.count("\n") + 1 - len(kept)):
        reader.skips.skip(VALIDATION_COPY, reader.place)
    text = "\n".join(kept)
    return Candidate(text, content_digest(text), len(text))


def without_validation(
    reader: FileReader, located: CorpusFiles, layout: Layout
) -> Iterator[Candidate[Any]]:
    """Yield the records that are no copies of a record of `located.validation`."""
    if not located.validation or located.corpus.version == 1:
        yield from _candidates(reader)
        return
    found = [_digests(other, layout) for other in located.validation]
    scored, lines = found[0]
    for other_records, other_lines in found[1:]:
        scored, lines = scored | other_records, lines | other_lines
    for candidate in _candidates(reader):
        if candidate.digest in scored or candidate.digest in lines:
            reader.skips.skip(VALIDATION_COPY, getattr(candidate.record, "place", reader.place))
            reader.records -= 1
        elif not isinstance(reader, DocumentReader) or "\n" not in candidate.record:
            yield candidate
        elif (rest := _without_lines(candidate, scored, reader)).record.strip():
            yield rest
        else:
            reader.records -= 1


def marked_validation(located: CorpusFiles, layout: Layout) -> CorpusFiles | None:
    """Return the records that a field of theirs marks for validation, if a corpus has any."""
    corpus = located.corpus
    if (
        corpus.version == 1
        or corpus.split != "train"
        or corpus.folds
        or corpus.format == "examples"
    ):
        return None
    if layout in MEDIA or all(file.format == "text" for file in located.files):
        return None

    def build(folder: Path) -> None:
        (folder / "splits.txt").write_text(" ".join(open_reader(located, layout).named_splits()))

    def read(folder: Path) -> list[str]:
        return (folder / "splits.txt").read_text().split()

    key = value_digest(located.digest, layout)
    if "validation" not in cached("splits", key, f"reading {corpus.path}", build, read):
        return None
    whole = corpus.replace(split="validation", skip_records=0, max_records=None)
    return CorpusFiles(whole, located.files)


def divided(reader: FileReader, located: CorpusFiles, layout: Layout) -> Iterator[Side]:
    """Yield each record with its side. A long document may come as two, one on each side."""
    candidates, divisible = (
        without_validation(reader, located, layout),
        isinstance(reader, DocumentReader),
    )
    if not located.split:
        yield from ((False, x.digest, x.record) for x in candidates)
        return
    if located.corpus.version == 1:
        yield from validation_split_v1.divided(candidates, divisible)
        return
    total = max(1, located.size)
    sides = hold_out(candidates, lambda: reader.position / total, divisible)
    for (record, digest, size, _), held in sides:
        if not held or digest in located.trained:
            yield False, digest, record
        elif held >= size:
            yield True, digest, record
        else:
            start, end = split_tail(record, held)
            # The start has another digest, so that only a whole copy counts as trained on.
            yield False, digest ^ 1, start
            yield True, digest, end
