"""Maps each position of a run to an example. The mapping is stateless, so a run resumes exactly."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

from pretrainer.core.seeds import derive_seed


def permute(index: int, size: int, key: int) -> int:
    """Return element `index` of the pseudorandom permutation of `range(size)` for the seed `key`.

    A Feistel network permutes the smallest range of 4^k numbers that covers `size`, and is applied
    again until the result is below `size`. Time and memory do not depend on `size`.
    """
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_number in range(6):
            mixed = hashlib.blake2b(
                b"%d %d %d" % (key, round_number, right), digest_size=8
            ).digest()
            left, right = right, left ^ (int.from_bytes(mixed, "little") & mask)
        index = left << half | right
        if index < size:
            return index


def shuffled_index(number: int, size: int, source: int, seed: int | None) -> int:
    """Return the index of the example that a source gives after `number` others.

    Each epoch has an order of its own. Without a `seed`, that is the order of the files.
    """
    epoch, index = divmod(number, size)
    return index if seed is None else permute(index, size, derive_seed(seed, source, epoch))


class Interleaver:
    """Interleaves sources evenly, in proportion to their weights."""

    def __init__(self, weights: Sequence[float]) -> None:
        parts = [Fraction(str(weight)) for weight in weights]
        self.shares = [float(part / sum(parts)) for part in parts]
        remaining = list(accumulate(reversed(parts)))[::-1]
        # Each source takes its fraction of the positions that the ones before it leave.
        fractions = (part / rest for part, rest in zip(parts, remaining, strict=True) if rest)
        self._fractions = [fraction.as_integer_ratio() for fraction in fractions]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Interleaver) and self._fractions == other._fractions

    def counts_per_source(self, positions: int) -> list[int]:
        """Return how many of the first `positions` each source fills."""
        counts = [0] * len(self.shares)
        for source, (numerator, denominator) in enumerate(self._fractions):
            counts[source] = positions * numerator // denominator
            positions -= counts[source]
        return counts

    def __call__(self, position: int) -> tuple[int, int]:
        """Return the source that fills `position`, and how many positions it has filled before."""
        before, after = self.counts_per_source(position), self.counts_per_source(position + 1)
        source = next(number for number, count in enumerate(after) if count > before[number])
        return source, before[source]


class Shuffler:
    """Interleaves sources with fixed weights, and reshuffles each per epoch.

    Without weights, the proportions are the sizes, so an epoch has every example exactly once.
    """

    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float] | None, seed: int | None
    ) -> None:
        self._sizes, self._seed = sizes, seed
        self._interleaver = Interleaver(weights or sizes)

    def __call__(self, position: int) -> tuple[int, int]:
        """Return (source, index within the source) for the example at `position`."""
        source, number = self._interleaver(position)
        return source, shuffled_index(number, self._sizes[source], source, self._seed)
