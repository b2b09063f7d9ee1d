"""Runs inside the command's processes. It reports their phases, and halts one of them on request.

The phases' functions are wrapped, and not changed.
"""

import functools
import json
import mmap
import os
import pkgutil
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .phases import phase_of_call


@dataclass(frozen=True)
class Aim:
    """Where rank 0, or a worker of `curate`, halts until it is killed or released.

    From `step` on, the command goes through `phase` undisturbed `skip` times. The next time, it
    halts after `calls` calls of any function, or else at the end of the phase.
    """

    phase: str
    step: int = 0
    calls: int = 1
    skip: int = 0


class Event(NamedTuple):
    kind: str  # enter, leave, halt, or join for a new rank
    phase: str
    rank: int
    process: int
    thread: int
    step: int
    calls: int
    cpu: float  # seconds of this thread
    memory: int  # resident bytes that no file backs


class Trap:
    """An aim, with its state in memory that the soak and all of the command's processes share."""

    _RELEASED, _SPRUNG, _PASSES = range(3)

    def __init__(self, aim: Aim) -> None:
        self.aim = aim
        self._shared = mmap.mmap(-1, 3)

    def springs(self, phase: str, step: int) -> bool:
        """Return whether the caller, which is entering `phase`, is the one to halt."""
        if phase != self.aim.phase or step < self.aim.step or self._shared[self._SPRUNG]:
            return False
        if self._shared[self._PASSES] < self.aim.skip:
            self._shared[self._PASSES] += 1
            return False
        self._shared[self._SPRUNG] = 1
        return True

    def release(self) -> None:
        self._shared[self._RELEASED] = 1

    def wait_for_release(self) -> None:
        while not self._shared[self._RELEASED]:
            time.sleep(0.001)


class Observer(threading.local):
    """Its class holds what a process knows, and each thread counts its own calls."""

    trap: Trap | None = None
    counting = False  # whether to count the calls in every phase, which is slow
    rank = step = 0
    calls, halt_at = 0, -1

    def tell(self, kind: str, phase: str = "") -> None:
        """Write an `Event` to stderr, between two zero bytes."""
        resident, backed = map(int, Path("/proc/self/statm").read_bytes().split()[1:3])
        place = self.rank, os.getpid(), threading.get_native_id(), self.step, self.calls
        event = kind, phase, *place, time.thread_time(), (resident - backed) * mmap.PAGESIZE
        os.write(2, f"\0{json.dumps(event)}\0".encode())

    def halt(self) -> None:
        sys.setprofile(None)
        self.halt_at = -1
        self.tell("halt")
        self.trap.wait_for_release()

    def count(self, frame: object, kind: str, argument: object) -> None:
        if kind in ("call", "c_call"):
            self.calls += 1
        if self.calls == self.halt_at:
            self.halt()

    def wrap(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)  # so that it can be pickled for a worker
        def observed(*args: Any, **options: Any) -> Any:
            phase = phase_of_call(name, args)
            if phase is None:
                return function(*args, **options)
            if phase == "steps":
                Observer.step = args[1].step
            self.tell("enter", phase)
            aimed = self.rank == 0 and self.trap and self.trap.springs(phase, self.step)
            if aimed:
                self.halt_at = self.calls + self.trap.aim.calls
            if profiles := (aimed or self.counting) and not sys.getprofile():
                sys.setprofile(self.count)
            try:
                result = function(*args, **options)
                if aimed and self.halt_at >= 0:  # it made fewer calls than usual
                    self.halt()
                return result
            finally:
                if profiles:
                    sys.setprofile(None)
                self.tell("leave", phase)

        return observed


_observer = Observer()


def observe_phases(package: str, functions: Mapping[str, str]) -> None:
    """Wrap the functions of a table in `phases.py`. One with two names gets a single wrapper."""
    wrap = functools.cache(_observer.wrap)
    for place, phase in functions.items():
        owner_name, _, name = f"{package}.{place}".rpartition(".")
        owner = pkgutil.resolve_name(owner_name)
        setattr(owner, name, wrap(phase, getattr(owner, name)))


def observe_ranks() -> None:
    """Make each rank report its number and its process as it starts."""
    from pretrainer.training import launch

    train = launch._train_in_process_group

    def observed(config: Any, callbacks: Any, rank_info: Any, *more: Any, **named: Any) -> Any:
        Observer.rank = rank_info.rank
        _observer.tell("join")
        return train(config, callbacks, rank_info, *more, **named)

    launch._train_in_process_group = observed
