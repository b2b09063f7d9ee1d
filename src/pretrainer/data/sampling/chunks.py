"""Cuts documents into chunks that never cross a document boundary."""

from array import array
from bisect import bisect_right
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.token_shards import TokenStore


class Span(NamedTuple):
    """A chunk's range in the flat token sequence, and the range of its document."""

    start: int
    stop: int
    first: int  # where the document starts
    end: int  # where the document ends


class TokenChunks:
    """Cuts each document into consecutive chunks of up to `length` tokens.

    `extra` reserves room for that many more tokens per document, such as an EOS token.
    """

    def __init__(self, store: TokenStore, length: int, extra: int = 0) -> None:
        self.store, self.length = store, length
        counts = -(-(np.diff(store.offsets) + extra) // length)
        self._chunks_before = np.concatenate([[0], np.cumsum(counts)])

    def __len__(self) -> int:
        return int(self._chunks_before[-1])

    def span(self, index: int) -> Span:
        document = int(np.searchsorted(self._chunks_before, index, side="right")) - 1
        first, end = (int(offset) for offset in self.store.offsets[document : document + 2])
        start = first + (index - int(self._chunks_before[document])) * self.length
        return Span(start, min(start + self.length, end), first, end)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.store.read(*self.span(index)[:2])


class SentenceChunks:
    """Groups a document's sentences into chunks of up to `length` tokens, cutting longer ones."""

    def __init__(self, dataset: TokenizedDataset, length: int) -> None:
        self.store, self.length = dataset.texts, length
        self._first_sentences, offsets = dataset.documents, self.store.offsets
        self.borders = offsets[self._first_sentences]  # the document boundaries, in tokens
        self._cuts = array("q", [0])
        for first, last in pairwise(self._first_sentences.tolist()):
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

    def next_sentence(self, index: int) -> np.ndarray:
        """Return the sentence after a chunk, or an empty array at the end of the document."""
        start = self._cuts[index + 1]
        end = self.borders[bisect_right(self.borders, self._cuts[index])]
        return self[index + 1][0] if start < end else self[index][0][:0]

    def sample_other_document(
        self, index: int, max_tokens: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Sample consecutive sentences from another document: at least one, up to `max_tokens`.

        The first sentence is drawn uniformly. If there is only one document, it is used itself.
        """
        offsets, total = self.store.offsets, len(self.store)
        document = bisect_right(self.borders, self._cuts[index]) - 1
        first, last = (int(number) for number in self._first_sentences[document : document + 2])
        if offsets[last] - offsets[first] == self.store.tokens:
            first = last = 0
        while True:
            sentence = int(rng.integers(total - (last - first)))
            if sentence >= first:  # skip the chunk's own document
                sentence += last - first
            if (start := int(offsets[sentence])) < offsets[sentence + 1]:
                break
        end = int(self.borders[bisect_right(self.borders, start)])
        stop = offsets[max(bisect_right(offsets, min(start + max_tokens, end)) - 1, sentence + 1)]
        return self.store.read(start, min(int(stop), start + self.length))
