"""The task that assigns tokenized records to training or validation, as `assign_splits` would.

Most records are assigned by their stored digests. Only a document whose text changes is read again.
The result is a *selection*: the index of some records, and where in the blocks their tokens are.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pretrainer.core.files import value_digest
from pretrainer.data.io.limits import batched
from pretrainer.data.parts.split import FilePart
from pretrainer.data.preprocess.assign_splits import divide_record, without_lines
from pretrainer.data.preprocess.segments.arrays import offsets_of, write_arrays
from pretrainer.data.preprocess.segments.recipe import DOCUMENT_LAYOUTS, Recipe
from pretrainer.data.preprocess.segments.rewrite import DocumentCursor, retokenize
from pretrainer.data.preprocess.segments.store import STORES, SegmentStore, Span
from pretrainer.data.preprocess.tokenize import has_chinese
from pretrainer.data.preprocess.validation_split import HoldOutRule
from pretrainer.data.store.dataset import PARTS

SELECTION_CHARS = 2**26
# A selection addresses token i of its n-th block as n * BLOCK_STRIDE + i.
BLOCK_STRIDE = 2**40
MAIN, HELD_OUT, DROPPED, REWRITTEN = range(4)
PartSpans = tuple[FilePart, Sequence[Span]]


def is_among(digests: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Do what `np.isin` does, without sorting `others` again."""
    if not len(others):
        return np.zeros(len(digests), bool)
    return others[np.searchsorted(others, digests).clip(max=len(others) - 1)] == digests


@dataclass(frozen=True)
class SplitRules:
    """All that decides a record's split. The arrays hold sorted digests."""

    hold_out: HoldOutRule | None
    trained_elsewhere: frozenset[int]
    validation_records: np.ndarray
    validation_copies: np.ndarray  # those records, and the long lines within them
    label_ids: dict[str, int] = field(default_factory=dict)

    def held_chars(self, digest: int, size: int) -> int:
        if self.hold_out is None or digest in self.trained_elsewhere:
            return 0
        return self.hold_out.held_chars(digest, size)


@dataclass
class Selection:
    """What the driver needs to know of a stored selection."""

    path: Path
    blocks: dict[str, int]  # the characters that it takes from each block
    tokens: dict[str, int] = field(default_factory=dict)  # by store, as in "main/texts"
    counts: Counter[str] = field(default_factory=Counter)
    first_copy: FilePart | None = None  # the first part with a copy of validation data


@dataclass
class Stretch:
    """Consecutive records of a block, which may come from many small files."""

    block: str
    stop: int
    size: int = 0
    starts: list[int] = field(default_factory=list)  # the first row of each part
    parts: list[tuple[FilePart, int]] = field(default_factory=list)  # and its position in the part

    @property
    def rows(self) -> slice:
        return slice(self.starts[0], self.stop)

    def origin(self, row: int) -> tuple[FilePart, int]:
        """Return the part that a row of the block came from, and the record's position in it."""
        index = bisect_right(self.starts, row) - 1
        part, first = self.parts[index]
        return part, first + row - self.starts[index]


def join_spans(parts: Iterable[PartSpans]) -> list[Stretch]:
    stretches: list[Stretch] = []
    for part, spans in parts:
        position = 0
        for block, start, stop, size in spans:
            if not stretches or (stretches[-1].block, stretches[-1].stop) != (block, start):
                stretches.append(Stretch(block, stop))
            stretch = stretches[-1]
            stretch.stop, stretch.size = stop, stretch.size + size
            stretch.starts.append(start)
            stretch.parts.append((part, position))
            position += stop - start
    return stretches


class _Tokens(NamedTuple):
    """A range of a block's tokens, and then further ids."""

    sizes: np.ndarray  # the (tokens, bytes) of each text
    address: int
    length: int
    more: np.ndarray


class _Piece(NamedTuple):
    """Consecutive records that all go to one dataset."""

    held_out: bool
    digests: np.ndarray
    marks: np.ndarray
    stores: dict[str, _Tokens]


