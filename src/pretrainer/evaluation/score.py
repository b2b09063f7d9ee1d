"""An objective's metrics on held-out data."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from pretrainer.core.console import Progress
from pretrainer.data.stored import Records
from pretrainer.models.placed import Placed
from pretrainer.objectives.base import Objective
from pretrainer.parallel.device import to_device
from pretrainer.parallel.team import ALONE, Team


@torch.no_grad()
def score(
    placed: Placed,
    objective: Objective,
    records: Sequence[Records],
    batch_size: int,
    most_tokens: int | None = None,
    progress: Progress | None = None,
    team: Team = ALONE,
) -> dict[str, Any]:
    """Score every example once or, given `most_tokens`, a fixed and evenly spaced part of them.

    Each example has the same noise every time. `progress` counts from 0 to 1.
    """
    sources = [objective.held_out_source(part) for part in records]
    available = sum(part.tokens for part in records)
    stride = -(-available // most_tokens) if most_tokens else 1
    picks = [(source, index) for source in sources for index in range(0, len(source), stride)]
    model, grid, ranks = placed.model, placed.grid, placed.grid.layout.data
    sums: Any = Counter()
    counts: Counter[str] = Counter()
    with model.evaluating():
        for start in range(0, len(picks), batch_size * ranks):
            own = picks[start + grid.data_rank : start + batch_size * ranks : ranks]
            # A rank that has run out goes on unscored, since the others need its shards.
            examples = [
                objective.example(source, index, np.random.default_rng(index))
                for source, index in own or picks[:1]
            ]
            batch = objective.collate(examples)
            found = placed.relay(to_device(batch, model.device), partial(objective.loss, model))
            if own and grid.scores:
                counts.update(objective.counts(batch))
                sums.update({name: value.item() for name, value in found.items()})
            team.add([0])
            if progress:
                progress.update(start / len(picks))
    each, sums, counts = team.gather([sums, counts]), Counter(), Counter()
    for own_sums, own_counts in each:
        sums.update(own_sums)
        counts.update(own_counts)
    return objective.metrics(sums, counts, records) | {"tokens": counts["tokens"]}
