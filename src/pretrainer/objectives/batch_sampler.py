"""Batches as a pure function of the seed and the step."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pretrainer.data.sampling.collate import SEQUENCES, TOKEN_LABELS, Arrays, Example
from pretrainer.data.sampling.order import Order
from pretrainer.data.sampling.shuffle import Interleaver
from pretrainer.data.sampling.timeline import Phase, Timeline
from pretrainer.data.store.mapped_pages import limit_resident_pages
from pretrainer.models.architecture import Architecture
from pretrainer.models.costs import Workload
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Objective, Source

WORKLOAD_SAMPLES = 256


def estimate_workload(objective: Objective, source: Source) -> Workload:
    """Estimate the token counts of an average example, from an evenly spaced sample."""
    count = 1 if objective.fixed_length else min(WORKLOAD_SAMPLES, len(source))
    totals = np.zeros(3)
    for number in range(count):
        limit_resident_pages()
        example = objective.in_training.example(
            source, number * len(source) // count, np.random.default_rng(number)
        )
        totals += (
            sum(len(example.get(name, ())) for name in SEQUENCES),
            len(example.get("decoder_inputs", ())),
            sum(np.not_equal(example.get(name, ()), IGNORE).sum() for name in TOKEN_LABELS),
        )
    return Workload(*(totals / count).tolist())


class Cut(NamedTuple):
    """An objective at one sequence length, and the sources as it cuts them into examples."""

    objective: Objective
    sources: Sequence[Source]


class BatchSampler:
    """Builds the global batch of any step, and splits it among ranks and micro-batches.

    The split decides only who loads an example, never what the batch holds. `weights` are the
    sources' shares of the tokens, so a source of short examples contributes more examples.

    The weights, the batch size and the objective's length hold for every step, until `follow` gives
    the sampler another timeline. That needs the sources' `fingerprints`, and `cut_at` if it has
    other lengths.
    """

    def __init__(
        self,
        objective: Objective,
        sources: Sequence[Source],
        weights: Sequence[float] | None,
        batch_size: int,
        seed: int,
        fingerprints: Sequence[str] = (),
        cut_at: Callable[[int], Cut] | None = None,
        teacher: Architecture | None = None,
    ) -> None:
        self.objective = objective
        self.sources = sources
        self.seed = seed
        self.fingerprints = tuple(fingerprints) or ("",) * len(sources)
        self._cut_at = cut_at
        self._teacher = teacher
        self._cuts = {objective.seq_len: Cut(objective, sources)}
        self._workloads: dict[int, list[Workload]] = {}
        workloads = self.workloads(objective.seq_len)
        if weights and not objective.fixed_length:
            weights = [x / work.tokens for x, work in zip(weights, workloads, strict=True)]
        self.example_weights = tuple(map(float, weights or map(len, sources)))
        self.workload = self._mean_workload(self.example_weights, objective.seq_len)
        phase = Phase(
            start=1,
            batch_size=batch_size,
            seq_len=objective.seq_len,
            weights=self.example_weights,
            example_tokens=self.workload.tokens,
        )
        self.follow(Timeline(sources=self.fingerprints, phases=(phase,)))
        sequences = self.example(0).keys() & SEQUENCES
        max_lengths = objective.max_lengths()
        max_tokens = sum(max_lengths[name] for name in sequences)
        self.max_example_tokens = self.workload.tokens if objective.fixed_length else max_tokens
        self.max_example_tokens *= objective.rows_per_example

    def follow(self, timeline: Timeline) -> None:
        """Build the batches of `timeline` from now on."""
        self.timeline = timeline
        self._slots = slots = timeline.slots(self.fingerprints)
        self._order = Order(
            timeline,
            lambda slot, seq_len: self.cut(seq_len).sources[slots.index(slot)],
            self.seed if self.objective.data.shuffle else None,
        )
        for phase in timeline.phases:  # now, so that no loader worker has to build an index
            self.cut(phase.seq_len)

    @property
    def num_examples(self) -> int:
        """The number of examples in all sources together, at the objective's own length."""
        return sum(map(len, self.sources))

    def cut(self, seq_len: int) -> Cut:
        if seq_len not in self._cuts:
            assert self._cut_at is not None
            self._cuts[seq_len] = self._cut_at(seq_len)
        return self._cuts[seq_len]

    def workloads(self, seq_len: int) -> list[Workload]:
        """Return the token counts of each source's average example."""
        if seq_len not in self._workloads:
            objective, sources = self.cut(seq_len)
            self._workloads[seq_len] = [estimate_workload(objective, x) for x in sources]
        return self._workloads[seq_len]

    def _mean_workload(self, weights: Sequence[float], seq_len: int) -> Workload:
        counts = [(x.tokens, x.decoded, x.scored) for x in self.workloads(seq_len)]
        mean = np.average(counts, 0, Interleaver(weights).shares)
        return Workload(*mean.round(6).tolist())._replace(teacher=self._teacher)

    def shares(self, step: int) -> list[float]:
        """Return each source's share of the examples in the phase of `step`."""
        shares = dict(enumerate(Interleaver(self.timeline.phase(step).weights).shares))
        return [shares.get(slot, 0.0) for slot in self._slots]

    def workload_at(self, step: int) -> Workload:
        """Return the token counts of an average example in the phase of `step`."""
        return self._mean_workload(self.shares(step), self.timeline.phase(step).seq_len)

    def examples_per_source(self, first_step: int, last_step: int) -> list[int]:
        """Return how many examples each source gives in a range of steps, including both ends."""
        counts: Counter[int] = Counter()
        for step, batches, _, skipped in self.timeline.draws():
            first = max(first_step, step)
            last = last_step if batches is None else min(last_step, step + batches - 1)
            if first <= last and not skipped:
                start, stop = self._order.positions(first).start, self._order.positions(last).stop
                counts += self._order.counts(start, stop)
        return [counts[slot] for slot in self._slots]

    def positions(self, step: int) -> range:
        """Return the positions of a step's examples in the run's stream of examples."""
        return self._order.positions(step)

    def source_of(self, position: int) -> int:
        """Return the index of the source that the example at `position` comes from."""
        return self._slots.index(self._order(position).slot)

    def example(self, position: int) -> Example:
        """Build the example at `position` in the run's stream of examples."""
        limit_resident_pages()
        _, seq_len, source, index = self._order(position)
        rng = np.random.default_rng([self.seed, position])
        return self.cut(seq_len).objective.in_training.example(source, index, rng)

    def counts(self, micro_batches: Sequence[Arrays]) -> Counter[str]:
        """Return the objective's counts, summed over some micro-batches."""
        counts: Counter[str] = Counter()
        for batch in micro_batches:
            counts.update(self.objective.counts(batch))
        return counts

    def labels(self, step: int) -> np.ndarray:
        """Return the labels of all of a step's examples, end to end."""
        return np.concatenate([self.example(x)["labels"] for x in self.positions(step)])

    def load(
        self, step: int, micro_batch_size: int, rank: int = 0, ranks: int = 1, fixed: bool = False
    ) -> list[Arrays]:
        """Return one rank's micro-batches for `step`, which counts from 1."""
        examples = [self.example(position) for position in self.positions(step)[rank::ranks]]
        if not fixed:  # attention still computes padding, so group similar lengths
            examples.sort(key=lambda example: -len(example["inputs"]))
        objective = self.cut(self.timeline.phase(step).seq_len).objective
        return [
            objective.collate(examples[start : start + micro_batch_size], fixed)
            for start in range(0, len(examples), micro_batch_size)
        ]
