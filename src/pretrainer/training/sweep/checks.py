"""Plans every trial before any trains, to find the mistakes that need the model and the device.

This runs where the trials will, so that the sweep's own process holds no memory on a GPU.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from pretrainer.core.cache_usage import releases_cache
from pretrainer.core.console import muted
from pretrainer.core.errors import UserError
from pretrainer.parallel.comm import SINGLE_PROCESS, LocalRanks
from pretrainer.training.inputs.run_data import load_run_data
from pretrainer.training.run_dir.previous import PreviousRun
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


def _plan_trial(trial: Trial, previous: PreviousRun) -> TrialPlan:
    from pretrainer.training.planning.resolve import resolve_run
    from pretrainer.training.planning.speed import require_memory

    config, ranks = trial.config, trial.config.parallel.processes
    with muted(True):  # the sweep has reported on the data already
        data = load_run_data(config, previous, SINGLE_PROCESS)
    previous = previous.restart_if_unsaved(config, data)
    run, sampler = resolve_run(config, data, previous, LocalRanks(ranks))
    data.check(sampler.objective)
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
