"""Fixed-length views of tokenized documents: packed for training, one by one for scoring."""

from dataclasses import dataclass
from itertools import count

import numpy as np

from pretrainer.data.sampling.chunks import TokenChunks
from pretrainer.data.store.token_shards import TokenStore

DOCUMENTS_PER_PAGE = 256  # entries of the document index in 4 KiB
MAX_INTERPOLATED_RANGE = 2**18  # documents
MAX_INTERPOLATIONS = 8


@dataclass(frozen=True)
class Window:
    """Inputs and, one place later, their targets. `opens` marks the tokens that open a document."""

    tokens: np.ndarray
    opens: np.ndarray


class PackedWindows:
    """All documents end to end, cut into windows of `length` targets with no padding.

    Each document follows `start_id` and, if that is another token, is closed by `end_id`.
    Neighbouring windows share one token, so every token is a target once. The sequence is a ring:
    the last window is completed from the beginning.
    """

    def __init__(self, store: TokenStore, length: int, start_id: int, end_id: int) -> None:
        self.store, self.length = store, length
        self.start_id, self.end_id = start_id, end_id
        self._markers = 1 if start_id == end_id else 2
        self.tokens = store.tokens + self._markers * len(store)

    def __len__(self) -> int:
        return -(-self.tokens // self.length)

    def __getitem__(self, index: int) -> Window:
        parts = []
        start, missing = index * self.length, self.length + 1
        while missing:
            stop = min(start + missing, self.tokens)
            parts.append(self._read(start, stop))
            start, missing = 0, missing - (stop - start)
        tokens, opens = (np.concatenate(column) for column in zip(*parts, strict=True))
        return Window(tokens, opens)

    def _start_of(self, document: int) -> int:
        return int(self.store.offsets[document]) + self._markers * document

    def _starts(self, first: int, last: int) -> np.ndarray:
        """Return where the documents `first` to `last`, inclusive, begin in the packed sequence."""
        return self.store.offsets[first : last + 1] + self._markers * np.arange(first, last + 1)

    def _document_at(self, place: int) -> int:
        """Find the document that holds `place`, reading few pages of the memory-mapped index.

        Every search starts with the same bisections, so their pages stay in the page cache. The
        rest of a large index may not. There, interpolation finds the right page in two or three
        reads, where bisection would take ten.
        """
        low, high = 0, len(self.store)
        while high - low > MAX_INTERPOLATED_RANGE:
            middle = (low + high) // 2
            low, high = (middle, high) if self._start_of(middle) <= place else (low, middle)
        for attempt in count():
            if attempt < MAX_INTERPOLATIONS:
                begin, end = self._start_of(low), self._start_of(high)
                guess = low + (high - low) * (place - begin) // (end - begin)
            else:  # very uneven lengths defeat interpolation
                guess = (low + high) // 2
            first = guess - guess % DOCUMENTS_PER_PAGE
            last = min(first + DOCUMENTS_PER_PAGE, len(self.store))
            if place < self._start_of(first):
                high = first
            elif place >= self._start_of(last):
                low = last
            else:
                break
        return first + int(np.searchsorted(self._starts(first, last), place, side="right")) - 1

    def _read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        first = self._document_at(start)
        last = first + 1
        while self._start_of(last) < stop:
            last = min(2 * last - first, len(self.store))
        borders = self._starts(first, last)
        is_border = np.zeros(stop - start + 1, bool)
        is_border[borders[(borders >= start) & (borders <= stop)] - start] = True
        opens, closes = is_border[:-1], is_border[1:]
        text = ~opens if self._markers == 1 else ~opens & ~closes
        tokens = np.where(opens, self.start_id, self.end_id)
        skipped = int(self.store.offsets[first]) + max(start - int(borders[0]) - 1, 0)
        tokens[text] = self.store.read(skipped, skipped + int(text.sum()))
        return tokens, opens


class DocumentWindows:
    """Each document after `start_id`, and before any `end_id`, in windows of `length` targets."""

    def __init__(
        self, store: TokenStore, length: int, start_id: int, end_id: int | None = None
    ) -> None:
        self.store, self.length, self.start_id, self.end_id = store, length, start_id, end_id
        self._pieces = TokenChunks(store, length, extra=end_id is not None)

    def __len__(self) -> int:
        return len(self._pieces)

    def __getitem__(self, index: int) -> Window:
        start, stop, first, _ = self._pieces.span(index)
        tokens = self.store.read(max(start - 1, first), stop)
        if start == first:
            tokens = np.concatenate([[self.start_id], tokens])
        if self.end_id is not None and stop - start < self.length:
            tokens = np.append(tokens, self.end_id)
        return Window(tokens, (np.arange(len(tokens)) == 0) & (start == first))
