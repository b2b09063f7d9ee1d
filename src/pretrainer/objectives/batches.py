"""Batches as a pure function of the seed and the step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pretrainer.data.order import Order
from pretrainer.objectives.base import Objective, Source

if TYPE_CHECKING:
    from pretrainer.objectives.base import Arrays


class Batches:
    """The global batch is chosen first. Ranks and micro-batches only decide who loads what."""

    def __init__(
        self,
        objective: Objective,
        sources: Sequence[Source],
        weights: Sequence[float] | None,
        batch_size: int,
        seed: int,
    ) -> None:
        self.objective, self.sources = objective, sources
        self.batch_size, self.seed = batch_size, seed
        self.order = Order([len(source) for source in sources], weights, seed)

    def example(self, position: int) -> Arrays:
        source, index = self.order(position)
        rng = np.random.default_rng([self.seed, position])
        return self.objective.example(self.sources[source], index, rng)

    def load(self, step: int, micro_batch_size: int, rank: int = 0, ranks: int = 1) -> list[Arrays]:
        """Return one rank's micro-batches for `step`, which counts from 1."""
        positions = range((step - 1) * self.batch_size + rank, step * self.batch_size, ranks)
        examples = [self.example(position) for position in positions]
        return [
            self.objective.collate(examples[start : start + micro_batch_size])
            for start in range(0, len(examples), micro_batch_size)
        ]
