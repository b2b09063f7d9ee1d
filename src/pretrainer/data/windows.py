"""Fixed-length views of tokenized documents: packed for training, one by one for scoring."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from pretrainer.data.pieces import Pieces
from pretrainer.data.shards import TokenStore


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

    def _document_at(self, place: int) -> int:
        offsets, markers = self.store.offsets, self._markers
        return bisect_right(range(len(offsets)), place, key=lambda i: offsets[i] + markers * i) - 1

    def _read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        first, last = self._document_at(start), self._document_at(stop - 1)
        borders = self.store.offsets[first : last + 2] + self._markers * np.arange(first, last + 2)
        places = np.arange(start, stop)
        opens = np.isin(places, borders)
        text = ~opens if self._markers == 1 else ~opens & ~np.isin(places + 1, borders)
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
        self._pieces = Pieces(store, length, extra=end_id is not None)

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
