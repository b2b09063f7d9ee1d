"""Supervised fine-tuning: causal language modelling with a loss only on the replies."""

from typing import Any, ClassVar

import numpy as np

from pretrainer.data.sampling.bin_packing import LEFT_OUT, Packs
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Source, concat_ids
from pretrainer.objectives.common.chat import (
    ChatObjective,
    Replies,
    TemplateOptions,
    input_lengths,
    is_kept,
)
from pretrainer.objectives.config import SmoothingOptions


class RowPackingOptions(SmoothingOptions):
    packing: bool = False
    """Whether to [pack](chat.md#packing) whole records into each row. They do not attend to each
    other."""


def _packed_lengths(
    dataset: TokenizedDataset, rows: np.ndarray, length: int, truncate: bool
) -> np.ndarray:
    lengths = input_lengths(dataset, rows).clip(max=length)
    return np.where(is_kept(dataset, rows, length, truncate), lengths, LEFT_OUT)


class _PackedRows:
    def __init__(self, dataset: TokenizedDataset, length: int, truncate: bool) -> None:
        self._rows = Replies(dataset, length, truncate)
        self._packs = Packs(dataset, length, _packed_lengths, length, truncate)

    def __len__(self) -> int:
        return len(self._packs)

    def __getitem__(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        return [self._rows.record(member)[0] for member in self._packs[index]]


class Tokenized(ChatObjective):
    """Trains on rows of `input_ids` and optional `labels`, as a `transformers` Trainer does."""

    Options: ClassVar[Any] = RowPackingOptions
    layout: ClassVar[Any] = "tokens"

    @property
    def isolates_documents(self) -> bool:
        return self.options.packing

    def source(self, records: TokenizedDataset) -> Source:
        if self.options.packing:
            return _PackedRows(records, self.seq_len, self.truncates_long_records)
        return self.validation_source(records)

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
