"""Records a range of steps with the PyTorch profiler."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.profiler

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import atomic
from pretrainer.training.callbacks.base import BuiltinCallback
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.run_dir.directory import RunDir
from pretrainer.training.trainer import Trainer

EXPORT_TIMEOUT = 1800  # seconds beyond parallel.timeout


class Profiler(BuiltinCallback):
    """Writes a Chrome trace of the steps in `log.profile` for each rank, into `profile/`."""

    def __init__(self, run: ResolvedRun, run_dir: RunDir) -> None:
        self._run_dir = run_dir
        self._first, self._last = run.config.log.profile or (0, 0)
        self._profiler: torch.profiler.profile | None = None
        if self._first > run.steps:
            raise UserError(
                f"log.profile: the run ends at step {run.steps}, before step {self._first}. "
                "Name earlier steps."
            )

    def should_sync(self, step: int) -> bool:
        return step in (self._first - 1, self._last)

    def on_sync(self, trainer: Trainer) -> None:
        if self._profiler:
            self._write(trainer)
        else:
            self._start_if_due(trainer)

    @contextmanager
    def around_loop(self, trainer: Trainer) -> Iterator[None]:
        """Start and stop with the training loop, if it begins or ends inside the range of steps."""
        if 0 < self._last <= trainer.state.step:
            notice(f"The run is past step {self._last}, so log.profile records nothing.")
        self._start_if_due(trainer)
        try:
            yield
            self._write(trainer)
        finally:
            self._stop()

    def _start_if_due(self, trainer: Trainer) -> None:
        if self._first <= trainer.state.step + 1 <= self._last:
            self._first = trainer.state.step + 1
            activities = [torch.profiler.ProfilerActivity.CPU]
            if trainer.model.device.type == "cuda":
                activities.append(torch.profiler.ProfilerActivity.CUDA)
            self._profiler = torch.profiler.profile(activities=activities, record_shapes=True)
            self._profiler.start()

    def _stop(self) -> torch.profiler.profile | None:
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.stop()
        return profiler

    def _write(self, trainer: Trainer) -> None:
        profiler = self._stop()
        last = trainer.state.step
        if profiler is None or last < self._first:
            return
        name = f"steps-{self._first}-{last}-rank-{trainer.comm.rank:05}.json.gz"
        path = self._run_dir.path / "profile" / name
        with trainer.comm.extend_timeout(EXPORT_TIMEOUT):
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic(path) as temporary:
                named = temporary.with_suffix(".json.gz")  # PyTorch compresses by the extension
                profiler.export_chrome_trace(str(named))
                named.rename(temporary)
            self._run_dir.publish(path)
        notice(f"The profiler's trace is in {self._run_dir.home / 'profile' / name}")
