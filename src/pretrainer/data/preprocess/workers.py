"""Decides whether the tasks of a preparation run in this process, in a pool or on Ray."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

from pretrainer.core.console import Progress
from pretrainer.core.processes import usable_cores
from pretrainer.engine.base import Engine, open_engine
from pretrainer.engine.config import EngineConfig

T = TypeVar("T")
R = TypeVar("R")

BYTES_PER_CORE_SECOND = 2e6  # roughly, for a BPE tokenizer
SLOW_SECONDS = 15 * 60
MIN_POOL_BYTES = 2**24  # less text is tokenized before a pool has paid for its start
COPY_SPEEDUP = 32  # how many times faster the other stages are than tokenizing
MAX_THREAD_SPEEDUP = 8  # one process cannot read and store fast enough for more threads


class Workers(ExitStack):
    """The engine that `config` names, which is only opened for work that is large enough.

    `on_slow` is called once, with the estimated seconds, before this machine tokenizes for long.
    """

    def __init__(
        self, config: EngineConfig | None = None, on_slow: Callable[[float], None] | None = None
    ) -> None:
        super().__init__()
        config = config or EngineConfig()
        threads = os.environ.get("RAYON_NUM_THREADS", "")  # the tokenizers library's own limit
        if config.workers == "auto" and not config.ray and threads.isdecimal() and int(threads):
            config = config.replace(workers=min(int(threads), usable_cores()))
        self._config, self._on_slow = config, on_slow
        self._cores = usable_cores() if config.workers == "auto" else config.workers
        self._engine: Engine | None = None
        self._announced_bytes = 0

    def _open(self) -> Engine:
        self._engine = self._engine or self.enter_context(open_engine(self._config))
        return self._engine

    @property
    def cluster(self) -> Engine | None:
        """The engine, if its workers may be on other machines."""
        return self._open() if self._config.ray else None

    def announce(self, size: int) -> None:
        """Note that `size` bytes are about to be tokenized."""
        self._announced_bytes += size
        seconds = self._announced_bytes / BYTES_PER_CORE_SECOND / self._cores
        if self._on_slow and seconds > SLOW_SECONDS:
            on_slow, self._on_slow = self._on_slow, None
            on_slow(seconds)

    def engine_to_tokenize(self, sizes: Sequence[int]) -> Engine | None:
        """Return the engine for tasks of these sizes, or None if this process is faster.

        In this process, the tokenizer's own threads use every core even for one task.
        """
        if self._config.ray or self._config.workers == 1:
            return self._open()
        if sum(sizes) < MIN_POOL_BYTES:
            return None
        is_uneven = max(sizes) * min(2 * self._cores, MAX_THREAD_SPEEDUP) > sum(sizes)
        return None if is_uneven and self._config.workers == "auto" else self._open()

    def map(
        self, function: Callable[[T], R], tasks: Sequence[T], title: str, sizes: Sequence[int]
    ) -> list[R]:
        """Run tasks that read or copy `sizes` bytes each, and return their results in order."""
        is_large = sum(sizes) >= COPY_SPEEDUP * MIN_POOL_BYTES
        if tasks and (self._engine or self._config.ray or is_large):
            return list(self._open().map(function, tasks, title, sizes))
        results, done = [], 0
        with Progress(title, sum(sizes)) as progress:
            for task, size in zip(tasks, sizes, strict=True):
                results.append(function(task))
                progress.update(done := done + size)
        return results
