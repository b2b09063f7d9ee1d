"""Starts the ranks on this machine, relays their output, and reports the first failure."""

import io
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from pretrainer.core.allocator import keep_freed_memory
from pretrainer.core.console import has_custom_handler, log_only_to, logger
from pretrainer.core.errors import RESUME_HINT, PretrainerError
from pretrainer.core.processes import hide_main_script, usable_cores
from pretrainer.parallel.comm import allow_early_exit
from pretrainer.parallel.launchers import RankInfo
from pretrainer.parallel.signals import declare_last_run, stop_requests

# The function that each rank runs. Its arguments are the rank, a callback that reports a failure,
# and on rank 0 the file descriptor of the store's listening socket.
Work = Callable[[RankInfo, Callable[[BaseException], None], int | None], Any]


class _ParentPipe(io.TextIOBase):
    """A rank's end of the pipe to the parent. It also replaces stderr if that is not a terminal."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock = pipe, threading.Lock()

    def send(self, tag: str, content: Any) -> None:
        with self._lock, suppress(OSError):
            self._pipe.send((tag, content))

    def write(self, text: str) -> int:
        self.send("text", text)
        return len(text)

    def die_with_parent(self) -> None:
        """Block until the parent closes the pipe or dies, and then end this process."""
        with suppress(EOFError, OSError):
            self._pipe.recv()
        os._exit(1)


class _ForwardingHandler(logging.Handler):
    """Sends a rank's log messages to the parent, whose program has installed its own handlers."""

    def __init__(self, parent: _ParentPipe) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send("log", (record.levelno, record.getMessage()))


class _ParentSettings(NamedTuple):
    """What a rank takes over from its parent, since the fork server's own state may be stale."""

    environment: dict[str, str]
    stderr_is_terminal: bool
    log_level: int
    forward_logs: bool


def _rank_main(
    work: Work, rank_info: RankInfo, pipe: Connection, listener: Any, settings: _ParentSettings
) -> None:
    """Run `work` in a child process, and send its result or its error to the parent."""
    parent = _ParentPipe(pipe)
    threading.Thread(target=parent.die_with_parent, daemon=True).start()
    # The parent handles Ctrl-C and sends SIGTERM. Subprocesses would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    declare_last_run()
    allow_early_exit()
    os.environ.clear()
    os.environ.update(settings.environment)
    sys.stdout = sys.stderr = sys.stderr if settings.stderr_is_terminal else parent  # type: ignore[assignment]
    keep_freed_memory()
    import torch

    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    handler = _ForwardingHandler(parent) if settings.forward_logs else None
    try:
        descriptor = listener.detach() if listener else None
        with log_only_to(handler, settings.log_level):
            result = work(rank_info, lambda error: parent.send("error", error), descriptor)
        parent.send("result", result)
        return
    except (PretrainerError, OSError) as error:
        parent.send("error", error)
    except Exception:
        parent.send("text", traceback.format_exc())
        message = f"Rank {rank_info.rank} failed, as shown above. {RESUME_HINT}"
        parent.send("error", PretrainerError(message))
    except SystemExit:  # another rank reports the failure
        pass
    os._exit(0)  # a thread may be stuck in a collective


def _parent_settings(count: int) -> _ParentSettings:
    """Collect the settings for `count` ranks, which by default use loopback and share the cores."""
    environment = dict(os.environ)
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        environment.setdefault("GLOO_SOCKET_IFNAME", loopback)
        environment.setdefault("NCCL_SOCKET_IFNAME", loopback)
    threads = environment.get("OMP_NUM_THREADS", "")
    if not (threads.isdecimal() and int(threads)):
        environment["OMP_NUM_THREADS"] = str(max(1, usable_cores() // count))
    levels = (logging.INFO, logging.WARNING, logging.ERROR)
    log_level = next(filter(logger.isEnabledFor, levels), logging.CRITICAL)
    return _ParentSettings(environment, sys.stderr.isatty(), log_level, has_custom_handler())


def _death_error(rank: int, process: Any) -> PretrainerError:
    process.join(1)
    code = process.exitcode or 0
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "has died"
    memory = " If nobody sent that, memory ran out." if code == -9 else ""
    return PretrainerError(f"Rank {rank} (process {process.pid}) {how}.{memory} {RESUME_HINT}")


def _living(processes: Sequence[Any]) -> list[Any]:
    """Leave out the ranks that have exited, whose process ids may be in use again."""
    return [process for process in processes if process.is_alive()]


def _supervise(processes: Sequence[Any], pipes: list[Connection]) -> Any:
    """Relay the ranks' output and stop signals, and return rank 0's result or raise an error."""
    results: dict[int, Any] = {}
    with stop_requests() as interrupted:
        stop_sent = False
        while len(results) < len(pipes):
            if interrupted() and not stop_sent:
                stop_sent = True
                for process in _living(processes):
                    with suppress(ProcessLookupError):
                        os.kill(process.pid, signal.SIGTERM)
            waiting = {pipe: rank for rank, pipe in enumerate(pipes) if rank not in results}
            for pipe in wait(list(waiting), 0.1):
                rank = waiting[pipe]  # type: ignore[index]
                try:
                    tag, content = pipes[rank].recv()
                except (EOFError, OSError):
                    if interrupted():  # before the first step, or after the last
                        raise KeyboardInterrupt from None
                    raise _death_error(rank, processes[rank]) from None
                if tag == "error":
                    raise content
                if tag == "result":
                    results[rank] = content
                elif tag == "log":
                    logger.log(*content)
                else:
                    with suppress(OSError):
                        print(content, end="", file=sys.stderr, flush=True)
    return results[0]


def start_fork_server(preload: list[str]) -> None:
    """Start the fork server, with SIGINT blocked.

    The server ignores Ctrl-C only after its imports, and until then would die with a traceback.
    """
    from multiprocessing import forkserver, resource_tracker

    forkserver.set_forkserver_preload(preload)
    resource_tracker.ensure_running()  # first, since starting it unblocks SIGINT
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def run_ranks(work: Work, count: int, preload: list[str], needs_main: bool) -> Any:
    """Run `work` in `count` processes. Return rank 0's result, or raise the first error.

    The processes are forked from a server that has imported the modules in `preload`, so torch
    loads only once. With `needs_main`, each also imports the user's script.
    """
    forks = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
    processes: list[Any] = []
    pipes: list[Connection] = []
    try:
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            nullcontext() if needs_main else hide_main_script(),
        ):
            if forks:
                start_fork_server(preload)
            host, port = listener.getsockname()
            settings = _parent_settings(count)
            for rank in range(count):
                rank_info = RankInfo(rank, count, rank, count, host, port, hosts_store=rank == 0)
                parent_end, child_end = context.Pipe()
                args = work, rank_info, child_end, listener if rank == 0 else None, settings
                process = context.Process(target=_rank_main, args=args)
                process.start()
                child_end.close()
                processes.append(process)
                pipes.append(parent_end)
        result = _supervise(processes, pipes)
        for process in processes:
            process.join(5)
        return result
    finally:
        for process in _living(processes):
            with suppress(ProcessLookupError):
                process.kill()
        for pipe in pipes:
            pipe.close()
        deadline = time.monotonic() + 10
        for process in processes:  # the run folder stays locked until they have exited
            process.join(max(0, deadline - time.monotonic()))
