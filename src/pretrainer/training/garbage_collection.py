"""Keeps Python's full garbage collections from stalling a run's ranks one after another."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

FULL_GC_EVERY = 1000  # steps


@contextmanager
def aligned_garbage_collection(ranks: int) -> Iterator[Callable[[int], None]]:
    """Yield a function to call after each step, which makes all ranks collect at the same steps.

    A full collection pauses its rank, and so all ranks. The young generations are quick, and stay
    automatic, so that a reference cycle does not keep a step's tensors for long.
    """
    if ranks == 1 or not gc.isenabled():
        yield lambda step: None
        return

    def after_step(step: int) -> None:
        if step % FULL_GC_EVERY == 0:
            gc.collect()

    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 2**31 - 1)
    try:
        yield after_step
    finally:
        gc.set_threshold(*thresholds)
