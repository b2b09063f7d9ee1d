"""Recording a range of steps with the PyTorch profiler."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.profiler

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import atomic
from pretrainer.training.config import Config
from pretrainer.training.run_dir.directory import RunDir
from pretrainer.training.trainer import Callback, Trainer

TO_EXPORT = 1800  # seconds beyond parallel.timeout


class Profiler(Callback):
    """Writes a Chrome trace of the steps in `log.profile` for each rank, into `profile/`."""

    def __init__(self, config: Config, folder: RunDir) -> None:
        self._folder = folder
        self._first, self._last = config.log.profile or (0, 0)
        self._recording: torch.profiler.profile | None = None
        if self._first > (steps := config.train.steps or 0):
            raise UserError(
                f"log.profile: the run ends at step {steps}, before step {self._first}. "
                "Name earlier steps."
            )

    def should_sync(self, step: int) -> bool:
        return step in (self._first - 1, self._last)

    def on_sync(self, trainer: Trainer) -> None:
        if self._recording:
            self._write(trainer)
        else:
            self._start_if_due(trainer)

    @contextmanager
    def running(self, trainer: Trainer) -> Iterator[None]:
        """Wrap the training loop, which may start or stop in the middle of the range."""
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
            self._recording = torch.profiler.profile(activities=activities, record_shapes=True)
            self._recording.start()

    def _stop(self) -> torch.profiler.profile | None:
        recording, self._recording = self._recording, None
        if recording:
            recording.stop()
        return recording

    def _write(self, trainer: Trainer) -> None:
        recording, last = self._stop(), trainer.state.step
        if recording is None or last < self._first:
            return
        name = f"steps-{self._first}-{last}-rank-{trainer.comm.rank:05}.json.gz"
        path = self._folder.path / "profile" / name
        with trainer.comm.extend_timeout(TO_EXPORT):
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic(path) as temporary:
                named = temporary.with_suffix(".json.gz")  # PyTorch compresses by the extension
                recording.export_chrome_trace(str(named))
                named.rename(temporary)
            self._folder.publish(path)
        notice(f"The profiler's trace is in {self._folder.home / 'profile' / name}")
