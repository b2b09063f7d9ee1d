"""Computing an objective's loss and metrics on validation data."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from pretrainer.core.console import Progress
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.evaluation.by_source import with_sources
from pretrainer.evaluation.distributed import (
    OnProgress,
    Picks,
    divide_progress,
    local_batches,
    sum_over_ranks,
)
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
    picks: Picks,
    batch_size: int,
    comm: Comm,
    on_progress: OnProgress,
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
            on_progress(positions[0] / len(picks))
    gathered = sorted(tuple(entry) for part in comm.all_gather_object(local) for entry in part)
    return np.array([values for _, values in gathered], np.float32), comm.all_reduce([tokens])[0]


def _sum_losses(
    parallel_model: ParallelModel,
    objective: Objective,
    picks: Picks,
    batch_size: int,
    comm: Comm,
    on_progress: OnProgress,
) -> tuple[Counter[str], Counter[str]]:
    """Return the objective's sums and counts over all `picks`, on every rank."""
    model = parallel_model.model
    sums, counts = Counter[str](), Counter[str]()
    for positions, batch in local_batches(picks, objective, batch_size, parallel_model.mesh, comm):
        on_device = to_device(batch, model.device)
        batch_sums = parallel_model.forward_stage(on_device, partial(objective.loss, model))
        if positions:
            counts.update(objective.counts(batch))
            sums.update({name: value.item() for name, value in batch_sums.items()})
            on_progress(positions[0] / len(picks))
    return sum_over_ranks(sums, comm), sum_over_ranks(counts, comm)


def _contrastive_metrics(
    objective: Objective, outputs: Mapping[str, tuple[np.ndarray, int]]
) -> dict[str, Any]:
    """Rank the examples of all sources against each other, and those of each source alone."""
    by_source = {
        name: objective.contrastive_metrics(values) | {"tokens": tokens}
        for name, (values, tokens) in outputs.items()
    }
    if len(by_source) == 1:
        return next(iter(by_source.values()))
    values, tokens = zip(*outputs.values(), strict=True)
    pooled = objective.contrastive_metrics(np.concatenate(values)) | {"tokens": sum(tokens)}
    return with_sources(pooled, by_source)


def _summed_metrics(
    objective: Objective,
    datasets: Mapping[str, TokenizedDataset],
    totals: Mapping[str, tuple[Counter[str], Counter[str]]],
    fractions: Mapping[str, float],
) -> dict[str, Any]:
    """Turn each source's sums and counts into its metrics, and into those over all sources.

    `fractions` says how much of each source was scored. Its totals are scaled up by that, so that
    it weighs as much in a subset as it does in all of the data.
    """
    by_source = {
        name: objective.metrics(sums, counts, [datasets[name]]) | {"tokens": counts["tokens"]}
        for name, (sums, counts) in totals.items()
    }
    if len(by_source) == 1:
        return next(iter(by_source.values()))
    all_sums: Any = Counter()
    all_counts: Any = Counter()
    for name, (sums, counts) in totals.items():
        all_sums.update({key: value / fractions[name] for key, value in sums.items()})
        all_counts.update({key: round(value / fractions[name]) for key, value in counts.items()})
    tokens = sum(scores["tokens"] for scores in by_source.values())
    pooled = objective.metrics(all_sums, all_counts, list(datasets.values())) | {"tokens": tokens}
    return with_sources(pooled, by_source)


@torch.no_grad()
def evaluate_objective(
    parallel_model: ParallelModel,
    objective: Objective,
    datasets: Mapping[str, TokenizedDataset],
    batch_size: int,
    strides: Mapping[str, int] | None = None,
    progress: Progress | None = None,
    comm: Comm = SINGLE_PROCESS,
) -> dict[str, Any]:
    """Return the objective's metrics and the number of `tokens` scored, also for each source.

    With `strides`, only every so many examples of each source are scored. A task always scores
    every example. `progress` counts from 0 to 1.
    """
    if isinstance(objective, Task):
        return evaluate_task(parallel_model, objective, datasets, batch_size, progress, comm)
    sources = {name: objective.validation_source(dataset) for name, dataset in datasets.items()}
    picks = {
        name: [(source, index) for index in range(0, len(source), strides[name] if strides else 1)]
        for name, source in sources.items()
    }
    is_contrastive = objective.requirements.is_contrastive
    score = gather_example_outputs if is_contrastive else _sum_losses
    with parallel_model.model.evaluating():
        scored: dict[str, Any] = {
            name: score(parallel_model, objective, picks[name], batch_size, comm, on_progress)
            for name, on_progress in divide_progress(progress, picks)
        }
    if is_contrastive:
        return _contrastive_metrics(objective, scored)
    fractions = {name: len(picks[name]) / len(source) for name, source in sources.items()}
    return _summed_metrics(objective, datasets, scored, fractions)
