"""Chooses the validation slice under data version 1, which goes by a record's position."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pretrainer.data.preprocess.validation_split import split_tail
from pretrainer.data.readers.base import Candidate

MIN_CUT_CHARS = 2048  # a shorter document is never cut


def _quota(seen: int) -> float:
    """Return how many of the first `seen` characters to hold out: 2%, or less beyond 9 million."""
    return min(0.02 * seen, 60 * math.sqrt(seen))


def _should_hold_out(seen: int, held: int, size: int) -> bool:
    """Return whether to hold out a record of `size` characters, which `seen` already includes."""
    return _quota(seen) > held and size <= 2 * _quota(seen)


def _cut(text: str, tail: int) -> tuple[str, str]:
    return split_tail(text, max(tail, 1))


def _split_documents(documents: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each document as (training text, validation text). One of the two is usually empty.

    Validation documents are spread over the whole corpus, in one pass. If a document would be too
    large a share, only its end is held out.
    """
    seen = held = 0
    previous = None
    for text in documents:
        if previous:
            yield previous
        seen += len(text)
        shortfall = _quota(seen) - held
        if _should_hold_out(seen, held, len(text)):
            previous = "", text
        elif shortfall > MIN_CUT_CHARS / 4 and len(text) > MIN_CUT_CHARS:
            previous = _cut(text, int(shortfall))
        else:
            previous = text, ""
        held += len(previous[1])
    if previous:
        last = previous[0]
        if not held and 5 * len(last) <= seen:  # a tiny corpus has held out nothing so far
            previous = "", last
        elif not held:
            previous = _cut(last, min(len(last), seen) // 10)
        yield previous


def _split_rows(candidates: Iterable[Candidate[Any]]) -> Iterator[tuple[bool, Candidate[Any]]]:
    """Yield (held out, row), holding out evenly spaced rows, or the last row of a tiny table."""
    seen = held = count = 0
    previous = None
    for row in candidates:
        if previous:
            yield previous
        seen += row.size
        count += 1
        previous = _should_hold_out(seen, held, row.size), row
        if previous[0]:
            held += row.size
    if previous:
        yield previous[0] or (not held and count >= 5), previous[1]


def assign_splits(
    candidates: Iterable[Candidate[Any]], divisible: bool
) -> Iterator[tuple[bool, int, Any]]:
    """Yield (held out, 0, record). Version 1 stores no digests."""
    if divisible:
        for parts in _split_documents(candidate.record for candidate in candidates):
            yield from ((bool(side), 0, text) for side, text in enumerate(parts) if text)
        return
    classes: set[str | None] = {None}
    for held_out, row in _split_rows(candidates):
        yield held_out and row.label in classes, 0, row.record  # train on each class's first row
        classes.add(row.label)


def held_out_items(count: int) -> np.ndarray:
    """Return a mask of evenly spaced media items to hold out: 5%, or less beyond 10,000 items."""
    held = np.zeros(count, bool)
    num_held = max(count >= 5, int(min(count / 20, 5 * count**0.5)))
    held[(2 * np.arange(num_held) + 1) * count // max(1, 2 * num_held)] = True
    return held
