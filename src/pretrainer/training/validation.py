"""Scoring held-out data during and after a run."""

import math
from collections.abc import Sequence
from typing import Any

from pretrainer.core.console import Progress
from pretrainer.data.stored import Records
from pretrainer.evaluation.score import score
from pretrainer.parallel.device import autocast
from pretrainer.training.loop import Callback, Trainer, diverged

TIMES = 10


class Validator(Callback):
    """During the run it scores a fixed part of the data, at about 3% of the training's cost."""

    def __init__(self, trainer: Trainer, records: Sequence[Records]) -> None:
        config = trainer.config
        self.records, self.steps = records, config.train.steps
        every, tokens = config.validation.every, config.validation.tokens
        self.every = max(10, math.ceil(self.steps / TIMES)) if every == "auto" else every
        between = (self.every or 0) * int(config.train.batch_size * trainer.batches.work.tokens)
        self.tokens = max(4096, between // 10) if tokens == "auto" else tokens

    def wants_pause(self, step: int) -> bool:
        return bool(self.records and self.every and step % self.every == 0 and step < self.steps)

    def _score(self, trainer: Trainer, precision: str, **options: Any) -> dict[str, Any]:
        size, objective = trainer.config.train.micro_batch_size, trainer.batches.objective
        with autocast(trainer.model.device, precision):
            return score(
                trainer.placed, objective, self.records, size, team=trainer.team, **options
            )

    def on_pause(self, trainer: Trainer) -> None:
        metrics = self._score(trainer, trainer.config.train.precision, most_tokens=self.tokens)
        if math.isfinite(metrics["loss"]):
            for callback in trainer.callbacks:
                callback.on_validation(trainer.state.step, metrics)

    def whole(self, trainer: Trainer) -> dict[str, Any] | None:
        """Score all of the data in fp32, as `pretrainer eval` does, unless blocks come in bf16."""
        if not self.records:
            return None
        rounded = trainer.grid.layout.sharded and trainer.config.train.precision == "bf16"
        with Progress("Validating", 1) as progress:
            metrics = self._score(trainer, "bf16" if rounded else "fp32", progress=progress)
        if not math.isfinite(metrics["loss"]):
            raise diverged(trainer.state)
        return metrics
