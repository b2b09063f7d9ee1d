"""The ranks of a run, as the code around the training sees them. This one is alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class Comm:
    """Every rank must make the same calls in the same order. Values travel as JSON."""

    rank, size = 0, 1
    local_size = 1  # the ranks on this machine

    @property
    def is_main(self) -> bool:
        """Rank 0 holds the run's folder, speaks, and decides whatever is measured."""
        return self.rank == 0

    def all_gather_object(self, value: Any) -> list[Any]:
        return [value]

    def broadcast_object(self, make: Callable[[], Any]) -> Any:
        return self.all_gather_object(make() if self.is_main else None)[0]

    def all_reduce(self, numbers: Sequence[int]) -> list[int]:
        return list(numbers)

    def all_gather_ints(self, numbers: Sequence[int]) -> list[list[int]]:
        """Return every rank's `numbers`, in a single collective. All ranks give equally many."""
        return [list(numbers)]

    def heartbeat(self) -> None:
        """Note that this rank is getting on, as the calls above do."""

    def mark_device(self, finished_step: int | None = None) -> None:
        """Mark a point in the device's queue, by which a hung device is told from the others."""

    @contextmanager
    def extend_timeout(self, seconds: float = math.inf) -> Iterator[None]:
        """Add `seconds` to the time limit, in place of any outer call's. All leave together."""
        yield

    def background(self) -> "Comm":
        """Return the same ranks, for one other thread."""
        return self


SINGLE_PROCESS = Comm()
