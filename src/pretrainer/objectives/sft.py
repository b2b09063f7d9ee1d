"""Chat and instruction tuning: causal language modelling on the replies alone."""

from typing import Any, ClassVar

import numpy as np

from pretrainer.data.sampling.bin_packing import Packs
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Smoothing, Source, concat_ids
from pretrainer.objectives.common.chat import OnReplies, Replies, Templated


class RowPacking(Smoothing):
    packing: bool = False
    """[Fill each row](chat.md#packing) with whole records, which do not see each other."""


class _PackedRows:
    def __init__(self, rows: Replies) -> None:
        self._rows, self._packs = rows, Packs(rows.lengths.clip(max=rows.length), rows.length)

    def __len__(self) -> int:
        return len(self._packs)

    def __getitem__(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        return [self._rows[member][0] for member in self._packs[index]]


class Tokenized(OnReplies):
    """Rows of `input_ids`, and perhaps `labels`, as they were prepared for the Trainer."""

    Options: ClassVar[Any] = RowPacking
    layout: ClassVar[Any] = "tokens"

    @property
    def isolates(self) -> bool:
        return self.options.packing

    def source(self, records: TokenizedDataset) -> Source:
        rows = self.validation_source(records)
        return _PackedRows(rows) if self.options.packing else rows

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        inputs, labels = zip(*source[index], strict=True)
        example = {"inputs": concat_ids(*inputs), "labels": concat_ids(*labels)}
        if self.isolates:
            example["documents"] = np.repeat(np.arange(len(inputs)), list(map(len, inputs)))
            example["positions"] = concat_ids(*(np.arange(len(part)) for part in inputs))
        return example


class ChatTuning(Tokenized):
    class Options(RowPacking, Templated):
        pass

    layout = "conversations"
