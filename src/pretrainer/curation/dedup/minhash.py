"""MinHash sketches, their similarity, and their keys for locality-sensitive hashing.

A sketch uses one-permutation hashing (Li, Owen and Zhang, 2012): each shingle is hashed once, into
one of `BINS` bins, and a bin keeps one byte of its smallest hash. A short text leaves bins empty.
Its sketch then holds nearly all of its shingles, so its similarity is nearly exact.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from pretrainer.curation.dedup.hashing import hash_spans, mix, random_numbers
from pretrainer.curation.dedup.words import PIECE_LENGTH, normalized_pieces, split_words

BINS = 256
BANDS = 20
SHINGLE_WORDS = 5
# Different tables of a few values, such as 0 and 1, all have the same 5-grams. So a text uses
# longer shingles if those give it many more distinct ones: in none of its bins up to `MIN_GAIN`
# times as many, and in all of them from `FULL_GAIN`. A sudden switch would separate similar texts.
LONGER_SHINGLES = (20, 80)
MIN_GAIN, FULL_GAIN = 1.6, 3.0
_EMPTY = 2**32 - 1


def _batches(texts: Sequence[str]) -> Iterator[tuple[list[str], np.ndarray]]:
    """Yield pieces of `texts` that together fit the CPU's cache, and each one's text's index."""
    pieces: list[str] = []
    owners: list[int] = []
    length = 0
    for index, text in enumerate(texts):
        for piece in normalized_pieces(text):
            pieces.append(piece)
            owners.append(index)
            length += len(piece) + 1
            if length >= PIECE_LENGTH // 2:
                yield pieces, np.array(owners)
                pieces, owners, length = [], [], 0
    if pieces:
        yield pieces, np.array(owners)


def _minima(texts: Sequence[str], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each text's smallest hash by bin, and its number of shingles of `size` words.

    A shingle starts at each word but the last four, and is cut short by the end of its text.
    """
    minima = np.full((len(texts), BINS), _EMPTY, np.uint32)
    shingles, lettered = np.zeros((2, len(texts)), np.int64)
    for pieces, owners in _batches(texts):
        words = split_words(pieces)
        counts = np.maximum(np.diff(words.bounds) - (SHINGLE_WORDS - 1), 0)
        skipped = words.bounds[:-1] - (np.cumsum(counts) - counts)
        starts = np.arange(counts.sum()) + np.repeat(skipped, counts)
        stops = np.minimum(starts + size, np.repeat(words.bounds[1:], counts))
        hashes = hash_spans(words.hashes, starts, stops)
        cells = np.repeat(owners * BINS, counts) + (hashes >> 32).view(np.int64) % BINS
        np.minimum.at(minima.reshape(-1), cells, hashes.astype(np.uint32))
        np.add.at(shingles, owners, counts)
        letters_before = np.flatnonzero(words.is_lettered).searchsorted(words.bounds)
        np.add.at(lettered, owners, np.diff(letters_before))
    is_too_short = lettered < SHINGLE_WORDS
    minima[is_too_short], shingles[is_too_short] = _EMPTY, 0
    return minima, shingles


def _count(flags: np.ndarray) -> np.ndarray:
    """Count the true values of each row, eight at a time."""
    return np.bitwise_count(flags.view(np.uint64)).sum(axis=-1, dtype=np.uint16)


def _distinct_shingles(minima: np.ndarray) -> np.ndarray:
    """Estimate each text's number of distinct shingles: the more, the smaller are its minima."""
    filled = _count(minima != _EMPTY)
    return filled * float(BINS * _EMPTY) / (minima.sum(axis=1, dtype=np.uint64) + 1)


def sketch(texts: Sequence[str]) -> np.ndarray:
    """Return `BINS` bytes for each text, with 0 for an empty bin.

    All bins are empty if fewer than five words start with a letter. Such a text is like no other.
    """
    minima, shingles = _minima(texts, SHINGLE_WORDS)
    distinct = _distinct_shingles(minima)
    repetitive = np.arange(len(texts))
    for size in LONGER_SHINGLES:
        repetitive = repetitive[shingles[repetitive] > MIN_GAIN * distinct[repetitive]]
        if not len(repetitive):
            break
        longer, _ = _minima([texts[index] for index in repetitive], size)
        more = _distinct_shingles(longer)
        shares = (more / distinct[repetitive] - MIN_GAIN) / (FULL_GAIN - MIN_GAIN)
        is_longer = np.arange(BINS) < BINS * shares[:, None]
        minima[repetitive] = np.where(is_longer, longer, minima[repetitive])
        distinct[repetitive] = more
    sketches = np.maximum(minima.astype(np.uint8), 1)
    sketches *= minima != _EMPTY
    return sketches


def similarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Estimate the Jaccard similarity of two arrays of sketches, row by row.

    The union counts one more than it has. That matters only for a single sentence, whose last word
    is in just one shingle, but may be all that it says.
    """
    union = _count((first | second) != 0)
    return (union - _count(first != second)) / (union + 1)


def band_size(threshold: float) -> int:
    """Return the largest band with which 95% of the pairs right at `threshold` share some band."""
    chance_per_band = 1 - 0.05 ** (1 / BANDS)
    return min(int(math.log(chance_per_band) / math.log(threshold)), BINS // BANDS)


@cache
def _bin_orders() -> tuple[np.ndarray, np.ndarray]:
    """Return each slot's random order of the bins, its own bin first, and the inverse orders."""
    scores = random_numbers(BINS * BINS).reshape(BINS, BINS)
    np.fill_diagonal(scores, 0)
    orders = scores.argsort()
    return orders, orders.argsort().astype(np.uint8)


def band_keys(sketches: np.ndarray, threshold: float) -> np.ndarray:
    """Return `BANDS` 64-bit keys for each sketch. Similar sketches probably share one of them.

    A band is several slots. Each slot takes the first filled bin in its own order of bins, so two
    sketches agree in it with the probability of their similarity. This is known as densification.
    """
    size = band_size(threshold)
    orders, places = (table[: BANDS * size] for table in _bin_orders())
    first_filled = np.full((BANDS * size, len(sketches)), BINS - 1, np.uint8)
    empty = np.ascontiguousarray(sketches.T == 0) * np.uint8(BINS - 1)
    for index in range(BINS):
        np.minimum(first_filled, places[:, index, None] | empty[index], out=first_filled)
    bins = orders.take(first_filled + BINS * np.arange(len(orders))[:, None])
    values = np.ascontiguousarray(sketches).take(bins + BINS * np.arange(len(sketches)))
    slots = (bins << 8 | values).view(np.uint64)
    keys = np.repeat(random_numbers(BANDS)[:, None], len(sketches), axis=1)
    for row in slots.reshape(size, BANDS, len(sketches)):
        keys = mix(keys + row)
    return keys.T
