"""Learning-rate schedules, counted as `transformers` counts: a warm-up starts at zero."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pretrainer.core.registry import Registry


@dataclass(frozen=True)
class ScheduleState:
    done: int  # updates so far
    steps: int
    optim: Any  # the resolved `optim` section

    @property
    def rising(self) -> float:
        return self.optim.warmup * self.steps

    @property
    def progress(self) -> float:
        """The share of the steps after the warm-up that is done."""
        return (self.done - self.rising) / max(1, self.steps - self.rising)

    def after_warmup(self, shape: float) -> float:
        """Return the warm-up while it lasts, and then `shape`, scaled to end on the floor."""
        if self.done < self.rising:
            return self.done / self.rising
        return self.optim.lr_floor + (1 - self.optim.lr_floor) * shape


# Each returns the share of the peak rate.
SCHEDULES: Registry[Callable[[ScheduleState], float]] = Registry("schedule")


@SCHEDULES.register("wsd")
def warmup_stable_decay(now: ScheduleState) -> float:
    falling = min(now.optim.decay * now.steps, now.steps - now.rising)
    return now.after_warmup(min(1.0, (now.steps - now.done) / falling) if falling else 1.0)


@SCHEDULES.register("linear")
def linear(now: ScheduleState) -> float:
    return now.after_warmup(1 - now.progress)


@SCHEDULES.register("cosine")
def cosine(now: ScheduleState) -> float:
    turns = (now.optim.cycles or 0.5) * now.progress
    return now.after_warmup((1 + math.cos(2 * math.pi * turns)) / 2)


@SCHEDULES.register("cosine_with_restarts")
def cosine_with_restarts(now: ScheduleState) -> float:
    phase = (now.optim.cycles or 1) * now.progress % 1
    return now.after_warmup((1 + math.cos(math.pi * phase)) / 2)


@SCHEDULES.register("polynomial")
def polynomial(now: ScheduleState) -> float:
    return now.after_warmup((1 - now.progress) ** (now.optim.power or 1))


@SCHEDULES.register("constant")
def constant(now: ScheduleState) -> float:
    return 1.0


@SCHEDULES.register("constant_with_warmup")
def constant_with_warmup(now: ScheduleState) -> float:
    return now.done / now.rising if now.done < now.rising else 1.0


@SCHEDULES.register("inverse_sqrt")
def inverse_sqrt(now: ScheduleState) -> float:
    return now.after_warmup(math.sqrt(max(now.rising, 1) / max(now.done, 1)))


@SCHEDULES.register("tri_stage")
def tri_stage(now: ScheduleState) -> float:
    """Rise from 1%, hold, then fall exponentially to the floor (Park et al., 2019)."""
    if now.done < now.rising:
        return 0.01 + 0.99 * now.done / now.rising
    falling = now.optim.decay * now.steps
    fallen = now.done - (now.steps - falling)
    return now.optim.lr_floor ** (fallen / falling) if fallen > 0 else 1.0


def multiplier(optim: Any, step: int, steps: int) -> float:
    """Return the share of the peak rate for `step`, which counts from 1."""
    return SCHEDULES[optim.schedule](ScheduleState(step - 1, steps, optim))
