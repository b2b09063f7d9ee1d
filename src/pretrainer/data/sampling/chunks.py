"""Cuts documents into chunks that never cross a document boundary."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np

from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.indexes import cached_array, row_blocks, running_totals
from pretrainer.data.store.mapped_pages import limit_resident_pages

BLOCK_SENTENCES = 2**18
MIN_VECTORIZED_DOCUMENTS = 16  # for fewer, a loop over their chunks is faster
SEARCH_BLOCK = 256  # values that are looked up in a mapped index before its pages may be unmapped


class Span(NamedTuple):
    """A chunk's range in the flat token sequence, and the range of its document."""

    start: int
    stop: int
    first: int  # where the document starts
    end: int  # where the document ends


def _last_at_most(
    value_at: Callable[[np.ndarray], np.ndarray], count: int, limits: np.ndarray
) -> np.ndarray:
    """For each limit, find the last of `count` ascending values that does not exceed it.

    `np.searchsorted` would first copy an index that is not contiguous in memory.
    """
    found = np.zeros(len(limits), np.int64)
    for start in range(0, len(limits), SEARCH_BLOCK):
        block, indices = limits[start : start + SEARCH_BLOCK], found[start : start + SEARCH_BLOCK]
        for bit in reversed(range(count.bit_length())):
            candidates = np.minimum(indices + (1 << bit), count - 1)
            np.copyto(indices, candidates, where=value_at(candidates) <= block)
        limit_resident_pages()
    return found


class Chunks:
    """Consecutive chunks that cover the `positions` of a source. `Lanes` reads parts of them.

    A subclass also has `starts`, for the first position of some chunks, and `indices_at`, for the
    chunks that hold some positions.
    """

    def __init__(self, positions: int) -> None:
        self.positions = positions
        self._limits = 0, positions

    def within(self, start: int, stop: int) -> Self:
        """Return a view in which each chunk has only its positions from `start` up to `stop`."""
        view = copy(self)
        view._limits = start, stop
        return view

    def _clip(self, start: int, stop: int) -> tuple[int, int]:
        return max(start, self._limits[0]), min(stop, self._limits[1])


