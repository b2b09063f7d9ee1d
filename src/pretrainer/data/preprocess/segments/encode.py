"""The task that tokenizes some files or parts, and stores their segments."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, count, groupby

import numpy as np

from pretrainer.data.io.limits import batched
from pretrainer.data.parts.split import FilePart
from pretrainer.data.preprocess.assign_splits import AssignedRecord, long_line_digests
from pretrainer.data.preprocess.entries import Entry
from pretrainer.data.preprocess.segments.recipe import MASKED_LAYOUTS, Recipe
from pretrainer.data.preprocess.segments.store import (
    STORES,
    Records,
    Segment,
    SegmentStore,
    Span,
    pack_name,
)
from pretrainer.data.preprocess.tokenize import write_texts
from pretrainer.data.preprocess.tokenize_chat import BATCH_RECORDS, encode_chats, store_chats
from pretrainer.data.readers.base import Candidate, FileReader
from pretrainer.tokenization.word_boundaries import CHINESE

BLOCK_CHARS, BLOCK_RECORDS = 2**23, 2**17


@dataclass(eq=False)
class _OpenPart:
    """A part that is being tokenized."""

    reader: FileReader
    segment: Segment = field(default_factory=Segment)
    labels: dict[str, str] = field(default_factory=dict)


_Row = tuple[_OpenPart, Candidate]


class _TokenBuffer:
    """Collects in memory what a `TokenWriter` would store."""

    def __init__(self, dtype: str) -> None:
        self._ids = [np.empty(0, dtype)]
        self._sizes = [np.empty((0, 2), np.int64)]
        self._ends = [np.empty(0, bool)]

    def append(self, ids: np.ndarray, sizes: np.ndarray, ends_document: np.ndarray) -> None:
        self._ids.append(ids.astype(self._ids[0].dtype))
        self._sizes.append(sizes)
        self._ends.append(ends_document)

    def ids(self) -> np.ndarray:
        return np.concatenate(self._ids)

    def sizes(self) -> np.ndarray:
        """Return the (tokens, bytes) of each text."""
        ends = np.cumsum(np.concatenate(self._sizes), axis=0)[np.concatenate(self._ends)]
        return np.diff(ends, axis=0, prepend=0).astype(np.uint32)


class _BlockWriter:
    """Tokenizes the records of one block. Many small files are tokenized in one batch."""

    def __init__(self, recipe: Recipe, name: str) -> None:
        self._recipe, self._name = recipe, name
        self.texts, self.pairs = (_TokenBuffer(recipe.dtypes[name]) for name in STORES)
        self._digests: list[int] = []
        self._marks: list[int] = []
        self._labels: dict[str, str] = {}
        self._parts: list[_OpenPart] = []
        self._sizes: list[int] = []
        self._characters: list[int] = []
        self._unknown: list[int] = []
        self._chinese: list[bool] = []
        self._line_counts: list[int] = []
        self._line_digests: list[int] = []

    def add_digest(self, digest: int) -> None:
        self._digests.append(digest)

    def add_mark(self, value: int) -> None:
        self._marks.append(value)

    def add_texts(self, rows: Iterable[_Row]) -> None:
        """Tokenize documents or the rows of tables."""
        entries: list[Entry] = []

        def assigned() -> Iterator[AssignedRecord]:
            for part, (record, digest, size, label) in rows:
                lines = long_line_digests(record) if part.reader.yields_documents else []
                self._line_counts.append(len(lines))
                self._line_digests += lines
                self._parts.append(part)
                self._sizes.append(size)
                if label is not None:
                    part.labels.setdefault(label, record.place)
                yield False, digest, record

        def remembered() -> Iterator[Entry]:
            for entry in self._recipe.entries(assigned(), self._labels):
                entries.append(entry)
                yield entry

        totals = write_texts(remembered(), self._recipe.text_processor, [self], lambda: None)
        self._characters = [sum(map(len, x.texts)) + len(x.pair or "") for x in entries]
        self._chinese = [
            bool(totals["chinese"]) and any(map(CHINESE.search, [*x.texts, x.pair or ""]))
            for x in entries
        ]

    def add_chats(self, rows: Iterable[_Row]) -> None:
        """Tokenize records that have a loss mask. The template may refuse some of them."""
        encoder, tokenizer = self._recipe.chat_encoder, self._recipe.processor.input_tokenizer
        for part, own_rows in groupby(rows, lambda row: row[0]):
            assigned = ((False, candidate.digest, candidate.record) for _, candidate in own_rows)
            dropped_before = encoder.finder.greetings_dropped if encoder else 0
            for batch in batched(assigned, BATCH_RECORDS, lambda row: row[2].size):
                if encoded := encode_chats(batch, encoder, tokenizer, part.reader):
                    characters, unknown = store_chats(encoded, self, tokenizer)
                    self._characters += characters
                    self._unknown += unknown
                    self._sizes += [record.size for (_, _, record), _ in encoded]
                    self._parts += [part] * len(encoded)
            if encoder:
                part.segment.greetings_dropped += encoder.finder.greetings_dropped - dropped_before
        self._line_counts = [0] * len(self._parts)
        self._chinese = [False] * len(self._parts)

    def _count_unknown(self, records: Records, tokens: Mapping[str, np.ndarray]) -> np.ndarray:
        processor = self._recipe.processor
        counts = np.zeros(len(records.digests), np.int64)
        tokenizers = processor.input_tokenizer, processor.output_tokenizer
        for name, tokenizer in zip(STORES, tokenizers, strict=True):
            if tokenizer.unknown_id is not None:
                positions = np.flatnonzero(tokens[name] == tokenizer.unknown_id)
                counts += np.diff(np.searchsorted(positions, records.first_tokens[name]))
        return counts.astype(np.uint32)

    def save(self, store: SegmentStore) -> None:
        """Store the block, and add its records to the segments of their parts."""
        if not self._parts:
            return
        tokens = {"texts": self.texts.ids(), "pairs": self.pairs.ids()}
        records = Records(
            digests=np.array(self._digests, np.uint64),
            sizes=np.array(self._sizes, np.uint32),
            characters=np.array(self._characters, np.uint32),
            unknown=np.array(self._unknown, np.uint32),
            chinese=np.array(self._chinese, bool),
            line_counts=np.array(self._line_counts, np.uint32),
            line_digests=np.array(self._line_digests, np.uint64),
            marks=np.array(self._marks, np.uint32),
            texts=self.texts.sizes(),
            pairs=self.pairs.sizes(),
            labels=list(self._labels),
        )
        if not self._unknown:
            records.unknown = self._count_unknown(records, tokens)
        store.write_block(self._name, records, tokens)
        start = 0
        for part, same in groupby(self._parts):
            stop = start + len(list(same))
            part.segment.spans.append(Span(self._name, start, stop, sum(self._sizes[start:stop])))
            start = stop


def _until_block_is_full(rows: Iterator[_Row]) -> Iterator[_Row]:
    characters = 0
    for number, row in enumerate(rows, 1):
        yield row
        characters += row[1].size
        if characters >= BLOCK_CHARS or number >= BLOCK_RECORDS:
            return


def encode_parts(
    recipe: Recipe,
    store: SegmentStore,
    parts: Mapping[str, FilePart],
    report_progress: Callable[[float], None] | None = None,
) -> dict[str, Segment]:
    """Tokenize `parts`, and store and return their segments under the same keys.

    `report_progress` is called with the fraction of the parts that has been read.
    """
    opened: list[_OpenPart] = []

    def read() -> Iterator[_Row]:
        for part in parts.values():
            opened.append(open_part := _OpenPart(recipe.open(part)))
            for candidate in open_part.reader.candidates():
                yield open_part, candidate

    rows, pack, numbers = read(), pack_name(parts), count()
    for first in rows:
        writer = _BlockWriter(recipe, f"{pack}-{next(numbers)}")
        add = writer.add_chats if recipe.layout in MASKED_LAYOUTS else writer.add_texts
        add(_until_block_is_full(chain([first], rows)))
        writer.save(store)
        if report_progress:
            total = sum(part.size for part in parts.values())
            report_progress(sum(x.reader.position for x in opened) / max(1, total))
    for part, done in zip(parts.values(), opened, strict=True):
        part.file.require_unchanged()  # the keys were computed before the files were read
        done.segment.set_messages(done.reader.skips, done.labels, part.file.name)
    segments = {key: done.segment for key, done in zip(parts, opened, strict=True)}
    store.write_pack(segments)
    return segments
