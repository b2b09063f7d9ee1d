"""Decides how many trials train at once, and which cores and GPUs each one gets."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from pretrainer.core.console import pluralize
from pretrainer.core.errors import UserError
from pretrainer.core.processes import cgroup_memory_limit, usable_cores
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.training.config import Config


@dataclass(frozen=True)
class Machine:
    cores: int
    memory: float = math.inf  # in bytes
    gpus: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them
    threads: int | None = None  # for each process, if the user has set OMP_NUM_THREADS


@dataclass(frozen=True)
class Needs:
    """What the most demanding trial of a sweep needs."""

    device: str
    processes: int
    host_bytes: float
    is_timed: bool  # whether the number of steps depends on the speed


@dataclass(frozen=True)
class Slot:
    """The share of a machine in which trials run one after another."""

    threads: int  # for each of a trial's processes
    processes: int = 1
    gpus: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.gpus:
            return pluralize(len(self.gpus), "GPU")
        return pluralize(self.threads * self.processes, "thread")


def is_timed(config: Config) -> bool:
    """Return whether a run's budget is in minutes, as the default one for pre-training is."""
    if not config.train.budget:
        return not OBJECTIVES[config.objective.name].is_task
    return config.train.minutes is not None


def this_machine(free_gpus: Sequence[int] = ()) -> Machine:
    """Describe what this process may use. `free_gpus` are indexes among the visible GPUs."""
    import psutil

    memory = min(psutil.virtual_memory().available, cgroup_memory_limit())
    gpus = [str(index) for index in free_gpus]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpus = [visible.split(",")[index].strip() for index in free_gpus]
    threads = os.environ.get("OMP_NUM_THREADS", "")
    fixed_threads = int(threads) if threads.isdecimal() and int(threads) else None
    return Machine(usable_cores(), memory, tuple(gpus), fixed_threads)


def capacity(machine: Machine, needs: Needs) -> int:
    """Return the number of trials that a machine can train at once, without slowing one another.

    A trial with a budget in minutes gets all the cores. Trials on one CPU share its caches and its
    clock, so the steps that fit into that time would depend on which others happen to be running.
    """
    if needs.device == "cuda":
        count = len(machine.gpus) // needs.processes
    elif needs.device == "cpu" and not needs.is_timed:
        count = machine.cores // (needs.processes * (machine.threads or 1))
    else:
        count = 1
    return max(1, int(min(count, machine.memory / max(needs.host_bytes, 1))))


def divide(machine: Machine, needs: Needs, count: int) -> list[Slot]:
    """Divide a machine into `count` equal slots. If the GPUs are too few, slots share them."""
    threads = machine.threads or max(1, machine.cores // (count * needs.processes))
    if needs.device != "cuda":
        return [Slot(threads, needs.processes)] * count
    size = needs.processes
    starts = range(0, len(machine.gpus) - size + 1, size)
    if not starts:
        raise UserError(
            f"parallel.processes: a trial needs {pluralize(size, 'GPU')}, and this machine has "
            f"{len(machine.gpus)} free. Lower it, or free some."
        )
    return [Slot(threads, size, machine.gpus[x : x + size]) for x in islice(cycle(starts), count)]