def _chunks_before(dataset: TokenizedDataset, length: int, extra: int) -> Iterator[np.ndarray]:
    offsets = dataset.texts.offsets
    sizes = (offsets[rows + 1] - offsets[rows] for rows in row_blocks(len(dataset.texts)))
    return running_totals(-(-(size + extra) // length) for size in sizes)


class TokenChunks(Chunks):
    """Cuts each document into consecutive chunks of up to `length` tokens.

    `extra` reserves room for that many more tokens per document, such as an EOS token.
    """

    def __init__(self, dataset: TokenizedDataset, length: int, extra: int = 0) -> None:
        super().__init__(dataset.texts.tokens + extra * len(dataset.texts))
        self.store, self.length, self._extra = dataset.texts, length, extra
        self._chunks_before = cached_array(dataset, _chunks_before, length, extra)

    def __len__(self) -> int:
        return int(self._chunks_before[-1])

    def _document_starts(self, documents: np.ndarray) -> np.ndarray:
        return self.store.offsets[documents] + self._extra * documents

    def starts(self, indices: np.ndarray) -> np.ndarray:
        documents = _last_at_most(self._chunks_before.__getitem__, len(self.store), indices)
        earlier = indices - self._chunks_before[documents]
        return self._document_starts(documents) + earlier * self.length

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        documents = _last_at_most(self._document_starts, len(self.store), positions)
        earlier = (positions - self._document_starts(documents)) // self.length
        return self._chunks_before[documents] + earlier

    def span_with_extra(self, index: int) -> Span:
        """Return a chunk's range, which reaches beyond its document if it has `extra` tokens."""
        document = int(np.searchsorted(self._chunks_before, index, side="right")) - 1
        first, end = (int(offset) for offset in self.store.offsets[document : document + 2])
        shift = self._extra * document
        start = first + shift + (index - int(self._chunks_before[document])) * self.length
        start, stop = self._clip(start, start + self.length)
        return Span(start - shift, min(stop - shift, end + self._extra), first, end)

    def span(self, index: int) -> Span:
        start, stop, first, end = self.span_with_extra(index)
        return Span(start, min(stop, end), first, end)

    def __getitem__(self, index: int) -> Any:
        return self.store.read(*self.span(index)[:2])


def _document_borders(dataset: TokenizedDataset) -> Iterator[np.ndarray]:
    """Yield the position of each document's first token, and then the number of tokens."""
    for rows in row_blocks(len(dataset.documents)):
        yield dataset.texts.offsets[dataset.documents[rows]]


def _cut_documents(offsets: np.ndarray, borders: np.ndarray, length: int) -> np.ndarray:
    """Return where each chunk ends, given the boundaries of the sentences and of the documents.

    Each round cuts the next chunk of all documents that have tokens left.
    """
    cuts = []
    starts, ends = borders[:-1], borders[1:]
    while True:
        unfinished = starts < ends
        starts, ends = starts[unfinished], ends[unfinished]
        if len(starts) < MIN_VECTORIZED_DOCUMENTS:
            break
        limits = np.minimum(starts + length, ends)
        stops = offsets[np.searchsorted(offsets, limits, side="right") - 1]
        starts = np.where(stops > starts, stops, starts + length)
        cuts.append(starts)
    rest = []
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        first, last = np.searchsorted(offsets, [start, end], side="right")
        boundaries = offsets[first - 1 : last].tolist()
        while start < end:
            stop = boundaries[bisect_right(boundaries, start + length) - 1]
            start = stop if stop > start else start + length
            rest.append(start)
    return np.sort(np.concatenate([*cuts, np.array(rest, np.int64)]))


def _chunk_borders(dataset: TokenizedDataset, length: int) -> Iterator[np.ndarray]:
    """Yield the position of each chunk's first token, and then the number of tokens."""
    first_sentences = dataset.documents
    yield np.zeros(1, np.int64)
    start = 0
    while start < len(first_sentences) - 1:
        block = first_sentences[start : start + BLOCK_SENTENCES + 1]
        count = max(1, bisect_right(block, block[0] + BLOCK_SENTENCES) - 1)
        offsets = np.array(dataset.texts.offsets[block[0] : block[count] + 1])
        yield _cut_documents(offsets, offsets[block[: count + 1] - block[0]], length)
        start += count
        limit_resident_pages()


class SentenceChunks(Chunks):
    """Groups a document's sentences into chunks of up to `length` tokens, cutting longer ones."""

    def __init__(self, dataset: TokenizedDataset, length: int) -> None:
        super().__init__(dataset.texts.tokens)
        self.store, self.length = dataset.texts, length
        self._first_sentences = dataset.documents
        self.borders = cached_array(dataset, _document_borders)
        self._cuts = cached_array(dataset, _chunk_borders, length)

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def _sentence_range(self, position: int) -> tuple[int, int]:
        """Return the first sentence of the document that holds a token, and that of the next."""
        document = bisect_right(self.borders, position) - 1
        first, last = self._first_sentences[document : document + 2].tolist()
        return first, last

    def starts(self, indices: np.ndarray) -> np.ndarray:
        return self._cuts[indices]

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        return _last_at_most(self.starts, len(self), positions)

    def _range(self, index: int) -> tuple[int, int]:
        return self._clip(int(self._cuts[index]), int(self._cuts[index + 1]))

    def __getitem__(self, index: int) -> list[np.ndarray]:
        return self._sentences(*self._range(index))

    def _sentences(self, start: int, stop: int) -> list[np.ndarray]:
        offsets, within = self.store.offsets, self._sentence_range(start)
        first, last = (bisect_right(offsets, position, *within) for position in (start, stop - 1))
        sentences = np.split(self.store.read(start, stop), offsets[first:last] - start)
        return [sentence for sentence in sentences if len(sentence)]

    def next_sentence(self, index: int) -> np.ndarray:
        """Return the sentence after a chunk, or an empty array at the end of the document."""
        start = self._range(index)[1]
        if start == self.borders[bisect_right(self.borders, self._cuts[index])]:
            return self[index][0][:0]
        cuts = self._cuts[index + 1 : index + 3].tolist()
        return self._sentences(start, next(cut for cut in cuts if cut > start))[0]

    def sample_other_document(
        self, index: int, max_tokens: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Sample consecutive sentences from another document: at least one, up to `max_tokens`.

        The first sentence is drawn uniformly. If there is only one document, it is used itself.
        """
        offsets, total = self.store.offsets, len(self.store)
        first, last = self._sentence_range(self._cuts[index])
        if offsets[last] - offsets[first] == self.store.tokens:
            first = last = 0
        while True:
            sentence = int(rng.integers(total - (last - first)))
            if sentence >= first:  # skip the chunk's own document
                sentence += last - first
            if (start := int(offsets[sentence])) < offsets[sentence + 1]:
                break
        _, last = self._sentence_range(start)
        fitting = bisect_right(offsets, start + max_tokens, sentence, last + 1) - 1
        stop = offsets[max(fitting, sentence + 1)]
        return self.store.read(start, min(int(stop), start + self.length))
