"""The hooks that the trainer calls during a run. This module does not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

    from pretrainer.training.config import Config
    from pretrainer.training.trainer import Trainer


class RunContext:
    """A callback's view of the run on its rank."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @property
    def config(self) -> Config:
        """The run's config, with the model's size, the batch size and `train.steps` filled in."""
        return self._trainer.run.config

    @property
    def step(self) -> int:
        """The number of steps that have been logged. In `on_start`, the step resumed from."""
        return self._trainer.state.step

    @property
    def rank(self) -> int:
        return self._trainer.comm.rank

    @property
    def world_size(self) -> int:
        return self._trainer.comm.size

    @property
    def model(self) -> nn.Module:
        """This rank's model."""
        return self._trainer.model

    @property
    def parameters(self) -> Mapping[str, Tensor]:
        """The tensors that the optimizer updates, by name. Under sharding, this rank's shards."""
        return self._trainer.optimizer.parameters

    @property
    def loss_scale(self) -> Tensor:
        """The factor that the gradients carry in `before_optimizer_step`: 1, except under fp16."""
        return self._trainer.optimizer.loss_scale

    def request_stop(self) -> None:
        """Make all ranks save and stop before their next step, as `train.stop_at` does."""
        self._trainer.request_stop()


class Callback:
    """Hooks into a training run. Override the methods that you need.

    Every hook runs on every rank, in the training thread. Steps count from 1.
    """

    def on_start(self, run: RunContext) -> None:
        """Called before the first step, after the weights have been initialised or restored."""

    def before_optimizer_step(self, run: RunContext, step: int) -> None:
        """Called when the gradients have been accumulated and all-reduced, but not yet clipped."""

    def after_optimizer_step(self, run: RunContext, step: int) -> None:
        """Called when the weights have been updated and the gradients cleared."""

    def on_step(self, run: RunContext, step: int, metrics: Mapping[str, Any]) -> None:
        """Called with each step's line of metrics.jsonl. On a GPU, this is a few steps late."""

    def on_validation(self, run: RunContext, step: int, metrics: Mapping[str, Any]) -> None:
        """Called with the metrics of each validation that metrics.jsonl records, from step 0 on."""

    def on_task_scores(self, run: RunContext, step: int, scores: Mapping[str, Any]) -> None:
        """Called with the metrics of the benchmarks in `validation.tasks`, by their labels."""

    def on_checkpoint(self, run: RunContext, step: int, path: Path) -> None:
        """Called once a checkpoint is complete, which is later if it is saved in the background.

        The ranks may get this call at different steps, so it must not use collectives.
        """

    def on_end(self, run: RunContext, result: Mapping[str, Any]) -> None:
        """Called with what `train` returns, after the export. It is not called after an error."""


class BuiltinCallback(Callback):
    """Adds the hooks that only Pretrainer's own callbacks use, which may change in any release."""

    def around_loop(self, trainer: Trainer) -> AbstractContextManager[object]:
        """Return a context manager that the training loop runs in."""
        return nullcontext()

    def should_sync(self, step: int) -> bool:
        """Return whether the trainer must wait for the device and call `on_sync` after `step`."""
        return False

    def on_sync(self, trainer: Trainer) -> None:
        """Called between two steps, with the training clock stopped."""

    def flush(self) -> None:
        """Write out any buffered logs, since a checkpoint is about to be saved."""

    def on_pause(self, trainer: Trainer) -> None:
        """Called when `train.stop_at` or a callback has stopped an unfinished run."""
