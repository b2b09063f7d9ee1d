"""Splitting validation examples among the data-parallel ranks, and summing their results."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from pretrainer.core.console import Progress
from pretrainer.objectives.base import Objective
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.mesh import Mesh

Picks = Sequence[tuple[Any, int]]  # the examples to score, each as (source, index)
OnProgress = Callable[[float], None]  # takes the fraction of a job that is done


def divide_progress(
    progress: Progress | None, jobs: Mapping[str, Sized]
) -> Iterator[tuple[str, OnProgress]]:
    """Yield each job's name, and a function that moves `progress` through that job's part of it."""
    total = sum(map(len, jobs.values()))
    done = 0
    for name, job in jobs.items():

        def on_progress(fraction: float, start: int = done, size: int = len(job)) -> None:
            if progress:
                progress.update((start + fraction * size) / total)

        yield name, on_progress
        done += len(job)


def local_batches(
    picks: Picks, objective: Objective, batch_size: int, mesh: Mesh, comm: Comm
) -> Iterator[tuple[range, Any]]:
    """Yield this rank's batches, each with the positions in `picks` that it should score.

    An example is seeded by its index, so every validation sees the same noise.
    """
    all_positions = range(len(picks))
    ranks = mesh.dims.dp
    for start in all_positions[:: batch_size * ranks]:
        positions = all_positions[start + mesh.dp_rank : start + batch_size * ranks : ranks]
        # A rank without examples runs an unscored one, since FSDP's all-gathers need every rank.
        examples = [
            objective.example(*picks[position], np.random.default_rng(picks[position][1]))
            for position in positions or [0]
        ]
        yield positions if mesh.is_loss_rank else range(0), objective.collate(examples)
        comm.all_reduce([0])


def gather_in_order(local: list[tuple[int, Any]], comm: Comm) -> list[Any]:
    """All-gather the ranks' (position, output) pairs, and return the outputs in order."""
    gathered = {
        position: output for part in comm.all_gather_object(local) for position, output in part
    }
    return [gathered[position] for position in range(len(gathered))]


def sum_over_ranks(local: Counter[str], comm: Comm) -> Counter[str]:
    """Sum the counters of all ranks."""
    total: Counter[str] = Counter()
    for part in comm.all_gather_object(local):
        total.update(part)
    return total