class _BlockSelector:
    """Divides stretches of one block into pieces, and adds to the `counts` of a selection."""

    def __init__(
        self,
        task: "SelectTask",
        block: str,
        address: int,
        cursor: DocumentCursor,
        counts: Counter[str],
    ) -> None:
        self._recipe, self._rules = task.recipe, task.rules
        self._address, self._cursor, self._counts = address, cursor, counts
        self._records = records = task.store.read_records(block)
        self._tokens = task.store.read_tokens(block)
        self._marks = records.marks
        if records.labels:  # a label without an id occurs only in records that are dropped
            ids = [task.rules.label_ids.get(label, -1) for label in records.labels]
            self._marks = np.array(ids)[records.marks]
        self.is_copy = is_among(records.digests, task.rules.validation_copies)
        lines = np.flatnonzero(is_among(records.line_digests, task.rules.validation_records))
        self._copied_lines = set(records.line_digests[lines].tolist())
        self.has_copied_line = np.diff(np.searchsorted(lines, offsets_of(records.line_counts))) > 0

    def _fates(self, rows: slice) -> np.ndarray:
        digests, sizes = self._records.digests[rows], self._records.sizes[rows]
        fates = np.full(len(digests), MAIN)
        if rule := self._rules.hold_out:
            for row in np.flatnonzero(rule.may_hold_out(digests, sizes)):
                if held_chars := self._rules.held_chars(int(digests[row]), int(sizes[row])):
                    fates[row] = HELD_OUT if held_chars >= sizes[row] else REWRITTEN
        fates[self.has_copied_line[rows]] = REWRITTEN
        fates[self.is_copy[rows]] = DROPPED
        return fates

    def pieces(self, stretch: Stretch) -> Iterator[_Piece]:
        fates, first = self._fates(stretch.rows), stretch.starts[0]
        self._counts["records"] += len(fates)
        borders = [0, *(np.flatnonzero(np.diff(fates)) + 1).tolist(), len(fates)]
        for start, stop in pairwise(borders):
            if fates[start] == DROPPED:
                self._counts.update(copies=stop - start, records=start - stop)
            elif fates[start] == REWRITTEN:
                for row in range(first + start, first + stop):
                    yield from self._rewritten(row, *stretch.origin(row))
            else:
                yield self._unchanged(first + start, first + stop, bool(fates[start] == HELD_OUT))

    def _take(self, name: str, sizes: np.ndarray, row: int, length: int, copy: bool) -> _Tokens:
        """Take `length` tokens from the start of a record, by reference or as a copy."""
        first = int(self._records.first_tokens[name][row])
        if copy:
            return _Tokens(sizes, 0, 0, self._tokens[name][first : first + length].copy())
        return _Tokens(sizes, self._address + first, length, np.empty(0, self._tokens[name].dtype))

    def _unchanged(self, start: int, stop: int, held_out: bool) -> _Piece:
        records, stores = self._records, {}
        for name in ("characters", "unknown", "chinese"):
            self._counts[name] += int(getattr(records, name)[start:stop].sum())
        for name in STORES:
            sizes = getattr(records, name)[records.first_texts[start] : records.first_texts[stop]]
            # Held-out tokens are copied, so that writing them does not read every block.
            stores[name] = self._take(name, sizes, start, int(sizes[:, 0].sum()), copy=held_out)
        return _Piece(held_out, records.digests[start:stop], self._marks[start:stop], stores)

    def _rewritten(self, row: int, part: FilePart, position: int) -> Iterator[_Piece]:
        """Yield a document without its copied lines, and then any held-out end of it."""
        assert self._recipe.layout in DOCUMENT_LAYOUTS
        records, tokenizer = self._records, self._recipe.text_processor.input_tokenizer
        original = self._cursor.read(part, position, int(records.digests[row]))
        document, num_lines = without_lines(original, self._copied_lines)
        self._counts["copies"] += num_lines
        if not document.record.strip():
            self._counts["records"] -= 1
            return
        divided = divide_record(document, self._rules.held_chars(document.digest, document.size))
        old, *entries = self._recipe.entries([(False, 0, original.record), *divided], {})
        old_counts = records.texts[records.first_texts[row] : records.first_texts[row + 1], 0]
        first = records.first_tokens["texts"][row]
        for held_out, digest, texts, _, mark in entries:
            kept, more, counts = retokenize(old.texts, old_counts, texts, tokenizer)
            ids = np.concatenate([self._tokens["texts"][first : first + kept], more])
            self._counts.update(
                characters=sum(map(len, texts)),
                unknown=int((ids == tokenizer.unknown_id).sum()),
                chinese=has_chinese(texts),
            )
            sizes = np.array([counts, [len(text.encode()) for text in texts]], np.int64).T
            tokens = _Tokens(sizes, 0, 0, ids)
            if not held_out:
                tokens = _Tokens(sizes, self._address + int(first), kept, more)
            stores = {"texts": tokens, "pairs": _Tokens(sizes[:0], 0, 0, more[:0])}
            marks = np.array([] if mark is None else [mark], np.int64)
            yield _Piece(held_out, np.array([digest], np.uint64), marks, stores)


