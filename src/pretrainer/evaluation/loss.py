"""An objective's metrics on held-out data."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from pretrainer.core.console import Progress
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.evaluation.distributed import own_batches, totals
from pretrainer.evaluation.task_metrics import judge
from pretrainer.models.parallelize import ParallelModel
from pretrainer.objectives.base import Objective
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.device import to_device
from pretrainer.tasks.base import Task


@torch.no_grad()
def all_example_rows(
    placed: ParallelModel,
    objective: Objective,
    picks: Sequence[tuple[Any, int]],
    batch_size: int,
    comm: Comm,
    progress: Progress | None,
) -> tuple[np.ndarray, int]:
    """Return the objective's row for each pick, on every rank, and all their tokens."""
    model, tokens = placed.model, 0
    found: list[tuple[int, list[float]]] = []
    for own, batch in own_batches(picks, objective, batch_size, placed.mesh, comm):
        on_device = to_device(batch, model.device)
        values = placed.relay(on_device, lambda x: {"": objective.example_rows(model, x)})
        if own:
            found += zip(own, values[""].tolist(), strict=True)
            tokens += objective.counts(batch)["tokens"]
            if progress:
                progress.update(own[0] / len(picks))
    everyone = sorted(tuple(entry) for part in comm.all_gather_object(found) for entry in part)
    return np.array([values for _, values in everyone], np.float32), comm.all_reduce([tokens])[0]


@torch.no_grad()
def score(
    placed: ParallelModel,
    objective: Objective,
    records: Sequence[TokenizedDataset],
    batch_size: int,
    most_tokens: int | None = None,
    progress: Progress | None = None,
    comm: Comm = SINGLE_PROCESS,
) -> dict[str, Any]:
    """Score every example once or, given `most_tokens`, a fixed and evenly spaced part of them.

    `progress` counts from 0 to 1.
    """
    if isinstance(objective, Task):
        return judge(placed, objective, records, batch_size, progress, comm)
    sources = [objective.validation_source(part) for part in records]
    available = sum(part.tokens for part in records)
    stride = -(-available // most_tokens) if most_tokens else 1
    picks = [(source, index) for source in sources for index in range(0, len(source), stride)]
    model = placed.model
    if objective.is_contrastive:
        with model.evaluating():
            rows, tokens = all_example_rows(placed, objective, picks, batch_size, comm, progress)
        return objective.compared(rows) | {"tokens": tokens}
    sums: Any = Counter()
    counts: Counter[str] = Counter()
    with model.evaluating():
        for own, batch in own_batches(picks, objective, batch_size, placed.mesh, comm):
            found = placed.relay(to_device(batch, model.device), partial(objective.loss, model))
            if own:
                counts.update(objective.counts(batch))
                sums.update({name: value.item() for name, value in found.items()})
                if progress:
                    progress.update(own[0] / len(picks))
    sums, counts = totals(sums, comm), totals(counts, comm)
    return objective.metrics(sums, counts, records) | {"tokens": counts["tokens"]}
