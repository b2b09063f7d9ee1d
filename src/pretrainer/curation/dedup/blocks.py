"""Divides the documents into blocks of consecutive numbers. Each step has one task per block."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pretrainer.curation.dedup.config import DedupKeys
from pretrainer.curation.dedup.signatures import Rows, read_signatures
from pretrainer.engine.task_files import absolute

ROW_BITS = 19
MAX_BLOCK_SIZE = 2**ROW_BITS  # this bounds a task's memory
MIN_BLOCK_SIZE = 2**15
TARGET_BLOCKS = 32  # enough to keep one machine's cores busy


@dataclass(frozen=True)
class Block:
    """Consecutive documents. A document's row is its position in its block."""

    index: int
    size: int  # of every block but the last
    total: int  # the number of documents in all blocks
    parts: list[Rows]
    keys: DedupKeys

    @property
    def start(self) -> int:
        return self.index * self.size

    @property
    def block_count(self) -> int:
        return -(-self.total // self.size)

    def signatures(self) -> np.ndarray:
        return read_signatures(self.parts, self.keys)

    def split(self, array: np.ndarray, documents: np.ndarray) -> list[np.ndarray]:
        """Split `array` into a part for each block, by the sorted `documents` of its entries."""
        return np.split(array, documents.searchsorted(np.arange(self.size, self.total, self.size)))


def make_blocks(signatures: Sequence[Path], counts: Sequence[int], keys: DedupKeys) -> list[Block]:
    """Return the blocks for shards with these signature files and numbers of documents."""
    total = sum(counts)
    size = min(max(-(-total // TARGET_BLOCKS), MIN_BLOCK_SIZE), MAX_BLOCK_SIZE)
    blocks = [Block(index, size, total, [], keys) for index in range(-(-total // size))]
    document = 0
    for path, count in zip(signatures, counts, strict=True):
        start = 0
        while start < count:
            stop = min(count, start + size - document % size)
            blocks[document // size].parts.append(Rows(absolute(path), start, stop, count))
            document += stop - start
            start = stop
    return blocks
