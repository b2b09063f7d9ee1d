"""Running a task over a dataset, to get its predictions and metrics."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pretrainer.core.console import Progress
from pretrainer.evaluation.by_source import with_sources
from pretrainer.evaluation.distributed import (
    OnProgress,
    divide_progress,
    gather_in_order,
    local_batches,
    sum_over_ranks,
)
from pretrainer.evaluation.wer import error_rates
from pretrainer.inference.config import GenerationOptions
from pretrainer.inference.generate import generate_from_ids
from pretrainer.models.parallelize import ParallelModel
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.device import to_device
from pretrainer.tasks.base import Task
from pretrainer.tasks.prediction_files import Prediction

GENERATION_BATCH_SIZE = 32


def _forward(
    parallel_model: ParallelModel,
    task: Task,
    source: Any,
    batch_size: int,
    comm: Comm,
    on_progress: OnProgress,
) -> tuple[list[Any], Counter[str], Counter[str]]:
    """Return every example's output, and this rank's sums and counts."""
    model = parallel_model.model
    picks = [(source, index) for index in range(len(source))]
    outputs: list[tuple[int, Any]] = []
    sums, counts = Counter[str](), Counter[str]()
    for positions, batch in local_batches(picks, task, batch_size, parallel_model.mesh, comm):
        on_device = to_device(batch, model.device)
        logits = task.logits(model, on_device)
        if positions:
            outputs += zip(positions, task.example_outputs(logits, on_device), strict=True)
            counts.update(task.counts(batch))
            batch_sums = task.loss_sums(logits, on_device)
            sums.update({name: value.item() for name, value in batch_sums.items()})
            on_progress(positions[0] / len(picks))
    return gather_in_order(outputs, comm), sums, counts


def _generate(model: Any, task: Any, source: Any, beams: int, comm: Comm) -> list[str]:
    """Generate a text for each example. The ranks share the work, and all get every text."""
    rng = np.random.default_rng(0)
    positions = range(comm.rank, len(source), comm.size)
    rows = {
        position: task.example(source, position, rng)["inputs"].tolist() for position in positions
    }
    order = sorted(rows, key=lambda position: len(rows[position]))
    limit = task.max_new_tokens(source.dataset)
    options = GenerationOptions(max_new_tokens=limit, beams=beams, batch_size=GENERATION_BATCH_SIZE)
    with comm.extend_timeout():
        prompts = [rows[position] for position in order]
        texts = generate_from_ids(model, task.processor.output_tokenizer, prompts, options, True)
    return gather_in_order(list(zip(order, texts, strict=True)), comm)


@torch.no_grad()
def predict_dataset(
    parallel_model: ParallelModel,
    task: Task,
    dataset: Any,
    batch_size: int,
    progress: Progress | None = None,
    beams: int = 1,
) -> list[Prediction]:
    """Return the task's prediction for each record, computed in this process alone."""
    source = task.validation_source(dataset)
    with parallel_model.model.evaluating():
        if task.decoder:
            outputs = _generate(parallel_model.model, task, source, beams, SINGLE_PROCESS)
        else:
            on_progress: OnProgress = progress.update if progress else lambda fraction: None
            outputs, _, _ = _forward(
                parallel_model, task, source, batch_size, SINGLE_PROCESS, on_progress
            )
        return task.predictions(source, outputs)


class _Scored(NamedTuple):
    """What a task's metrics need from one dataset, summed or gathered over all ranks."""

    dataset: Any
    sums: Counter[str]
    counts: Counter[str]
    predictions: list[Prediction]


def _metrics(task: Task, parts: Sequence[_Scored], rates: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics over all `parts`. A task on speech has error `rates`, not predictions."""
    sums, counts = Counter[str](), Counter[str]()
    for part in parts:
        sums.update(part.sums)
        counts.update(part.counts)
    names = task.reported_metrics([part.dataset for part in parts])
    means = {name: total / max(counts[name], 1) for name, total in sums.items() if name in names}
    means |= rates or task.compute_metrics([x for part in parts for x in part.predictions])
    return {name: means[name] for name in names} | means | {"tokens": counts["tokens"]}


@torch.no_grad()
def evaluate_task(
    parallel_model: ParallelModel,
    task: Task,
    datasets: Mapping[str, Any],
    batch_size: int,
    progress: Progress | None = None,
    comm: Comm = SINGLE_PROCESS,
) -> dict[str, Any]:
    """Return the task's metrics over all the datasets and for each, in the order of their names.

    Generation needs the unsharded model, so each rank gathers a copy if the task has a decoder.
    """
    unsharded = parallel_model.unsharded() if task.decoder else None
    is_speech = task.requirements.modality == "speech"
    sources = {name: task.validation_source(dataset) for name, dataset in datasets.items()}
    scored = {}
    for name, on_progress in divide_progress(progress, sources):
        source = sources[name]
        with parallel_model.model.evaluating():
            outputs, sums, counts = _forward(
                parallel_model, task, source, batch_size, comm, on_progress
            )
        predictions = []
        if not is_speech:
            outputs = _generate(unsharded, task, source, 1, comm) if unsharded else outputs
            predictions = task.predictions(source, outputs)
        sums, counts = sum_over_ranks(sums, comm), sum_over_ranks(counts, comm)
        scored[name] = _Scored(datasets[name], sums, counts, predictions)
    rates: dict[str, Any] = {}
    if is_speech:
        with comm.extend_timeout():
            rates = comm.broadcast_object(lambda: error_rates(unsharded, task.tokenizer, datasets))
    source_rates = rates.pop("sources", {})
    pooled = _metrics(task, list(scored.values()), rates)
    if len(scored) == 1:
        return pooled
    by_source = {
        name: _metrics(task, [part], source_rates.get(name, {})) for name, part in scored.items()
    }
    return with_sources(pooled, by_source)
