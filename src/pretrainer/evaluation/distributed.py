"""Dividing held-out examples among the ranks, and adding up what they find."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pretrainer.objectives.base import Objective
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.mesh import Mesh


def own_batches(
    picks: Sequence[tuple[Any, int]], objective: Objective, batch_size: int, mesh: Mesh, comm: Comm
) -> Iterator[tuple[range, Any]]:
    """Yield this rank's batches of (source, index), each with the places in `picks` that count.

    Each example has the same noise every time.
    """
    places, ranks = range(len(picks)), mesh.dims.dp
    for start in places[:: batch_size * ranks]:
        own = places[start + mesh.dp_rank : start + batch_size * ranks : ranks]
        # A rank that has run out goes on unscored, since the others need its shards.
        examples = [
            objective.example(*picks[place], np.random.default_rng(picks[place][1]))
            for place in own or [0]
        ]
        yield own if mesh.is_loss_rank else range(0), objective.collate(examples)
        comm.all_reduce([0])


def totals(own: Counter[str], comm: Comm) -> Counter[str]:
    found: Counter[str] = Counter()
    for part in comm.all_gather_object(own):
        found.update(part)
    return found
