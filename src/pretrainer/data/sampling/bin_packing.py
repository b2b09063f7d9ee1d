"""Packs whole records into rows of a fixed length."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.indexes import (
    PerRecord,
    cached_array,
    cached_file,
    record_histogram,
    row_blocks,
    write_values,
)

LEFT_OUT = -1  # the length of a record that goes into no row


class _OpenRows:
    """The rows by their free space. Rows with equal space form a stack, stored as ranges."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._count = 0
        self._free_sizes: list[int] = []  # sorted
        self._stacks: dict[int, list[range]] = {}

    def best_fit(self, length: int) -> int | None:
        """Return the least free space that holds `length`, or None if a new row is needed."""
        position = bisect_left(self._free_sizes, length)
        return self._free_sizes[position] if position < len(self._free_sizes) else None

    def new(self, count: int) -> range:
        self._count += count
        return range(self._count - count, self._count)

    def pop(self, free: int, max_rows: int) -> range:
        """Take at least one row off a stack, and return the rows in the order they came off."""
        stack = self._stacks[free]
        top = stack.pop()
        if len(top) > max_rows:
            stack.append(top[:-max_rows])
        if not stack:
            del self._stacks[free]
            del self._free_sizes[bisect_left(self._free_sizes, free)]
        return top[::-1][:max_rows]

    def push(self, free: int, rows: range) -> None:
        if free not in self._stacks:
            self._stacks[free] = []
            insort(self._free_sizes, free)
        self._stacks[free].append(rows)


def _plus_one(dataset: Any, rows: np.ndarray, lengths_of: PerRecord, *settings: Any) -> np.ndarray:
    return lengths_of(dataset, rows, *settings) + 1


def _length_counts(dataset: TokenizedDataset, lengths_of: PerRecord, *settings: Any) -> np.ndarray:
    """Return the number of records of each length, apart from those that are left out."""
    return record_histogram(dataset, _plus_one, lengths_of, *settings)[1:]


def _place(
    dataset: TokenizedDataset, capacity: int, lengths_of: PerRecord, *settings: Any
) -> Iterator[tuple[int, ...]]:
    """Yield where the records go, longest first, as (first row, step, rows, position, per row).

    Starting at `position` in the sorted records, each of those rows takes the next `per row`.
    A row that is the best fit for a length stays so until it is too full, which is why all records
    of one length can be placed at once.
    """
    counts = _length_counts(dataset, lengths_of, *settings)
    open_rows = _OpenRows(capacity)
    position = 0
    for length in np.flatnonzero(counts)[::-1].tolist():
        remaining = int(counts[length])
        while remaining:
            best = open_rows.best_fit(length)
            free = capacity if best is None else best
            per_row = min(remaining, free // length) if length else remaining
            wanted = remaining // per_row
            rows = open_rows.new(wanted) if best is None else open_rows.pop(free, wanted)
            open_rows.push(free - per_row * length, rows)
            yield rows.start, rows.step, len(rows), position, per_row
            position += per_row * len(rows)
            remaining -= per_row * len(rows)


def _write_longest_first(
    dataset: TokenizedDataset, file: BinaryIO, lengths_of: PerRecord, *settings: Any
) -> None:
    """Write the record numbers by descending length, with a stable counting sort on the disk."""
    counts = _length_counts(dataset, lengths_of, *settings)
    positions = (counts.sum() - np.cumsum(counts)).tolist()  # of each length's next record
    for rows in row_blocks(len(dataset)):
        lengths = lengths_of(dataset, rows, *settings)
        order = np.argsort(lengths, stable=True)
        distinct, starts = np.unique(lengths[order], return_index=True)
        for length, group in zip(distinct.tolist(), np.split(rows[order], starts[1:]), strict=True):
            if length != LEFT_OUT:
                file.seek(8 * positions[length])
                write_values(file, group)
                positions[length] += len(group)


class Packs:
    """Best-fit-decreasing bin packing. `packs[row]` holds the numbers of the records in a row.

    Starting with the longest, each record goes into the fullest row that has room for it, and of
    equally full rows into the one that was added to last. `lengths_of(dataset, rows, *settings)`
    returns the records' lengths, each at most `capacity`, or `LEFT_OUT`.
    """

    def __init__(
        self, dataset: TokenizedDataset, capacity: int, lengths_of: PerRecord, *settings: Any
    ) -> None:
        self._longest_first = cached_file(dataset, _write_longest_first, lengths_of, *settings)
        # The size of this table depends on the number of distinct lengths, not of records.
        self._placements = cached_array(dataset, _place, capacity, lengths_of, *settings)
        self._placements = self._placements.reshape(-1, 5)
        first, step, count = self._placements.T[:3]
        last = first + step * (count - 1)
        self._lowest, self._highest = np.minimum(first, last), np.maximum(first, last)

    def __len__(self) -> int:
        return int(self._highest.max(initial=-1)) + 1

    def __getitem__(self, row: int) -> np.ndarray:
        parts = []
        placements = self._placements[(self._lowest <= row) & (row <= self._highest)]
        for first, _, _, position, per_row in placements.tolist():
            start = position + abs(row - first) * per_row
            parts.append(self._longest_first[start : start + per_row])
        if not parts:
            raise IndexError(f"there is no row {row}")
        return np.sort(np.concatenate(parts))
