"""Measures how much of a text consists of repeated lines and repeated runs of words."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np


class NgramRepeats(NamedTuple):
    """The n-grams of one length that occur more than once in a text."""

    n: int
    starts: np.ndarray  # the index of each occurrence's first word, in increasing order
    ids: np.ndarray  # for each occurrence, a number that equal n-grams share
    counts: np.ndarray  # for each occurrence, how often its n-gram occurs


def repeated_characters(lines: Sequence[str]) -> int:
    """Return the total length of the lines that repeat an earlier line."""
    return sum(map(len, lines)) - sum(map(len, set(lines)))


def find_repeats(words: Sequence[str], max_n: int) -> Iterator[NgramRepeats]:
    """Yield the repeats of each length from 2 to `max_n` words.

    An n-gram can only repeat where its first n - 1 words do. So each length extends the repeats of
    the one before, and in ordinary text there are soon none left.
    """
    first_index: dict[str, int] = {}
    word_ids = np.fromiter(map(first_index.setdefault, words, count()), np.int64, len(words))
    counts = np.bincount(word_ids)[word_ids]
    starts = np.flatnonzero(counts > 1)
    ids = word_ids[starts]
    for n in range(2, max_n + 1):
        if len(starts):
            fitting = starts.searchsorted(len(words) - n, side="right")
            starts = starts[:fitting]
            keys = ids[:fitting] * len(words) + word_ids[starts + (n - 1)]
            ids = np.sort(keys).searchsorted(keys)
            counts = np.bincount(ids)[ids]
            repeats = counts > 1
            starts, ids, counts = starts[repeats], ids[repeats], counts[repeats]
        yield NgramRepeats(n, starts, ids, counts[: len(starts)])


def top_ngram_characters(words: Sequence[str], repeats: NgramRepeats) -> int:
    """Return the length of the commonest n-gram, with spaces, times its number of occurrences.

    Of several that are equally common, the earliest counts.
    """
    if len(words) < repeats.n:
        return 0
    start, occurrences = 0, 1
    if len(repeats.starts):
        top = repeats.counts.argmax()
        start, occurrences = int(repeats.starts[top]), int(repeats.counts[top])
    return len(" ".join(words[start : start + repeats.n])) * occurrences


def repeated_ngram_characters(words: Sequence[str], repeats: NgramRepeats) -> int:
    """Return the length, without spaces, of the n-grams that repeat an earlier one.

    The search goes on after the end of each repeat, so that no word is counted twice.
    """
    seen: set[int] = set()
    characters = next_start = 0
    for start, ngram in zip(repeats.starts.tolist(), repeats.ids.tolist(), strict=True):
        if start < next_start:
            continue
        if ngram in seen:
            next_start = start + repeats.n
            characters += len("".join(words[start:next_start]))
        else:
            seen.add(ngram)
    return characters
