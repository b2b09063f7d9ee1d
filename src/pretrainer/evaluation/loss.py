"""Computing an objective's loss and metrics on validation data."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from pretrainer.core.console import Progress
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.evaluation.distributed import local_batches, sum_over_ranks
from pretrainer.evaluation.task_metrics import evaluate_task
from pretrainer.models.parallelize import ParallelModel
from pretrainer.objectives.base import Objective
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.device import to_device
from pretrainer.tasks.base import Task


@torch.no_grad()
def gather_example_outputs(
    parallel_model: ParallelModel,
    objective: Objective,
    picks: Sequence[tuple[Any, int]],
    batch_size: int,
    comm: Comm,
    progress: Progress | None,
) -> tuple[np.ndarray, int]:
    """Return the `per_example_outputs` of all `picks`, in order, and their number of tokens.

    Every rank gets the whole result.
    """
    model = parallel_model.model
    tokens = 0
    local: list[tuple[int, list[float]]] = []
    for positions, batch in local_batches(picks, objective, batch_size, parallel_model.mesh, comm):
        on_device = to_device(batch, model.device)
        values = parallel_model.forward_stage(
            on_device, lambda inputs: {"": objective.per_example_outputs(model, inputs)}
        )
        if positions:
            local += zip(positions, values[""].tolist(), strict=True)
            tokens += objective.counts(batch)["tokens"]
            if progress:
                progress.update(positions[0] / len(picks))
    gathered = sorted(tuple(entry) for part in comm.all_gather_object(local) for entry in part)
    return np.array([values for _, values in gathered], np.float32), comm.all_reduce([tokens])[0]


@torch.no_grad()
def evaluate_objective(
    parallel_model: ParallelModel,
    objective: Objective,
    datasets: Sequence[TokenizedDataset],
    batch_size: int,
    max_tokens: int | None = None,
    progress: Progress | None = None,
    comm: Comm = SINGLE_PROCESS,
) -> dict[str, Any]:
    """Return the objective's metrics, and the number of `tokens` that were scored.

    With `max_tokens`, only a fixed, evenly spaced subset is scored. A task always scores every
    example. `progress` counts from 0 to 1.
    """
    if isinstance(objective, Task):
        return evaluate_task(parallel_model, objective, datasets, batch_size, progress, comm)
    sources = [objective.validation_source(dataset) for dataset in datasets]
    available = sum(dataset.tokens for dataset in datasets)
    stride = -(-available // max_tokens) if max_tokens else 1
    picks = [(source, index) for source in sources for index in range(0, len(source), stride)]
    model = parallel_model.model
    if objective.requirements.is_contrastive:
        with model.evaluating():
            outputs, tokens = gather_example_outputs(
                parallel_model, objective, picks, batch_size, comm, progress
            )
        return objective.contrastive_metrics(outputs) | {"tokens": tokens}
    sums: Any = Counter()
    counts: Counter[str] = Counter()
    batches = local_batches(picks, objective, batch_size, parallel_model.mesh, comm)
    with model.evaluating():
        for positions, batch in batches:
            on_device = to_device(batch, model.device)
            batch_sums = parallel_model.forward_stage(on_device, partial(objective.loss, model))
            if positions:
                counts.update(objective.counts(batch))
                sums.update({name: value.item() for name, value in batch_sums.items()})
                if progress:
                    progress.update(positions[0] / len(picks))
    sums, counts = sum_over_ranks(sums, comm), sum_over_ranks(counts, comm)
    return objective.metrics(sums, counts, datasets) | {"tokens": counts["tokens"]}
