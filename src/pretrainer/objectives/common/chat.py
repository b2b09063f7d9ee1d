"""The base class of the objectives that compute a loss only on the replies in a record."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pretrainer.core.config import Location, Section
from pretrainer.data.preprocess.tokenize_chat import MaskedSequences
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.indexes import record_sum, select_records
from pretrainer.data.store.token_shards import TokenStore
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Objective
from pretrainer.objectives.common.lengths import fitting_length
from pretrainer.objectives.traits import Requirements
from pretrainer.tokenization.chat import with_template
from pretrainer.tokenization.tokenizer import Tokenizer

MAX_AUTO_CHAT_LEN = 2048


class TemplateOptions(Section):
    template: Location = "auto"
    """The name or the file of [the chat template](chat.md#templates)."""


def _stores(dataset: TokenizedDataset) -> list[TokenStore]:
    return [dataset.texts, dataset.pairs] if len(dataset.pairs) else [dataset.texts]


def _tokens_between(dataset: TokenizedDataset, first: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Count the tokens in ranges of spans. Of a preference pair, the longer side counts."""
    return np.max([store.offsets[end] - store.offsets[first] for store in _stores(dataset)], axis=0)


def input_lengths(dataset: TokenizedDataset, rows: np.ndarray) -> np.ndarray:
    """Return each record's number of input tokens, which are all but its last."""
    return _tokens_between(dataset, dataset.documents[rows], dataset.documents[rows + 1]) - 1


def is_kept(dataset: TokenizedDataset, rows: np.ndarray, length: int, truncate: bool) -> np.ndarray:
    """Return which records fit in `length` tokens, or with `truncate`, whose prompts do."""
    if not truncate:
        return input_lengths(dataset, rows) <= length
    prompts = dataset.documents[rows]
    return _tokens_between(dataset, prompts, prompts + 1) <= length


def _is_truncated(dataset: TokenizedDataset, rows: np.ndarray, length: int) -> np.ndarray:
    return is_kept(dataset, rows, length, truncate=True) & (input_lengths(dataset, rows) > length)


class Replies:
    """The records that fit in `length` tokens, each as a list of (inputs, labels).

    A conversation has one entry, and a preference pair has two. With `truncate`, a record is kept
    if at least one token of its reply fits.
    """

    def __init__(self, dataset: TokenizedDataset, length: int, truncate: bool = False) -> None:
        self.sides = [MaskedSequences(dataset, store) for store in _stores(dataset)]
        self.length = length
        self.fingerprint = dataset.fingerprint
        self.kept = select_records(dataset, is_kept, length, truncate)

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        return self.record(self.kept[index])

    def record(self, number: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return a record by its number in the dataset."""
        examples = []
        for side in self.sides:
            ids, scored = (array[: self.length + 1] for array in side[number])
            examples.append((ids[:-1], np.where(scored, ids, IGNORE)[1:]))
        return examples


class ChatObjective(Objective):
    """A causal objective on whole records, whose prompt tokens are not scored."""

    requirements = Requirements(adds_special_tokens=False, keeps_records_whole=True)
    mask = "causal"
    epochs = 3
    options_stored_in_model = ("template",)

    @classmethod
    def tokenizer_roles(cls) -> list[str]:
        return [*super().tokenizer_roles(), "im_start", "im_end"]  # for ChatML

    @classmethod
    def adapt_tokenizer(cls, options: Any, tokenizer: Tokenizer) -> Tokenizer:
        if not isinstance(options, TemplateOptions):
            return tokenizer
        return with_template(tokenizer, options.template, "objective.template")

    @classmethod
    def auto_seq_len(cls, lm_seq_len: int, datasets: Sequence[TokenizedDataset]) -> int:
        fitting = fitting_length(datasets, MAX_AUTO_CHAT_LEN, input_lengths)
        return max(min(lm_seq_len, MAX_AUTO_CHAT_LEN), fitting)

    def validation_source(self, dataset: TokenizedDataset) -> Any:
        return Replies(dataset, self.seq_len, self.truncates_long_records)

    def source(self, records: TokenizedDataset) -> Any:
        return self.validation_source(records)

    def truncation_counts(self, dataset: TokenizedDataset) -> dict[str, int]:
        rows = self.validation_source(dataset)
        truncated = 0
        if self.truncates_long_records:
            truncated = record_sum(dataset, _is_truncated, self.seq_len)
        return {"skipped": len(dataset.marks) - len(rows), "truncated": truncated}

    def sample_prompt(self, example: Example) -> list[int]:
        return example["inputs"][: np.argmax(example["labels"] != IGNORE) + 1].tolist()
