"""Arrays that are computed a block of rows at a time, so that none has to be in memory whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

BLOCK_VALUES = 2**18  # a block and its temporary copies fit in a CPU's cache


@dataclass(frozen=True)
class LazyArray:
    """An fp32 array of known shape. `read` returns some of its rows, which must not be changed."""

    shape: tuple[int, ...]
    read: Callable[[range], np.ndarray]

    def whole(self) -> np.ndarray:
        return self.read(range(self.shape[0]))

    def blocks(self) -> Iterator[range]:
        """Yield the ranges of rows in which to read the array."""
        step = max(1, BLOCK_VALUES // prod(self.shape[1:]))
        for start in range(0, self.shape[0], step):
            yield range(start, min(start + step, self.shape[0]))

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "LazyArray":
        """Apply a function that treats each row on its own, and keeps its shape."""
        return LazyArray(self.shape, lambda rows: function(self.read(rows)))

    def scaled(self, factors: float | np.ndarray) -> "LazyArray":
        """Multiply the array by a number, or each row by its own entry of the vector `factors`."""
        if np.all(factors == 1):
            return self
        column = np.broadcast_to(np.float32(factors), self.shape[:1])
        column = np.expand_dims(column, tuple(range(1, len(self.shape))))
        return LazyArray(self.shape, lambda rows: self.read(rows) * column[rows.start : rows.stop])

    def take(self, indices: np.ndarray) -> "LazyArray":
        """Select or reorder rows. Neighbours should come from near each other."""

        def read(rows: range) -> np.ndarray:
            wanted = indices[rows.start : rows.stop]
            first = int(wanted.min())
            return self.read(range(first, int(wanted.max()) + 1))[wanted - first]

        return LazyArray((len(indices), *self.shape[1:]), read)


def constant(values: np.ndarray) -> LazyArray:
    values = values.astype(np.float32)
    return LazyArray(values.shape, lambda rows: values[rows.start : rows.stop])


def concatenate(*parts: LazyArray) -> LazyArray:
    """Join arrays along their first axis."""

    def read(rows: range) -> np.ndarray:
        blocks, offset = [], 0
        for part in parts:
            if overlap := range(
                max(rows.start - offset, 0), min(rows.stop - offset, part.shape[0])
            ):
                blocks.append(part.read(overlap))
            offset += part.shape[0]
        return np.concatenate(blocks)

    return LazyArray((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), read)
