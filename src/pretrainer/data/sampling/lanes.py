"""Reads a source at a length that changes during the run, without repeating or losing a token.

Shuffled examples cannot do this: the short ones that are left when a stage ends lie scattered, and
do not make long ones. So the source is divided into many consecutive *lanes*. Each lane is read
from its start to its end, and the lanes take turns in a random order. What is left of a lane is
always one range of tokens, which can be cut at any length.
"""

import hashlib
from bisect import bisect_right
from functools import lru_cache
from typing import Any, Self

import numpy as np

from pretrainer.core.seeds import derive_seed

# These decide the order of the examples, so they are part of a run's format.
MAX_LANES = 2**16
MIN_LANES = 32  # for a source that has `SHORTEST_LANE` examples for each
USUAL_LANE, SHORTEST_LANE = 16, 4  # in examples of the longest length


def supports_lanes(source: Any) -> bool:
    """Return whether a source holds running text, either packed (`join`) or in chunks."""
    return hasattr(source, "positions") and (hasattr(source, "join") or hasattr(source, "within"))


def lane_borders(source: Any, shuffled: bool) -> np.ndarray:
    """Return where each lane starts, and where the last ends. `source` has the longest length."""
    size = len(source)
    count = max(size // USUAL_LANE, min(MIN_LANES, size // SHORTEST_LANE), 1) if shuffled else 1
    count = min(count, MAX_LANES)
    return np.append(source.starts(np.arange(count) * size // count), source.positions)


def _random_integers(seed: int, count: int) -> np.ndarray:
    """Return random 63-bit numbers that, unlike NumPy's, no release of a library can change."""
    data = hashlib.shake_128(b"%d" % seed).digest(8 * count)
    return (np.frombuffer(data, "<u8") >> 1).astype(np.int64)


class _Turns:
    """The order in which lanes give their examples.

    In each round, a lane gives one example or none. Its turns are spread evenly over the rounds, so
    all lanes run out together, and every part of an epoch is a fair sample of the source.
    """

    def __init__(self, counts: np.ndarray, seed: int) -> None:
        self.total = int(counts.sum())
        self._counts, self._seed = counts, seed
        self._rounds = max(1, int(counts.max()))
        self._offsets = _random_integers(seed, len(counts)) % self._rounds
        self._round = (0, counts * 0, counts[:0])  # the last that was looked up

    def _given_before(self, round_number: int) -> np.ndarray:
        return (round_number * self._counts + self._offsets) // self._rounds

    def _round_of(self, turn: int) -> tuple[int, np.ndarray, np.ndarray]:
        """Return the round's first turn, what each lane gave before it, and its lanes in order."""
        first, given, lanes = self._round
        if not first <= turn < first + len(lanes):
            rounds = range(self._rounds)
            number = bisect_right(rounds, turn, key=lambda x: self._given_before(x).sum()) - 1
            given = self._given_before(number)
            lanes = np.flatnonzero(self._given_before(number + 1) > given)
            keys = _random_integers(derive_seed(self._seed, number), len(lanes))
            first, lanes = int(given.sum()), lanes[np.argsort(keys, stable=True)]
            self._round = first, given, lanes
        return first, given, lanes

    def __getitem__(self, turn: int) -> tuple[int, int]:
        """Return the lane whose turn it is, and the number of examples that it has given before."""
        first, given, lanes = self._round_of(turn)
        lane = int(lanes[turn - first])
        return lane, int(given[lane])

    def given(self, turns: int) -> np.ndarray:
        """Return how many examples each lane gives in the first `turns`."""
        if turns >= self.total:
            return self._counts
        first, given, lanes = self._round_of(turns)
        return given + np.bincount(lanes[: turns - first], minlength=len(given))


class _PackedEpoch:
    """The full windows that are left in the lanes. Their short ends are joined, and come last."""

    def __init__(self, source: Any, starts: np.ndarray, ends: np.ndarray, seed: int) -> None:
        self._source, self._starts, self._ends = source, starts, ends
        counts, self._tails = np.divmod(ends - starts, source.length)
        self._turns = _Turns(counts, seed)
        self._tails_through = np.cumsum(self._tails)
        self.size = self._turns.total + -(-int(self._tails_through[-1]) // source.length)

    def _tail_tokens(self, windows: int) -> np.ndarray:
        """Return how many tokens of each lane's short end the first `windows` hold."""
        tokens = (windows - self._turns.total) * self._source.length
        return np.clip(tokens - (self._tails_through - self._tails), 0, self._tails)

    def __getitem__(self, number: int) -> tuple[Any, int]:
        length = self._source.length
        if number < self._turns.total:
            lane, given = self._turns[number]
            ranges = [(int(self._starts[lane]) + given * length, length)]
        else:
            before = self._tail_tokens(number)
            starts, sizes = (
                self._ends - self._tails + before,
                self._tail_tokens(number + 1) - before,
            )
            ranges = [(int(starts[lane]), int(sizes[lane])) for lane in np.flatnonzero(sizes)]
            if missing := length - int(sizes.sum()):  # as without lanes, the last one wraps around
                ranges.append((0, missing))
        return [self._source.join(ranges)], 0

    def starts_after(self, count: int) -> np.ndarray:
        whole = self._turns.given(count) * self._source.length
        return self._starts + whole + self._tail_tokens(count)


class _ChunkedEpoch:
    """The chunks that are left in the lanes. One that reaches beyond its lane is cut there."""

    def __init__(self, source: Any, starts: np.ndarray, ends: np.ndarray, seed: int) -> None:
        self._source, self._starts, self._ends = source, starts, ends
        last = source.indices_at(ends - 1)
        self._first = source.indices_at(np.minimum(starts, ends - 1))
        self._counts = np.where(starts < ends, last - self._first + 1, 0)
        self._turns = _Turns(self._counts, seed)
        self.size = self._turns.total

    def __getitem__(self, number: int) -> tuple[Any, int]:
        lane, given = self._turns[number]
        source = self._source.within(int(self._starts[lane]), int(self._ends[lane]))
        return source, int(self._first[lane]) + given

    def starts_after(self, count: int) -> np.ndarray:
        given = self._turns.given(count)
        unfinished = given < self._counts
        starts = self._ends.copy()
        starts[unfinished] = self._source.starts((self._first + given)[unfinished])
        return np.maximum(starts, self._starts)


class Lanes:
    """The endless series of a source's examples at one length, from some point of an epoch on."""

    def __init__(
        self,
        source: Any,
        borders: np.ndarray,
        seed: int,
        epoch: int = 0,
        starts: np.ndarray | None = None,
    ) -> None:
        """`starts` are the first unread positions of the lanes in `epoch`."""
        self._source, self._borders, self._seed = source, borders, seed
        self._first_epoch = epoch
        self._first_starts = borders[:-1] if starts is None else starts
        self._epoch = lru_cache(maxsize=2)(self._build_epoch)
        self._first_size = self._epoch(epoch).size
        self._later_size = self._epoch(epoch + 1).size

    def _build_epoch(self, epoch: int) -> _PackedEpoch | _ChunkedEpoch:
        kind = _PackedEpoch if hasattr(self._source, "join") else _ChunkedEpoch
        starts = self._first_starts if epoch == self._first_epoch else self._borders[:-1]
        return kind(self._source, starts, self._borders[1:], derive_seed(self._seed, epoch))

    def _locate(self, number: int) -> tuple[int, int]:
        """Return the epoch of an example, and its number there."""
        if number < self._first_size:
            return self._first_epoch, number
        later, number = divmod(number - self._first_size, self._later_size)
        return self._first_epoch + 1 + later, number

    def __getitem__(self, number: int) -> tuple[Any, int]:
        """Return the source and the index from which an objective builds example `number`."""
        epoch, number = self._locate(number)
        return self._epoch(epoch)[number]

    def continued(self, count: int, source: Any) -> Self:
        """Return the series that goes on after `count` examples, at the length of `source`."""
        epoch, count = self._locate(count)
        starts = self._epoch(epoch).starts_after(count)
        return type(self)(source, self._borders, self._seed, epoch, starts)
