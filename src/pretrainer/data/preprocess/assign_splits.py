"""Assigns each record of a corpus to training or validation.

Tokenizing the data and training a tokenizer both follow these rules, so a tokenizer never sees
 validation data.
"""

from collections.abc import Container, Iterable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.files import value_digest
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.skip_counter import VALIDATION_COPY
from pretrainer.data.preprocess import validation_split_v1
from pretrainer.data.preprocess.validation_split import HoldOutRule, choose_rule, split_tail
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


def long_line_digests(text: str) -> list[int]:
    return list(map(content_digest, _long_lines(text)))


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
                    lines.update(long_line_digests(candidate.record))
        corpus_files.digest_cache[layout] = records, lines
    return corpus_files.digest_cache[layout]


def validation_digests(corpus_files: CorpusFiles, layout: Layout) -> tuple[set[int], set[int]]:
    """Return the digests of the records of `corpus_files.validation`, and of their long lines."""
    digests = [_corpus_digests(other, layout) for other in corpus_files.validation]
    if len(digests) == 1:
        return digests[0]
    return set().union(*(x for x, _ in digests)), set().union(*(x for _, x in digests))


def without_lines(document: Candidate[str], digests: Container[int]) -> tuple[Candidate[str], int]:
    """Remove the lines of a document that are whole validation records, and count them.

    One file may have a document per line, while a copy has the same lines as a single document.
    """
    text = document.record
    copies = {line for line in _long_lines(text) if content_digest(line) in digests}
    if not copies:
        return document, 0
    kept = [line for line in text.split("\n") if line not in copies]
    rest = "\n".join(kept)
    return Candidate(rest, content_digest(rest), len(rest)), text.count("\n") + 1 - len(kept)


def drop_validation_copies(
    reader: FileReader, corpus_files: CorpusFiles, layout: Layout
) -> Iterator[Candidate[Any]]:
    """Yield the records that do not also occur in `corpus_files.validation`."""
    if not corpus_files.validation or corpus_files.corpus.version == 1:
        yield from reader.candidates()
    else:
        yield from drop_copies(reader, *validation_digests(corpus_files, layout))


def drop_copies(
    reader: FileReader, record_digests: set[int], line_digests: set[int]
) -> Iterator[Candidate[Any]]:
    """Yield a reader's records without those that `validation_digests` describes."""
    for candidate in reader.candidates():
        if candidate.digest in record_digests or candidate.digest in line_digests:
            reader.skips.skip(VALIDATION_COPY, getattr(candidate.record, "place", reader.place))
            reader.num_records -= 1
        elif not reader.yields_documents or "\n" not in candidate.record:
            yield candidate
        else:
            rest, num_lines = without_lines(candidate, record_digests)
            for _ in range(num_lines):
                reader.skips.skip(VALIDATION_COPY, reader.place)
            if rest.record.strip():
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


def find_hold_out_rule(
    reader: FileReader, corpus_files: CorpusFiles, layout: Layout
) -> tuple[HoldOutRule | None, Iterator[Candidate[Any]]]:
    """Return the rule for the validation slice, if there is one, and the records to apply it to."""
    candidates = drop_validation_copies(reader, corpus_files, layout)
    if not corpus_files.holds_out:
        return None, candidates
    total = max(1, corpus_files.size)
    return choose_rule(candidates, lambda: reader.position / total, reader.yields_documents)


def divide_record(candidate: Candidate[Any], held_chars: int) -> list[AssignedRecord]:
    """Hold out the last `held_chars` characters of a record, which may be none or all of them."""
    record, digest, size, _ = candidate
    if not held_chars or held_chars >= size:
        return [(bool(held_chars), digest, record)]
    start, end = split_tail(record, held_chars)
    # The start gets another digest, so only a whole duplicate counts as trained on.
    return [(False, digest ^ 1, start), (True, digest, end)]


def apply_rule(
    candidates: Iterable[Candidate[Any]],
    rule: HoldOutRule | None,
    trained_elsewhere: Container[int],
) -> Iterator[AssignedRecord]:
    for candidate in candidates:
        held_chars = rule.decide(candidate) if rule else 0
        yield from divide_record(
            candidate, 0 if candidate.digest in trained_elsewhere else held_chars
        )


def assign_splits(
    reader: FileReader, corpus_files: CorpusFiles, layout: Layout
) -> Iterator[AssignedRecord]:
    """Yield (held out, digest, record). A long document may be cut, with its end held out."""
    if corpus_files.corpus.version == 1 and corpus_files.holds_out:
        yield from validation_split_v1.assign_splits(reader.candidates(), reader.yields_documents)
    else:
        rule, candidates = find_hold_out_rule(reader, corpus_files, layout)
        yield from apply_rule(candidates, rule, corpus_files.trained_elsewhere)


def training_records(
    reader: FileReader, corpus_files: CorpusFiles, layout: Layout
) -> Iterator[Any]:
    """Yield the records that are not held out."""
    assigned = assign_splits(reader, corpus_files, layout)
    return (record for held_out, _, record in assigned if not held_out)
