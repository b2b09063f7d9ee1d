"""The base class of the objectives that read the rows of a table."""

from collections.abc import Sequence

import numpy as np

from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import MAX_AUTO_SEQ_LEN, Objective, Source
from pretrainer.objectives.common.lengths import fitting_length, pair_lengths, text_lengths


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


def _needed_lengths(dataset: TokenizedDataset, rows: np.ndarray, decoder: bool) -> np.ndarray:
    """Return the sequence length that each row needs, with room for special tokens."""
    combine = np.maximum if decoder else np.add
    return 4 + combine(text_lengths(dataset, rows), pair_lengths(dataset, rows))


class TabularObjective(Objective):
    epochs = 10
    dropout = 0.1

    @classmethod
    def auto_seq_len(cls, lm_seq_len: int, datasets: Sequence[TokenizedDataset]) -> int:
        """Fit the longest row, within limits. Spare length is free, as padding is not computed."""
        fitting = fitting_length(datasets, MAX_AUTO_SEQ_LEN, _needed_lengths, cls.decoder)
        if not cls.requirements.keeps_records_whole:
            fitting = min(fitting, MAX_AUTO_SEQ_LEN)
        return max(fitting, super().auto_seq_len(lm_seq_len, datasets))

    def source(self, records: TokenizedDataset) -> Source:
        return TableRows(records)
