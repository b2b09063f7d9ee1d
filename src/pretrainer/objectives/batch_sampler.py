"""Batches as a pure function of the seed and the step."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from pretrainer.data.sampling.collate import SEQUENCES, TOKEN_LABELS, Arrays, Example
from pretrainer.data.sampling.shuffle import Shuffler
from pretrainer.data.store.mapped_pages import limit_resident_pages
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
        example = objective.example(
            source, number * len(source) // count, np.random.default_rng(number)
        )
        totals += (
            sum(len(example.get(name, ())) for name in SEQUENCES),
            len(example.get("decoder_inputs", ())),
            sum(np.not_equal(example.get(name, ()), IGNORE).sum() for name in TOKEN_LABELS),
        )
    return Workload(*(totals / count).tolist())


class BatchSampler:
    """Builds the global batch of any step, and splits it among ranks and micro-batches.

    The split decides only who loads an example, never what the batch holds. `weights` are the
    sources' shares of the tokens, so a source of short examples contributes more examples.
    """

    def __init__(
        self,
        objective: Objective,
        sources: Sequence[Source],
        weights: Sequence[float] | None,
        batch_size: int,
        seed: int,
    ) -> None:
        self.objective = objective
        self.sources = sources
        self.batch_size = batch_size
        self.seed = seed
        self.workloads = [estimate_workload(objective, source) for source in sources]
        if weights and not objective.fixed_length:
            pairs = zip(weights, self.workloads, strict=True)
            weights = [weight / work.tokens for weight, work in pairs]
        self.shuffler = Shuffler(
            list(map(len, sources)), weights, seed if objective.data.shuffle else None
        )
        self.workload = Workload(
            *np.average(self.workloads, 0, self.shuffler.shares).round(6).tolist()
        )
        sequences = self.example(0).keys() & SEQUENCES
        max_lengths = objective.max_lengths()
        max_tokens = sum(max_lengths[name] for name in sequences)
        self.max_example_tokens = self.workload.tokens if objective.fixed_length else max_tokens
        self.max_example_tokens *= objective.rows_per_example

    @property
    def num_examples(self) -> int:
        """The number of examples in all sources together."""
        return sum(self.shuffler.sizes)

    def example(self, position: int) -> Example:
        """Build the example at `position` in the run's stream of examples."""
        limit_resident_pages()
        source, index = self.shuffler(position)
        rng = np.random.default_rng([self.seed, position])
        return self.objective.example(self.sources[source], index, rng)

    def counts(self, micro_batches: Sequence[Arrays]) -> Counter[str]:
        """Return the objective's counts, summed over some micro-batches."""
        counts: Counter[str] = Counter()
        for batch in micro_batches:
            counts.update(self.objective.counts(batch))
        return counts

    def max_micro_batches(self, micro_batch_size: int, ranks: int) -> int:
        """Return the largest number of micro-batches that any rank has in one step."""
        return -(-self.batch_size // (ranks * micro_batch_size))

    def load(
        self, step: int, micro_batch_size: int, rank: int = 0, ranks: int = 1, fixed: bool = False
    ) -> list[Arrays]:
        """Return one rank's micro-batches for `step`, which counts from 1."""
        positions = range((step - 1) * self.batch_size + rank, step * self.batch_size, ranks)
        examples = [self.example(position) for position in positions]
        if not fixed:  # attention still computes padding, so group similar lengths
            examples.sort(key=lambda example: -len(example["inputs"]))
        return [
            self.objective.collate(examples[start : start + micro_batch_size], fixed)
            for start in range(0, len(examples), micro_batch_size)
        ]
