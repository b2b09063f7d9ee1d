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


class Shuffler:
    """Interleaves sources evenly in proportion to their weights, and reshuffles each per epoch.

    Without weights, the proportions are the sizes, so an epoch has every example exactly once.
    """

    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float] | None, seed: int | None
    ) -> None:
        """Without a `seed`, the sources are interleaved but not shuffled."""
        self.sizes, self.seed = list(sizes), seed
        parts = [Fraction(str(weight)) for weight in weights or sizes]
        remaining = list(accumulate(reversed(parts)))[::-1]
        self.shares = [float(part / remaining[0]) for part in parts]
        # Each source takes its fraction of the positions that the ones before it leave.
        fractions = (part / rest for part, rest in zip(parts, remaining, strict=True))
        self._fractions = [fraction.as_integer_ratio() for fraction in fractions]

    def counts_per_source(self, positions: int) -> list[int]:
        """Return how many of the first `positions` each source fills."""
        counts = []
        for numerator, denominator in self._fractions:
            counts.append(positions * numerator // denominator)
            positions -= counts[-1]
        return counts

    def __call__(self, position: int) -> tuple[int, int]:
        """Return (source, index within the source) for the example at `position`."""
        before, after = self.counts_per_source(position), self.counts_per_source(position + 1)
        source = next(number for number, count in enumerate(after) if count > before[number])
        epoch, index = divmod(before[source], self.sizes[source])
        if self.seed is None:
            return source, index
        return source, permute(index, self.sizes[source], derive_seed(self.seed, source, epoch))
