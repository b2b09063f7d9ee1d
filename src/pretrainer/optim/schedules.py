"""Learning-rate schedules. As in `transformers`, a warm-up's first step has a value of zero."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from pretrainer.core.registry import Registry
from pretrainer.optim.resolved_settings import OptimSettings


@dataclass(frozen=True)
class ScheduleState:
    """A schedule's input: how far the run has come, and its settings."""

    done: int  # optimizer steps so far
    steps: int
    optim: OptimSettings

    @property
    def warmup_steps(self) -> float:
        return self.optim.warmup * self.steps

    @property
    def progress(self) -> float:
        """The fraction of the steps after the warm-up that have been taken."""
        return (self.done - self.warmup_steps) / max(1, self.steps - self.warmup_steps)

    def after_warmup(self, factor: float) -> float:
        """Return the warm-up's multiplier while it lasts, then `factor` scaled to [lr_floor, 1]."""
        if self.done < self.warmup_steps:
            return self.done / self.warmup_steps
        return self.optim.lr_floor + (1 - self.optim.lr_floor) * factor


# A schedule returns the learning rate as a fraction of its peak.
SCHEDULES: Registry[Callable[[ScheduleState], float]] = Registry("schedule")


@SCHEDULES.register("wsd")
def warmup_stable_decay(state: ScheduleState) -> float:
    decay_steps = min(state.optim.decay * state.steps, state.steps - state.warmup_steps)
    return state.after_warmup(
        min(1.0, (state.steps - state.done) / decay_steps) if decay_steps else 1.0
    )


@SCHEDULES.register("linear")
def linear(state: ScheduleState) -> float:
    return state.after_warmup(1 - state.progress)


@SCHEDULES.register("cosine")
def cosine(state: ScheduleState) -> float:
    cycles = (state.optim.cycles or 0.5) * state.progress
    return state.after_warmup((1 + math.cos(2 * math.pi * cycles)) / 2)


@SCHEDULES.register("cosine_with_restarts")
def cosine_with_restarts(state: ScheduleState) -> float:
    phase = (state.optim.cycles or 1) * state.progress % 1
    return state.after_warmup((1 + math.cos(math.pi * phase)) / 2)


@SCHEDULES.register("polynomial")
def polynomial(state: ScheduleState) -> float:
    return state.after_warmup((1 - state.progress) ** (state.optim.power or 1))


@SCHEDULES.register("constant")
def constant(state: ScheduleState) -> float:
    return 1.0


@SCHEDULES.register("constant_with_warmup")
def constant_with_warmup(state: ScheduleState) -> float:
    return state.done / state.warmup_steps if state.done < state.warmup_steps else 1.0


@SCHEDULES.register("inverse_sqrt")
def inverse_sqrt(state: ScheduleState) -> float:
    return state.after_warmup(math.sqrt(max(state.warmup_steps, 1) / max(state.done, 1)))


@SCHEDULES.register("tri_stage")
def tri_stage(state: ScheduleState) -> float:
    """Rise from 1%, hold, then fall exponentially to the floor (Park et al., 2019)."""
    if state.done < state.warmup_steps:
        return 0.01 + 0.99 * state.done / state.warmup_steps
    decay_steps = state.optim.decay * state.steps
    decayed_steps = state.done - (state.steps - decay_steps)
    return state.optim.lr_floor ** (decayed_steps / decay_steps) if decayed_steps > 0 else 1.0


def lr_multiplier(optim: OptimSettings, step: int, steps: int) -> float:
    """Return the fraction of the peak learning rate for `step`, which counts from 1."""
    return SCHEDULES[optim.schedule](ScheduleState(step - 1, steps, optim))
