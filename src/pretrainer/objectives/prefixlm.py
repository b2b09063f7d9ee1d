"""Prefix LM: attend to the source bidirectionally, then generate the target (Dong et al., 2019)."""

import numpy as np

from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.indexes import record_sum, select_records
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Source, concat_ids
from pretrainer.objectives.common.lengths import pair_lengths, text_lengths
from pretrainer.objectives.common.tabular import TableRows, TabularObjective
from pretrainer.objectives.config import SmoothingOptions
from pretrainer.objectives.traits import Requirements


def _prefix_fits(dataset: TokenizedDataset, rows: np.ndarray, room: int) -> np.ndarray:
    return text_lengths(dataset, rows) < room


def _row_fits(dataset: TokenizedDataset, rows: np.ndarray, room: int, closing: int) -> np.ndarray:
    """Return which rows fit whole, with the `closing` special tokens after the target."""
    lengths = text_lengths(dataset, rows) + pair_lengths(dataset, rows) + closing
    return _prefix_fits(dataset, rows, room) & (lengths - 1 <= room)  # the last is only a label


class PrefixModeling(TabularObjective):
    Options = SmoothingOptions
    layout = "pairs"
    family = "nanochat"
    mask = "causal_with_prefix"
    requirements = Requirements(keeps_records_whole=True)

    def _kept(self, dataset: TokenizedDataset) -> np.ndarray:
        if self.truncates_long_records:
            return select_records(dataset, _prefix_fits, self.room)
        return select_records(dataset, _row_fits, self.room, len(self.special_template.after))

    def source(self, records: TokenizedDataset) -> Source:
        return TableRows(records, self._kept(records))

    def truncation_counts(self, dataset: TokenizedDataset) -> dict[str, int]:
        kept = len(self._kept(dataset))
        whole = record_sum(dataset, _row_fits, self.room, len(self.special_template.after))
        return {"skipped": len(dataset) - kept, "truncated": kept - whole}

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        text, target, _ = source[index]
        prefix = self.framed(text)
        row = concat_ids(prefix, target, self.special_template.after)[: self.seq_len + 1]
        is_target = np.arange(len(row)) >= len(prefix)
        return {
            "inputs": row[:-1],
            "segments": is_target[:-1].astype(np.int64),
            "labels": np.where(is_target, row, IGNORE)[1:],
        }

    def sample_prompt(self, example: Example) -> list[int]:
        return example["inputs"][example["segments"] == 0].tolist()
