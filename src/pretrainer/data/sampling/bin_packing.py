"""Packs whole records into rows of a fixed length."""

from bisect import bisect_left, insort
from collections import defaultdict

import numpy as np


class Packs:
    """Best-fit-decreasing bin packing. `packs[row]` holds the indices of the records in a row.

    Starting with the longest, each record goes into the fullest row that has room for it.
    """

    def __init__(self, lengths: np.ndarray, capacity: int) -> None:
        row_of = np.empty(len(lengths), np.int64)
        num_rows = 0
        free_sizes: list[int] = []  # the distinct amounts of free space in rows, sorted
        rows_by_free: dict[int, list[int]] = defaultdict(list)
        order = np.argsort(-lengths, kind="stable")
        for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
            position = bisect_left(free_sizes, length)
            if position == len(free_sizes):
                row = num_rows
                free = capacity
                num_rows += 1
            else:
                free = free_sizes[position]
                row = rows_by_free[free].pop()
                if not rows_by_free[free]:
                    del free_sizes[position]
            row_of[index] = row
            free -= length
            if not rows_by_free[free]:
                insort(free_sizes, free)
            rows_by_free[free].append(row)
        self._members = np.argsort(row_of, kind="stable")
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(row_of))])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self._members[self._starts[row] : self._starts[row + 1]]
