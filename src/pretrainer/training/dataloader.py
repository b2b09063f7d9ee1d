"""Prefetches the next steps' batches in worker processes while the model trains on this one.

This does not use PyTorch's `DataLoader`. If a worker dies in the middle of a message, `DataLoader`
finds out only through SIGCHLD, so it hangs if training runs outside the main thread or the worker's
exit status is 0. Its workers also die on SIGTERM, which a scheduler sends to every process just
when the trainer needs them to finish a step and save.
"""

import gc
import multiprocessing
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection

import torch

from pretrainer.core.errors import PretrainerError
from pretrainer.core.processes import exit_with_parent
from pretrainer.data.sampling.collate import Arrays
from pretrainer.parallel.device import PinnedBatch, copies_from_pinned_memory, thread_initializer

Load = Callable[[int], list[Arrays]]


def _serve(load: Load, pipe: Connection) -> None:
    """Run a worker: receive step numbers, and send back their batches. Signals are ignored."""
    gc.freeze()  # a forked process must not free the trainer's CUDA tensors
    torch.set_num_threads(1)  # nor use the trainer's thread pool, if an objective calls torch
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    exit_with_parent()
    while True:
        step = pipe.recv()
        try:
            pipe.send(load(step))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send(error)


@contextmanager
def _worker_process(load: Load) -> Iterator[Load]:
    """Fork a worker, and yield a function that calls `load` in it.

    Only the worker holds its end of the pipe, so its death is seen even in the middle of a message.
    A `ProcessPoolExecutor` would wait for the rest of that message for ever.
    """
    context = multiprocessing.get_context("fork")
    parent_end, worker_end = context.Pipe()
    worker = context.Process(target=_serve, args=(load, worker_end))
    with worker_end, warnings.catch_warnings():  # safe: the worker takes no other thread's lock
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        worker.start()

    def load_in_worker(step: int) -> list[Arrays]:
        try:
            parent_end.send(step)
            reply = parent_end.recv()
        except (EOFError, OSError):
            raise PretrainerError(
                "A worker that loads data has died, perhaps for lack of memory. Lower "
                "data.workers; the same command resumes."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    try:
        yield load_in_worker
    finally:
        worker.kill()
        worker.join()


def _load_pinned(load: Load, step: int) -> list[Arrays]:
    return [PinnedBatch(batch) for batch in load(step)]


class Loader:
    """Returns a step's micro-batches. They depend only on the step, not on who makes them.

    For a GPU `device`, the thread that receives a worker's batches also pins them.
    """

    def __init__(self, load: Load, device: torch.device | None = None) -> None:
        self._load = load
        self._device = device or torch.device("cpu")
        self._workers: list[tuple[Executor, Load]] = []
        self._futures: dict[int, Future[list[Arrays]]] = {}
        self.seconds_waited = 0.0

    @contextmanager
    def ahead(self, workers: int, last_step: int) -> Iterator[None]:
        """Prefetch up to `last_step` while this context is open.

        Workers are forked, to share the memory-mapped data. Without fork, they are threads.
        """
        self._last_step = last_step
        self.seconds_waited = 0.0
        with ExitStack() as stack:
            for _ in range(workers):
                thread = ThreadPoolExecutor(1, initializer=thread_initializer(self._device))
                load = self._load
                stack.callback(thread.shutdown, cancel_futures=True)
                if sys.platform == "linux" and not multiprocessing.current_process().daemon:
                    load = stack.enter_context(_worker_process(load))
                if copies_from_pinned_memory(self._device):
                    load = partial(_load_pinned, load)
                self._workers.append((thread, load))
            try:
                yield
            finally:
                self._workers.clear()
                self._futures.clear()

    def _from_workers(self, step: int) -> list[Arrays]:
        for later in range(step, min(step + len(self._workers) + 1, self._last_step) + 1):
            if later not in self._futures:
                thread, load = self._workers[later % len(self._workers)]
                self._futures[later] = thread.submit(load, later)
        return self._futures.pop(step).result()

    def __call__(self, step: int) -> list[Arrays]:
        started = time.perf_counter()
        micro_batches = self._from_workers(step) if self._workers else self._load(step)
        self.seconds_waited += time.perf_counter() - started
        return micro_batches
