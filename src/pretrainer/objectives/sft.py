"""Supervised fine-tuning: causal language modelling with a loss only on the replies."""

from typing import Any, ClassVar

import numpy as np

from pretrainer.data.sampling.bin_packing import Packs
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Source, concat_ids
from pretrainer.objectives.common.chat import ChatObjective, Replies, TemplateOptions
from pretrainer.objectives.config import SmoothingOptions


class RowPackingOptions(SmoothingOptions):
    packing: bool = False
    """Whether to [pack](chat.md#packing) whole records into each row. They do not attend to each
    other."""


class _PackedRows:
    def __init__(self, rows: Replies) -> None:
        self._rows = rows
        self._packs = Packs(rows.lengths.clip(max=rows.length), rows.length)

    def __len__(self) -> int:
        return len(self._packs)

    def __getitem__(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        return [self._rows[member][0] for member in self._packs[index]]


class Tokenized(ChatObjective):
    """Trains on rows of `input_ids` and optional `labels`, as a `transformers` Trainer does."""

    Options: ClassVar[Any] = RowPackingOptions
    layout: ClassVar[Any] = "tokens"

    @property
    def isolates_documents(self) -> bool:
        return self.options.packing

    def source(self, records: TokenizedDataset) -> Source:
        rows = self.validation_source(records)
        return _PackedRows(rows) if self.options.packing else rows

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        inputs, labels = zip(*source[index], strict=True)
        example = {"inputs": concat_ids(*inputs), "labels": concat_ids(*labels)}
        if self.isolates_documents:
            example["documents"] = np.repeat(np.arange(len(inputs)), list(map(len, inputs)))
            example["positions"] = concat_ids(*(np.arange(len(part)) for part in inputs))
        return example


class ChatTuning(Tokenized):
    """Trains on conversations, which go through a chat template."""

    class Options(RowPackingOptions, TemplateOptions):
        pass

    layout = "conversations"
