"""Measuring records, choosing a sequence length, and truncating a pair of texts to fit it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.indexes import PerRecord, record_histogram

MAX_SKIPPED_SHARE = 0.02  # of the records, unless the user sets `data.long_records`
MAX_FITTED_LENGTH = 2**15


def text_lengths(dataset: TokenizedDataset, rows: np.ndarray) -> np.ndarray:
    """Return the token count of the first text of each of `rows`, or 0 if there are no texts."""
    if not len(dataset.texts):
        return np.zeros_like(rows)
    return dataset.texts.offsets[rows + 1] - dataset.texts.offsets[rows]


def pair_lengths(dataset: TokenizedDataset, rows: np.ndarray) -> np.ndarray:
    """Return the token count of the second text of each of `rows`."""
    return dataset.pairs.offsets[rows + 1] - dataset.pairs.offsets[rows]


def sequence_lengths(
    first: np.ndarray, second: np.ndarray, separator: int, dual: bool
) -> np.ndarray:
    """Return the length of two texts joined by `separator` tokens, or with `dual` the longer's."""
    if dual:
        return np.maximum(first, second)
    return first + second + np.where(second > 0, separator, 0)


def _capped(dataset: Any, rows: np.ndarray, lengths_of: PerRecord, *settings: Any) -> np.ndarray:
    return lengths_of(dataset, rows, *settings).clip(0, MAX_FITTED_LENGTH)


def fitting_length(
    datasets: Sequence[TokenizedDataset], soft_limit: int, lengths_of: PerRecord, *settings: Any
) -> int:
    """Return a power of two that fits every record, as measured by `lengths_of`.

    Above `soft_limit`, it is enough that nearly all records of each dataset fit.
    """
    if not datasets:
        return 2
    longest = fits_most = 0
    for dataset in datasets:
        counts = record_histogram(dataset, _capped, lengths_of, *settings)
        rank = math.ceil((len(dataset) - 1) * (1 - MAX_SKIPPED_SHARE / 2))
        longest = max(longest, len(counts) - 1)
        fits_most = max(fits_most, int(np.searchsorted(np.cumsum(counts), rank, side="right")))
    needed = min(longest, max(soft_limit, fits_most))
    return 1 << (needed - 1).bit_length()


def truncated_pair_lengths(first: int, second: int, room: int) -> tuple[int, int]:
    """Return the lengths of two texts after `longest_first` truncation to `room` tokens.

    On a tie, the second text loses the token.
    """
    first = min(first, max(room - second, (room + 1) // 2))
    return first, min(second, room - first)
