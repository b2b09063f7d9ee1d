"""Fixed-length windows over documents: packed for training, or one document each for evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from pretrainer.data.sampling.chunks import TokenChunks
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.token_shards import TokenStore

DOCUMENTS_PER_PAGE = 256  # the index entries in a 4 KiB page
MAX_INTERPOLATED_RANGE = 2**18  # documents
MAX_INTERPOLATIONS = 8


@dataclass(frozen=True)
class Window:
    """The tokens of one example. `tokens[:-1]` are the inputs and `tokens[1:]` the targets."""

    tokens: np.ndarray
    starts_document: np.ndarray  # True at the first token of each document


class PackedWindows:
    """Concatenates all documents and cuts them into windows of `length` targets, with no padding.

    Each document starts with `start_id`, and ends with `end_id` if that is a different token.
    Neighbouring windows share one token, so every token is a target once. The last window wraps
    around to the start of the data.
    """

    def __init__(self, store: TokenStore, length: int, start_id: int, end_id: int) -> None:
        self.store, self.length = store, length
        self.start_id, self.end_id = start_id, end_id
        self._num_special = 1 if start_id == end_id else 2
        self.positions = store.tokens + self._num_special * len(store)

    def __len__(self) -> int:
        return -(-self.positions // self.length)

    def __getitem__(self, index: int) -> Window:
        return self._window(index * self.length, self.length)

    def shifted(self, index: int, offset: int) -> Window:
        """Return the window that starts `offset` tokens after the one at `index`."""
        return self._window((index * self.length + offset) % self.positions, self.length)

    def starts(self, indices: np.ndarray) -> np.ndarray:
        return indices * self.length

    def join(self, ranges: Sequence[tuple[int, int]]) -> list[Window]:
        """Return the parts of an example that consists of several (start, number of targets)."""
        return [self._window(start, length) for start, length in ranges]

    def _window(self, start: int, length: int) -> Window:
        parts = []
        missing = length + 1
        while missing:
            stop = min(start + missing, self.positions)
            parts.append(self._read(start, stop))
            missing -= stop - start
            start = 0
        tokens, opens = (np.concatenate(column) for column in zip(*parts, strict=True))
        return Window(tokens, opens)

    def _start_of(self, document: int) -> int:
        return int(self.store.offsets[document]) + self._num_special * document

    def _starts(self, first: int, last: int) -> np.ndarray:
        """Return where the documents `first` to `last`, inclusive, begin in the packed sequence."""
        return self.store.offsets[first : last + 1] + self._num_special * np.arange(first, last + 1)

    def _document_at(self, position: int) -> int:
        """Find the document that holds `position`, reading few pages of the memory-mapped index.

        Every search starts with the same bisections, so their pages stay in the page cache. The
        rest of a large index may not. There, interpolation finds the right page in two or three
        reads, where bisection would take ten.
        """
        low, high = 0, len(self.store)
        while high - low > MAX_INTERPOLATED_RANGE:
            middle = (low + high) // 2
            low, high = (middle, high) if self._start_of(middle) <= position else (low, middle)
        for attempt in count():
            if attempt < MAX_INTERPOLATIONS:
                begin, end = self._start_of(low), self._start_of(high)
                guess = low + (high - low) * (position - begin) // (end - begin)
            else:  # very uneven lengths defeat interpolation
                guess = (low + high) // 2
            first = guess - guess % DOCUMENTS_PER_PAGE
            last = min(first + DOCUMENTS_PER_PAGE, len(self.store))
            if position < self._start_of(first):
                high = first
            elif position >= self._start_of(last):
                low = last
            else:
                break
        return first + int(np.searchsorted(self._starts(first, last), position, side="right")) - 1

    def _read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a range of the packed sequence, and a mask of the tokens that start a document."""
        first = self._document_at(start)
        last = first + 1
        while self._start_of(last) < stop:
            last = min(2 * last - first, len(self.store))
        borders = self._starts(first, last)
        is_border = np.zeros(stop - start + 1, bool)
        is_border[borders[(borders >= start) & (borders <= stop)] - start] = True
        opens, ends = is_border[:-1], is_border[1:]
        is_text = ~opens if self._num_special == 1 else ~opens & ~ends
        tokens = np.where(opens, self.start_id, self.end_id)
        skipped = int(self.store.offsets[first]) + max(start - int(borders[0]) - 1, 0)
        tokens[is_text] = self.store.read(skipped, skipped + int(is_text.sum()))
        return tokens, opens


class DocumentWindows(TokenChunks):
    """Cuts each document into its own windows of up to `length` targets.

    A document starts with `start_id`, and ends with `end_id` if one is given.
    """

    def __init__(
        self, dataset: TokenizedDataset, length: int, start_id: int, end_id: int | None = None
    ) -> None:
        super().__init__(dataset, length, extra=0 if end_id is None else 1)
        self.start_id, self.end_id = start_id, end_id

    def __getitem__(self, index: int) -> Window:
        start, stop, first, end = self.span_with_extra(index)
        tokens = self.store.read(max(start - 1, first), min(stop, end))
        if start == first:
            tokens = np.concatenate([[self.start_id], tokens])
        if self.end_id is not None and stop > end:
            tokens = np.append(tokens, self.end_id)
        return Window(tokens, (np.arange(len(tokens)) == 0) & (start == first))
