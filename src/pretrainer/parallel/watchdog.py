"""Heartbeats, by which the ranks find out who among them has died or is stuck.

A collective that fails or times out names no culprit, and one on a GPU cannot be interrupted. So
each rank keeps writing its state to the store. The first and the last rank are the judges: they
read every heartbeat. The others read only the judges' heartbeats, so the load on the store grows
no faster than the ranks.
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
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pretrainer.core.errors import RESUMES, PretrainerError
from pretrainer.parallel.hangs import DeviceProgress, dump_flight_recorder
from pretrainer.parallel.launchers import RankInfo
from pretrainer.parallel.network import INTERFACE_FIX

TICK = 0.25  # seconds between two looks at the time limits, and between a small job's heartbeats
RANKS_AT_FULL_RATE = 128  # a larger job beats more slowly, so that the store's load stays the same
DEAD_AFTER_BEATS = 8  # of silence, once a connection has broken
SILENT_AFTER = 60.0  # seconds of silence otherwise, while training
GRACE_BEATS = 12  # for the rank that reports a failure: a launcher kills all once one has left
NEVER = timedelta(days=14)  # for collectives: the Watch keeps the time, and can say who is late
_TORCH, _DISTRIBUTED = (os.sep.join(["", *x, ""]) for x in (["torch"], ["torch", "distributed"]))
_NO_VERDICT = "null"


class Heartbeat(NamedTuple):
    number: int
    device_marks: int  # see DeviceProgress
    device_step: int
    waiting: bool  # inside a collective
    ticks: int
    broken: bool  # whether it has lost a connection to another rank
    place: str
    process: str


class Verdict(NamedTuple):
    """Which rank reports the job's failure."""

    rank: int
    exit_status: int
    hang: bool


def beat_seconds(ranks: int) -> float:
    return TICK * max(1, ranks / RANKS_AT_FULL_RATE)


def _ranks(numbers: list[int], beats: dict[int, Heartbeat]) -> str:
    names = [f"{n} ({beats[n].process})" if n in beats else str(n) for n in numbers[:8]]
    more = f" and {len(numbers) - 8} more" if len(numbers) > 8 else ""
    return f"{'Ranks' if len(numbers) > 1 else 'Rank'} {', '.join(names)}{more}"


def describe_hang(beats: dict[int, Heartbeat], seconds: float) -> str:
    """Name the ranks that the others are waiting for, given every rank's heartbeat."""
    lag = {rank: (beat.device_marks, beat.waiting, beat.ticks) for rank, beat in beats.items()}
    least = min(lag.values())
    stuck = [rank for rank in lag if lag[rank] == least]
    first = beats[stuck[0]]
    stall = f"for {seconds:g} seconds, in {first.place}"
    if len(stuck) == len(beats) > 1:
        return (
            f"No rank made progress {stall}, and none lags. A device or the network may hang: "
            "NCCL_DEBUG=INFO shows more."
        )
    message = f"{_ranks(stuck, beats)} made no progress {stall}."
    if any(beat.device_marks > first.device_marks for beat in beats.values()):
        message += f" Its device is behind the others, and last finished step {first.device_step}."
    elif first.device_step:  # the others wait for its host, with nothing more in their queues
        message += f" It last finished step {first.device_step}."
    return message


