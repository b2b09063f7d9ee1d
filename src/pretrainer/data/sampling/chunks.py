"""Documents cut into examples that stay inside them: at any token, or between sentences."""

from array import array
from bisect import bisect_right
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.token_shards import TokenStore


class Span(NamedTuple):
    """A range of the flat tokens, and that of its document."""

    start: int
    stop: int
    first: int
    end: int


class TokenChunks:
    """Each document in consecutive pieces of up to `length` tokens.

    `extra` counts as that many more tokens in each, such as an end that has yet to be added.
    """

    def __init__(self, store: TokenStore, length: int, extra: int = 0) -> None:
        self.store, self.length = store, length
        counts = -(-(np.diff(store.offsets) + extra) // length)
        self._before = np.concatenate([[0], np.cumsum(counts)])

    def __len__(self) -> int:
        return int(self._before[-1])

    def span(self, index: int) -> Span:
        document = int(np.searchsorted(self._before, index, side="right")) - 1
        first, end = (int(offset) for offset in self.store.offsets[document : document + 2])
        start = first + (index - int(self._before[document])) * self.length
        return Span(start, min(start + self.length, end), first, end)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.store.read(*self.span(index)[:2])


class SentenceChunks:
    """Runs of whole sentences of one document, up to `length` tokens. A longer sentence is cut."""

    def __init__(self, records: TokenizedDataset, length: int) -> None:
        self.store, self.length = records.texts, length
        self._firsts, offsets = records.documents, self.store.offsets
        self.borders = offsets[self._firsts]  # in tokens
        self._cuts = array("q", [0])
        for first, last in pairwise(self._firsts.tolist()):
            ends = offsets[first : last + 1].tolist()
            while (start := self._cuts[-1]) < ends[-1]:
                stop = ends[bisect_right(ends, start + length) - 1]
                self._cuts.append(stop if stop > start else start + length)

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def _sentences(self, start: int, stop: int) -> list[np.ndarray]:
        offsets = self.store.offsets
        inside = offsets[bisect_right(offsets, start) : bisect_right(offsets, stop - 1)]
        return [x for x in np.split(self.store.read(start, stop), inside - start) if len(x)]

    def __getitem__(self, index: int) -> list[np.ndarray]:
        return self._sentences(self._cuts[index], self._cuts[index + 1])

    def sequel(self, index: int) -> np.ndarray:
        """Return the sentence after a run, which is empty at its document's end."""
        start, end = (
            self._cuts[index + 1],
            self.borders[bisect_right(self.borders, self._cuts[index])],
        )
        return self[index + 1][0] if start < end else self[index][0][:0]

    def elsewhere(self, index: int, room: int, rng: np.random.Generator) -> np.ndarray:
        """Return sentences of another document: as many as fit in `room`, and at least one.

        Every sentence is as likely to be the first. A lone document has to lend its own.
        """
        offsets, total = self.store.offsets, len(self.store)
        own = bisect_right(self.borders, self._cuts[index]) - 1
        first, last = (int(number) for number in self._firsts[own : own + 2])
        if offsets[last] - offsets[first] == self.store.tokens:
            first = last = 0
        while True:
            sentence = int(rng.integers(total - (last - first)))
            sentence += (last - first) * (sentence >= first)
            if (start := int(offsets[sentence])) < offsets[sentence + 1]:
                break
        end = int(self.borders[bisect_right(self.borders, start)])
        stop = offsets[max(bisect_right(offsets, min(start + room, end)) - 1, sentence + 1)]
        return self.store.read(start, min(int(stop), start + self.length))
