"""The sources of the retrieval task: pairs to train on, and a corpus to search.

Both rest on indexes that are built once per dataset and then memory-mapped.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pretrainer.data.store.indexes import (
    cached_array,
    cached_value,
    record_max,
    row_blocks,
    select_records,
)
from pretrainer.data.store.mapped_pages import limit_resident_pages
from pretrainer.tasks.data.dataset import TaskDataset
from pretrainer.tasks.data.retrieval import NO_PASSAGE, text_id

SORTED_AT_ONCE = 2**22  # the items that an index holds in memory while it is built


class Text(NamedTuple):
    """A query or a passage."""

    content: str
    tokens: np.ndarray  # without a prefix and without special tokens
    is_query: bool


class _ItemTexts:
    """The texts of one item: its query, and then its passages."""

    def __init__(self, dataset: TaskDataset, row: int) -> None:
        self._dataset, self._row = dataset, row
        facts = dataset.facts(row)
        self._contents: list[str] = facts["texts"]
        first_negative = 1 if facts["pair"][1] == NO_PASSAGE else 2
        self.negatives = range(first_negative, len(self._contents))

    def __getitem__(self, number: int) -> Text:
        tokens = self._dataset.text_tokens(self._row, number)
        return Text(self._contents[number], tokens, number == 0)


def has_positive(dataset: TaskDataset, rows: np.ndarray) -> np.ndarray:
    return dataset.hashes(rows)[:, 1] != NO_PASSAGE


def _num_negatives(dataset: TaskDataset, rows: np.ndarray) -> np.ndarray:
    return dataset.num_texts(rows) - 1 - has_positive(dataset, rows)


def _positive_entries(dataset: TaskDataset, rows: np.ndarray) -> np.ndarray:
    return dataset.hashes(rows)[has_positive(dataset, rows)]


def _negative_entries(dataset: TaskDataset, rows: np.ndarray) -> np.ndarray:
    return np.column_stack([dataset.hashes(rows)[:, 0], rows])[_num_negatives(dataset, rows) > 0]


def _sorted_entries(
    dataset: TaskDataset, entries_of: Callable[..., np.ndarray]
) -> Iterator[np.ndarray]:
    """Yield the distinct (query id, value) entries in order, one range of ids at a time."""
    parts = max(1, -(-len(dataset) // SORTED_AT_ONCE))
    width = (2**63 - 1) // parts
    for part in range(parts):
        blocks = [np.empty((0, 2), np.int64)]
        for rows in row_blocks(len(dataset)):
            block = entries_of(dataset, rows)
            blocks.append(block[np.minimum(block[:, 0] // width, parts - 1) == part])
        entries = np.concatenate(blocks)
        entries = entries[np.lexsort(entries.T[::-1])]
        yield entries[np.diff(entries, axis=0, prepend=-1).any(1)]


class _QueryIndex:
    """Maps the id of a query to the values that `entries_of` gives for it."""

    def __init__(self, dataset: TaskDataset, entries_of: Callable[..., np.ndarray]) -> None:
        entries = cached_array(dataset, _sorted_entries, entries_of)
        self._queries, self._values = np.asarray(entries).reshape(-1, 2).T

    def __getitem__(self, query: int) -> np.ndarray:
        return self._values[bisect_left(self._queries, query) : bisect_right(self._queries, query)]


def _negatives_alone(dataset: TaskDataset, rows: np.ndarray) -> np.ndarray:
    return ~has_positive(dataset, rows)


def max_negatives(dataset: TaskDataset, limit: int) -> int:
    """Return an upper bound, of at most `limit`, on the number of negatives of a pair."""
    if record_max(dataset, _negatives_alone):  # a pair may collect them from many rows
        return limit
    return min(limit, record_max(dataset, _num_negatives))


def _count_passages(dataset: TaskDataset, limit: int) -> int:
    passages: set[str] = set()
    for row in range(len(dataset)):
        limit_resident_pages()
        passages.update(dataset.facts(row)["texts"][1:])
        if len(passages) >= limit:
            return limit
    return len(passages)


def count_passages(dataset: TaskDataset, limit: int) -> int:
    """Count the distinct passages and negatives, up to `limit`."""
    return cached_value(dataset, _count_passages, limit)


class TrainingPairs:
    """The pairs of a query and a relevant passage, and what the whole dataset says of a query."""

    def __init__(self, dataset: TaskDataset) -> None:
        self._dataset = dataset
        self._rows = select_records(dataset, has_positive)
        self._negative_rows = _QueryIndex(dataset, _negative_entries)
        self.positives = _QueryIndex(dataset, _positive_entries)  # ids of the relevant passages

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> _ItemTexts:
        return _ItemTexts(self._dataset, int(self._rows[index]))

    def draw(self, index: int, count: int, rng: np.random.Generator) -> list[Text]:
        """Return a pair's query and passage, and up to `count` of its negatives.

        A pair without negatives of its own draws from the other items with the same query.
        """
        pair = self[index]
        items = [pair]
        if not pair.negatives:
            rows = self._negative_rows[text_id(pair[0].content)]
            chosen = rng.choice(len(rows), min(count, len(rows)), replace=False)
            items = [_ItemTexts(self._dataset, int(row)) for row in rows[chosen]]
        pool = [(item, number) for item in items for number in item.negatives]
        negatives = [pool[n] for n in rng.permutation(len(pool))[:count]]
        return [pair[0], pair[1], *(item[number] for item, number in negatives)]


def _distinct_texts(dataset: TaskDataset) -> Iterator[np.ndarray]:
    """Yield (id, item, number in the item) for each distinct query and passage, longest first."""
    found: dict[tuple[bool, int], tuple[int, ...]] = {}
    for row in range(len(dataset)):
        limit_resident_pages()
        for number, content in enumerate(dataset.facts(row)["texts"]):
            if (key := (number == 0, text_id(content))) not in found:
                found[key] = (-len(dataset.text_tokens(row, number)), key[1], row, number)
    yield np.array(sorted(found.values()), np.int64).reshape(-1, 4)[:, 1:]


class SearchCorpus:
    """The distinct queries and passages of a dataset, so that each is encoded once.

    It is empty if the labels were read and no query has a relevant passage.
    """

    def __init__(self, dataset: TaskDataset) -> None:
        self.dataset = dataset
        self._entries = cached_array(dataset, _distinct_texts).reshape(-1, 3)
        if dataset.answered and not record_max(dataset, has_positive):
            self._entries = self._entries[:0]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Text:
        _, row, number = self._entries[index].tolist()
        return _ItemTexts(self.dataset, row)[number]

    @property
    def is_query(self) -> np.ndarray:
        return self._entries[:, 2] == 0

    def positions(self, queries: bool) -> dict[int, int]:
        """Map the id of each query, or else of each passage, to its position among those."""
        ids = self._entries[self.is_query == queries, 0].tolist()
        return dict(zip(ids, range(len(ids)), strict=True))
