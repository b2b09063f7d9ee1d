"""Finds the example at any position of a run, in a time that does not depend on the position."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from pretrainer.core.seeds import derive_seed
from pretrainer.data.sampling.lanes import Lanes, divide_into_lanes
from pretrainer.data.sampling.shuffle import Interleaver, shuffled_index
from pretrainer.data.sampling.timeline import Timeline


class _Stretch(NamedTuple):
    """Consecutive positions with the same mixture and length."""

    position: int  # the first
    seq_len: int
    mixture: Interleaver
    drawn: Counter[int]  # the examples that each source has given before

    def drawn_before(self, position: int) -> Counter[int]:
        counts = self.mixture.counts_per_source(position - self.position)
        return self.drawn + Counter(dict(enumerate(counts)))


class _Steps(NamedTuple):
    """Consecutive steps whose batches follow each other and have the same size."""

    step: int  # the first
    position: int
    batch_size: int


class Pick(NamedTuple):
    """What an objective builds one example from."""

    slot: int  # the source's index in `Timeline.sources`
    seq_len: int
    source: Any
    number: int  # the index in `source`


class Order:
    """The order of a run's examples. A *position* counts them over all phases and all sources.

    Each source has an order of its own. A phase decides only how many examples it takes from each,
    so a source always goes on where it stopped.
    """

    def __init__(
        self, timeline: Timeline, source_at: Callable[[int, int], Any], seed: int | None
    ) -> None:
        """`source_at(slot, seq_len)` returns a source. Without a `seed`, none is shuffled."""
        self._longest = timeline.longest_seq_len
        self._source_at, self._seed = source_at, seed
        self._stretches: list[_Stretch] = []
        self._steps: list[_Steps] = []
        self._lanes: dict[tuple[int, int], tuple[Lanes, int]] = {}
        position = 0
        for step, batches, phase, skipped in timeline.draws():
            mixture = Interleaver(phase.weights)
            last = self._stretches[-1] if self._stretches else None
            if last is None or (last.mixture, last.seq_len) != (mixture, phase.seq_len):
                drawn = last.drawn_before(position) if last else Counter()
                self._stretches.append(_Stretch(position, phase.seq_len, mixture, drawn))
            if not skipped:
                self._steps.append(_Steps(step, position, phase.batch_size))
            position += (batches or 0) * phase.batch_size

    def positions(self, step: int) -> range:
        """Return the positions of the batch of `step`, which counts from 1."""
        steps = self._steps[bisect_right(self._steps, step, key=lambda x: x.step) - 1]
        first = steps.position + (step - steps.step) * steps.batch_size
        return range(first, first + steps.batch_size)

    def _stretch_at(self, position: int) -> int:
        return bisect_right(self._stretches, position, key=lambda x: x.position) - 1

    def counts(self, start: int, stop: int) -> Counter[int]:
        """Return how many of the positions from `start` up to `stop` each source fills."""
        before, after = (
            self._stretches[self._stretch_at(x)].drawn_before(x) for x in (start, stop)
        )
        return after - before

    def _lanes_of(self, slot: int, stretch: int) -> tuple[Lanes, int]:
        """Return a source's examples at a stretch's length, and how many it gave before those."""
        assert self._longest is not None
        if (slot, stretch) in self._lanes:
            return self._lanes[slot, stretch]
        for number, (_, seq_len, _, drawn) in enumerate(self._stretches[: stretch + 1]):
            if (slot, number) in self._lanes:
                continue
            source = self._source_at(slot, seq_len)
            if number == 0:
                longest = self._source_at(slot, self._longest)
                ranges = divide_into_lanes(longest, shuffled=self._seed is not None)
                lanes = Lanes(source, ranges, derive_seed(self._seed or 0, "lanes", slot))
                self._lanes[slot, number] = lanes, 0
            elif seq_len == self._stretches[number - 1].seq_len:
                self._lanes[slot, number] = self._lanes[slot, number - 1]
            else:
                lanes, before = self._lanes[slot, number - 1]
                self._lanes[slot, number] = (
                    lanes.continued(drawn[slot] - before, source),
                    drawn[slot],
                )
        return self._lanes[slot, stretch]

    def __call__(self, position: int) -> Pick:
        number = self._stretch_at(position)
        first, seq_len, mixture, drawn = self._stretches[number]
        slot, given = mixture(position - first)
        given += drawn[slot]
        if self._longest:
            lanes, before = self._lanes_of(slot, number)
            return Pick(slot, seq_len, *lanes[given - before])
        source = self._source_at(slot, seq_len)
        return Pick(slot, seq_len, source, shuffled_index(given, len(source), slot, self._seed))
