"""Learning-rate schedules: a warm-up, then a shape that falls from 1 towards 0."""

import math
from collections.abc import Callable

from pretrainer.core.registry import Registry

# From the share of the steps after warm-up that is done, and the share of them spent decaying.
Shape = Callable[[float, float], float]
SCHEDULES: Registry[Shape] = Registry("schedule")


@SCHEDULES.register("wsd")
def warmup_stable_decay(done: float, decay: float) -> float:
    return min(1.0, (1 - done) / decay) if decay else 1.0


@SCHEDULES.register("cosine")
def cosine(done: float, decay: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


@SCHEDULES.register("linear")
def linear(done: float, decay: float) -> float:
    return 1 - done


def multiplier(
    name: str, step: int, steps: int, warmup: float, decay: float, floor: float
) -> float:
    """Return the share of the peak rate for `step`, which counts from 1. No step gets zero."""
    rising = round(warmup * steps)
    if step <= rising:
        return step / rising
    rest = steps - rising
    shape = SCHEDULES[name]((step - 1 - rising) / rest, min(1.0, decay * steps / rest))
    return floor + (1 - floor) * shape
