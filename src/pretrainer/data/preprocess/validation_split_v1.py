"""The held-out slice under version 1 of the data rules, which goes by a record's position."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pretrainer.data.preprocess.validation_split import Candidate

LONG = 2048  # characters; a shorter document is never cut


def _due(seen: int) -> float:
    """Characters to hold out of the first `seen`: 2%, and less than that beyond 9 million."""
    return min(0.02 * seen, 60 * math.sqrt(seen))


def is_due(seen: int, held: int, size: int) -> bool:
    """Whether to hold out a record of `size` characters, which `seen` includes."""
    return _due(seen) > held and size <= 2 * _due(seen)


def _cut(text: str, tail: int) -> tuple[str, str]:
    at = len(text) - max(tail, 1)
    space = re.compile(r"\s\S").search(text, at, at + tail // 2)
    at = space.start() if space else at
    return text[:at], text[at:]


def hold_out(documents: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each document as (text to train on, text held out); one of the two is usually empty.

    Documents are taken from all through the corpus, in one pass and whatever its size. One that
    would be too large a share of it gives only its end.
    """
    seen = held = 0
    previous = None
    for text in documents:
        if previous:
            yield previous
        seen += len(text)
        owed = _due(seen) - held
        if is_due(seen, held, len(text)):
            previous = "", text
        elif owed > LONG / 4 and len(text) > LONG:
            previous = _cut(text, int(owed))
        else:
            previous = text, ""
        held += len(previous[1])
    if previous:
        last = previous[0]
        if not held:  # a tiny corpus
            previous = (
                ("", last) if 5 * len(last) <= seen else _cut(last, min(len(last), seen) // 10)
            )
        yield previous


def _rows(candidates: Iterable[Candidate[Any]]) -> Iterator[tuple[bool, Candidate[Any]]]:
    """Hold out whole rows, evenly spread; of a tiny table, its last."""
    seen = held = count = 0
    previous = None
    for row in candidates:
        if previous:
            yield previous
        seen, count = seen + row.size, count + 1
        previous = is_due(seen, held, row.size), row
        held += row.size * previous[0]
    if previous:
        yield previous[0] or (not held and count >= 5), previous[1]


def divided(
    candidates: Iterable[Candidate[Any]], divisible: bool
) -> Iterator[tuple[bool, int, Any]]:
    if divisible:
        for parts in hold_out(candidate.record for candidate in candidates):
            yield from ((bool(side), 0, text) for side, text in enumerate(parts) if text)
        return
    classes: set[str | None] = {None}
    for held_out, row in _rows(candidates):
        yield held_out and row.label in classes, 0, row.record  # a class's first is trained on
        classes.add(row.label)


def held_out_items(count: int) -> np.ndarray:
    """Of images or recordings, evenly spaced: a twentieth, and less than that beyond 10,000."""
    held = np.zeros(count, bool)
    wanted = max(count >= 5, int(min(count / 20, 5 * count**0.5)))
    held[(2 * np.arange(wanted) + 1) * count // max(1, 2 * wanted)] = True
    return held
