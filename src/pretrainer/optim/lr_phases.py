"""The learning rate of a run that was extended or branched, as a series of schedules.

Each phase is an ordinary schedule whose warm-up ends where the phase's own curve begins. So a
cool-down and a re-warming need no schedules of their own.
"""

import math
from collections.abc import Sequence, Set
from typing import Self

from pretrainer.core.config import Section
from pretrainer.optim.resolved_settings import OptimSettings
from pretrainer.optim.schedules import lr_multiplier

# The keys of `optim` that shape the curve, apart from `lr` and `warmup`.
CURVE_KEYS = ("schedule", "decay", "lr_floor", "cycles", "power")
MIN_COOLDOWN_LR = 0.01  # of the peak. A cool-down from less than this would not train at all


class LrPhase(Section):
    """The schedule that holds after `start` steps. Its other fields are as in `OptimConfig`."""

    start: int
    steps: int  # the step at which the schedule ends
    lr: float
    warmup: float
    schedule: str
    decay: float
    lr_floor: float
    cycles: float | None
    power: float | None
    peak: float = 1.0  # the phase's highest learning rate, as a multiple of `lr`
    rewarm_from: tuple[int, float] | None = None  # the steps taken, and the multiple of `lr` then
    derived: bool = False  # whether it only fits an earlier phase's schedule to a new budget

    @classmethod
    def whole_run(cls, optim: OptimSettings, steps: int) -> Self:
        values = {key: getattr(optim, key) for key in ("lr", "warmup", *CURVE_KEYS)}
        return cls(start=0, steps=steps, **values)

    @property
    def warmup_steps(self) -> float:
        return self.warmup * self.steps

    def at(self, step: int) -> float:
        """Return the learning rate of `step`, which counts from 1."""
        if self.rewarm_from and step - 1 < self.warmup_steps:
            first, low = self.rewarm_from
            progress = (step - 1 - first) / (self.warmup_steps - first)
            return self.lr * (low + (self.peak - low) * progress)
        curve = {key: getattr(self, key) for key in CURVE_KEYS}
        curve["lr_floor"] = min(1.0, self.lr_floor / self.peak)
        optim = OptimSettings("", self.lr, warmup=self.warmup, **curve)
        return self.lr * self.peak * lr_multiplier(optim, step, self.steps)


def lr_at(phases: Sequence[LrPhase], step: int) -> float:
    """Return the learning rate of `step`, which counts from 1."""
    return next(phase for phase in reversed(phases) if phase.start < step).at(step)


def lr_reached(phases: Sequence[LrPhase], step: int) -> float:
    """Return the learning rate that a new phase after `step` goes on from."""
    has_new_phase = any(phase.start == step for phase in phases)  # which has taken no step yet
    return lr_at(phases, step + 1 if has_new_phase else step)


def rescale_lr(phases: Sequence[LrPhase], step: int, lr: float) -> tuple[LrPhase, ...]:
    """Return the phases with another `optim.lr` after `step`. The curve keeps its shape."""
    begun = [phase for phase in phases if phase.start <= step]
    rest = [begun[-1].replace(start=step), *phases[len(begun) :]]
    return (*begun, *(phase.replace(lr=lr) for phase in rest))


def _auto_rewarm_steps(remaining: int) -> int:
    """Return about as many steps as a new run warms up for, but at most half of `remaining`."""
    return min(remaining // 2, max(20, min(100, remaining // 10), remaining // 100))


def _stretch(past: Sequence[LrPhase], step: int, optim: OptimSettings, steps: int) -> LrPhase:
    """Return the last schedule that the user chose, as if it had been planned for `steps`."""
    chosen = next(phase for phase in reversed(past) if not phase.derived)
    settings = {key: getattr(optim, key) for key in ("lr", *CURVE_KEYS)}
    warmup = chosen.warmup_steps / steps  # the warm-up keeps its number of steps
    return chosen.replace(start=step, steps=steps, warmup=warmup, derived=True, **settings)


def _joins(current: LrPhase, stretched: LrPhase) -> bool:
    """Return whether the run can simply go on along `stretched`, as from a stable phase."""
    step, steps = stretched.start, stretched.steps
    if steps < current.steps and stretched.warmup_steps > max(step, steps / 2):
        return False  # the shorter run would be mostly warm-up
    return math.isclose(stretched.at(step + 1), current.at(step + 1))


def continue_lr(
    phases: Sequence[LrPhase],
    step: int,
    optim: OptimSettings,
    steps: int,
    given: Set[str] = frozenset(),
) -> tuple[LrPhase, ...]:
    """Keep `phases` through `step`, and add one that ends at `steps` and begins without a jump.

    `given` has the keys of `optim` that the user has set for this phase. Without any, a shorter
    run cools down from where it is, and a longer one re-warms to its stretched schedule.
    """
    past = [phase for phase in phases if phase.start <= step]
    current, reached = past[-1], lr_reached(past, step)
    stretched = _stretch(past, step, optim, steps)
    chosen = given & {"lr", "warmup", "schedule", "decay"}
    if not chosen and _joins(current, stretched):
        return (*past, stretched)

    rewarm = _auto_rewarm_steps(steps - step)
    if "warmup" in chosen:
        rewarm = round(optim.warmup * steps)
    cools_down = chosen & {"schedule", "decay"} or steps <= current.steps
    if "lr" in chosen or ("warmup" in chosen and rewarm):
        peak = optim.lr
    elif cools_down and reached >= MIN_COOLDOWN_LR * optim.lr:
        peak = reached
    else:
        peak = max(reached, stretched.at(step + rewarm + 1)) or optim.lr
    # A new `optim.lr` applies at once, unless it has to lift a learning rate that has decayed.
    at_once = "lr" in chosen and (optim.schedule == "constant" or reached >= current.lr)
    if "warmup" not in chosen and (peak <= reached or at_once):
        rewarm = 0
    warmup = (step + rewarm) / steps
    phase = stretched.replace(
        warmup=warmup,
        decay=min(optim.decay, 1 - warmup),
        peak=peak / optim.lr,
        rewarm_from=(step, reached / optim.lr) if rewarm else None,
        derived=not chosen,
    )
    return (*past, phase)
