"""Heartbeats, by which the ranks find out who among them has died or is stuck.

A collective that fails or times out names no culprit, and one on a GPU cannot be interrupted. So
each rank keeps writing its state to the store, and a thread of each judges the others.
"""

import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from pretrainer.core.errors import PretrainerError
from pretrainer.parallel.launchers import Seat

BEAT = 0.25  # seconds
LISTENS_AFTER = 1.0  # seconds without progress; until then the store is spared
DEAD_AFTER = 2.0  # seconds of silence, once a connection has broken
SILENT_AFTER = 60.0  # and otherwise, while training
GRACE = 3.0  # for the rank that reports a failure: a launcher kills all once one has left
NEVER = timedelta(days=14)  # for collectives: the Watch keeps the time, and can say who is late
RESUMES = "The same command resumes from the last checkpoint."
_TORCH, _DISTRIBUTED = (os.sep.join(["", *x, ""]) for x in (["torch"], ["torch", "distributed"]))


class Beat(NamedTuple):
    number: int
    ticks: int
    waiting: bool  # inside a collective
    place: str
    process: str


def _ranks(numbers: list[int], beats: dict[int, Beat]) -> str:
    names = [f"{n} ({beats[n].process})" if n in beats else str(n) for n in numbers[:8]]
    more = f" and {len(numbers) - 8} more" * (len(numbers) > 8)
    return f"Rank{'s' * (len(numbers) > 1)} {', '.join(names)}{more}"


class Watch:
    def __init__(
        self, store: Any, seat: Seat, timeout: float, report: Callable[[PretrainerError], None]
    ) -> None:
        self._store, self._seat, self._timeout, self._report = store, seat, timeout, report
        self._thread, self._parent = threading.get_ident(), os.getppid()
        self.patience = 0.0  # seconds beyond the timeout
        # Time is counted in beats, so that a suspended job does not wake up overdue.
        self._now = self._progressed = self._answered = 0.0
        self._ticks, self._lost = 0, False
        self._heard = [0.0] * seat.size
        self._beats: dict[int, Beat] = {}
        self._verdict: list[Any] | None = None  # the first that any rank has given
        self._stopped, self._ending = threading.Event(), threading.Lock()
        store.set(f"beat/{seat.rank}", json.dumps(self._own_beat(0)))
        self._threads = [threading.Thread(target=x, daemon=True) for x in (self._beat, self._judge)]
        for thread in self._threads:
            thread.start()

    def tick(self) -> None:
        self._ticks, self._progressed = self._ticks + 1, self._now

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(GRACE)

    def _own_beat(self, number: int) -> Beat:
        waiting, place = False, ""
        if self._now - self._progressed > LISTENS_AFTER / 2:
            frames = list(traceback.walk_stack(sys._current_frames().get(self._thread)))
            files = [frame.f_code.co_filename for frame, _ in frames]
            waiting = any(_DISTRIBUTED in file for file in files[:2])
            frame, line = next(
                x for x, file in zip(frames, files, strict=True) if _TORCH not in file
            )
            place = f"{frame.f_code.co_name} at {frame.f_code.co_filename}:{line}"
        process = f"process {os.getpid()} on {socket.gethostname()}"
        return Beat(number, self._ticks, waiting, place, process)

    def _listen(self) -> None:
        keys = [f"beat/{rank}" for rank in range(self._seat.size)]
        for rank, stored in enumerate(self._store.multi_get(keys)):
            if (beat := Beat(*json.loads(stored))) != self._beats.get(rank):
                self._beats[rank], self._heard[rank] = beat, self._now

    def _beat(self) -> None:
        number = 0
        try:
            while not self._stopped.wait(BEAT):
                number += 1
                self._store.set(f"beat/{self._seat.rank}", json.dumps(self._own_beat(number)))
                if self._store.check(["verdict"]):
                    self._verdict = json.loads(self._store.get("verdict"))
                if self._now - self._progressed > LISTENS_AFTER or not self._beats:
                    self._listen()
                else:
                    self._heard = [self._now] * self._seat.size
                self._answered = self._now
        except RuntimeError:
            self._lost = True

    def _silence(self, limit: float) -> str | None:
        if self._lost or self._now - self._answered > limit:
            return f"{_ranks([0], self._beats)} or its launcher has died or does not answer."
        heard = enumerate(self._heard)
        silent = [rank for rank, when in heard if self._answered - when > limit]
        return f"{_ranks(silent, self._beats)} died or stopped answering." if silent else None

    def _stall(self) -> str | None:
        if self._now - self._progressed <= (limit := self._timeout + self.patience) + DEAD_AFTER:
            return None
        lag = {rank: (beat.waiting, beat.ticks) for rank, beat in self._beats.items()}
        stuck = [rank for rank in lag if lag[rank] == min(lag.values())] or [self._seat.rank]
        place = f", in {self._beats[stuck[0]].place}" if stuck[0] in self._beats else ""
        who = f"{_ranks(stuck, self._beats)} made no progress for {limit:g} seconds{place}."
        if len(stuck) == self._seat.size > 1:
            who = (
                f"No rank made progress for {limit:g} seconds{place}, and none lags. "
                "A device or the network may hang: NCCL_DEBUG=INFO shows more."
            )
        return f"{who} If a step takes that long, raise parallel.timeout."

    def _judge(self) -> None:
        while not self._stopped.wait(BEAT):
            self._now += BEAT
            if self._seat.dies_with_parent and os.getppid() != self._parent:
                os._exit(1)  # an orphan would hold the folder against its successor
            limit = self._timeout if self.patience else min(self._timeout, SILENT_AFTER)
            fault = self._silence(limit) or self._stall()
            if (fault or self._verdict) and self._ending.acquire(blocking=False):
                error = PretrainerError(f"{fault} {RESUMES}")
                if (status := self._others_status(error)) is None:
                    self._report(error)
                os._exit(status or 1)

    def _others_status(self, error: PretrainerError) -> int | None:
        """Offer a verdict. If another rank's came first, let it speak and return its status."""
        own = [self._seat.rank, error.exit_status]

        def offer() -> None:
            with suppress(RuntimeError):
                self._verdict = json.loads(self._store.compare_set("verdict", "", json.dumps(own)))

        if self._verdict is None and not self._lost:
            (thread := threading.Thread(target=offer, daemon=True)).start()  # the store may hang
            thread.join(DEAD_AFTER)
        if self._verdict in (None, own):
            return None
        time.sleep(GRACE)
        return self._verdict[1]  # type: ignore[index]

    def explain(self) -> PretrainerError | None:
        """Say who is behind a broken connection, if anyone turns out to be."""
        since = self._now
        self._progressed = min(self._progressed, since - LISTENS_AFTER)
        while self._now - since < 3 * DEAD_AFTER and not self._verdict:
            if fault := self._silence(DEAD_AFTER):
                return PretrainerError(f"{fault} {RESUMES}")
            time.sleep(BEAT)
        return None

    def conclude(self, error: PretrainerError) -> None:
        """Return if this rank is the one to report the failure; otherwise leave in silence."""
        self._ending.acquire()
        if (status := self._others_status(error)) is not None:
            raise SystemExit(status)
