"""Documents in pieces, or end to end so that every example is full."""

import numpy as np

from pretrainer.core.config import Section
from pretrainer.core.errors import UserError
from pretrainer.data.sampling.windows import PackedWindows
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Objective, Source


class Packing(Section):
    full_sentences: bool = False
    """Pack documents, with the closing token between them, so that every example is full."""


class _Packed:
    """Documents end to end, with the closing token between them."""

    def __init__(self, records: TokenizedDataset, length: int, separator: int) -> None:
        self._windows = PackedWindows(records.texts, length, separator, separator)

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._windows[index].tokens[1:]


class Packable(Objective):
    """Reads documents in pieces, which may cross documents if the options, a Packing, say so."""

    def source(self, records: TokenizedDataset) -> Source:
        if not self.options.full_sentences:
            return self.validation_source(records)
        return _Packed(records, self.room, self.frame.after[-1])

    def validation_source(self, records: TokenizedDataset) -> Source:
        return self.pieces(records, self.room)

    def check(self, records: TokenizedDataset) -> None:
        if self.options.full_sentences and self.data.isolate_documents is True:
            raise UserError(
                "data.isolate_documents: objective.full_sentences joins documents. Remove both; "
                "each example then lies in one document, and its padding is not computed."
            )
        if self.options.full_sentences:
            require_one_window(records, self.room)


def require_one_window(records: TokenizedDataset, length: int) -> None:
    if records.tokens <= length:
        raise UserError(
            f"{records.name} is too small: it has {records.tokens:,} tokens to train on, and one "
            f"example needs {length + 1:,}. Add text, or lower data.seq_len."
        )
