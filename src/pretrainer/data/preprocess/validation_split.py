"""Which records validate a run that has no `data.valid`: those whose content has a low hash.

A record's side depends on its content and on the share alone. So copies fall on one side, the order
of the records does not matter, and each file could be divided by itself.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

from xxhash import xxh3_64_intdigest

T = TypeVar("T")

LARGEST_SHARE = 0.02
HALVED_FROM = 2**24  # characters; the share halves here, and again at each fourfold size
LOOKAHEAD_CHARS, LOOKAHEAD_RECORDS = 2**22, 2**15
LONG_DOCUMENT = 2**15  # characters; a longer document gives only its end
SHORTEST_TAIL = 2**13


def content_digest(*texts: str) -> int:
    """Return 64 bits that are the same for copies, whatever white space surrounds them."""
    content = texts[0].strip() if len(texts) == 1 else "\0".join(text.strip() for text in texts)
    return xxh3_64_intdigest(content.encode(errors="surrogatepass"))


def is_held_out(digest: int, share: float) -> bool:
    return digest < share * 2**64


def share_of(characters: float) -> float:
    """Return the share to hold out, which shrinks with the square root of a large corpus's size."""
    if characters < HALVED_FROM:
        return LARGEST_SHARE
    return LARGEST_SHARE / 2 ** (1 + int(math.log(characters / HALVED_FROM, 4)))


def split_tail(text: str, size: int) -> tuple[str, str]:
    """Cut about `size` characters from the end of a document, between words if possible."""
    at = len(text) - size
    space = re.compile(r"\s\S").search(text, at, at + size // 2)
    at = space.start() if space else at
    return text[:at], text[at:]


class Candidate(NamedTuple, Generic[T]):
    record: T
    digest: int
    size: int  # in characters
    label: str | None = None


def _look_ahead(
    candidates: Iterator[Candidate[T]], fraction_read: Callable[[], float]
) -> tuple[list[Candidate[T]], float]:
    """Take the first records, and estimate the characters of the whole corpus from them."""
    head: list[Candidate[T]] = []
    characters, fraction, estimate = 0, 0.0, 0.0
    for candidate in candidates:
        # Files are read in blocks. Only when a new block is begun is the last one used up.
        if (now := fraction_read()) != fraction:
            estimate = characters / fraction if fraction else 0.0
            fraction = now
        head.append(candidate)
        characters += candidate.size
        if characters >= LOOKAHEAD_CHARS or len(head) >= LOOKAHEAD_RECORDS:
            return head, estimate or characters / (fraction or 1.0)
    return head, characters


class _Rule:
    """Says how many characters at the end of each record are held out."""

    def __init__(self, share: float, divisible: bool) -> None:
        self.share, self.divisible = share, divisible
        self.exceptions: dict[int, int] = {}  # by digest
        self._classes: set[str | None] = set()
        self._held_out_digests: set[int] = set()

    def usual(self, candidate: Candidate[T]) -> int:
        size = candidate.size
        if self.divisible and size > LONG_DOCUMENT:
            tail = max(SHORTEST_TAIL, int(self.share * size))
            return tail if is_held_out(candidate.digest, self.share * size / tail) else 0
        return size if is_held_out(candidate.digest, self.share) else 0

    def decide(self, candidate: Candidate[T]) -> int:
        digest, label = candidate.digest, candidate.label
        is_first = label is not None and label not in self._classes
        if is_first and digest not in self._held_out_digests:  # each class has one to train on
            self._classes.add(label)
            self.exceptions[digest] = 0
        held = self.exceptions[digest] if digest in self.exceptions else self.usual(candidate)
        if held and label is not None:
            self._held_out_digests.add(digest)
        return held

    def fit_small_corpus(self, head: list[Candidate[T]]) -> None:
        """By chance, a few records may give nothing to validate on, or too much."""
        sizes, firsts = Counter[int](), dict[str, int]()
        for candidate in head:
            sizes[candidate.digest] += candidate.size
            if candidate.label is not None:
                firsts.setdefault(candidate.label, candidate.digest)
        total, barred = sizes.total(), set(firsts.values())
        free = sorted((x for x in head if x.digest not in barred), key=lambda x: x.digest)
        small = [x for x in free if 5 * sizes[x.digest] <= total]
        for candidate in free:
            if 5 * sizes[candidate.digest] > total and self.usual(candidate) == candidate.size:
                self.exceptions[candidate.digest] = 0
        if any(self.usual(x) for x in free if x.digest not in self.exceptions):
            return
        if small:
            self.exceptions[small[0].digest] = small[0].size
        elif free and self.divisible:
            self.exceptions[free[0].digest] = free[0].size // 10


def hold_out(
    candidates: Iterator[Candidate[T]],
    fraction_read: Callable[[], float],
    divisible: bool = False,
) -> Iterator[tuple[Candidate[T], int]]:
    """Yield each record with the number of characters at its end that are held out.

    That is none or all, unless the records are `divisible`. `fraction_read` tells how far through
    its files the reader is.
    """
    head, characters = _look_ahead(candidates, fraction_read)
    rule = _Rule(share_of(characters), divisible)
    if rule.share == LARGEST_SHARE:
        rule.fit_small_corpus(head)
    stream = chain(head, candidates)
    del head
    for candidate in stream:
        yield candidate, rule.decide(candidate)
