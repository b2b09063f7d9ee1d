"""Filling rows with whole records."""

from bisect import bisect_left, insort
from collections import defaultdict

import numpy as np


class Packs:
    """Longest first, each record goes into the fullest row that has room for it."""

    def __init__(self, lengths: np.ndarray, room: int) -> None:
        homes, count = np.empty(len(lengths), np.int64), 0
        rooms: list[int] = []  # the distinct rooms that rows have left, in order
        rows: dict[int, list[int]] = defaultdict(list)
        order = np.argsort(-lengths, kind="stable")
        for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
            if (at := bisect_left(rooms, length)) == len(rooms):
                row, left, count = count, room, count + 1
            else:
                row, left = rows[rooms[at]].pop(), rooms[at]
                if not rows[left]:
                    del rooms[at]
            homes[index], left = row, left - length
            if not rows[left]:
                insort(rooms, left)
            rows[left].append(row)
        self._members = np.argsort(homes, kind="stable")
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(homes))])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self._members[self._starts[row] : self._starts[row + 1]]
