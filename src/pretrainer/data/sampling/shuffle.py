"""Which example stands at each position of a run. Nothing here has state."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

from pretrainer.core.seeds import derive_seed


def permute(index: int, size: int, key: int) -> int:
    """Return element `index` of the permutation of range(size) that `key` names.

    A Feistel network permutes the smallest range of 4^k numbers that holds `size`, and is applied
    again until the result falls inside. Time and memory do not depend on `size`.
    """
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(6):
            mixed = hashlib.blake2b(b"%d %d %d" % (key, turn, right), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(mixed, "little") & mask)
        index = left << half | right
        if index < size:
            return index


class Shuffler:
    """Interleaves sources evenly in the given proportions, each reshuffled at each of its epochs.

    Without weights the proportions are the sizes, so an epoch holds every example once.
    """

    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float] | None, seed: int | None
    ) -> None:
        """Without a `seed`, each source stays in its own order."""
        self.sizes, self.seed = list(sizes), seed
        parts = [Fraction(str(weight)) for weight in weights or sizes]
        left = list(accumulate(reversed(parts)))[::-1]
        self.shares = [float(part / left[0]) for part in parts]
        # Each source takes its fraction of the positions that the ones before it leave.
        fractions = (part / rest for part, rest in zip(parts, left, strict=True))
        self._fractions = [fraction.as_integer_ratio() for fraction in fractions]

    def drawn(self, positions: int) -> list[int]:
        """Return how many of the first `positions` each source fills."""
        counts = []
        for numerator, denominator in self._fractions:
            counts.append(positions * numerator // denominator)
            positions -= counts[-1]
        return counts

    def __call__(self, position: int) -> tuple[int, int]:
        """Return the source and the index in it of the example at `position`."""
        before, after = self.drawn(position), self.drawn(position + 1)
        source = next(number for number, count in enumerate(after) if count > before[number])
        epoch, index = divmod(before[source], self.sizes[source])
        if self.seed is None:
            return source, index
        return source, permute(index, self.sizes[source], derive_seed(self.seed, source, epoch))
