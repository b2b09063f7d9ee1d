"""Runs tasks in the standard library's process pool."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

from pretrainer.core.console import muted, notice
from pretrainer.core.processes import (
    cgroup_memory_limit,
    exit_with_parent,
    hide_main_script,
    usable_cores,
)
from pretrainer.engine.base import MAX_ATTEMPTS, Engine, WorkerDied
from pretrainer.engine.config import EngineConfig

WORKER_BYTES = 2**30
QUEUED_PER_WORKER = 64  # so that one slow task leaves the other workers busy
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


@contextmanager
def _one_thread() -> Iterator[None]:
    """Limit the tokenizers of this process, and all libraries of new processes, to one thread."""
    previous = {name: os.environ.get(name) for name in ONE_THREAD}
    os.environ.update(ONE_THREAD)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _auto_workers() -> int:
    import psutil

    memory = min(psutil.virtual_memory().total, cgroup_memory_limit())
    return max(1, min(usable_cores(), int(memory // WORKER_BYTES)))


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    exit_with_parent()


def run_muted(function: Callable[[Any], Any], task: Any) -> Any:
    """Run a task without messages or progress bars, since only the driver reports progress."""
    with muted(True):
        return function(task)


def _succeeded(future: Future[Any]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None


class PoolEngine(Engine):
    """Runs tasks in worker processes on this machine, or in this process if one would do."""

    def __init__(self, config: EngineConfig) -> None:
        self._single_core = config.workers == 1
        self._workers = _auto_workers() if config.workers == "auto" else config.workers
        self._pool: ProcessPoolExecutor | None = None

    def _submit(self, function: Callable[[Any], Any], task: Any) -> Future[Any]:
        if self._pool is None:
            # A forked child would inherit the locks of Arrow's, s3fs's and torch's threads.
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(self._workers, context, _start_worker)
        try:
            with hide_main_script(), _one_thread():  # the pool starts its workers on demand
                return self._pool.submit(run_muted, function, task)
        except BrokenProcessPool as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed

    def _run_alone(self, function: Callable[[Any], Any], task: Any) -> Any:
        """Retry a task with nothing beside it, which shows whether it is what kills workers."""
        for _ in range(MAX_ATTEMPTS - 1):
            self.close()
            try:
                return self._submit(function, task).result()
            except BrokenProcessPool:
                continue
        self.close()
        return WorkerDied()

    def _run(
        self, function: Callable[[Any], Any], tasks: Sequence[Any], isolated: bool
    ) -> Generator[Any, None, None]:
        is_serial = self._workers == 1 or len(tasks) == 1
        may_start_processes = not multiprocessing.current_process().daemon
        if (is_serial and not isolated) or not may_start_processes:
            for task in tasks:
                with _one_thread() if self._single_core else nullcontext():
                    result = function(task)
                yield result
            return
        waiting = iter(tasks)
        queued: deque[tuple[Any, Future[Any]]] = deque()
        while True:
            for task in islice(waiting, QUEUED_PER_WORKER * self._workers - len(queued)):
                queued.append((task, self._submit(function, task)))
            if not queued:
                return
            task, future = queued.popleft()
            try:
                result = future.result()
            except BrokenProcessPool:
                notice("A worker has died. Its tasks run again.")
                result = self._run_alone(function, task)
                queued = deque(
                    (other, earlier if _succeeded(earlier) else self._submit(function, other))
                    for other, earlier in queued
                )
            yield result

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            # Python 3.14 has `kill_workers` for this. `shutdown` alone waits for running tasks.
            for process in list((pool._processes or {}).values()):
                process.kill()
            pool.shutdown(cancel_futures=True)
