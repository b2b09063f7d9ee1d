"""What the objectives on rows of tables have in common."""

from collections.abc import Sequence

import numpy as np

from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import LONGEST_AUTO, Objective, Source, fitting_length


def fitted(first: int, second: int, room: int) -> tuple[int, int]:
    """Return the lengths left when the longer text, or on a tie the second, loses tokens."""
    first = min(first, max(room - second, (room + 1) // 2))
    return first, min(second, room - first)


class TableRows:
    """Some rows of a table, each as (text, second text, mark)."""

    def __init__(
        self, records: TokenizedDataset, kept: np.ndarray | None = None, classes: Sequence[int] = ()
    ) -> None:
        self.records, self.kept, self.classes = records, kept, classes

    def __len__(self) -> int:
        return len(self.records.texts if self.kept is None else self.kept)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray, int | None]:
        records, row = self.records, index if self.kept is None else int(self.kept[index])
        label = self.classes[records.marks[row]] if self.classes else None
        return records.texts[row], records.pairs[row], label


def row_lengths(records: TokenizedDataset) -> tuple[np.ndarray, np.ndarray]:
    return np.diff(records.texts.offsets), np.diff(records.pairs.offsets)


class OnRows(Objective):
    epochs = 10
    dropout = 0.1

    @classmethod
    def auto_seq_len(cls, usual: int, records: Sequence[TokenizedDataset]) -> int:
        """Fit the longest row if that is reasonable; padding is not computed."""
        combine = np.maximum if cls.decoder else np.add
        fitting = fitting_length([4 + combine(*row_lengths(x)) for x in records], LONGEST_AUTO)
        if not cls.keeps_records_whole:
            fitting = min(fitting, LONGEST_AUTO)
        return max(fitting, super().auto_seq_len(usual, records))

    def source(self, records: TokenizedDataset) -> Source:
        return TableRows(records)
