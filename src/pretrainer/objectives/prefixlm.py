"""One stack that reads a source both ways and then writes its target (Dong et al., 2019)."""

import numpy as np

from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Smoothing, Source, concat_ids
from pretrainer.objectives.common.tabular import OnRows, TableRows, row_lengths


class PrefixModeling(OnRows):
    Options = Smoothing
    layout = "pairs"
    mask = "causal_with_prefix"
    keeps_records_whole = True

    def _too_long(self, records: TokenizedDataset) -> tuple[np.ndarray, np.ndarray]:
        """Mark the rows that are skipped, and those that do not fit."""
        prefixes, targets = row_lengths(records)
        cut = prefixes + targets + len(self.frame.after) - 1 > self.room
        return (prefixes >= self.room) | (cut & (not self.truncates)), cut

    def source(self, records: TokenizedDataset) -> Source:
        return TableRows(records, np.flatnonzero(~self._too_long(records)[0]))

    def truncation_counts(self, records: TokenizedDataset) -> dict[str, int]:
        skipped, cut = self._too_long(records)
        return {"skipped": int(skipped.sum()), "truncated": int((cut & ~skipped).sum())}

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        text, target, _ = source[index]
        prefix = self.framed(text)
        row = concat_ids(prefix, target, self.frame.after)[: self.seq_len + 1]
        written = np.arange(len(row)) >= len(prefix)
        return {
            "inputs": row[:-1],
            "segments": written[:-1].astype(np.int64),
            "labels": np.where(written, row, IGNORE)[1:],
        }

    def prompt(self, example: Example) -> list[int]:
        return example["inputs"][example["segments"] == 0].tolist()
