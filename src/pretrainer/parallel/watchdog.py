"""Detects dead and hung ranks through heartbeats in the rendezvous store.

A collective that fails or times out does not say which rank caused it, and one on a GPU cannot be
interrupted. So each rank keeps writing its state to the store. The first and the last rank are
monitors, which read every heartbeat. The other ranks read only the monitors' heartbeats, so the
load on the store grows only linearly with the ranks.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pretrainer.core.errors import RESUME_HINT, PretrainerError
from pretrainer.parallel.hangs import DeviceProgress, dump_flight_recorder, thread_stack
from pretrainer.parallel.launchers import RankInfo
from pretrainer.parallel.network import INTERFACE_FIX

TICK = 0.25  # seconds between timeout checks, and between a small job's heartbeats
RANKS_AT_FULL_RATE = 128  # a larger job beats more slowly, so that the store's load stays the same
DEAD_AFTER_BEATS = 8  # missed heartbeats that mean a rank is dead, once a connection has broken
MAX_SILENT_SECONDS = 60.0  # the limit during training while no connection has broken
# A launcher kills all ranks once one exits, so the others wait this long for the reporting rank.
GRACE_BEATS = 12
# The timeout of collectives. The watchdog enforces the real one, since it can name the late rank.
NEVER = timedelta(days=14)
_TORCH_PATH = f"{os.sep}torch{os.sep}"
_DISTRIBUTED_PATH = f"{_TORCH_PATH}distributed{os.sep}"
_NO_VERDICT = "null"


class Heartbeat(NamedTuple):
    """The state that a rank writes to the store at regular intervals."""

    number: int
    device_marks: int  # see DeviceProgress
    device_step: int
    waiting: bool  # whether the training thread is inside a collective
    progress_count: int
    broken: bool  # whether it has lost a connection to another rank
    location: str  # the training thread's function, file and line, if it has stalled
    process: str


class Verdict(NamedTuple):
    """The ranks' agreement on which of them reports the job's failure."""

    rank: int
    exit_status: int
    hang: bool


def beat_seconds(ranks: int) -> float:
    """Return the interval between heartbeats for a job with this many ranks."""
    return TICK * max(1, ranks / RANKS_AT_FULL_RATE)


def _name_ranks(ranks: list[int], beats: dict[int, Heartbeat]) -> str:
    shown = ranks[:8]
    names = [f"{rank} ({beats[rank].process})" if rank in beats else str(rank) for rank in shown]
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"{'Ranks' if len(ranks) > 1 else 'Rank'} {', '.join(names)}{more}"


def describe_hang(beats: dict[int, Heartbeat], seconds: float) -> str:
    """Name the ranks that the others are waiting for, given every rank's heartbeat."""
    progress = {
        rank: (beat.device_marks, beat.waiting, beat.progress_count) for rank, beat in beats.items()
    }
    slowest = min(progress.values())
    stuck = [rank for rank in progress if progress[rank] == slowest]
    first = beats[stuck[0]]
    stall = f"for {seconds:g} seconds, in {first.location}"
    if len(stuck) == len(beats) > 1:
        return (
            f"No rank made progress {stall}, and none lags. A device or the network may hang: "
            "NCCL_DEBUG=INFO shows more."
        )
    message = f"{_name_ranks(stuck, beats)} made no progress {stall}."
    if any(beat.device_marks > first.device_marks for beat in beats.values()):
        message += f" Its device is behind the others, and last finished step {first.device_step}."
    elif first.device_step:  # the others wait for its host, with nothing more in their queues
        message += f" It last finished step {first.device_step}."
    return message


