"""Reads a source at a length that changes during the run, without repeating or losing a token.

Shuffled examples cannot do this: the short ones that are left when a stage ends lie scattered, and
do not make long ones. So the source is divided into many consecutive *lanes*. Each lane is read
from its start to its end, and the lanes take turns in a random order. What is left of a lane is
always one range of tokens, which can be cut at any length.
"""

import hashlib
from bisect import bisect_right
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np

from pretrainer.core.seeds import derive_seed

Ranges = tuple[np.ndarray, np.ndarray]  # where each starts, and where each ends

# These decide the order of the examples, so they are part of a run's format.
MAX_LANES = 2**16
MIN_LANES = 32  # for a source that has `SHORTEST_LANE` examples for each
USUAL_LANE, SHORTEST_LANE = 16, 4  # in examples of the longest length


def supports_lanes(source: Any) -> bool:
    """Return whether a source holds running text, either packed (`join`) or in chunks."""
    return hasattr(source, "positions") and (hasattr(source, "join") or hasattr(source, "within"))


def divide_into_lanes(source: Any, shuffled: bool) -> Ranges:
    """Divide a source, which has the longest length, between its examples."""
    size = len(source)
    count = max(size // USUAL_LANE, min(MIN_LANES, size // SHORTEST_LANE), 1) if shuffled else 1
    count = min(count, MAX_LANES)
    starts = source.starts(np.arange(count) * size // count)
    return starts, np.append(starts[1:], source.positions)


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

    def unread_after(self, count: int) -> Ranges:
        whole = self._turns.given(count) * self._source.length
        return self._starts + whole + self._tail_tokens(count), self._ends


class _ChunkedEpoch:
    """The chunks that are left in the lanes. One that reaches beyond its lane is cut there."""

    def __init__(self, source: Any, starts: np.ndarray, ends: np.ndarray, seed: int) -> None:
        first, last = source.indices_at(starts), source.indices_at(ends - 1)
        # The rest of a chunk that was begun gets a lane of its own. These short examples are then
        # spread over the epoch. Otherwise a stage would start with nothing else.
        # A single lane is a source that is not shuffled, which keeps its order.
        begun = (source.starts(first) < starts) & (first < last) & (len(starts) > 1)
        cuts = starts.copy()
        cuts[begun] = source.starts(first[begun] + 1)
        self._source = source
        self._starts, self._ends = np.append(cuts, starts[begun]), np.append(ends, cuts[begun])
        self._first = np.append(first + begun, first[begun])
        self._counts = np.append(last, first[begun]) - self._first + 1
        self._turns = _Turns(self._counts, seed)
        self.size = self._turns.total

    def __getitem__(self, number: int) -> tuple[Any, int]:
        lane, given = self._turns[number]
        source = self._source.within(int(self._starts[lane]), int(self._ends[lane]))
        return source, int(self._first[lane]) + given

    def unread_after(self, count: int) -> Ranges:
        given = self._turns.given(count)
        unfinished = given < self._counts
        starts = self._source.starts((self._first + given)[unfinished])
        return np.maximum(starts, self._starts[unfinished]), self._ends[unfinished]


class Lanes:
    """The endless series of a source's examples at one length, from some point of an epoch on."""

    def __init__(
        self, source: Any, lanes: Ranges, seed: int, epoch: int = 0, unread: Ranges | None = None
    ) -> None:
        """`unread` is what is left of the `lanes` in `epoch`, if that has begun."""
        self._source, self._lanes, self._seed = source, lanes, seed
        self._first_epoch, self._unread = epoch, unread or lanes
        self._epoch = lru_cache(maxsize=2)(self._build_epoch)
        self._first_size = self._epoch(epoch).size

    def _build_epoch(self, epoch: int) -> _PackedEpoch | _ChunkedEpoch:
        kind = _PackedEpoch if hasattr(self._source, "join") else _ChunkedEpoch
        starts, ends = self._unread if epoch == self._first_epoch else self._lanes
        return kind(self._source, starts, ends, derive_seed(self._seed, epoch))

    @cached_property
    def _later_size(self) -> int:
        return self._epoch(self._first_epoch + 1).size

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
        unread = self._epoch(epoch).unread_after(count)
        return type(self)(source, self._lanes, self._seed, epoch, unread)
