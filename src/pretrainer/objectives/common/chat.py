"""The base class of the objectives that compute a loss only on the replies in a record."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pretrainer.core.config import Location, Section
from pretrainer.data.preprocess.tokenize_chat import MaskedSequences
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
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


class Replies:
    """The records that fit in `length` tokens, each as a list of (inputs, labels).

    A conversation has one entry, and a preference pair has two. With `truncate`, a record is kept
    if at least one token of its reply fits.
    """

    def __init__(self, dataset: TokenizedDataset, length: int, truncate: bool = False) -> None:
        stores = [dataset.texts, dataset.pairs] if len(dataset.pairs) else [dataset.texts]
        self.sides = [MaskedSequences(dataset, store) for store in stores]
        self.length = length
        self.fingerprint = dataset.fingerprint
        needed = [side.prompt_lengths if truncate else side.lengths - 1 for side in self.sides]
        self.kept = np.flatnonzero(np.max(needed, axis=0) <= length)
        self.lengths = np.max([side.lengths for side in self.sides], axis=0)[self.kept] - 1

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        examples = []
        for side in self.sides:
            ids, scored = (array[: self.length + 1] for array in side[self.kept[index]])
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
        lengths = [Replies(dataset, 2**62).lengths for dataset in datasets]
        return max(min(lm_seq_len, MAX_AUTO_CHAT_LEN), fitting_length(lengths, MAX_AUTO_CHAT_LEN))

    def validation_source(self, dataset: TokenizedDataset) -> Any:
        return Replies(dataset, self.seq_len, self.truncates_long_records)

    def source(self, records: TokenizedDataset) -> Any:
        return self.validation_source(records)

    def truncation_counts(self, dataset: TokenizedDataset) -> dict[str, int]:
        rows = self.validation_source(dataset)
        truncated = int((rows.lengths > self.seq_len).sum())
        return {"skipped": len(dataset.marks) - len(rows), "truncated": truncated}

    def sample_prompt(self, example: Example) -> list[int]:
        return example["inputs"][: np.argmax(example["labels"] != IGNORE) + 1].tolist()
