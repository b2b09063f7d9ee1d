"""Decides when `checkpoint.every=auto` saves, from the measured times of steps and of saves."""

import math
import time
from collections.abc import Callable

from pretrainer.parallel.comm import Comm

MIN_SECONDS, USUAL_SECONDS, MAX_SECONDS = 20.0, 600.0, 3600.0
MAX_STALL_FRACTION = 0.02  # of the time between two saves
MAX_WRITE_FRACTION = 0.5  # a background write competes for the host and the network
CHECK_SECONDS = 10.0  # how often the ranks compare their clocks


def seconds_between_saves(run_seconds: float, stall: float, write: float) -> float:
    """Return a fifth of the run within 20 s to 10 min, or up to an hour for a costly save."""
    usual = min(max(run_seconds / 5, MIN_SECONDS), USUAL_SECONDS)
    return min(max(usual, stall / MAX_STALL_FRACTION, write / MAX_WRITE_FRACTION), MAX_SECONDS)


class SaveInterval:
    """The ranks' agreement on the next step to save.

    They exchange their clocks at steps that they have agreed on, and all go by the slowest. A save
    that is still being written puts the next one off, since training would only wait for it.
    """

    def __init__(self, steps: int, comm: Comm, clock: Callable[[], float] = time.monotonic) -> None:
        self._steps = steps
        self._comm = comm
        self._clock = clock
        self._saved_at = clock()
        self._stall = 0.0
        self._due = False
        self._next_check = 0
        self._last_check: tuple[int, float] | None = None  # its step, and its time since the save

    def record_save(self, step: int, stall: float) -> None:
        """Note that training goes on, after a save of `step` has held it up for `stall` seconds."""
        self._saved_at = self._clock()
        self._stall = stall
        self._due = False
        self._next_check = step + 1
        self._last_check = step, 0.0

    def is_due(self, step: int, write: float) -> bool:
        """Return whether to save after `step`. Every rank must ask this for every step.

        `write` is the seconds that the last save took to write, or infinite until it is written.
        """
        if self._due or step < self._next_check:
            return self._due
        writing = math.isinf(write)
        times = self._clock() - self._saved_at, self._stall, 0 if writing else write
        by_rank = self._comm.all_gather_ints([*(round(1e6 * x) for x in times), int(writing)])
        *microseconds, any_writing = map(max, zip(*by_rank, strict=True))
        elapsed, stall, write = (x / 1e6 for x in microseconds)
        last_step, last_elapsed = self._last_check or (step - 1, 0.0)
        step_seconds = max(elapsed - last_elapsed, 1e-6) / (step - last_step)
        remaining = seconds_between_saves(self._steps * step_seconds, stall, write) - elapsed
        self._due = remaining <= 0 and not any_writing
        wait = min(remaining, CHECK_SECONDS) if remaining > 0 else CHECK_SECONDS
        # A GPU's steps are queued, so a few of them may look much faster than they are.
        self._next_check = step + min(math.ceil(wait / step_seconds), 2 * (step - last_step))
        self._last_check = step, elapsed
        return self._due
