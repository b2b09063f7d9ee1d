"""Samples the passages that the linear classifier is trained on."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pretrainer.curation.filters.classifier.linear import BUCKETS, document_digest, features
from pretrainer.data.readers.base import content_digest

PASSAGE_CHARS = 1000
MAX_PASSAGES = 4000  # of each side
MIN_PASSAGE_WORDS = 5
MAX_READ_CHARS = 2**28
SIGNATURE_SIZE = 48
MIN_COPY_SIMILARITY = 0.7
MIN_BOILERPLATE_COPIES = 25


class Passage(NamedTuple):
    """A part of a document. The fields are in the order in which passages are preferred."""

    position: int  # among its document's passages
    digest: int
    document: int  # its document's digest
    text: str


def _cut(text: str, size: float) -> list[str]:
    """Cut a text into equal parts of about `size` characters."""
    count = max(1, round(len(text) / size))
    return [text[len(text) * i // count : len(text) * (i + 1) // count] for i in range(count)]


def _with_enough_words(passages: Sequence[Passage]) -> list[Passage]:
    rows = features(passage.text for passage in passages)
    return [passages[i] for i, buckets in rows if len(buckets) >= 2 * MIN_PASSAGE_WORDS - 1]


def _split(text: str) -> Iterator[Passage]:
    document = document_digest(text)
    by_digest = {content_digest(part): part for part in _cut(text, PASSAGE_CHARS)}
    for position, digest in enumerate(sorted(by_digest)[:MAX_PASSAGES]):
        yield Passage(position, digest, document, by_digest[digest])


def choose_passages(texts: Iterable[str]) -> list[Passage]:
    """Return a sample of different passages, evenly from all documents and whatever their order."""
    chosen: dict[int, Passage] = {}
    size = 0
    for text in texts:
        for passage in _split(text):
            chosen[passage.digest] = min(passage, chosen.get(passage.digest, passage))
        if len(chosen) > 4 * MAX_PASSAGES:
            chosen = {x.digest: x for x in heapq.nsmallest(MAX_PASSAGES, chosen.values())}
        size += len(text)
        if size > MAX_READ_CHARS:
            break
    return _with_enough_words(heapq.nsmallest(MAX_PASSAGES, chosen.values()))


def shortened_like(examples: list[Passage], sample: Sequence[Passage]) -> list[Passage]:
    """Cut the examples to the length that is usual in the sample, if that is shorter.

    The scores of short texts scatter more, which must not be taken for low quality.
    """
    size = float(np.median([len(passage.text) for passage in sample]))
    parts = [
        Passage(position, content_digest(part), example.document, part)
        for example in examples
        for position, part in enumerate(_cut(example.text, size))
    ]
    shortened = _with_enough_words(heapq.nsmallest(MAX_PASSAGES, parts))
    return shortened if len(shortened) > len(examples) else examples


def find_originals(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Return the number of each passage, or of its first near copy, given their features.

    Duplicates are removed only later. The model would learn a repeated text of the input by heart,
    and remove every copy, however good it is. That is right only for boilerplate.
    """
    signatures = np.full((len(rows), SIGNATURE_SIZE), BUCKETS, np.int32)
    for signature, buckets in zip(signatures, rows, strict=True):
        pairs = buckets[1::2].astype(np.int32)
        np.minimum.at(signature, pairs // 2 % SIGNATURE_SIZE, pairs)
    originals = np.arange(len(rows))
    for row, signature in enumerate(signatures):
        if originals[row] == row:
            is_filled = signature < BUCKETS
            shared = (signatures == np.where(is_filled, signature, -1)).sum(1, dtype=np.uint8)
            copies = np.flatnonzero(shared >= MIN_COPY_SIMILARITY * is_filled.sum())
            if len(copies) < MIN_BOILERPLATE_COPIES:
                originals[copies[copies > row]] = row
    return originals
