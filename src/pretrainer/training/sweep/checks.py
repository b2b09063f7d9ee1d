"""Plans every trial before any trains, to find the mistakes that need the model and the device.

This runs where the trials will, so that the sweep's own process holds no memory on a GPU.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from pretrainer.core.cache_usage import releases_cache
from pretrainer.core.console import muted
from pretrainer.core.errors import UserError
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.evaluation.by_source import split_metric
from pretrainer.objectives.base import Objective
from pretrainer.objectives.distill import Distillation
from pretrainer.parallel.comm import SINGLE_PROCESS, LocalRanks
from pretrainer.tasks.base import Task
from pretrainer.training.inputs.run_data import load_run_data
from pretrainer.training.run_dir.previous import PreviousRun
from pretrainer.training.sweep.ranking import AFTER_EXPORT
from pretrainer.training.sweep.trial import Trial

PROCESS_BYTES = 2**30  # for Python, PyTorch and the export's check, beside the model's tensors
MIN_FREE_GPU_MEMORY = 0.8  # the share below which a GPU counts as taken by another program


@dataclass(frozen=True)
class TrialPlan:
    """What a trial will need. Under a budget in minutes, `steps` is an estimate."""

    device: str
    steps: int
    host_bytes: float  # for all of its ranks


@contextmanager
def naming(trial: Trial) -> Iterator[None]:
    """Add the trial's name to a `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{error} (In the trial {trial.name}.)") from None


def _foreseen_metrics(
    objective: Objective, metric: str, sources: Mapping[str, TokenizedDataset]
) -> Sequence[str]:
    """Return the names of the metrics that validation will report, without running a model.

    An objective has a count for each of its sums, so one example's counts can stand in for them.
    """
    datasets = list(sources.values())
    if objective.is_task:
        return cast(Task, objective).reported_metrics(datasets)
    if objective.requirements.is_contrastive:  # only the model's outputs show its metrics
        return [split_metric(metric)[1]]
    source = objective.validation_source(datasets[0])
    batch = objective.collate([objective.example(source, 0, np.random.default_rng(0))])
    counts = Counter(objective.counts(batch))
    unused = (
        ("tokens", "cross_entropy", "kl") if isinstance(objective, Distillation) else ["tokens"]
    )
    sums = {name: 1.0 for name in counts if name not in unused}
    at_the_end = AFTER_EXPORT if objective.requirements.modality == "speech" else ()
    return [*objective.metrics(sums, counts, datasets), *at_the_end]


def _plan_trial(trial: Trial, previous: PreviousRun) -> TrialPlan:
    from pretrainer.training.planning.resolve import resolve_run
    from pretrainer.training.planning.speed import require_memory
    from pretrainer.training.validation_scorer import require_known_metric

    config, ranks = trial.config, trial.config.parallel.processes
    with muted(True):  # the sweep has reported on the data already
        data = load_run_data(config, previous, SINGLE_PROCESS)
    previous = previous.restart_if_unsaved(config, data)
    run, sampler = resolve_run(config, data, previous, LocalRanks(ranks))
    data.check(sampler.objective)
    metric, sources = config.validation.metric, data.validation_sources(sampler.objective)
    if metric != "auto" and sources:
        require_known_metric(metric, sources, partial(_foreseen_metrics, sampler.objective, metric))
    require_memory(run)
    device = run.hardware.device.type
    tensors = run.footprint.checkpoint / ranks  # a GPU's state passes through the host to be saved
    if device == "cpu":
        tensors = sum(run.footprint.peak(run.step, run.background_save).values())
    return TrialPlan(device, run.steps, ranks * (PROCESS_BYTES + tensors))


def _free_gpus() -> list[int]:
    """Return the indexes of the visible GPUs that no other program fills, or else of them all."""
    import torch

    indexes = range(torch.cuda.device_count())
    free = []
    for index in indexes:
        with suppress(RuntimeError):  # in exclusive mode, a GPU that is in use cannot be asked
            available, total = torch.cuda.mem_get_info(index)
            if available >= MIN_FREE_GPU_MEMORY * total:
                free.append(index)
    return free or list(indexes)


@releases_cache()
def plan_trials(
    trials: Sequence[Trial], previous_runs: Sequence[PreviousRun]
) -> tuple[list[TrialPlan], list[Any]]:
    """Return the plan of each trial, and the free GPUs if any trial trains on one."""
    plans = []
    for trial, previous in zip(trials, previous_runs, strict=True):
        with naming(trial):
            plans.append(_plan_trial(trial, previous))
    return plans, _free_gpus() if any(plan.device == "cuda" for plan in plans) else []
