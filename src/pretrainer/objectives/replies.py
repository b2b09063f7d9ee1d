"""What the objectives share that score only the replies in each record."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pretrainer.core.config import Location, Section
from pretrainer.data.records import Records
from pretrainer.data.scored import ScoredRows
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Objective
from pretrainer.objectives.collate import Example
from pretrainer.tokenization.chat import with_template
from pretrainer.tokenization.tokenizer import Tokenizer

LONGEST_AUTO = 2048


class Templated(Section):
    template: Location = "auto"
    """[The chat template](chat.md#templates), by its name or its file."""


class Replies:
    """The records with a scored token within `length`, as each side's inputs and labels."""

    def __init__(self, records: Records, length: int) -> None:
        stores = [records.texts, records.pairs] if len(records.pairs) else [records.texts]
        self.sides = [ScoredRows(records, store) for store in stores]
        self.length, self.fingerprint = length, records.fingerprint
        self.kept = np.flatnonzero(np.max([side.prompts for side in self.sides], axis=0) <= length)
        self.lengths = np.max([side.lengths for side in self.sides], axis=0)[self.kept] - 1

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        rows = ([x[: self.length + 1] for x in side[self.kept[index]]] for side in self.sides)
        return [(ids[:-1], np.where(scored, ids, IGNORE)[1:]) for ids, scored in rows]


class OnReplies(Objective):
    frames = False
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
    def auto_seq_len(cls, usual: int, records: Sequence[Records]) -> int:
        longest = max((int(Replies(x, 2**62).lengths.max()) for x in records), default=usual)
        return min(max(usual, 1 << (longest - 1).bit_length()), LONGEST_AUTO)

    def held_out_source(self, records: Records) -> Any:
        return Replies(records, self.seq_len)

    def source(self, records: Records) -> Any:
        return self.held_out_source(records)

    def shortfalls(self, records: Records) -> dict[str, int]:
        rows = Replies(records, self.seq_len)
        cut = int((rows.lengths > self.seq_len).sum())
        return {"skipped": len(records.marks) - len(rows), "truncated": cut}

    def prompt(self, example: Example) -> list[int]:
        return example["inputs"][: np.argmax(example["labels"] != IGNORE) + 1].tolist()
