"""Dividing held-out examples among the ranks, and adding up what they find."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pretrainer.objectives.base import Objective
from pretrainer.parallel.comm import Team
from pretrainer.parallel.mesh import Grid


def own_batches(
    picks: Sequence[tuple[Any, int]], objective: Objective, batch_size: int, grid: Grid, team: Team
) -> Iterator[tuple[range, Any]]:
    """Yield this rank's batches of (source, index), each with the places in `picks` that count.

    Each example has the same noise every time.
    """
    places, ranks = range(len(picks)), grid.layout.data
    for start in places[:: batch_size * ranks]:
        own = places[start + grid.data_rank : start + batch_size * ranks : ranks]
        # A rank that has run out goes on unscored, since the others need its shards.
        examples = [
            objective.example(*picks[place], np.random.default_rng(picks[place][1]))
            for place in own or [0]
        ]
        yield own if grid.scores else range(0), objective.collate(examples)
        team.add([0])


def totals(own: Counter[str], team: Team) -> Counter[str]:
    found: Counter[str] = Counter()
    for part in team.gather(own):
        found.update(part)
    return found
