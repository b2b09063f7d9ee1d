"""What a model makes of each example before it is trained, for an objective that compares."""

from collections.abc import Sequence

import numpy as np
import torch

from pretrainer.core.console import Progress
from pretrainer.data.stored import Records
from pretrainer.evaluation.score import own_batches
from pretrainer.models.placed import Placed
from pretrainer.objectives.base import Objective
from pretrainer.parallel.device import to_device
from pretrainer.parallel.team import ALONE, Team


@torch.no_grad()
def _measure(
    placed: Placed, objective: Objective, records: Records, batch_size: int, team: Team
) -> np.ndarray:
    source, model = objective.source(records), placed.model
    picks = [(source, index) for index in range(len(source))]
    found: list[tuple[int, list[float]]] = []
    with Progress("Scoring with the reference", len(source)) as progress:
        for own, batch in own_batches(picks, objective, batch_size, placed.grid, team):
            on_device = to_device(batch, model.device)
            values = placed.relay(on_device, lambda x: {"": objective.reference(model, x)})
            if own:
                found += zip(own, values[""].tolist(), strict=True)
                progress.update(own[0])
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
