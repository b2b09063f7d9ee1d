"""Starting the ranks on this machine, and seeing them through."""

import io
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from pretrainer.core.allocator import keep_freed_memory
from pretrainer.core.errors import RESUMES, PretrainerError
from pretrainer.parallel.launchers import RankInfo, usable_cores
from pretrainer.parallel.signals import declare_last_run, stop_requests

# A rank's work gets its seat, a function that reports a failure, and the store's listening socket.
Work = Callable[[RankInfo, Callable[[BaseException], None], int | None], Any]


class _Line(io.TextIOBase):
    """A rank's end of the pipe, which also stands in for a standard error that is no terminal."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock = pipe, threading.Lock()

    def send(self, kind: str, content: Any) -> None:
        with self._lock, suppress(OSError):
            self._pipe.send((kind, content))

    def write(self, text: str) -> int:
        self.send("text", text)
        return len(text)

    def die_with_parent(self) -> None:
        with suppress(EOFError, OSError):
            self._pipe.recv()
        os._exit(1)


def _rank(
    work: Work,
    seat: RankInfo,
    pipe: Connection,
    listener: Any,
    environment: dict[str, str],
    tty: bool,
) -> None:
    line = _Line(pipe)
    threading.Thread(target=line.die_with_parent, daemon=True).start()
    # The parent hears Ctrl-C, and tells us. SIG_IGN would pass on to the programs that we start.
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    declare_last_run()
    os.environ.clear()
    os.environ.update(environment)
    sys.stdout = sys.stderr = sys.stderr if tty else line  # type: ignore[assignment]
    keep_freed_memory()
    import torch

    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    try:
        descriptor = listener.detach() if listener else None
        line.send("result", work(seat, lambda error: line.send("error", error), descriptor))
        return
    except (PretrainerError, OSError) as error:
        line.send("error", error)
    except Exception:
        line.send("text", traceback.format_exc())
        line.send("error", PretrainerError(f"Rank {seat.rank} failed, as shown above. {RESUMES}"))
    except SystemExit:  # another rank reports
        pass
    os._exit(0)  # a thread may be stuck in a collective


def _environment(count: int) -> dict[str, str]:
    loopback = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    defaults = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} if loopback else {}
    threads, cores = os.environ.get("OMP_NUM_THREADS", ""), usable_cores()
    threads = threads if threads.isdecimal() and int(threads) else str(max(1, cores // count))
    return defaults | dict(os.environ) | {"OMP_NUM_THREADS": threads}


@contextmanager
def _main_script(wanted: bool) -> Iterator[None]:
    """Unless it is `wanted`, keep multiprocessing from running the user's script in each rank."""
    main = vars(sys.modules["__main__"])
    keys: list[str] = [] if wanted else ["__file__", "__spec__"]
    hidden = {key: main[key] for key in keys if key in main}
    main.update(dict.fromkeys(hidden))
    try:
        yield
    finally:
        main.update(hidden)


def _death(rank: int, process: Any) -> PretrainerError:
    process.join(1)
    code = process.exitcode or 0
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "has died"
    memory = " If nobody sent that, memory ran out." * (code == -9)
    return PretrainerError(f"Rank {rank} (process {process.pid}) {how}.{memory} {RESUMES}")


def _supervise(processes: Sequence[Any], pipes: list[Connection]) -> Any:
    results: dict[int, Any] = {}
    with stop_requests() as interrupted:
        told = False
        while len(results) < len(pipes):
            if interrupted() and not told:
                told = True
                for process in processes:
                    with suppress(ProcessLookupError):
                        os.kill(process.pid, signal.SIGTERM)
            waiting = {pipe: rank for rank, pipe in enumerate(pipes) if rank not in results}
            for pipe in wait(list(waiting), 0.1):
                rank = waiting[pipe]  # type: ignore[index]
                try:
                    kind, content = pipes[rank].recv()
                except (EOFError, OSError):
                    if interrupted():  # before the first step, or after the last
                        raise KeyboardInterrupt from None
                    raise _death(rank, processes[rank]) from None
                if kind == "error":
                    raise content
                if kind == "result":
                    results[rank] = content
                else:
                    with suppress(OSError):
                        print(content, end="", file=sys.stderr, flush=True)
    return results[0]


def _start_server(preload: list[str]) -> None:
    """It ignores Ctrl-C only after its imports, and until then would die with a traceback."""
    from multiprocessing import forkserver, resource_tracker

    forkserver.set_forkserver_preload(preload)
    resource_tracker.ensure_running()  # whose start unblocks the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def run_ranks(work: Work, count: int, preload: list[str], needs_main: bool) -> Any:
    """Run `work` in `count` processes, and return the first one's result or anyone's error.

    They are forked from a server that has imported `preload`, so torch loads once.
    """
    forks = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
    processes: list[Any] = []
    pipes: list[Connection] = []
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener, _main_script(needs_main):
            if forks:
                _start_server(preload)
            host, port = listener.getsockname()
            for rank in range(count):
                seat = RankInfo(rank, count, rank, count, host, port, not rank)
                ours, theirs = context.Pipe()
                handed = None if rank else listener, _environment(count), sys.stderr.isatty()
                process = context.Process(target=_rank, args=(work, seat, theirs, *handed))
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
        result = _supervise(processes, pipes)
        for process in processes:
            process.join(5)
        return result
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                process.kill()
        for pipe in pipes:
            pipe.close()
        deadline = time.monotonic() + 10
        for process in processes:  # the folder's lock is free only then
            process.join(max(0, deadline - time.monotonic()))
