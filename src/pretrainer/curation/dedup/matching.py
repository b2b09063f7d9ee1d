"""The steps that find, for each document, the earlier documents that it duplicates.

Each step is a generator that runs as one block's task, and yields the sections of that task's file.
Documents that share a key form a bucket. Each is compared only with the first `MAX_CANDIDATES` of
its bucket, so the work is linear however large a bucket is.
"""

import tempfile
from collections.abc import Iterator

import numpy as np

from pretrainer.curation.dedup.blocks import MAX_BLOCK_SIZE, ROW_BITS, Block
from pretrainer.curation.dedup.minhash import BANDS, band_keys, similarity
from pretrainer.curation.dedup.sections import Inbox
from pretrainer.curation.dedup.signatures import signature_dtype

MAX_CANDIDATES = 4
ENTRY = np.dtype([("key", "<u8"), ("row", "<u4")])
# A pair is `earlier_document << ROW_BITS | row`, so that pairs sort by the earlier document.
PAIR = np.dtype("<i8")
# A match is `pair << 1 | is_exact`.
MATCH = np.dtype("<i8")
ROW_MASK = MAX_BLOCK_SIZE - 1
_BATCH_ROWS = 1024  # whose sketches fit the CPU's cache
_MAX_UNMERGED_PAIRS = 2**22


def _starts_run(values: np.ndarray) -> np.ndarray:
    """Return whether each value differs from the one before it."""
    differs = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=differs[1:])
    return differs


def _rank_in_run(values: np.ndarray) -> np.ndarray:
    """Return how many equal values come before each of the sorted `values`."""
    positions = np.arange(len(values))
    return positions - np.maximum.accumulate(np.where(_starts_run(values), positions, 0))


def _pop_sorted(parts: list[np.ndarray]) -> np.ndarray:
    """Return the sorted values of all `parts`, and empty that list to free their memory."""
    values = np.concatenate(parts)
    parts.clear()
    values.sort()
    return values


def _distinct(values: np.ndarray) -> np.ndarray:
    """Return each of the sorted `values` once."""
    return values[_starts_run(values)]


def _repeated(values: np.ndarray) -> np.ndarray:
    """Return those of the sorted `values` that occur more than once."""
    return _distinct(values[~_starts_run(values)])


