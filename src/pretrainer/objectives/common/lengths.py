"""Choosing a sequence length, and truncating a pair of texts to fit it."""

from collections.abc import Sequence

import numpy as np

MAX_SKIPPED_SHARE = 0.02  # of the records, unless the user sets `data.long_records`
MAX_FITTED_LENGTH = 2**15


def fitting_length(lengths: Sequence[np.ndarray], soft_limit: int) -> int:
    """Return a power of two that fits every record, given each dataset's record lengths.

    Above `soft_limit`, it is enough that nearly all records fit.
    """
    longest = max((int(part.max()) for part in lengths), default=2)
    quantiles = (np.quantile(part, 1 - MAX_SKIPPED_SHARE / 2, method="higher") for part in lengths)
    fits_most = max(map(int, quantiles), default=2)
    needed = min(longest, max(soft_limit, min(fits_most, MAX_FITTED_LENGTH)))
    return 1 << (needed - 1).bit_length()


def truncated_pair_lengths(first: int, second: int, room: int) -> tuple[int, int]:
    """Return the lengths of two texts after `longest_first` truncation to `room` tokens.

    On a tie, the second text loses the token.
    """
    first = min(first, max(room - second, (room + 1) // 2))
    return first, min(second, room - first)
