"""Translation, or any other pairs of a source and a target (Vaswani et al., 2017)."""

import numpy as np
from pydantic import Field

from pretrainer.core.config import Auto, Count, Section, value_or
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Source
from pretrainer.objectives.common.tabular import OnRows, TableRows, row_lengths


class Translation(OnRows):
    class Options(Section):
        label_smoothing: float = Field(default=0.1, ge=0, lt=0.5)
        """The probability that the other tokens share."""
        target_len: Count | Auto = "auto"
        """The most tokens in a target. `auto` is `data.seq_len`."""

    layout = "pairs"
    decoder = True
    keeps_records_whole = True
    family = "t5"
    mask = "fully_visible"

    @property
    def _target_len(self) -> int:
        return value_or(self.options.target_len, self.seq_len)

    def widths(self) -> dict[str, int]:
        return {"inputs": self.seq_len, "decoder_inputs": self._target_len}

    def _too_long(self, records: TokenizedDataset) -> np.ndarray:
        sources, targets = row_lengths(records)
        added = len(self.source_to_target([], [])["labels"])
        return (sources > self.room) | (targets + added > self._target_len)

    def source(self, records: TokenizedDataset) -> Source:
        kept = None if self.truncates else np.flatnonzero(~self._too_long(records))
        return TableRows(records, kept)

    def truncation_counts(self, records: TokenizedDataset) -> dict[str, int]:
        return {"truncated" if self.truncates else "skipped": int(self._too_long(records).sum())}

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        text, target, _ = source[index]
        example = self.source_to_target(text[: self.room], target)
        # A target that is cut gets no closing token, which would teach a false end.
        return example | {x: example[x][: self._target_len] for x in ("decoder_inputs", "labels")}
