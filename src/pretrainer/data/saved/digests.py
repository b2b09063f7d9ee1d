"""Digests by which the documents of flat token files are compared with those of other corpora.

A corpus of text stores a digest of each document's text. A flat file has no text, so its documents
have a digest of their ids. Validation data is small enough to be converted either way.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from pretrainer.core.files import value_digest
from pretrainer.data.readers.base import content_digest
from pretrainer.data.saved.ranges import RangeDataset
from pretrainer.data.store.cache import cached
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.tokenization.tokenizer import Tokenizer


class FlatDataset(RangeDataset):
    """The documents of flat token files, whose `digests` are made from their ids."""


def span_digests(ids: np.ndarray, spans: Iterable[tuple[int, int]]) -> list[int]:
    """Return a 64-bit hash of each (start, stop) span of `ids`, whatever their stored type."""
    words = ids.astype("<u4").data
    return [xxh3_64_intdigest(words[start:stop]) for start, stop in spans]


def token_digests(dataset: TokenizedDataset) -> np.ndarray:
    """Return the digests that a dataset's documents would have in a flat token file."""
    if isinstance(dataset, FlatDataset):
        return dataset.digests
    documents = (dataset.texts[index] for index in range(len(dataset)))
    return np.fromiter((span_digests(ids, [(0, len(ids))])[0] for ids in documents), np.uint64)


def text_digests(dataset: TokenizedDataset, tokenizer: Tokenizer) -> np.ndarray:
    """Return the digests that a dataset's records would have in a corpus of text."""
    if not isinstance(dataset, FlatDataset):
        return dataset.digests

    def build(folder: Path) -> None:
        texts = (tokenizer.decode(dataset.texts[x].tolist()) for x in range(len(dataset)))
        np.save(folder / "digests.npy", np.fromiter(map(content_digest, texts), np.uint64))

    def read(folder: Path) -> np.ndarray:
        return np.load(folder / "digests.npy")

    key = value_digest("text digests", dataset.fingerprint, tokenizer.fingerprint)
    return cached("overlaps", key, f"decoding {dataset.name}", build, read)


def is_among(digests: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return which of `digests` occur in the sorted array `known`."""
    if not len(known):
        return np.zeros(len(digests), bool)
    return known[np.searchsorted(known, digests).clip(max=len(known) - 1)] == digests
