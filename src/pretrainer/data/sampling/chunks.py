"""Cuts documents into chunks that never cross a document boundary."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.indexes import cached_array, row_blocks, running_totals
from pretrainer.data.store.mapped_pages import limit_resident_pages

BLOCK_SENTENCES = 2**18
MIN_VECTORIZED_DOCUMENTS = 16  # for fewer, a loop over their chunks is faster


class Span(NamedTuple):
    """A chunk's range in the flat token sequence, and the range of its document."""

    start: int
    stop: int
    first: int  # where the document starts
    end: int  # where the document ends


def _chunks_before(dataset: TokenizedDataset, length: int, extra: int) -> Iterator[np.ndarray]:
    offsets = dataset.texts.offsets
    sizes = (offsets[rows + 1] - offsets[rows] for rows in row_blocks(len(dataset.texts)))
    return running_totals(-(-(size + extra) // length) for size in sizes)


class TokenChunks:
    """Cuts each document into consecutive chunks of up to `length` tokens.

    `extra` reserves room for that many more tokens per document, such as an EOS token.
    """

    def __init__(self, dataset: TokenizedDataset, length: int, extra: int = 0) -> None:
        self.store, self.length = dataset.texts, length
        self._chunks_before = cached_array(dataset, _chunks_before, length, extra)

    def __len__(self) -> int:
        return int(self._chunks_before[-1])

    def span(self, index: int) -> Span:
        document = int(np.searchsorted(self._chunks_before, index, side="right")) - 1
        first, end = (int(offset) for offset in self.store.offsets[document : document + 2])
        start = first + (index - int(self._chunks_before[document])) * self.length
        return Span(start, min(start + self.length, end), first, end)

    def __getitem__(self, index: int) -> np.ndarray:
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


class SentenceChunks:
    """Groups a document's sentences into chunks of up to `length` tokens, cutting longer ones."""

    def __init__(self, dataset: TokenizedDataset, length: int) -> None:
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

    def __getitem__(self, index: int) -> list[np.ndarray]:
        start, stop = int(self._cuts[index]), int(self._cuts[index + 1])
        offsets, within = self.store.offsets, self._sentence_range(start)
        first, last = (bisect_right(offsets, position, *within) for position in (start, stop - 1))
        sentences = np.split(self.store.read(start, stop), offsets[first:last] - start)
        return [sentence for sentence in sentences if len(sentence)]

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
