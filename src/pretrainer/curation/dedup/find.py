"""Finds the duplicates among all shards' documents."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pretrainer.curation.dedup.config import DedupKeys
from pretrainer.engine.base import Engine

RULES = {
    "exact_duplicate": "An earlier document has the same text.",
    "near_duplicate": "An earlier document has nearly the same text.",
}
# One entry for each document that is in a group of duplicates. Documents are numbered over all
# shards in order, counting those that were signed. `original` is the group's document that stays,
# so it equals `document` for that one. `copies` is the size of the group, and is set only for the
# document that stays.
DUPLICATE = np.dtype([("document", "<i8"), ("original", "<i8"), ("exact", "?"), ("copies", "<i8")])


class SignatureWriter:
    """Computes and stores the signatures of one shard's documents, inside that shard's task."""

    def __init__(self, keys: DedupKeys, target: Path) -> None:
        raise NotImplementedError

    def add(self, texts: Sequence[str]) -> None:
        raise NotImplementedError

    def commit(self) -> None:
        raise NotImplementedError


class Duplicates:
    """The result of `find_duplicates`. It is small, and is sent to the tasks that write output."""

    def between(self, start: int, stop: int) -> np.ndarray:
        """Return the `DUPLICATE` entries of the documents `start` to `stop`, sorted by number."""
        raise NotImplementedError


def find_duplicates(
    signatures: Sequence[Path], counts: Sequence[int], keys: DedupKeys, work: Path, engine: Engine
) -> Duplicates:
    """Group the documents of all shards. `counts` has the number of documents in each shard.

    `work` is a folder for these inputs alone. What an interrupted call has left there is reused.
    """
    raise NotImplementedError
