"""Host-side collectives for control messages between ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_may_exit_early = False


def allow_early_exit() -> None:
    """Declare that this process has no use for the exported model once `train` has returned."""
    global _may_exit_early
    _may_exit_early = True


def may_exit_early() -> bool:
    return _may_exit_early


class Comm:
    """The interface for host-side collectives. This base class is the single-process no-op.

    Every rank must make the same calls in the same order. Objects are sent as JSON.
    """

    rank = 0
    size = 1  # the world size
    local_size = 1  # the number of ranks on this machine

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which locks the run folder, logs and makes timed decisions."""
        return self.rank == 0

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every rank's `value`, in rank order."""
        return [value]

    def broadcast_object(self, make: Callable[[], Any]) -> Any:
        """Call `make` on rank 0 only, and return its result on every rank."""
        return self.all_gather_object(make() if self.is_main else None)[0]

    def all_reduce(self, numbers: Sequence[int]) -> list[int]:
        """Return the elementwise sum of `numbers` over all ranks. This also serves as a barrier."""
        return list(numbers)

    def all_gather_ints(self, numbers: Sequence[int]) -> list[list[int]]:
        """Return every rank's `numbers` in one collective. All ranks must pass the same count."""
        return [list(numbers)]

    def heartbeat(self) -> None:
        """Tell the watchdog that this rank is making progress. Each collective does so too."""

    def mark_device(self, finished_step: int | None = None) -> None:
        """Record an event on the device's stream, so that the watchdog can identify a hung GPU."""

    @contextmanager
    def extend_timeout(self, seconds: float = math.inf) -> Iterator[None]:
        """Add `seconds` to the hang timeout inside this block, replacing any outer extension.

        The block ends with a barrier.
        """
        yield

    def disband(self, willing: bool) -> bool:
        """End the process group, so that rank 0 goes on alone while the other ranks exit.

        That happens only if all ranks are `willing` and their launcher allows it. Returns whether
        it did, after which no rank may use a collective.
        """
        return False

    def background(self) -> "Comm":
        """Return a separate communicator over the same ranks, for use by one background thread."""
        return self


class LocalRanks(Comm):
    """Pretends that `size` ranks share this machine, to plan their run without starting them."""

    def __init__(self, size: int) -> None:
        self.size = self.local_size = size


SINGLE_PROCESS = Comm()
