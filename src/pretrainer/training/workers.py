"""Making the next steps' batches while the model works on this one."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from contextlib import contextmanager
from typing import Any

from pretrainer.core.errors import PretrainerError
from pretrainer.objectives.collate import Arrays

Load = Callable[[int], list[Arrays]]
MOST_WORKERS = 8
_load: Any = None  # in a worker


def auto_workers(device: str, local_ranks: int) -> int:
    """On a CPU, the model wants the cores too."""
    cores = (os.cpu_count() or 1) // local_ranks
    return max(1, min(MOST_WORKERS, cores // 8 if device == "cpu" else cores - 1))


def _start(load: Load) -> None:
    """Anyone else's signal is for the trainer, which needs its workers to finish its step."""
    global _load
    _load, trainer = load, multiprocessing.parent_process()
    assert trainer is not None
    for name in ("SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def dismissed() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != trainer.pid:
            pass

    def end_after(wait: Callable[[], None]) -> None:
        wait()
        os._exit(0)

    for wait in (trainer.join, dismissed):
        threading.Thread(target=end_after, args=[wait], daemon=True).start()


def _work(step: int) -> list[Arrays]:
    return _load(step)


class Loader:
    """A batch is a function of its step, so who makes it, and when, changes nothing."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._pool: Executor | None = None
        self._coming: dict[int, Future[list[Arrays]]] = {}
        self.waited = 0.0  # seconds

    @contextmanager
    def ahead(self, workers: int, last: int) -> Iterator[None]:
        """Workers are forked, to share the mapped data. Where that is unsafe, they are threads."""
        self._workers, self._last, self.waited = workers, last, 0.0
        if workers and sys.platform == "linux":
            context = multiprocessing.get_context("fork")
            self._pool, self._job = (
                ProcessPoolExecutor(workers, context, _start, (self._load,)),
                _work,
            )
        elif workers:
            self._pool, self._job = ThreadPoolExecutor(workers), self._load  # type: ignore[assignment]
        try:
            yield
        finally:
            pool, self._pool, self._coming = self._pool, None, {}
            if pool:
                pool.shutdown(cancel_futures=True)

    def _from_workers(self, pool: Executor, step: int) -> list[Arrays]:
        try:
            with warnings.catch_warnings():  # they use neither torch nor any other thread's lock
                warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
                for later in range(step, min(step + self._workers + 1, self._last) + 1):
                    if later not in self._coming:
                        self._coming[later] = pool.submit(self._job, later)
            return self._coming.pop(step).result()
        except BrokenExecutor:
            raise PretrainerError(
                "A worker that loads data has died, perhaps for lack of memory. Lower "
                "data.workers; the same command resumes."
            ) from None

    def __call__(self, step: int) -> list[Arrays]:
        started = time.perf_counter()
        parts = self._from_workers(self._pool, step) if self._pool else self._load(step)
        self.waited += time.perf_counter() - started
        return parts