def _joined(arrays: Iterable[np.ndarray], dtype: str, *shape: int) -> np.ndarray:
    return np.concatenate([np.empty((0, *shape), dtype), *arrays], dtype=dtype, casting="unsafe")


def _to_arrays(pieces: list[_Piece], dtypes: dict[str, str]) -> dict[str, np.ndarray]:
    """Join the pieces of one dataset. `splice` makes a store's tokens from `ranges` and `rest`."""
    arrays = {
        "digests": _joined((piece.digests for piece in pieces), "<u8"),
        "marks": _joined((piece.marks for piece in pieces), "<i8"),
    }
    for name in STORES:
        ranges, position = [], 0
        stores = [piece.stores[name] for piece in pieces]
        for tokens in stores:
            if tokens.length:
                ranges.append((position, tokens.length, tokens.address))
            position += tokens.length + len(tokens.more)
        arrays[f"{name}/ranges"] = np.array(ranges, np.int64).reshape(-1, 3)
        arrays[f"{name}/rest"] = _joined((tokens.more for tokens in stores), dtypes[name])
        arrays[f"{name}/sizes"] = _joined((tokens.sizes for tokens in stores), "<u4", 2)
    return arrays


@dataclass(frozen=True)
class SelectTask:
    """Stores the selections of consecutive parts in the folder `scratch`."""

    recipe: Recipe
    store: SegmentStore
    rules: SplitRules
    scratch: Path

    def __call__(self, parts: Sequence[PartSpans]) -> list[Selection]:
        cursor, stretches = DocumentCursor(self.recipe), join_spans(parts)
        batches = batched(stretches, len(stretches), lambda x: x.size, SELECTION_CHARS)
        return [self._select(batch, cursor) for batch in batches]

    def _select(self, stretches: list[Stretch], cursor: DocumentCursor) -> Selection:
        by_block: dict[str, list[int]] = {}
        for index, stretch in enumerate(stretches):
            by_block.setdefault(stretch.block, []).append(index)
        selection = Selection(
            self.scratch / value_digest([(x.block, x.starts[0], x.stop) for x in stretches]),
            {block: sum(stretches[x].size for x in found) for block, found in by_block.items()},
        )
        pieces: list[list[_Piece]] = [[] for _ in stretches]
        first_copies = {}
        # Each block is read once, even if its files alternate with those of other blocks.
        for number, (block, indexes) in enumerate(by_block.items()):
            selector = _BlockSelector(self, block, number * BLOCK_STRIDE, cursor, selection.counts)
            has_copy = selector.is_copy | selector.has_copied_line
            for index in indexes:
                stretch = stretches[index]
                pieces[index] = list(selector.pieces(stretch))
                if len(rows := np.flatnonzero(has_copy[stretch.rows])):
                    first_copies[index], _ = stretch.origin(stretch.starts[0] + int(rows[0]))
        if first_copies:
            selection.first_copy = first_copies[min(first_copies)]
        arrays: dict[str, np.ndarray] = {}
        for held_out, dataset in enumerate(PARTS):
            own = [piece for some in pieces for piece in some if piece.held_out == held_out]
            arrays |= {f"{dataset}/{x}": y for x, y in _to_arrays(own, self.recipe.dtypes).items()}
            for name in (f"{dataset}/{store}" for store in STORES):
                selection.tokens[name] = int(arrays[f"{name}/sizes"][:, 0].sum())
        write_arrays(selection.path, arrays, list(by_block))
        return selection
