"""A task's answers for every record, and its metrics."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pretrainer.core.console import Progress
from pretrainer.evaluation.distributed import own_batches, totals
from pretrainer.evaluation.wer import error_rates
from pretrainer.inference.config import Decoding
from pretrainer.inference.generate import continue_rows
from pretrainer.models.parallelize import ParallelModel
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.device import to_device
from pretrainer.tasks.base import Answer, Task

WRITTEN_AT_ONCE = 32


def _in_order(found: list[tuple[int, Any]], comm: Comm) -> list[Any]:
    everyone = {place: output for part in comm.all_gather_object(found) for place, output in part}
    return [everyone[place] for place in range(len(everyone))]


def _forward(
    placed: ParallelModel,
    task: Task,
    source: Any,
    batch_size: int,
    comm: Comm,
    progress: Progress | None,
) -> tuple[list[Any], Counter[str], Counter[str]]:
    """Return every example's output, and this rank's sums and counts."""
    model, picks = placed.model, [(source, index) for index in range(len(source))]
    found, sums, counts = list[tuple[int, Any]](), Counter[str](), Counter[str]()
    for own, batch in own_batches(picks, task, batch_size, placed.mesh, comm):
        logits = task.logits(model, on_device := to_device(batch, model.device))
        if own:
            found += zip(own, task.outputs(logits, on_device), strict=True)
            counts.update(task.counts(batch))
            sums.update({name: x.item() for name, x in task.sums(logits, on_device).items()})
            if progress:
                progress.update(own[0] / len(picks))
    return _in_order(found, comm), sums, counts


def _written(model: Any, task: Any, source: Any, beams: int, comm: Comm) -> list[str]:
    places, rng = range(comm.rank, len(source), comm.size), np.random.default_rng(0)
    rows = {place: task.example(source, place, rng)["inputs"].tolist() for place in places}
    order, most = sorted(rows, key=lambda x: len(rows[x])), task.longest_answer(source.records)
    options = Decoding(max_new_tokens=most, beams=beams, batch_size=WRITTEN_AT_ONCE)
    with comm.extend_timeout():
        texts = continue_rows(model, task.tokenizer, [rows[x] for x in order], options, True)
    return _in_order(list(zip(order, texts, strict=True)), comm)


@torch.no_grad()
def predictions_for(
    placed: ParallelModel,
    task: Task,
    records: Any,
    batch_size: int,
    progress: Progress | None = None,
    beams: int = 1,
) -> list[Answer]:
    source = task.validation_source(records)
    with placed.model.evaluating():
        if task.decoder:
            return task.answers(source, _written(placed.model, task, source, beams, SINGLE_PROCESS))
        return task.answers(
            source, _forward(placed, task, source, batch_size, SINGLE_PROCESS, progress)[0]
        )


@torch.no_grad()
def judge(
    placed: ParallelModel,
    task: Task,
    parts: Sequence[Any],
    batch_size: int,
    progress: Progress | None = None,
    comm: Comm = SINGLE_PROCESS,
) -> dict[str, Any]:
    """A decoder writes with the whole model, which each rank puts together for that."""
    answers, sums, counts = list[Answer](), Counter[str](), Counter[str]()
    whole = placed.whole() if task.decoder else None
    for source in map(task.validation_source, parts):
        with placed.model.evaluating():
            outputs, own_sums, own_counts = _forward(
                placed, task, source, batch_size, comm, progress
            )
        sums.update(own_sums)
        counts.update(own_counts)
        if task.modality != "speech":
            outputs = _written(whole, task, source, 1, comm) if whole else outputs
            answers += task.answers(source, outputs)
    sums, counts = totals(sums, comm), totals(counts, comm)
    names = task.measured(parts)
    means = {name: total / max(counts[name], 1) for name, total in sums.items() if name in names}
    if task.modality == "speech":
        with comm.extend_timeout():
            means |= comm.broadcast_object(lambda: error_rates(whole, task.tokenizer, parts))
    else:
        means |= task.measure(answers)
    return {name: means[name] for name in names} | means | {"tokens": counts["tokens"]}