class Watchdog:
    def __init__(
        self,
        store: Any,
        seat: RankInfo,
        device: torch.device,
        timeout: float,
        report: Callable[[PretrainerError], None],
        dumps: Path | None = None,
    ) -> None:
        """`dumps` is the folder for the flight recorder, in case the job hangs."""
        self._store, self._seat, self._timeout, self._report = store, seat, timeout, report
        self._device, self._dumps = device, dumps
        self._thread, self._parent = threading.get_ident(), os.getppid()
        self.patience = 0.0  # seconds beyond the timeout
        self.connected = False  # whether the process groups are set up
        self.device_progress: DeviceProgress | None = None
        self._interval = beat_seconds(seat.size)
        self._dead_after = DEAD_AFTER_BEATS * self._interval
        judges = sorted({0, seat.size - 1})
        self._is_judge = seat.rank in judges
        self._watched = range(seat.size) if self._is_judge else judges
        # Time is counted in ticks, so that a suspended job does not wake up overdue.
        self._now = self._progressed = self._answered = 0.0
        self._ticks, self._lost, self._broken = 0, False, False
        self._heard = dict.fromkeys(self._watched, 0.0)
        self._beats: dict[int, Heartbeat] = {}
        self._verdict: Verdict | None = None  # the first that any rank has given
        self._stopped, self._ending = threading.Event(), threading.Lock()
        self._threads = [threading.Thread(target=x, daemon=True) for x in (self._beat, self._judge)]
        store.compare_set("verdict", "", _NO_VERDICT)
        store.set(f"beat/{seat.rank}", json.dumps(self._own_beat(0)))

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def tick(self) -> None:
        self._ticks, self._progressed = self._ticks + 1, self._now

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(self._dead_after)

    def _own_beat(self, number: int) -> Heartbeat:
        waiting, place = False, ""
        if self._now - self._progressed > 2 * TICK:
            frames = list(traceback.walk_stack(sys._current_frames().get(self._thread)))
            files = [frame.f_code.co_filename for frame, _ in frames]
            waiting = any(_DISTRIBUTED in file for file in files[:2])
            frame, line = next(
                x for x, file in zip(frames, files, strict=True) if _TORCH not in file
            )
            place = f"{frame.f_code.co_name} at {frame.f_code.co_filename}:{line}"
        marks = step = 0
        with suppress(RuntimeError):  # a failed GPU raises the same error in the training thread
            marks, step = self.device_progress.poll() if self.device_progress else (0, 0)
        process = f"process {os.getpid()} on {socket.gethostname()}"
        return Heartbeat(number, marks, step, waiting, self._ticks, self._broken, place, process)

    def exchange_beats(self, number: int) -> None:
        """Write this rank's heartbeat, and read those that it watches: two requests in all."""
        self._store.set(f"beat/{self._seat.rank}", json.dumps(self._own_beat(number)))
        keys = ["verdict", *(f"beat/{rank}" for rank in self._watched)]
        verdict, *found = map(json.loads, self._store.multi_get(keys))
        if verdict:
            self._verdict = Verdict(*verdict)
        beats = {
            rank: Heartbeat(*values) for rank, values in zip(self._watched, found, strict=True)
        }
        for rank, beat in beats.items():
            if beat != self._beats.get(rank):
                self._heard[rank] = self._now
        self._beats, self._answered = beats, self._now

    def _beat(self) -> None:
        number = 0
        try:
            while not self._stopped.wait(self._interval):
                number += 1
                self.exchange_beats(number)
        except RuntimeError:
            self._lost = True

    def _silence(self, limit: float) -> str | None:
        limit = max(limit, self._dead_after)
        if self._lost or self._now - self._answered > limit:
            return f"{_ranks([0], self._beats)} or its launcher has died or does not answer."
        silent = [rank for rank, when in self._heard.items() if self._answered - when > limit]
        return f"{_ranks(silent, self._beats)} died or stopped answering." if silent else None

    def _allowed_silence(self) -> float:
        if not self._broken and any(beat.broken for beat in self._beats.values()):
            return self._dead_after
        return self._timeout if self.patience else min(self._timeout, SILENT_AFTER)

    def _hang(self) -> str | None:
        limit = self._timeout + self.patience
        overdue = self._now - self._progressed > limit + self._dead_after
        if not (overdue and self._is_judge and self._beats):
            return None
        if not self.connected:
            return f"The ranks did not connect within {limit:g} seconds. {INTERFACE_FIX}"
        message = describe_hang(self._beats, limit)
        if self._dumps:
            message += f" Each rank's last collectives are in {self._dumps}."
        return f"{message} If a step takes that long, raise parallel.timeout."

    def _judge(self) -> None:
        while not self._stopped.wait(TICK):
            self._now += TICK
            if self._seat.dies_with_parent and os.getppid() != self._parent:
                os._exit(1)  # an orphan would hold the folder against its successor
            silence = self._silence(self._allowed_silence())
            hang = None if silence else self._hang()
            if (silence or hang or self._verdict) and self._ending.acquire(blocking=False):
                error = PretrainerError(f"{silence or hang} {RESUMES}")
                if (status := self._others_status(error, hang=bool(hang))) is None:
                    self._report(error)
                os._exit(status or 1)

    def _within_time(self, work: Callable[[], None]) -> None:
        """Do what can be done of `work`. The store, the disk or the GPU's driver may hang too."""

        def attempt() -> None:
            with suppress(Exception):
                work()

        (thread := threading.Thread(target=attempt, daemon=True)).start()
        thread.join(self._dead_after)

    def _others_status(self, error: PretrainerError, hang: bool = False) -> int | None:
        """Offer a verdict. If another rank's came first, let it speak and return its status."""
        own, dumps = Verdict(self._seat.rank, error.exit_status, hang), self._dumps

        def offer() -> None:
            first = self._store.compare_set("verdict", _NO_VERDICT, json.dumps(own))
            self._verdict = Verdict(*json.loads(first))

        if self._verdict is None and not self._lost:
            self._within_time(offer)
        verdict = self._verdict or own
        if verdict.hang and dumps and self.connected:
            self._within_time(lambda: dump_flight_recorder(dumps, own.rank, self._device))
        if verdict == own:
            if self._seat.size > 1 and (hang or self._seat.hosts_store):
                # The others must hear of it before the store goes, or a launcher ends them.
                time.sleep(3 * self._interval)
            return None
        time.sleep(GRACE_BEATS * self._interval)
        return verdict.exit_status

    def explain(self) -> PretrainerError | None:
        """Say who is behind a broken connection, unless a judge does or nobody turns out to be."""
        since, self._broken = self._now, True
        while self._now - since < 3 * self._dead_after and not self._verdict:
            if fault := self._silence(self._dead_after):
                return PretrainerError(f"{fault} {RESUMES}")
            time.sleep(TICK)
        return None

    def conclude(self, error: PretrainerError) -> None:
        """Return if this rank is the one to report the failure; otherwise leave in silence."""
        self._ending.acquire()
        if (status := self._others_status(error)) is not None:
            raise SystemExit(status)
