"""The interface that the process pool and Ray both implement."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pretrainer.core.console import Progress
from pretrainer.core.errors import PretrainerError
from pretrainer.engine.config import EngineConfig

T = TypeVar("T")
R = TypeVar("R")

MAX_ATTEMPTS = 4  # for a task whose worker dies


class WorkerDied:
    """Stands for the result of a task whose worker died on each of `MAX_ATTEMPTS` attempts."""


class Engine:
    """Calls a function on each of many tasks, and runs a task again if its worker dies."""

    def map(
        self,
        function: Callable[[T], R],
        tasks: Sequence[T],
        title: str,
        sizes: Sequence[int] | None = None,
        *,
        on_crash: Callable[[T], R] | None = None,
        isolated: bool = False,
    ) -> Iterator[R]:
        """Yield `function(task)` for each task in order, and show the progress under `title`.

        `function` is a module's top-level function, or a `functools.partial` of one. Results pass
        through this process, so they should be small. `sizes` weighs the tasks in the progress bar.

        If a task kills its worker every time, `on_crash(task)` is called in this process and gives
        the result. Passing it, or `isolated`, ensures that no task runs in this process.
        """
        sizes = sizes or [1] * len(tasks)
        done = 0
        results = self._run(function, tasks, isolated or on_crash is not None)
        with closing(results), Progress(title, sum(sizes)) as progress:
            for task, size, result in zip(tasks, sizes, results, strict=True):
                if isinstance(result, WorkerDied):
                    if on_crash is None:
                        raise PretrainerError(
                            f"{title}: a worker died {MAX_ATTEMPTS} times on the same task. If "
                            "memory ran out, lower engine.workers. The same command resumes."
                        )
                    result = on_crash(task)
                done += size
                progress.update(done)
                yield result

    def require_shared(self, paths: Sequence[Path], fix: str) -> None:
        """Raise a `UserError` ending in `fix` unless every machine sees these existing paths."""

    def close(self) -> None:
        """Stop any tasks that are still running, and release the workers."""

    def _run(
        self, function: Callable[[T], Any], tasks: Sequence[T], isolated: bool
    ) -> Generator[Any, None, None]:
        """Yield each task's result in order, or `WorkerDied()`."""
        raise NotImplementedError


@contextmanager
def open_engine(config: EngineConfig) -> Iterator[Engine]:
    """Yield the engine that `config` names. Nothing is started or joined until it is first used."""
    engine: Engine
    if config.ray:
        from pretrainer.engine.ray_cluster import RayEngine

        engine = RayEngine(config)
    else:
        from pretrainer.engine.process_pool import PoolEngine

        engine = PoolEngine(config)
    with closing(engine):
        yield engine
