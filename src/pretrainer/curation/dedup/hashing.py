"""Hashes whole arrays at once. The results are the same on every machine and NumPy version."""

from functools import cache

import numpy as np

MAX_LENGTH = 2**18  # of the values that `hash_spans` takes
_BASE = 0x9E3779B97F4A7C15


def mix(values: np.ndarray) -> np.ndarray:
    """Scramble `uint64` values in place with SplitMix64's finalizer, and return them."""
    values ^= values >> 30
    values *= 0xBF58476D1CE4E5B9
    values ^= values >> 27
    values *= 0x94D049BB133111EB
    values ^= values >> 31
    return values


def random_numbers(count: int) -> np.ndarray:
    """Return the first `count` numbers of one fixed random sequence."""
    return mix(np.arange(1, count + 1, dtype=np.uint64) * _BASE)


@cache
def _powers(base: int) -> np.ndarray:
    return np.cumprod(np.full(MAX_LENGTH, base, np.uint64))


def hash_spans(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each `values[start:stop]`. Zeros at a span's end do not change it.

    The hash is a polynomial modulo 2**64, so any span costs one difference of two prefix sums.
    """
    sums = np.zeros(len(values) + 1, np.uint64)
    np.multiply(values, _powers(_BASE)[: len(values)], out=sums[1:])
    np.cumsum(sums, out=sums)
    hashes = sums.take(stops)
    hashes -= sums.take(starts)
    hashes *= _powers(pow(_BASE, -1, 2**64)).take(starts)
    return mix(hashes)
