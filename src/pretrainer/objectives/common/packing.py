"""Optional packing of documents, for objectives that otherwise split them into chunks."""

from collections.abc import Sequence

import numpy as np

from pretrainer.core.config import Section
from pretrainer.core.errors import UserError
from pretrainer.data.sampling.windows import PackedWindows
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Objective, Source


class PackingOptions(Section):
    full_sentences: bool = False
    """Whether to pack documents end to end, with a separator token between them, so that every
    example is full."""


class _PackedDocuments:
    """Windows of `length` tokens over the documents, joined by `separator`."""

    def __init__(self, dataset: TokenizedDataset, length: int, separator: int) -> None:
        self._windows = PackedWindows(dataset.texts, length, separator, separator)
        self.length, self.positions = length, self._windows.positions
        self.starts = self._windows.starts

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._windows[index].tokens[1:]

    def join(self, ranges: Sequence[tuple[int, int]]) -> np.ndarray:
        return np.concatenate([window.tokens[1:] for window in self._windows.join(ranges)])


class PackingObjective(Objective):
    """Reads chunks of documents, or packed windows. `Options` must derive from `PackingOptions`."""

    def source(self, records: TokenizedDataset) -> Source:
        if not self.options.full_sentences:
            return self.validation_source(records)
        return _PackedDocuments(records, self.room, self.special_template.after[-1])

    def validation_source(self, dataset: TokenizedDataset) -> Source:
        return self.pieces(dataset, self.room)

    def check_training_data(self, dataset: TokenizedDataset) -> None:
        if self.options.full_sentences and self.data.isolate_documents is True:
            raise UserError(
                "data.isolate_documents: objective.full_sentences joins documents. Remove both; "
                "each example then lies in one document, and its padding is not computed."
            )
        if self.options.full_sentences:
            require_one_window(dataset, self.room)


def require_one_window(dataset: TokenizedDataset, length: int) -> None:
    """Refuse a corpus that is too small to fill one packed example."""
    if dataset.tokens <= length:
        raise UserError(
            f"{dataset.name} is too small: it has {dataset.tokens:,} tokens to train on, and one "
            f"example needs {length + 1:,}. Add text, or lower data.seq_len."
        )
