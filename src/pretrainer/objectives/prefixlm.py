"""Prefix LM: attend to the source bidirectionally, then generate the target (Dong et al., 2019)."""

import numpy as np

from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Source, concat_ids
from pretrainer.objectives.common.tabular import TableRows, TabularObjective, row_lengths
from pretrainer.objectives.config import SmoothingOptions
from pretrainer.objectives.traits import Requirements


class PrefixModeling(TabularObjective):
    Options = SmoothingOptions
    layout = "pairs"
    mask = "causal_with_prefix"
    requirements = Requirements(keeps_records_whole=True)

    def _too_long(self, dataset: TokenizedDataset) -> tuple[np.ndarray, np.ndarray]:
        """Return two masks over the rows: those that are skipped, and those that do not fit."""
        prefixes, targets = row_lengths(dataset)
        too_long = prefixes + targets + len(self.special_template.after) - 1 > self.room
        skipped = prefixes >= self.room
        if not self.truncates_long_records:
            skipped |= too_long
        return skipped, too_long

    def source(self, records: TokenizedDataset) -> Source:
        return TableRows(records, np.flatnonzero(~self._too_long(records)[0]))

    def truncation_counts(self, dataset: TokenizedDataset) -> dict[str, int]:
        skipped, too_long = self._too_long(dataset)
        return {"skipped": int(skipped.sum()), "truncated": int((too_long & ~skipped).sum())}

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
