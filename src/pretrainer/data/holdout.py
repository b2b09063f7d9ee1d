"""The fixed slice of a corpus that validates a run when no `data.valid` is given."""

import math
import re
from collections.abc import Iterable, Iterator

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
