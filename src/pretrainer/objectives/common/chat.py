"""What the objectives share that score only the replies in each record."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pretrainer.core.config import Location, Section
from pretrainer.data.preprocess.tokenize_chat import ScoredRows
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Objective, fitting_length
from pretrainer.tokenization.chat import with_template
from pretrainer.tokenization.tokenizer import Tokenizer

LONGEST_AUTO = 2048


class Templated(Section):
    template: Location = "auto"
    """[The chat template](chat.md#templates), by its name or its file."""


class Replies:
    """The records that fit in `length`, as each side's inputs and labels.

    If they may be truncated, it is enough that a scored token fits.
    """

    def __init__(self, records: TokenizedDataset, length: int, truncate: bool = False) -> None:
        stores = [records.texts, records.pairs] if len(records.pairs) else [records.texts]
        self.sides = [ScoredRows(records, store) for store in stores]
        self.length, self.fingerprint = length, records.fingerprint
        needed = [side.prompts if truncate else side.lengths - 1 for side in self.sides]
        self.kept = np.flatnonzero(np.max(needed, axis=0) <= length)
        self.lengths = np.max([side.lengths for side in self.sides], axis=0)[self.kept] - 1

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        rows = ([x[: self.length + 1] for x in side[self.kept[index]]] for side in self.sides)
        return [(ids[:-1], np.where(scored, ids, IGNORE)[1:]) for ids, scored in rows]


class OnReplies(Objective):
    adds_special_tokens = False
    keeps_records_whole = True
    mask = "causal"
    epochs = 3
    kept_by_model = ("template",)

    @classmethod
    def roles(cls) -> list[str]:
        return [*super().roles(), "im_start", "im_end"]  # for ChatML

    @classmethod
    def fitted(cls, options: Any, tokenizer: Tokenizer) -> Tokenizer:
        if not isinstance(options, Templated):
            return tokenizer
        return with_template(tokenizer, options.template, "objective.template")

    @classmethod
    def auto_seq_len(cls, usual: int, records: Sequence[TokenizedDataset]) -> int:
        lengths = [Replies(part, 2**62).lengths for part in records]
        return max(min(usual, LONGEST_AUTO), fitting_length(lengths, LONGEST_AUTO))

    def validation_source(self, records: TokenizedDataset) -> Any:
        return Replies(records, self.seq_len, self.truncates)

    def source(self, records: TokenizedDataset) -> Any:
        return self.validation_source(records)

    def truncation_counts(self, records: TokenizedDataset) -> dict[str, int]:
        rows = self.validation_source(records)
        cut = int((rows.lengths > self.seq_len).sum())
        return {"skipped": len(records.marks) - len(rows), "truncated": cut}

    def prompt(self, example: Example) -> list[int]:
        return example["inputs"][: np.argmax(example["labels"] != IGNORE) + 1].tolist()
