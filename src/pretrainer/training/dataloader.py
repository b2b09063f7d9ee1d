"""Making the next steps' batches while the model works on this one."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection

import torch

from pretrainer.core.errors import PretrainerError
from pretrainer.data.sampling.collate import Arrays
from pretrainer.parallel.launchers import usable_cores

Load = Callable[[int], list[Arrays]]
MAX_MEDIA_WORKERS, MAX_TEXT_WORKERS = 8, 2


def auto_workers(device: str, local_ranks: int, decodes_media: bool) -> int:
    """Choose the number of loader processes for one rank.

    A GPU always gets one, since it would idle while the training thread makes a batch. On a CPU
    the model wants the cores too, and text is cheap beside a step.
    """
    cores = usable_cores() // local_ranks
    if device == "cpu":
        return max(1, min(MAX_MEDIA_WORKERS, cores // 8)) if decodes_media else 0
    return max(1, min(MAX_MEDIA_WORKERS if decodes_media else MAX_TEXT_WORKERS, cores - 1))


def _serve(load: Load, pipe: Connection) -> None:
    """Signals are for the trainer, which needs its workers to finish its step."""
    gc.freeze()  # a forked process must not free the trainer's CUDA tensors
    torch.set_num_threads(1)  # nor use its thread pool, should an objective call torch
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    trainer = multiprocessing.parent_process()
    assert trainer is not None

    def end_with_the_trainer() -> None:
        trainer.join()
        os._exit(0)

    threading.Thread(target=end_with_the_trainer, daemon=True).start()
    while True:
        step = pipe.recv()
        try:
            pipe.send(load(step))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send(error)


@contextmanager
def _in_a_process(load: Load) -> Iterator[Load]:
    """Only the worker holds its end of the pipe, so its death is seen even in mid-message.

    A `ProcessPoolExecutor` would wait for the rest of that message for ever.
    """
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    worker = context.Process(target=_serve, args=(load, theirs))
    with theirs, warnings.catch_warnings():  # it takes no other thread's lock
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        worker.start()

    def ask(step: int) -> list[Arrays]:
        try:
            ours.send(step)
            answer = ours.recv()
        except (EOFError, OSError):
            raise PretrainerError(
                "A worker that loads data has died, perhaps for lack of memory. Lower "
                "data.workers; the same command resumes."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    try:
        yield ask
    finally:
        worker.kill()
        worker.join()


class Loader:
    """A batch is a function of its step, so who makes it, and when, changes nothing."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._workers: list[tuple[Executor, Load]] = []
        self._coming: dict[int, Future[list[Arrays]]] = {}
        self.waited = 0.0  # seconds

    @contextmanager
    def ahead(self, workers: int, last: int) -> Iterator[None]:
        """Workers are forked, to share the mapped data. Where they cannot be, they are threads."""
        self._last, self.waited = last, 0.0
        with ExitStack() as stack:
            for _ in range(workers):
                thread, load = ThreadPoolExecutor(1), self._load
                stack.callback(thread.shutdown, cancel_futures=True)
                if sys.platform == "linux" and not multiprocessing.current_process().daemon:
                    load = stack.enter_context(_in_a_process(load))
                self._workers.append((thread, load))
            try:
                yield
            finally:
                self._workers, self._coming = [], {}

    def _from_workers(self, step: int) -> list[Arrays]:
        for later in range(step, min(step + len(self._workers) + 1, self._last) + 1):
            if later not in self._coming:
                thread, load = self._workers[later % len(self._workers)]
                self._coming[later] = thread.submit(load, later)
        return self._coming.pop(step).result()

    def __call__(self, step: int) -> list[Arrays]:
        started = time.perf_counter()
        parts = self._from_workers(step) if self._workers else self._load(step)
        self.waited += time.perf_counter() - started
        return parts
