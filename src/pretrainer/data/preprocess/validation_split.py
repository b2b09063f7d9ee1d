"""Chooses the validation slice of a run without `data.valid`: the records with a low hash.

A record's split depends only on its content and on the share to hold out. So duplicates land in the
same split, the order of records does not matter, and files are split independently.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TypeVar

import numpy as np

from pretrainer.data.readers.base import Candidate

T = TypeVar("T")

MAX_SHARE = 0.02
HALVE_SHARE_FROM = 2**24  # characters; the share halves here, and again at each fourfold size
LOOKAHEAD_CHARS, LOOKAHEAD_RECORDS = 2**22, 2**15
LOOKAHEAD_BLOCKS = 2**9  # this ends the look-ahead among tiny files, which are slow to open
LONG_DOCUMENT_CHARS = 2**15  # of a longer document, only the end is held out
MIN_TAIL_CHARS = 2**13


def is_held_out(digest: int, share: float) -> bool:
    return digest < share * 2**64


def validation_share(characters: float) -> float:
    """Return the share to hold out, which shrinks with the square root of a large corpus's size."""
    if characters < HALVE_SHARE_FROM:
        return MAX_SHARE
    return MAX_SHARE / 2 ** (1 + int(math.log(characters / HALVE_SHARE_FROM, 4)))


def split_tail(text: str, size: int) -> tuple[str, str]:
    """Cut about `size` characters from the end of a document, between words if possible."""
    cut = len(text) - size
    space = re.compile(r"\s\S").search(text, cut, cut + size // 2)
    cut = space.start() if space else cut
    return text[:cut], text[cut:]


def _look_ahead(
    candidates: Iterator[Candidate[T]], fraction_read: Callable[[], float]
) -> tuple[list[Candidate[T]], float]:
    """Consume the first records. Return them, and an estimate of the corpus's total characters."""
    head: list[Candidate[T]] = []
    characters = blocks = 0
    fraction = estimate = 0.0
    for candidate in candidates:
        # Files are read in blocks, and a block is only known to be used up when the next starts.
        if (now := fraction_read()) != fraction:
            estimate = characters / fraction if fraction else 0.0
            fraction, blocks = now, blocks + 1
        head.append(candidate)
        characters += candidate.size
        if (
            characters >= LOOKAHEAD_CHARS
            or len(head) >= LOOKAHEAD_RECORDS
            or blocks >= LOOKAHEAD_BLOCKS
        ):
            return head, estimate or characters / (fraction or 1.0)
    return head, characters


class HoldOutRule:
    """Decides how many characters at the end of each record are held out."""

    def __init__(self, share: float, divisible: bool) -> None:
        self.share, self.divisible = share, divisible
        self.exceptions: dict[int, int] = {}  # characters to hold out, by digest
        self.classes: set[str | None] = set()  # the labels that have a training record
        self._held_out_digests: set[int] = set()

    def by_hash(self, digest: int, size: int) -> int:
        """Return the characters to hold out of a record, going by its hash alone."""
        if self.divisible and size > LONG_DOCUMENT_CHARS:
            tail = max(MIN_TAIL_CHARS, int(self.share * size))
            return tail if is_held_out(digest, self.share * size / tail) else 0
        return size if is_held_out(digest, self.share) else 0

    def held_chars(self, digest: int, size: int) -> int:
        """Return the characters to hold out of a record, with the exceptions made so far."""
        return self.exceptions[digest] if digest in self.exceptions else self.by_hash(digest, size)

    def may_hold_out(self, digests: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return a mask that covers every record of which `held_chars` holds out anything."""
        chosen = np.array([x for x, count in self.exceptions.items() if count], np.uint64)
        is_low = digests <= np.uint64(math.ceil(self.share * 2**64))
        return is_low | (sizes > LONG_DOCUMENT_CHARS) | np.isin(digests, chosen)

    def decide(self, candidate: Candidate[T]) -> int:
        """Return the characters to hold out, keeping each class's first record for training."""
        digest, label = candidate.digest, candidate.label
        is_first = label is not None and label not in self.classes
        if is_first and digest not in self._held_out_digests:
            self.classes.add(label)
            self.exceptions[digest] = 0
        held_chars = self.held_chars(digest, candidate.size)
        if held_chars and label is not None:
            self._held_out_digests.add(digest)
        return held_chars

    def fit_small_corpus(self, head: list[Candidate[T]]) -> None:
        """Add exceptions, since hashing may hold out none of a small corpus, or too much of it."""
        sizes, first_digests = Counter[int](), dict[str, int]()
        for candidate in head:
            sizes[candidate.digest] += candidate.size
            if candidate.label is not None:
                first_digests.setdefault(candidate.label, candidate.digest)
        total, first_of_class = sizes.total(), set(first_digests.values())
        eligible = sorted(
            (x for x in head if x.digest not in first_of_class), key=lambda x: x.digest
        )
        small = [x for x in eligible if 5 * sizes[x.digest] <= total]
        for candidate in eligible:
            digest, size = candidate.digest, candidate.size
            if 5 * sizes[digest] > total and self.by_hash(digest, size) == size:
                self.exceptions[digest] = 0
        if any(self.by_hash(x.digest, x.size) for x in eligible if x.digest not in self.exceptions):
            return
        if small:
            self.exceptions[small[0].digest] = small[0].size
        elif eligible and self.divisible:
            self.exceptions[eligible[0].digest] = eligible[0].size // 10


def choose_rule(
    candidates: Iterator[Candidate[T]], fraction_read: Callable[[], float], divisible: bool = False
) -> tuple[HoldOutRule, Iterator[Candidate[T]]]:
    """Choose the rule from a corpus's first records. Return it, and all the records again.

    The rule holds out none or all of a record, unless the records are `divisible`. `fraction_read`
    returns the fraction of its files that the reader has consumed.
    """
    head, characters = _look_ahead(candidates, fraction_read)
    rule = HoldOutRule(validation_share(characters), divisible)
    if rule.share == MAX_SHARE:
        rule.fit_small_corpus(head)
    return rule, chain(head, candidates)
