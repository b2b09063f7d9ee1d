"""Digests by which the documents of flat token files are compared with those of other corpora.

A corpus of text stores a digest of each document's text. A flat file has no text, so its documents
have a digest of their ids. Validation data is small enough to be converted either way.
"""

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


def document_digest(ids: np.ndarray) -> int:
    """Return a 64-bit hash of a document's ids that does not depend on their stored type."""
    return xxh3_64_intdigest(np.ascontiguousarray(ids, "<u4").data)


def token_digests(dataset: TokenizedDataset) -> np.ndarray:
    """Return the digests that a dataset's documents would have in a flat token file."""
    if isinstance(dataset, FlatDataset):
        return dataset.digests
    return np.fromiter((document_digest(dataset.texts[x]) for x in range(len(dataset))), np.uint64)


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
