"""Runs a sweep's jobs on this machine: each in a process of its own, or all in this one."""

import logging
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from pretrainer.core.allocator import keep_freed_memory
from pretrainer.core.console import log_only_to, logger
from pretrainer.core.errors import PretrainerError, first_line
from pretrainer.core.processes import exit_with_parent, hide_main_script
from pretrainer.core.secrets import without_secrets
from pretrainer.parallel.comm import allow_early_exit
from pretrainer.parallel.signals import declare_last_run
from pretrainer.parallel.spawn import start_fork_server
from pretrainer.training import launch
from pretrainer.training.sweep.placement import Needs, Slot, capacity, divide, this_machine

# Every trial is forked from a server that has imported these, and so starts in milliseconds.
PRELOAD = ["pretrainer.training.sweep.runner", "pretrainer.training.sweep.preload"]
EXIT_SECONDS = 10  # that a process gets to exit, once it has sent its outcome


class Job(NamedTuple):
    name: str
    function: Callable[[], Any]
    log: Path


class Outcome(NamedTuple):
    """What a job's function returned, or why it failed."""

    value: Any = None
    error: PretrainerError | None = None
    died: bool = False  # whether its process ended without an answer


def _open_log(job: Job) -> TextIO:
    job.log.parent.mkdir(exist_ok=True)
    return job.log.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")


def _attempt(job: Job, log: TextIO) -> Outcome:
    try:
        return Outcome(job.function())
    except PretrainerError as error:
        failure = error
    except OSError as error:
        failure = PretrainerError(str(error))
    except Exception as error:
        log.write(without_secrets(traceback.format_exc()))
        failure = PretrainerError(
            f"{type(error).__name__}: {first_line(error)}. The traceback is in {job.log}"
        )
    with suppress(OSError):
        print(f"Error: {failure}", file=log)
    return Outcome(error=failure.with_traceback(None))  # which would keep the model in memory


def run_job(job: Job, threads: int) -> Outcome:
    """Run a job in a process that does nothing else, and send all of its output to its log."""
    import torch

    os.environ["OMP_NUM_THREADS"] = str(threads)  # for any ranks that the job starts
    torch.set_num_threads(threads)
    keep_freed_memory()
    with _open_log(job) as log, redirect_stdout(log), redirect_stderr(log), log_only_to():
        return _attempt(job, log)


class Workers:
    """Starts jobs in slots, and collects their outcomes."""

    shows_output = False  # whether a job prints to the console, and handles stop signals itself

    def capacity(self, needs: Needs, free_gpus: Sequence[int]) -> int:
        """Return the number of trials that can train at once."""
        return capacity(this_machine(free_gpus), needs)

    def slots(self, needs: Needs, free_gpus: Sequence[int], count: int) -> list[Slot]:
        """Return a slot for each of `count` trials that train at once."""
        return divide(this_machine(free_gpus), needs, count)

    def slot_for_checks(self, needs: Needs, count: int) -> Slot:
        """Return a slot that sees every GPU. `needs` has the device as the config names it."""
        on_cpu = Needs("cpu", needs.processes, 0, needs.is_timed)
        return self.slots(on_cpu, (), min(count, self.capacity(on_cpu, ())))[0]

    def start(self, job: Job, slot: Slot) -> None:
        raise NotImplementedError

    def collect(self, seconds: float) -> dict[str, Outcome]:
        """Wait up to `seconds` for a job to end. Return the outcomes of those that did, by name."""
        raise NotImplementedError

    def stop(self) -> None:
        """Ask the running jobs to save and to end."""

    def close(self) -> None:
        """Kill the running jobs."""


class InThisProcess(Workers):
    """Runs one job at a time, so that a program's callbacks and classes work as in `train`."""

    shows_output = True

    def __init__(self) -> None:
        self._outcomes: dict[str, Outcome] = {}

    def capacity(self, needs: Needs, free_gpus: Sequence[int]) -> int:
        return 1

    @contextmanager
    def _copying_messages(self, log: TextIO) -> Iterator[None]:
        def copy(record: logging.LogRecord) -> bool:
            with suppress(OSError):
                print(record.getMessage(), file=log)
            return True

        logger.addFilter(copy)
        try:
            yield
        finally:
            logger.removeFilter(copy)

    def start(self, job: Job, slot: Slot) -> None:
        with _open_log(job) as log, self._copying_messages(log):
            self._outcomes[job.name] = _attempt(job, log)

    def collect(self, seconds: float) -> dict[str, Outcome]:
        outcomes, self._outcomes = self._outcomes, {}
        return outcomes


def _child_main(job: Job, slot: Slot, environment: dict[str, str], pipe: Connection) -> None:
    exit_with_parent()
    # The parent handles Ctrl-C and sends SIGTERM. Subprocesses would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    declare_last_run()
    allow_early_exit()
    os.environ.clear()  # the fork server's may be stale
    os.environ.update(environment)
    if slot.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(slot.gpus)
    with _open_log(job) as log:  # native code writes to the descriptors directly
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    pipe.send(run_job(job, slot.threads))


def _death(exit_code: int) -> PretrainerError:
    if exit_code >= 0:
        return PretrainerError(f"Its process exited with status {exit_code}.")
    message = f"Its process was killed by {signal.Signals(-exit_code).name}."
    if exit_code == -9:
        message += " If nobody sent that, memory ran out: lower engine.trials."
    return PretrainerError(message)


class Processes(Workers):
    """Runs each job in a new process, which cannot take the others down and ends with this one."""

    def __init__(self, needs_main: bool) -> None:
        """With `needs_main`, each process imports the user's script."""
        self._needs_main = needs_main
        self._running: dict[Any, tuple[str, Any]] = {}  # each pipe's job name and process

    def start(self, job: Job, slot: Slot) -> None:
        forks = "forkserver" in multiprocessing.get_all_start_methods()
        context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=_child_main, args=(job, slot, dict(os.environ), writer))
        with writer, nullcontext() if self._needs_main else hide_main_script():
            if forks:
                start_fork_server([*launch.PRELOAD, *PRELOAD])
            process.start()
        self._running[reader] = job.name, process

    def _end(self, pipe: Any) -> int:
        """Wait until a process has exited and released its run's lock. Return its exit code."""
        _, process = self._running.pop(pipe)
        process.join(EXIT_SECONDS)
        process.kill()
        process.join()
        pipe.close()
        return process.exitcode

    def collect(self, seconds: float) -> dict[str, Outcome]:
        outcomes = {}
        ready: list[Any] = wait(list(self._running), seconds)
        for pipe in ready:
            name, outcome = self._running[pipe][0], None
            with suppress(EOFError, OSError):
                outcome = pipe.recv()
            exit_code = self._end(pipe)
            outcomes[name] = outcome or Outcome(error=_death(exit_code), died=True)
        return outcomes

    def stop(self) -> None:
        for _, process in self._running.values():
            process.terminate()

    def close(self) -> None:
        for pipe, (_, process) in list(self._running.items()):
            process.kill()
            self._end(pipe)
