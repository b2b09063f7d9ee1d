"""The base class of the objectives that read the rows of a table."""

from collections.abc import Sequence

import numpy as np

from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import MAX_AUTO_SEQ_LEN, Objective, Source
from pretrainer.objectives.common.lengths import fitting_length


class TableRows:
    """A source of (text, second text, class index). `kept` selects rows, and None keeps all."""

    def __init__(
        self, dataset: TokenizedDataset, kept: np.ndarray | None = None, classes: Sequence[int] = ()
    ) -> None:
        self.dataset = dataset
        self.kept = kept
        self.class_ids = classes

    def __len__(self) -> int:
        return len(self.dataset.texts if self.kept is None else self.kept)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray, int | None]:
        dataset = self.dataset
        row = index if self.kept is None else int(self.kept[index])
        label = self.class_ids[dataset.marks[row]] if self.class_ids else None
        return dataset.texts[row], dataset.pairs[row], label


def row_lengths(dataset: TokenizedDataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the token counts of the first and of the second text of every row."""
    return np.diff(dataset.texts.offsets), np.diff(dataset.pairs.offsets)


class TabularObjective(Objective):
    epochs = 10
    dropout = 0.1

    @classmethod
    def auto_seq_len(cls, lm_seq_len: int, datasets: Sequence[TokenizedDataset]) -> int:
        """Fit the longest row, within limits. Spare length is free, as padding is not computed."""
        combine = np.maximum if cls.decoder else np.add
        fitting = fitting_length(
            [4 + combine(*row_lengths(dataset)) for dataset in datasets], MAX_AUTO_SEQ_LEN
        )
        if not cls.requirements.keeps_records_whole:
            fitting = min(fitting, MAX_AUTO_SEQ_LEN)
        return max(fitting, super().auto_seq_len(lm_seq_len, datasets))

    def source(self, records: TokenizedDataset) -> Source:
        return TableRows(records)
