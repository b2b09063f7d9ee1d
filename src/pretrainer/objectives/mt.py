"""Translation, or any other mapping from a source text to a target (Vaswani et al., 2017)."""

import numpy as np
from pydantic import Field

from pretrainer.core.config import Auto, Count, Section, value_or
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.indexes import record_sum, select_records
from pretrainer.objectives.base import Source
from pretrainer.objectives.common.lengths import pair_lengths, text_lengths
from pretrainer.objectives.common.tabular import TableRows, TabularObjective
from pretrainer.objectives.traits import Requirements


def _fits(dataset: TokenizedDataset, rows: np.ndarray, room: int, target_room: int) -> np.ndarray:
    return (text_lengths(dataset, rows) <= room) & (pair_lengths(dataset, rows) <= target_room)


class Translation(TabularObjective):
    class Options(Section):
        label_smoothing: float = Field(default=0.1, ge=0, lt=0.5)
        """The label smoothing."""
        target_len: Count | Auto = "auto"
        """The maximum number of tokens in a target. `auto` is `data.seq_len`."""

    layout = "pairs"
    decoder = True
    requirements = Requirements(keeps_records_whole=True)
    family = "t5"
    mask = "fully_visible"

    @property
    def _target_len(self) -> int:
        return value_or(self.options.target_len, self.seq_len)

    def max_lengths(self) -> dict[str, int]:
        return {"inputs": self.seq_len, "decoder_inputs": self._target_len}

    @property
    def _target_room(self) -> int:
        return self._target_len - len(self.source_to_target([], [])["labels"])

    def source(self, records: TokenizedDataset) -> Source:
        if self.truncates_long_records:
            return TableRows(records)
        return TableRows(records, select_records(records, _fits, self.room, self._target_room))

    def truncation_counts(self, dataset: TokenizedDataset) -> dict[str, int]:
        too_long = len(dataset) - record_sum(dataset, _fits, self.room, self._target_room)
        return {"truncated" if self.truncates_long_records else "skipped": too_long}

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        text, target, _ = source[index]
        example = self.source_to_target(text[: self.room], target)
        # A truncated target loses its EOS token, which would teach the model to stop early.
        return example | {
            key: example[key][: self._target_len] for key in ("decoder_inputs", "labels")
        }
