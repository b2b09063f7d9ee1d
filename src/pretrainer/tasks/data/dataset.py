"""A task's tokenized items on disk, and their assignment to cross-validation folds."""

import copy
import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from pretrainer.core.files import value_digest
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.indexes import row_blocks
from pretrainer.data.store.token_shards import memory_map

FACTS = "facts.jsonl"  # one line of JSON per item
INDEX = "items.bin"  # three int64 per item: the end of its line, its group's hash, its class's


class TaskDataset(TokenizedDataset):
    """A task's items, or a subset of them. An item's mark is its number of texts in `texts`.

    `firsts` maps each kind of item, such as "one text" or "score", to where it first occurs. `rows`
    has the numbers of the items in this subset.
    """

    def __init__(self, folder: Path, manifest: Mapping[str, Any], name: str) -> None:
        super().__init__(folder / "main", manifest["main"], name, manifest["labels"], False)
        self.first_places: dict[str, str] = manifest["firsts"]
        self.class_names: list[str] = manifest["class_names"]
        self.answered: bool = manifest["answered"]
        self.label_counts = np.array(manifest["uses"], np.int64)
        self._index = memory_map(folder / INDEX, "<i8", 3 * len(self.marks)).reshape(-1, 3)
        self._facts = memory_map(folder / FACTS, "u1", int(self._index[-1, 0]))
        self.fingerprint = value_digest(self.fingerprint, manifest["facts"])
        self.rows: np.ndarray | range = range(len(self.marks))
        self._whole: TaskDataset | None = None  # the dataset that this is a subset of

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_subset(self) -> bool:
        return self._whole is not None

    @cached_property
    def documents(self) -> np.ndarray:
        return super().documents if self._whole is None else self._whole.documents

    def _stored_rows(self, indexes: np.ndarray) -> np.ndarray:
        return indexes if isinstance(self.rows, range) else self.rows[indexes]

    def facts(self, index: int) -> dict[str, Any]:
        """Return an item's labels and other metadata, as in `Item.facts`."""
        row = self.rows[index]
        start = self._index[row - 1, 0] if row else 0
        return json.loads(self._facts[start : self._index[row, 0]].tobytes())

    def token_ids(self, index: int) -> list[np.ndarray]:
        """Return the token ids of each of an item's texts."""
        first, end = self.documents[self.rows[index] : self.rows[index] + 2]
        return [self.texts[number] for number in range(first, end)]

    def text_tokens(self, index: int, text_index: int) -> np.ndarray:
        """Return the token ids of an item's text number `text_index`."""
        return self.texts[int(self.documents[self.rows[index]]) + text_index]

    def num_texts(self, indexes: np.ndarray) -> np.ndarray:
        return self.marks[self._stored_rows(indexes)]

    def hashes(self, indexes: np.ndarray) -> np.ndarray:
        """Return the hashes of each item's group and class, or the ids in its `pair`."""
        return self._index[self._stored_rows(indexes), 1:]

    def target(self, index: int) -> np.ndarray:
        """Return the token ids of an item's target, which are empty if the task has no targets."""
        return self.pairs[self.rows[index]] if len(self.pairs) else np.empty(0, np.int64)

    def lengths(self, indexes: np.ndarray, text_index: int) -> np.ndarray:
        """Return the token count of each item's text number `text_index`, or 0 if it has none."""
        rows, offsets = self._stored_rows(indexes), self.texts.offsets
        numbers = np.minimum(self.documents[rows] + text_index, len(self.texts) - 1)
        return np.where(text_index < self.marks[rows], offsets[numbers + 1] - offsets[numbers], 0)

    def total_lengths(self, indexes: np.ndarray) -> np.ndarray:
        """Return the token count of all of each item's texts together, without its target."""
        rows, offsets = self._stored_rows(indexes), self.texts.offsets
        return offsets[self.documents[rows + 1]] - offsets[self.documents[rows]]

    def target_lengths(self, indexes: np.ndarray) -> np.ndarray:
        if not len(self.pairs):
            return np.zeros_like(indexes)
        rows = self._stored_rows(indexes)
        return self.pairs.offsets[rows + 1] - self.pairs.offsets[rows]

    def describe_subset(self, indexes: np.ndarray) -> dict[str, Any]:
        """Return the `tokens` and the `fingerprint` of the subset with the given items."""
        tokens = 0
        # Runs store this fingerprint. It is `value_digest(self.fingerprint, rows)`, in blocks.
        digest = hashlib.sha256(f'["{self.fingerprint}", ['.encode())
        for block in row_blocks(len(indexes)):
            chosen = indexes[block]
            tokens += int((self.total_lengths(chosen) + self.target_lengths(chosen)).sum())
            if block[0]:
                digest.update(b", ")
            digest.update(json.dumps(self._stored_rows(chosen).tolist())[1:-1].encode())
        digest.update(b"]]")
        return {"tokens": tokens, "fingerprint": digest.hexdigest()[:32]}

    def subset(self, indexes: np.ndarray, description: Mapping[str, Any] | None = None) -> Self:
        """Return the subset with the given items. It shares the files of this dataset.

        `description` is the result of `describe_subset`, if that is already known.
        """
        description = description or self.describe_subset(indexes)
        part = copy.copy(self)
        part._whole = self
        part.rows = self._stored_rows(indexes)
        part.tokens, part.fingerprint = description["tokens"], description["fingerprint"]
        part.bytes = round(self.bytes * part.tokens / max(1, self.tokens))
        return part

    @property
    def groups_and_classes(self) -> np.ndarray:
        return self._index[:, 1:] if self._whole is None else self._index[self.rows, 1:]

    @property
    def digests(self) -> np.ndarray:
        return self.groups_and_classes[:, 0].astype(np.uint64)


def assign_folds(groups: np.ndarray, classes: np.ndarray, count: int) -> np.ndarray:
    """Return each item's fold, keeping groups together and stratifying by class.

    Groups are ordered by their hash, so the folds do not depend on a seed or on the row order.
    """
    _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(classes[firsts], kind="stable"))[members] % count


def link_groups(queries: np.ndarray, passages: np.ndarray, max_size: int) -> np.ndarray:
    """Return a group for each pair of ids, such that no two groups share a query or a passage.

    The passage id 0 links nothing. A group of over `max_size` pairs is divided by query.
    """
    query_ids, nodes = np.unique(queries, return_inverse=True)
    _, firsts, members = np.unique(passages, return_index=True, return_inverse=True)
    others = np.where(passages == 0, nodes, nodes[firsts][members])
    # Union-find on all pairs at once: hook the larger root to the smaller, and flatten the trees.
    roots = np.arange(len(query_ids))
    while ((left := roots[nodes]) != (right := roots[others])).any():
        np.minimum.at(roots, np.maximum(left, right), np.minimum(left, right))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return np.where(np.bincount(left)[left] > max_size, queries, query_ids[left])
