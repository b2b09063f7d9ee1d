"""Computes whatever needs a pass over all records once, and keeps it in the cache.

Each function here takes a dataset, a function and that function's settings. All three make up the
cache key, so the function must depend on nothing else. It must be a named function or a method, and
its settings must be JSON values. A small dataset's results are only kept in memory.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from pretrainer.core.console import notice
from pretrainer.core.files import DamagedFile, read_versioned, value_digest, write_versioned
from pretrainer.data.store.cache import cached
from pretrainer.data.store.mapped_pages import limit_resident_pages
from pretrainer.data.store.token_shards import memory_map

if TYPE_CHECKING:
    from pretrainer.data.store.dataset import TokenizedDataset

T = TypeVar("T")
# Called with (dataset, an array of record numbers, *settings). It returns a value for each record.
PerRecord = Callable[..., np.ndarray]

VERSION = 1  # part of every key: raise it when a cached function changes its result
BLOCK_ROWS = 2**17
MIN_CACHED_ROWS = 2**15
MIN_ANNOUNCED_ROWS = 2**25
VALUES = "values.bin"

_results: WeakKeyDictionary[TokenizedDataset, dict[str, Any]] = WeakKeyDictionary()


def row_blocks(count: int) -> Iterator[np.ndarray]:
    """Yield the numbers below `count` in blocks, for a pass over mapped files in bounded memory."""
    for start in range(0, count, BLOCK_ROWS):
        yield np.arange(start, min(start + BLOCK_ROWS, count))
        limit_resident_pages()


def _function_name(function: Any) -> list[str]:
    assert "<" not in function.__qualname__, "the key would miss what a closure has captured"
    name = [function.__module__, function.__qualname__]
    if hasattr(function, "__self__"):  # a subclass may override what the method calls
        name.append(type(function.__self__).__qualname__)
    return name


def _reject(result: object) -> None:
    raise DamagedFile("An index in the cache has lost its checksums.")


def _compute_once(
    dataset: TokenizedDataset,
    recipe: tuple[Any, ...],
    compute: Callable[[], T],
    build: Callable[[Path], None],
    read: Callable[[Path], T],
) -> T:
    """Return `compute()` for a small dataset, or else `read` the folder that `build` fills."""
    key = value_digest(
        VERSION,
        [dataset.fingerprint, len(dataset), len(dataset.texts), dataset.texts.tokens],
        [_function_name(part) if callable(part) else part for part in recipe],
    )
    results = _results.setdefault(dataset, {})
    if key in results:
        return results[key]
    rows = max(len(dataset), len(dataset.texts))

    def announce_and_build(folder: Path) -> None:
        if rows >= MIN_ANNOUNCED_ROWS:
            notice(f"Building an index of {dataset.name}. Later starts will reuse it.")
        build(folder)

    if rows < MIN_CACHED_ROWS:
        results[key] = compute()
    else:
        results[key] = cached(
            "indexes", key, f"indexing {dataset.name}", announce_and_build, read, _reject
        )
    return results[key]


def cached_value(dataset: TokenizedDataset, function: Callable[..., T], *settings: Any) -> T:
    """Return `function(dataset, *settings)`, which must be a small JSON value."""

    def compute() -> T:
        return function(dataset, *settings)

    def build(folder: Path) -> None:
        write_versioned(folder / "manifest.json", "index", VERSION, {"value": compute()})

    def read(folder: Path) -> T:
        return read_versioned(folder / "manifest.json", "index", VERSION)["value"]

    return _compute_once(dataset, (function, *settings), compute, build, read)


def cached_file(
    dataset: TokenizedDataset, write: Callable[..., None], *settings: Any
) -> np.ndarray:
    """Return the int64 values that `write(dataset, file, *settings)` writes, memory-mapped."""

    def compute() -> np.ndarray:
        file = io.BytesIO()
        write(dataset, file, *settings)
        return np.frombuffer(file.getvalue(), "<i8")

    def build(folder: Path) -> None:
        with (folder / VALUES).open("wb") as file:
            write(dataset, file, *settings)
        length = (folder / VALUES).stat().st_size // 8
        write_versioned(folder / "manifest.json", "index", VERSION, {"length": length})

    def read(folder: Path) -> np.ndarray:
        length = read_versioned(folder / "manifest.json", "index", VERSION)["length"]
        return memory_map(folder / VALUES, "<i8", length) if length else np.empty(0, np.int64)

    return _compute_once(dataset, (write, *settings), compute, build, read)


def write_values(file: BinaryIO, values: Any) -> None:
    file.write(np.asarray(values, "<i8").tobytes())


def _write_blocks(
    dataset: TokenizedDataset, file: BinaryIO, function: Callable[..., Any], *settings: Any
) -> None:
    for block in function(dataset, *settings):
        write_values(file, block)


def cached_array(
    dataset: TokenizedDataset, function: Callable[..., Iterable[Any]], *settings: Any
) -> np.ndarray:
    """Return the blocks of integers that `function(dataset, *settings)` yields, as one array."""
    return cached_file(dataset, _write_blocks, function, *settings)


def running_totals(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield 0 and then the cumulative sum of the blocks' values, block by block."""
    totals = np.zeros(1, np.int64)
    yield totals
    for block in blocks:
        totals = totals[-1] + np.cumsum(block, dtype=np.int64)
        yield totals


