"""What a model makes of each example before it is trained, for an objective that compares."""

from collections.abc import Sequence

import numpy as np
import torch

from pretrainer.core.console import Progress
from pretrainer.data.stored import Records
from pretrainer.models.placed import Placed
from pretrainer.objectives.base import Objective
from pretrainer.parallel.device import to_device
from pretrainer.parallel.team import ALONE, Team


@torch.no_grad()
def _measure(
    placed: Placed, objective: Objective, records: Records, batch_size: int, team: Team
) -> np.ndarray:
    source, model, grid = objective.source(records), placed.model, placed.grid
    indexes, ranks = range(len(source)), grid.layout.data
    found: list[tuple[int, list[float]]] = []
    with Progress("Scoring with the reference", len(source)) as progress:
        for start in indexes[:: batch_size * ranks]:
            own = indexes[start + grid.data_rank : start + batch_size * ranks : ranks]
            # A rank that has run out goes on unscored, since the others need its shards.
            examples = [objective.example(source, x, np.random.default_rng(x)) for x in own or [0]]
            batch = to_device(objective.collate(examples), model.device)
            values = placed.relay(batch, lambda x: {"": objective.reference(model, x)})
            if own and grid.scores:
                found += zip(own, values[""].tolist(), strict=True)
            team.add([0])
            progress.update(start)
    everyone = sorted(tuple(entry) for part in team.gather(found) for entry in part)
    return np.array([values for _, values in everyone], np.float32)


def measure_references(
    placed: Placed,
    objective: Objective,
    parts: Sequence[Records],
    batch_size: int,
    team: Team = ALONE,
) -> None:
    with placed.model.evaluating():
        for records in {part.fingerprint: part for part in parts}.values():
            values = _measure(placed, objective, records, batch_size, team)
            objective.references[records.fingerprint] = values