def _block_keys(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Return a row of keys for each document, and a mask of the keys that exist."""
    signatures = block.signatures()
    has_bands = block.keys.deduplicate == "near"
    keys = np.empty((len(signatures), 1 + BANDS if has_bands else 1), np.uint64)
    exists = np.ones(keys.shape, bool)
    keys[:, 0] = signatures["digest"][:, 0]
    if has_bands:
        for start in range(0, len(keys), _BATCH_ROWS):
            rows = slice(start, start + _BATCH_ROWS)
            sketches = signatures["sketch"][rows]
            keys[rows, 1:] = band_keys(sketches, block.keys.duplicate_similarity)
            exists[rows, 1:] = sketches.any(axis=1, keepdims=True)
    return keys, exists


def partition_keys(block: Block) -> Iterator[np.ndarray]:
    """Yield the block's entries for each partition of the keys, sorted by key and then by row."""
    keys, exists = _block_keys(block)
    partitions = (keys % block.block_count).astype(np.uint16)
    partitions[~exists] = block.block_count
    order = partitions.argsort(axis=None, kind="stable")
    ends = np.cumsum(np.bincount(partitions.ravel(), minlength=block.block_count))
    for cells in np.split(order, ends[: block.block_count])[:-1]:
        cells = cells[keys.take(cells).argsort(kind="stable")]
        entries = np.empty(len(cells), ENTRY)
        entries["key"], entries["row"] = keys.take(cells), cells // keys.shape[1]
        yield entries


def pair_candidates(block: Block, keyed: Inbox) -> Iterator[np.ndarray]:
    """Group one partition of the keys, and yield the candidate pairs for each block.

    A bucket may not fit in memory. So a first pass finds the keys that are shared, and a second one
    goes through a local copy of the entries, one block at a time.
    """
    with tempfile.TemporaryFile() as copy:
        lengths, parts = [], []
        for entries in keyed.read_all(ENTRY):
            copy.write(entries.tobytes())
            lengths.append(entries.nbytes)
            parts.append(entries["key"][_rank_in_run(entries["key"]) < 2])
        shared = _repeated(_pop_sorted(parts))
        firsts = np.empty((MAX_CANDIDATES, len(shared)), np.int64)
        known = np.zeros(len(shared), np.uint8)  # how many of a bucket's first documents are known
        copy.seek(0)
        for index, length in enumerate(lengths):
            entries = np.frombuffer(copy.read(length), ENTRY)
            buckets = shared.searchsorted(entries["key"])
            is_shared = buckets < len(shared)
            is_shared[is_shared] = shared[buckets[is_shared]] == entries["key"][is_shared]
            buckets, rows = buckets[is_shared], entries["row"][is_shared].astype(np.int64)
            ranks = known[buckets] + _rank_in_run(buckets)
            pairs = []
            for rank, documents in enumerate(firsts):
                is_here, is_later = ranks == rank, ranks > rank
                documents[buckets[is_here]] = index * block.size + rows[is_here]
                known[buckets[is_here]] = rank + 1
                pairs.append(documents[buckets[is_later]] << ROW_BITS | rows[is_later])
            yield _distinct(_pop_sorted(pairs))


def request_signatures(block: Block, candidates: Inbox) -> Iterator[np.ndarray]:
    """Yield the documents whose signatures this block needs from each block, and then its pairs."""
    parts = [np.empty(0, PAIR)]
    unmerged = 0
    for part in candidates.read_all(PAIR):
        parts.append(part)
        unmerged += len(part)
        if unmerged > _MAX_UNMERGED_PAIRS:  # similar documents share many keys
            parts, unmerged = [_distinct(_pop_sorted(parts))], 0
    pairs = _distinct(_pop_sorted(parts))
    for index, part in enumerate(_split_pairs(block, pairs)):
        yield _earlier_documents(part) if index < block.index else part[:0]
    yield pairs


def _earlier_documents(pairs: np.ndarray) -> np.ndarray:
    """Return the distinct earlier documents of sorted pairs, without copying all pairs at once."""
    batches = np.array_split(pairs, 1 + len(pairs) // _MAX_UNMERGED_PAIRS)
    return _distinct(np.concatenate([_distinct(batch >> ROW_BITS) for batch in batches]))


def _split_pairs(block: Block, pairs: np.ndarray) -> list[np.ndarray]:
    """Split sorted pairs by the block of the earlier document."""
    block_starts = np.arange(block.size, block.total, block.size)
    return np.split(pairs, pairs.searchsorted(block_starts << ROW_BITS))


def send_signatures(block: Block, requests: Inbox) -> Iterator[np.ndarray]:
    """Yield the signatures that each block has requested from this one."""
    signatures = block.signatures()
    for documents in requests.read_all(np.int64):
        yield signatures.take(documents - block.start)


def _matches(block: Block, pairs: np.ndarray, own: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    is_exact = (own["digest"] == earlier["digest"]).all(axis=1)
    is_match = is_exact
    if block.keys.deduplicate == "near":
        is_similar = similarity(own["sketch"], earlier["sketch"]) >= block.keys.duplicate_similarity
        is_match = is_exact | is_similar
    return (pairs << 1 | is_exact)[is_match]


def verify_pairs(block: Block, requests: Inbox, replies: Inbox) -> Iterator[np.ndarray]:
    """Yield the pairs that the signatures confirm, as one section of sorted matches."""
    own = block.signatures()
    pairs = requests.read(block.index, PAIR)
    found = 0  # the matches overwrite the pairs, which saves memory
    received = replies.read_all(signature_dtype(block.keys))
    for index, (part, earlier) in enumerate(zip(_split_pairs(block, pairs), received, strict=True)):
        if index == block.index:
            earlier, documents = own, block.start + np.arange(len(own))
        else:
            documents = _earlier_documents(part)
        for start in range(0, len(part), _BATCH_ROWS):
            batch = part[start : start + _BATCH_ROWS]
            positions = documents.searchsorted(batch >> ROW_BITS)
            matches = _matches(block, batch, own.take(batch & ROW_MASK), earlier.take(positions))
            pairs[found : found + len(matches)] = matches
            found += len(matches)
    yield pairs[:found]