def add_counts(counts: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the histogram `counts` with `values` added to it."""
    total = np.bincount(values, minlength=len(counts))
    total[: len(counts)] += counts
    return total


def _evaluate(dataset: Any, function: PerRecord, *settings: Any) -> Iterator[np.ndarray]:
    return (function(dataset, rows, *settings) for rows in row_blocks(len(dataset)))


def _sum(dataset: Any, function: PerRecord, *settings: Any) -> int:
    return sum(int(values.sum()) for values in _evaluate(dataset, function, *settings))


def _max(dataset: Any, function: PerRecord, *settings: Any) -> int:
    blocks = _evaluate(dataset, function, *settings)
    return max((int(values.max()) for values in blocks), default=0)


def _cumsum(dataset: Any, function: PerRecord, *settings: Any) -> Iterator[np.ndarray]:
    return running_totals(_evaluate(dataset, function, *settings))


def _select(dataset: Any, function: PerRecord, *settings: Any) -> Iterator[np.ndarray]:
    return (rows[function(dataset, rows, *settings)] for rows in row_blocks(len(dataset)))


def _histogram(dataset: Any, function: PerRecord, *settings: Any) -> Iterator[np.ndarray]:
    counts = np.zeros(0, np.int64)
    for values in _evaluate(dataset, function, *settings):
        counts = add_counts(counts, values)
    yield counts


def record_sum(dataset: TokenizedDataset, function: PerRecord, *settings: Any) -> int:
    """Return the sum of `function` over all records. For a condition, this counts the records."""
    return cached_value(dataset, _sum, function, *settings)


def record_max(dataset: TokenizedDataset, function: PerRecord, *settings: Any) -> int:
    """Return the largest value of `function`, or 0 if there are no records."""
    return cached_value(dataset, _max, function, *settings)


def record_cumsum(dataset: TokenizedDataset, function: PerRecord, *settings: Any) -> np.ndarray:
    """Return the sum of `function` over the records before each one, and then the total."""
    return cached_array(dataset, _cumsum, function, *settings)


def record_histogram(dataset: TokenizedDataset, function: PerRecord, *settings: Any) -> np.ndarray:
    """Return how many records have each value of `function`, as `np.bincount` does."""
    return cached_array(dataset, _histogram, function, *settings)


def select_records(dataset: TokenizedDataset, condition: PerRecord, *settings: Any) -> np.ndarray:
    """Return the numbers of the records that meet `condition`, in ascending order."""
    return cached_array(dataset, _select, condition, *settings)
