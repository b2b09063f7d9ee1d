"""One start of the command, in a forked process that tells which phase it is in. Linux only.

Forking spares each start its imports. The phases' functions are wrapped, and not changed.
"""

import atexit
import gc
import importlib
import json
import mmap
import multiprocessing.util
import os
import pkgutil
import select
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

PHASES = {
    "tokenizer training": "inputs.corpora.build_processor",
    "preparing": "inputs.corpora.prepare_corpus",
    "setting up": "build.build_components",
    "cutting the log": "callbacks.loggers.MetricsFile.__init__",
    "steps": "trainer.Trainer.train_step",
    "saving": "checkpointer.Checkpointer._write",
    "pruning": "checkpointer.store.Checkpoints._remove",
    "validation": "validator.Validator.between_steps",
    "last validation": "validator.Validator.final_metrics",
    "export": "final_export.export_model",
    "report": "finish.write_report",
}
BACKGROUND = "saving in the background"
LATE_IMPORTS = ["pretrainer.cli.commands", "transformers.models.gpt2.modeling_gpt2", "filelock"]
LATE_IMPORTS += [f"transformers.models.auto.{x}_auto" for x in ("modeling", "tokenization")]
SILENCE = 300  # seconds after which an attempt counts as hung


@dataclass(frozen=True)
class Aim:
    """Rank 0 halts in the first `phase` from `step` on, after so many `calls` of any function."""

    phase: str
    step: int = 0
    calls: int = 0


class Event(NamedTuple):
    kind: str  # enter, leave or halt
    phase: str
    rank: int
    process: int
    thread: int
    step: int
    calls: int
    cpu: float  # seconds of this thread
    memory: int  # resident bytes that no file backs


class _Observer(threading.local):
    """Its class holds what a process knows, and each thread counts its own calls."""

    aim: Aim | None = None
    counting = False
    rank = step = 0
    released = mmap.mmap(-1, 1)  # shared by all forks
    calls, halt_at = 0, -1

    def tell(self, kind: str, phase: str) -> None:
        resident, backed = map(int, Path("/proc/self/statm").read_bytes().split()[1:3])
        place = self.rank, os.getpid(), threading.get_native_id(), self.step, self.calls
        event = kind, phase, *place, time.thread_time(), (resident - backed) * mmap.PAGESIZE
        os.write(2, f"\0{json.dumps(event)}\0".encode())

    def halt(self) -> None:
        sys.setprofile(None)
        self.halt_at = -1
        self.tell("halt", "")
        while not self.released[0]:
            time.sleep(0.001)

    def count(self, frame: object, kind: str, argument: object) -> None:
        self.calls += kind in ("call", "c_call")
        if self.calls == self.halt_at:
            self.halt()

    def wrapped(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def observed(*args: Any, **options: Any) -> Any:
            main = threading.current_thread() is threading.main_thread()
            phase, aim = BACKGROUND if name == "saving" and not main else name, self.aim
            if phase == "steps":
                _Observer.step = args[1].step
            self.tell("enter", phase)
            aimed = aim and aim.phase == phase and self.step >= aim.step and not self.rank
            if aimed:
                _Observer.aim, self.halt_at = None, self.calls + aim.calls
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


def _end_with(work: Callable[[], Any]) -> NoReturn:
    """End a fork as the interpreter would, without returning into its parent's code."""
    status = 1
    try:
        status = work()
    except SystemExit as leaving:
        status = leaving.code
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(BaseException):
            atexit._run_exitfuncs()
        os._exit(status or 0)


def _fork_for_exec(path: str, words: Sequence[str], kept: Sequence[int]) -> int:
    """Start multiprocessing's servers warm, with only the descriptors that an exec leaves them."""
    if process := os.fork():
        return process
    atexit._clear()
    with open(os.devnull) as nothing:  # in place of each, since objects here still name them
        for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, *kept}:
            os.dup2(nothing.fileno(), descriptor)
    _end_with(lambda: exec(words[-1], {}))


def warm_up() -> None:
    """Import all that a run does, and wrap its phases. This process must never compute."""
    from pretrainer.training import launch

    for name in [*launch.PRELOAD, *LATE_IMPORTS]:
        importlib.import_module(name)
    observer, as_rank = _Observer(), launch._train_in_process_group
    for phase, place in PHASES.items():
        owner, _, name = f"pretrainer.training.{place}".rpartition(".")
        owner = pkgutil.resolve_name(owner)
        setattr(owner, name, observer.wrapped(phase, getattr(owner, name)))

    def as_observed_rank(
        config: Any, callbacks: Any, rank_info: Any, *more: Any, **named: Any
    ) -> Any:
        _Observer.rank = rank_info.rank
        observer.tell("leave", "")
        return as_rank(config, callbacks, rank_info, *more, **named)

    launch._train_in_process_group = as_observed_rank
    multiprocessing.util.spawnv_passfds = _fork_for_exec
    assert threading.active_count() == 1
    gc.freeze()


class Attempt:
    """The command, in a process group of its own. `counting` counts every phase's calls."""

    def __init__(
        self, words: Sequence[str], aim: Aim | None = None, counting: bool = False
    ) -> None:
        from pretrainer.cli.main import main

        self.events: list[Event] = []
        self.halted: Event | None = None
        self.text, self._rest = "", b""
        self._pipe, theirs = os.pipe()
        _Observer.released[0] = 0
        sys.stdout.flush()
        self.process = os.fork()
        if not self.process:
            os.setsid()
            atexit._clear()
            atexit.register(multiprocessing.util._exit_function)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # even under `&`
            for descriptor in (1, 2):
                os.dup2(theirs, descriptor)
            sys.stdout = sys.stderr = os.fdopen(2, "w", 1, closefd=False)
            _Observer.aim, _Observer.counting = aim, counting
            _end_with(lambda: main(words))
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
        parts = (self._rest + (new := os.read(self._pipe, 2**16))).split(b"\0")
        self._rest = b"" if len(parts) % 2 else b"\0" + parts.pop()
        self.text += b"".join(parts[::2]).decode(errors="replace")
        for event in (Event(*json.loads(part)) for part in parts[1::2]):
            self.events.append(event)
            self.halted = event if event.kind == "halt" else self.halted
        return bool(new)

    def reach_aim(self) -> bool:
        while not self.halted and self._read():
            pass
        return bool(self.halted)

    def release(self) -> None:
        _Observer.released[0] = 1

    @property
    def ranks(self) -> dict[int, int]:
        return {event.rank: event.process for event in self.events}

    def phase(self) -> str:
        """Return what the thread that halted is doing now."""
        while self._read(0):
            pass
        within = ["between phases"]
        for event in self.events:
            if event.thread == self.halted.thread and event.phase:
                within = [*within, event.phase] if event.kind == "enter" else within[:-1]
        return within[-1]

    def finish(self) -> int:
        self.release()
        while self._read():
            pass
        os.close(self._pipe)
        atexit.unregister(self._abandon)
        return os.waitstatus_to_exitcode(os.waitpid(self.process, 0)[1])

    def spans(self) -> dict[str, list[tuple[int, float]]]:
        """Return the calls and CPU seconds of each time that rank 0 went through each phase."""
        entered, found = {}, defaultdict(list)
        for event in (x for x in self.events if x.phase and not x.rank):
            if event.kind == "enter":
                entered[event.thread, event.phase] = event
            else:
                start = entered[event.thread, event.phase]
                found[event.phase].append((event.calls - start.calls, event.cpu - start.cpu))
        return found