class Watchdog:
    """Ends this process with a clear message if any rank dies or hangs.

    One background thread exchanges heartbeats, and another checks the timeouts.
    """

    def __init__(
        self,
        store: Any,
        rank_info: RankInfo,
        device: torch.device,
        timeout: float,
        report: Callable[[PretrainerError], None],
        dump_folder: Path | None = None,
    ) -> None:
        self._store = store
        self._rank_info = rank_info
        self._device = device
        self._timeout = timeout
        self._report = report
        self._dump_folder = dump_folder  # for the flight recorder, if the job hangs
        self._training_thread = threading.get_ident()
        self._parent_pid = os.getppid()
        self.extra_timeout = 0.0  # seconds
        self.connected = False  # whether the process groups are set up
        self.device_progress: DeviceProgress | None = None
        self._interval = beat_seconds(rank_info.size)
        self._dead_after = DEAD_AFTER_BEATS * self._interval
        monitors = sorted({0, rank_info.size - 1})
        self._is_monitor = rank_info.rank in monitors
        self._watched = range(rank_info.size) if self._is_monitor else monitors
        # This clock advances by one TICK per check, so a suspended job does not time out on waking.
        self._now = self._last_progress = self._last_store_reply = 0.0
        self._last_heard = dict.fromkeys(self._watched, 0.0)
        self._progress_count = 0
        self._store_lost = self._connection_broken = False
        self._beats: dict[int, Heartbeat] = {}
        self._verdict: Verdict | None = None  # the first one that any rank has posted
        self._stopped = threading.Event()
        self._ending = threading.Lock()  # taken for good by the thread that handles a failure
        loops = self._heartbeat_loop, self._check_loop
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in loops]
        store.compare_set("verdict", "", _NO_VERDICT)
        store.set(f"beat/{rank_info.rank}", json.dumps(self._own_beat(0)))

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def note_progress(self) -> None:
        """Restart the hang timeout, because the training thread has made progress."""
        self._progress_count += 1
        self._last_progress = self._now

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(self._dead_after)

    def _exit_if_orphaned(self) -> None:
        if self._rank_info.dies_with_parent and os.getppid() != self._parent_pid:
            os._exit(1)  # an orphan would keep the run folder locked after a restart

    def watch_only_parent(self) -> None:
        """After `stop`, still end this process if its launcher dies."""

        def watch() -> None:
            while self._rank_info.dies_with_parent:
                self._exit_if_orphaned()
                time.sleep(TICK)

        threading.Thread(target=watch, daemon=True).start()

    def _own_beat(self, number: int) -> Heartbeat:
        """Build this rank's heartbeat. If training has stalled, include where it is."""
        waiting = False
        location = ""
        if self._now - self._last_progress > 2 * TICK:
            stack = thread_stack(self._training_thread)
            waiting = any(_DISTRIBUTED_PATH in file for file, _, _ in stack[:2])
            outside = (entry for entry in stack if _TORCH_PATH not in entry[0])
            file, line, function = next(outside, ("an unknown place", "?", "?"))
            location = f"{function} at {file}:{line}"
        marks = step = 0
        if self.device_progress:
            with suppress(RuntimeError):  # a failed GPU raises this in the training thread too
                marks, step = self.device_progress.poll()
        process = f"process {os.getpid()} on {socket.gethostname()}"
        broken = self._connection_broken
        return Heartbeat(
            number, marks, step, waiting, self._progress_count, broken, location, process
        )

    def exchange_beats(self, number: int) -> None:
        """Write this rank's heartbeat, and read those that it watches: two requests in all."""
        self._store.set(f"beat/{self._rank_info.rank}", json.dumps(self._own_beat(number)))
        keys = ["verdict", *(f"beat/{rank}" for rank in self._watched)]
        verdict, *replies = map(json.loads, self._store.multi_get(keys))
        if verdict:
            self._verdict = Verdict(*verdict)
        beats = {
            rank: Heartbeat(*values) for rank, values in zip(self._watched, replies, strict=True)
        }
        for rank, beat in beats.items():
            if beat != self._beats.get(rank):
                self._last_heard[rank] = self._now
        self._beats = beats
        self._last_store_reply = self._now

    def _heartbeat_loop(self) -> None:
        number = 0
        try:
            while not self._stopped.wait(self._interval):
                number += 1
                self.exchange_beats(number)
        except RuntimeError:
            self._store_lost = True

    def _detect_silence(self, limit: float) -> str | None:
        """Return a message if the store or a watched rank has been silent for `limit` seconds."""
        limit = max(limit, self._dead_after)
        if self._store_lost or self._now - self._last_store_reply > limit:
            return f"{_name_ranks([0], self._beats)} or its launcher has died or does not answer."
        now = self._last_store_reply
        silent = [rank for rank, heard in self._last_heard.items() if now - heard > limit]
        return f"{_name_ranks(silent, self._beats)} died or stopped answering." if silent else None

    def _allowed_silence(self) -> float:
        """Return the limit on silence, which is short if another rank has lost a connection."""
        if not self._connection_broken and any(beat.broken for beat in self._beats.values()):
            return self._dead_after
        return self._timeout if self.extra_timeout else min(self._timeout, MAX_SILENT_SECONDS)

    def _detect_hang(self) -> str | None:
        """Return a message if this rank is a monitor and has made no progress for too long."""
        limit = self._timeout + self.extra_timeout
        overdue = self._now - self._last_progress > limit + self._dead_after
        if not (overdue and self._is_monitor and self._beats):
            return None
        if not self.connected:
            return f"The ranks did not connect within {limit:g} seconds. {INTERFACE_FIX}"
        message = describe_hang(self._beats, limit)
        if self._dump_folder:
            message += f" Each rank's last collectives are in {self._dump_folder}."
        return f"{message} If a step takes that long, raise parallel.timeout."

    def _check_loop(self) -> None:
        while not self._stopped.wait(TICK):
            self._now += TICK
            self._exit_if_orphaned()
            silence = self._detect_silence(self._allowed_silence())
            hang = None if silence else self._detect_hang()
            if (silence or hang or self._verdict) and self._ending.acquire(blocking=False):
                error = PretrainerError(f"{silence or hang} {RESUME_HINT}")
                if (status := self._post_verdict(error, hang=bool(hang))) is None:
                    self._report(error)
                os._exit(status or 1)

    def _try_with_timeout(self, work: Callable[[], None]) -> None:
        """Run `work`, ignoring errors and hangs, since the store, disk or GPU driver may hang."""

        def attempt() -> None:
            with suppress(Exception):
                work()

        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        thread.join(self._dead_after)

    def _post_verdict(self, error: PretrainerError, hang: bool = False) -> int | None:
        """Offer to report the failure, and return None if this rank was the first to do so.

        Otherwise give the first rank time to report, and return its exit status.
        """
        proposal = Verdict(self._rank_info.rank, error.exit_status, hang)
        folder = self._dump_folder

        def offer() -> None:
            first = self._store.compare_set("verdict", _NO_VERDICT, json.dumps(proposal))
            self._verdict = Verdict(*json.loads(first))

        if self._verdict is None and not self._store_lost:
            self._try_with_timeout(offer)
        verdict = self._verdict or proposal
        if verdict.hang and folder and self.connected:
            self._try_with_timeout(
                lambda: dump_flight_recorder(folder, proposal.rank, self._device)
            )
        if verdict == proposal:
            if self._rank_info.size > 1 and (hang or self._rank_info.hosts_store):
                # Let the others read the verdict before the store closes or a launcher kills them.
                time.sleep(3 * self._interval)
            return None
        time.sleep(GRACE_BEATS * self._interval)
        return verdict.exit_status

    def find_dead_rank(self) -> PretrainerError | None:
        """After a broken connection, return an error that names the dead rank.

        Return None if another rank reports the failure first, or if no rank turns out to be dead.
        """
        since = self._now
        self._connection_broken = True
        while self._now - since < 3 * self._dead_after and not self._verdict:
            if self._stopped.is_set():  # its clock no longer runs
                break
            if fault := self._detect_silence(self._dead_after):
                return PretrainerError(f"{fault} {RESUME_HINT}")
            time.sleep(TICK)
        return None

    def claim_report(self, error: PretrainerError) -> None:
        """Return if this rank is the one to report the failure, and otherwise exit silently."""
        self._ending.acquire()
        if (status := self._post_verdict(error)) is not None:
            raise SystemExit(status)
