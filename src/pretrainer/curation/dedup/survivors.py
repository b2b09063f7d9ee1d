"""The steps that decide which documents stay, and count their copies."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pretrainer.curation.dedup.blocks import ROW_BITS, Block
from pretrainer.curation.dedup.matching import MATCH, ROW_MASK
from pretrainer.curation.dedup.sections import (
    Inbox,
    read_into,
    stored_offsets,
    task_file,
    write_sections,
)

# One entry for each document that is in a group of duplicates. Documents are numbered over all
# shards in order, counting those that were signed. `original` is the group's document that stays,
# so it equals `document` for that one. `exact` says that a removed document has the text of its
# original. `copies` is the size of the group, and is set only for the document that stays.
DUPLICATE = np.dtype([("document", "<i8"), ("original", "<i8"), ("exact", "?"), ("copies", "<i8")])
_TALLY = np.dtype([("original", "<i8"), ("removed", "<i8")])
_BATCH_MATCHES = 2**16


def _remove(block: Block, matches: np.ndarray, removed_bits: np.ndarray) -> np.ndarray:
    """Return the block's removed documents, each with the earliest match that stays.

    The matches are sorted by their earlier document, so its own fate is known when its turn comes.
    """
    start = block.start
    chosen: dict[int, int] = {}  # a match for each removed row
    for offset in range(0, len(matches), _BATCH_MATCHES):
        batch = matches[offset : offset + _BATCH_MATCHES]
        earlier = batch >> (ROW_BITS + 1)
        batch = batch[removed_bits[earlier >> 3] >> (earlier & 7) & 1 == 0]
        for match in batch.tolist():
            row = match >> 1 & ROW_MASK
            if row not in chosen and (match >> (ROW_BITS + 1)) - start not in chosen:
                chosen[row] = match
    matches = np.fromiter(chosen.values(), MATCH, len(chosen))
    removed = np.zeros(len(matches), DUPLICATE)
    removed["document"] = start + (matches >> 1 & ROW_MASK)
    removed["original"] = matches >> (ROW_BITS + 1)
    removed["exact"] = matches & 1
    return removed


def choose_survivors(folder: Path, task: tuple[list[Block], Inbox]) -> np.ndarray:
    """Remove each document that matches an earlier one that stays, and return the files' offsets.

    A match with a removed document does not count, or a chain of small edits would link unlike
    documents. That makes this step sequential: it is one task, which holds a bit per document.
    A block's file has a tally for each block that holds originals, and then the removed documents.
    """
    blocks, matches = task
    removed_bits = np.zeros(blocks[0].total // 8 + 1, np.uint8)
    all_offsets = []
    for block in blocks:
        path = task_file(folder, block.index)
        offsets = stored_offsets(path, len(blocks) + 1)
        if offsets is None:
            removed = _remove(block, matches.read(block.index, MATCH), removed_bits)
            originals, counts = np.unique(removed["original"], return_counts=True)
            tallies = np.empty(len(originals), _TALLY)
            tallies["original"], tallies["removed"] = originals, counts
            sections = [*block.split(tallies, originals), removed]
            offsets = write_sections(path, len(sections), sections)
        else:
            removed = np.empty((offsets[-1] - offsets[-2]) // DUPLICATE.itemsize, DUPLICATE)
            read_into(removed, path, int(offsets[-2]))
        documents = removed["document"]
        np.bitwise_or.at(removed_bits, documents >> 3, (1 << (documents & 7)).astype(np.uint8))
        all_offsets.append(offsets)
    return np.stack(all_offsets)


def count_copies(block: Block, tallies: Inbox, removals: Inbox) -> Iterator[np.ndarray]:
    """Yield the block's `DUPLICATE` entries as one sorted section."""
    removed_copies = np.zeros(block.size, np.int64)
    for part in tallies.read_all(_TALLY):
        removed_copies[part["original"] - block.start] += part["removed"]
    rows = np.flatnonzero(removed_copies)
    originals = np.zeros(len(rows), DUPLICATE)
    originals["document"] = originals["original"] = block.start + rows
    originals["copies"] = 1 + removed_copies[rows]
    entries = np.concatenate([originals, removals.read(block.index, DUPLICATE)])
    yield entries[entries["document"].argsort()]
