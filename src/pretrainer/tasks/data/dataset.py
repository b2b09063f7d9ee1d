"""A task's items on disk, and the folds that they fall into."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from pretrainer.core.files import value_digest
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.token_shards import mapped

FACTS = "facts.jsonl"  # a line for each item
INDEX = "items.bin"  # int64: where its line ends, a number for its group, and one for its class


class TaskDataset(TokenizedDataset):
    """Some or all of the items. Each has as many entries in `texts` as its mark says.

    `firsts` gives the first place of each kind of item: with one text, with a score, and so on.
    """

    def __init__(self, folder: Path, manifest: Mapping[str, Any], name: str) -> None:
        super().__init__(folder / "main", manifest["main"], name, manifest["labels"], False)
        self.firsts: dict[str, str] = manifest["firsts"]
        self.class_names: list[str] = manifest["class_names"]
        self.answered: bool = manifest["answered"]
        self.uses = np.array(manifest["uses"], np.int64)
        self._index = mapped(folder / INDEX, "<i8", 3 * len(self.marks)).reshape(-1, 3)
        self._facts = mapped(folder / FACTS, "u1", int(self._index[-1, 0]))
        self.fingerprint = value_digest(self.fingerprint, manifest["facts"])
        self.rows = np.arange(len(self.marks))

    def __len__(self) -> int:
        return len(self.rows)

    def facts(self, index: int) -> dict[str, Any]:
        row = self.rows[index]
        start = self._index[row - 1, 0] if row else 0
        return json.loads(self._facts[start : self._index[row, 0]].tobytes())

    def pieces(self, index: int) -> list[np.ndarray]:
        first, end = self.documents[self.rows[index] : self.rows[index] + 2]
        return [self.texts[number] for number in range(first, end)]

    def target(self, index: int) -> np.ndarray:
        return self.pairs[self.rows[index]] if len(self.pairs) else np.empty(0, np.int64)

    def lengths(self, piece: int) -> np.ndarray:
        """Return the tokens in each item's text of this number, which is 0 where it has none."""
        firsts, offsets = self.documents[self.rows], self.texts.offsets
        numbers = np.minimum(firsts + piece, len(self.texts) - 1)
        return (offsets[numbers + 1] - offsets[numbers]) * (piece < self.marks[self.rows])

    def part(self, indexes: np.ndarray) -> Self:
        part = copy.copy(self)
        part.rows = self.rows[indexes]
        tokens = np.diff(self.texts.offsets[self.documents])
        tokens = tokens + np.diff(self.pairs.offsets) if len(self.pairs) else tokens
        part.tokens = int(tokens[part.rows].sum())
        part.bytes = round(self.bytes * part.tokens / max(1, self.tokens))
        part.fingerprint = value_digest(self.fingerprint, part.rows.tolist())
        return part

    @property
    def groups_and_classes(self) -> np.ndarray:
        return self._index[self.rows, 1:]

    @property
    def digests(self) -> np.ndarray:
        return self._index[self.rows, 1].astype(np.uint64)


def deal_folds(groups: np.ndarray, classes: np.ndarray, count: int) -> np.ndarray:
    """Return each item's fold. The groups are shuffled, and then dealt out class by class.

    A group's number is a digest, so the folds depend on no seed and on no order of the rows.
    """
    _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(classes[firsts], kind="stable"))[members] % count
