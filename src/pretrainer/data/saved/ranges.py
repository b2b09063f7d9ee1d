"""Presents ranges of a token sequence as a dataset, without copying the tokens."""

from collections.abc import Callable, Mapping

import numpy as np

from pretrainer.core.files import value_digest
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.token_shards import TokenStore

ReadTokens = Callable[[int, int], np.ndarray]  # returns the ids from a start to a stop


class RangeStore(TokenStore):
    """A token store whose document `i` begins at `starts[i]` in the sequence that `source` reads.

    `offsets` and `byte_offsets` hold the tokens and bytes before each document, then the totals.
    """

    def __init__(
        self,
        source: ReadTokens,
        starts: np.ndarray,
        offsets: np.ndarray,
        byte_offsets: np.ndarray,
        fingerprint: str,
    ) -> None:
        self._source, self._starts = source, starts
        self.offsets, self.byte_offsets, self.fingerprint = offsets, byte_offsets, fingerprint
        self.tokens, self.bytes = int(offsets[-1]), int(byte_offsets[-1])

    def read(self, start: int, stop: int) -> np.ndarray:
        if stop > self.tokens:
            raise IndexError(f"token {stop - 1} is past the end")
        parts = [np.empty(0, np.int64)]
        document = int(np.searchsorted(self.offsets, start, side="right")) - 1
        while start < stop:
            count = min(stop, int(self.offsets[document + 1])) - start
            first = int(self._starts[document]) + start - int(self.offsets[document])
            parts.append(self._source(first, first + count))
            start += count
            document += 1
        return np.concatenate(parts)


def select_documents(store: TokenStore, chosen: np.ndarray) -> RangeStore:
    """Return a store of only the documents with the indices `chosen`."""

    def totals(before: np.ndarray) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(before[chosen + 1] - before[chosen])])

    return RangeStore(
        store.read,
        store.offsets[chosen],
        totals(store.offsets),
        totals(store.byte_offsets),
        value_digest(store.fingerprint, chosen.tolist()),
    )


class RangeDataset(TokenizedDataset):
    """A dataset that is made from stores and arrays, instead of from a folder."""

    def __init__(
        self,
        name: str,
        texts: TokenStore,
        digests: np.ndarray,
        chinese: bool,
        pairs: TokenStore | None = None,
        marks: np.ndarray | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        nothing = np.empty(0, np.int64)
        self.name, self.labels, self.chinese = name, labels or {}, chinese
        self.texts, self._record_digests = texts, digests
        self.pairs = select_documents(texts, nothing) if pairs is None else pairs
        self.marks = nothing if marks is None else marks
        self.tokens = self.texts.tokens + self.pairs.tokens
        self.bytes = self.texts.bytes + self.pairs.bytes
        self.fingerprint = value_digest(
            texts.fingerprint, self.pairs.fingerprint, self.marks.tolist(), list(self.labels)
        )

    @property
    def digests(self) -> np.ndarray:
        return self._record_digests


def select_records(dataset: TokenizedDataset, records: np.ndarray) -> RangeDataset:
    """Return a dataset of only the records with these indices, which must be in rising order."""
    items = records
    if len(dataset.texts) != len(dataset):  # a record is several sentences or spans
        is_chosen = np.isin(np.arange(len(dataset)), records)
        items = np.flatnonzero(np.repeat(is_chosen, dataset.marks))
    return RangeDataset(
        dataset.name,
        select_documents(dataset.texts, items),
        dataset.digests[records],
        dataset.chinese,
        select_documents(dataset.pairs, items) if len(dataset.pairs) else None,
        dataset.marks[records] if len(dataset.marks) else None,
        dataset.labels,
    )
