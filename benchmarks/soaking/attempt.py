"""One start of a command, which the soak can follow through its phases and send signals to."""

import atexit
import json
import multiprocessing.util
import os
import select
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .forking import end_with
from .observer import Aim, Event, Observer, Trap

SILENCE = 120  # seconds after which an attempt counts as hung


class Span(NamedTuple):
    """What one pass through a phase took."""

    calls: int
    cpu: float


class Attempt:
    """The command, forked into a process group of its own. `counting` counts each phase's calls."""

    def __init__(
        self, words: Sequence[str], aim: Aim | None = None, counting: bool = False
    ) -> None:
        from pretrainer.cli.main import main

        self.events: list[Event] = []
        self.halted: Event | None = None
        self.text, self._rest = "", b""
        self._trap = Trap(aim) if aim else None
        self._pipe, theirs = os.pipe()
        sys.stdout.flush()
        self.process = os.fork()
        if not self.process:
            os.setsid()
            atexit._clear()
            atexit.register(multiprocessing.util._exit_function)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # even under `&`
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for descriptor in (1, 2):
                os.dup2(theirs, descriptor)
            sys.stdout = sys.stderr = os.fdopen(2, "w", 1, closefd=False)
            Observer.trap, Observer.counting = self._trap, counting
            end_with(lambda: main(words))
        os.close(theirs)
        atexit.register(self._abandon)

    def _abandon(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process, signal.SIGKILL)

    def _read(self, seconds: float = SILENCE) -> bool:
        """Return False once every process has gone, orphans too, or if nothing is waiting."""
        if not select.select([self._pipe], [], [], seconds)[0]:
            if seconds:
                raise TimeoutError(f"The command hangs after:\n{self.text}")
            return False
        new = os.read(self._pipe, 2**16)
        parts = (self._rest + new).split(b"\0")  # text and events take turns
        self._rest = b"" if len(parts) % 2 else b"\0" + parts.pop()
        self.text += b"".join(parts[::2]).decode(errors="replace")
        for event in (Event(*json.loads(part)) for part in parts[1::2]):
            self.events.append(event)
            if event.kind == "halt" and not self.halted:
                self.halted = event
        return bool(new)

    def reach_aim(self) -> bool:
        """Wait until the command halts at its aim. Return False if it ends without doing so."""
        while not self.halted and self._read():
            pass
        return bool(self.halted)

    def release(self) -> None:
        if self._trap:
            self._trap.release()

    @property
    def ranks(self) -> dict[int, int]:
        """The process of each rank that the command has started."""
        return {event.rank: event.process for event in self.events if event.kind == "join"}

    @property
    def workers(self) -> list[int]:
        """The processes other than the command that have been in a phase, and are still there."""
        others = {event.process for event in self.events} - {self.process}
        return [process for process in sorted(others) if self._state(process)]

    def _state(self, process: int) -> str | None:
        """Return the kernel's letter for the state of one of our processes, or None if it ended."""
        try:
            stat = Path(f"/proc/{process}/stat").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return None
        state, _, group = stat.rpartition(")")[2].split()[:3]
        if state in ("Z", "X") or int(group) != self.process:
            return None
        return state

    def _freeze(self, process: int) -> bool:
        """Stop a process, and return whether that worked. One that is exiting does not stop."""
        if self._state(process):
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGSTOP)
        while (state := self._state(process)) not in ("T", None):
            time.sleep(0.0005)
        return state == "T"

    def _current_phase(self) -> str:
        """Return what the thread that halted is doing now."""
        while self._read(0):
            pass
        within = ["between phases"]
        for event in self.events:
            if event.thread != self.halted.thread:
                continue
            if event.kind == "enter":
                within.append(event.phase)
            elif event.kind == "leave":
                within.pop()
        return within[-1]

    def send(self, number: int, process: int, whole_group: bool) -> str | None:
        """Send a signal, and return the phase that it hit, or None if `process` had ended.

        Sending alone would prove nothing, since it also succeeds for a process that is exiting or
        is a zombie. So the process is stopped first, which only a live one can be.
        """
        if not self._freeze(process):
            return None
        phase = self._current_phase()
        with suppress(ProcessLookupError):
            os.kill(-self.process if whole_group else process, number)
            os.kill(process, signal.SIGCONT)
        return phase

    def finish(self) -> int:
        """Wait until all of the command's processes have ended, and return its status."""
        self.release()
        while self._read():
            pass
        os.close(self._pipe)
        atexit.unregister(self._abandon)
        return os.waitstatus_to_exitcode(os.waitpid(self.process, 0)[1])

    def spans(self) -> dict[str, list[Span]]:
        """Return each pass through each phase, except those of ranks other than 0."""
        entered, found = {}, defaultdict(list)
        for event in (x for x in self.events if x.rank == 0):
            if event.kind == "enter":
                entered[event.thread, event.phase] = event
            elif event.kind == "leave":
                start = entered[event.thread, event.phase]
                found[event.phase].append(Span(event.calls - start.calls, event.cpu - start.cpu))
        return found


def run_unharmed(words: Sequence[str], counting: bool = False) -> Attempt:
    """Run a command to its end, forked and observed."""
    attempt = Attempt(words, counting=counting)
    if attempt.finish():
        raise RuntimeError(f"{words} failed:\n{attempt.text}")
    return attempt


def run_plainly(words: Sequence[str], cache: Path) -> None:
    """Run a command as a user does, neither forked nor observed."""
    line = [sys.executable, "-m", "pretrainer", *words]
    env = os.environ | {"PRETRAINER_CACHE": str(cache)}
    done = subprocess.run(line, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{words} failed:\n{done.stderr}")
