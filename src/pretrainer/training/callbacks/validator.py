"""Scoring held-out data during and after a run, and knowing its best step and when to stop."""

import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pretrainer.core.config import value_or
from pretrainer.core.console import Progress, notice
from pretrainer.core.errors import UserError, missing_extra, suggest
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.evaluation.config import better_low
from pretrainer.evaluation.loss import score
from pretrainer.objectives.base import Objective
from pretrainer.parallel.device import autocast
from pretrainer.tasks.base import Task
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.trainer import Callback, Trainer, diverged

TIMES = 10
MIN_JUDGED = 256  # examples, where the best step or the end of the run depends on them
MAX_FOR_A_TASK = 30  # validations, however many its epochs


def with_rules(config: Config, objective: Objective, inputs: PreparedData) -> Config:
    """Settle which metric counts, and whether the best step is kept."""
    rules, metric, keeps = config.validation, "loss", False
    if isinstance(objective, Task):
        if rules.tokens != "auto":
            raise UserError("validation.tokens: a task is judged on all of its data. Remove it.")
        metric = objective.measured(held_out := inputs.held_out(objective))[0]
        # A fold's predictions stay honest only if nothing is chosen by them.
        keeps = bool(held_out and rules.every and metric != "loss" and not config.data.folds)
    return config.replace(
        validation=rules.replace(metric=value_or(rules.metric, metric)),
        checkpoint=config.checkpoint.replace(
            keep_best=value_or(config.checkpoint.keep_best, keeps)
        ),
    )


def figures(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the tables, such as a confusion matrix."""
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}


class Validator(Callback):
    """During the run it scores a fixed part of the data, at about 3% of the training's cost."""

    def __init__(
        self, trainer: Trainer, records: Sequence[TokenizedDataset], save: Callable[[Trainer], None]
    ) -> None:
        config = trainer.config
        self.records, self.steps, self.state = records, config.train.steps, trainer.state
        every, tokens = config.validation.every, config.validation.tokens
        usual, self.task = max(10, math.ceil(self.steps / TIMES)), trainer.batches.objective.is_task
        if self.task:
            epoch = trainer.batches.examples / config.train.batch_size
            usual = math.ceil(max(epoch, self.steps / MAX_FOR_A_TASK))
        self.every = usual if every == "auto" else every
        self._wholes: dict[int, dict[str, Any]] = {}  # by step
        between = (self.every or 0) * int(config.train.batch_size * trainer.batches.work.tokens)
        self.rules, self.keeps_best, self._save = (
            config.validation,
            config.checkpoint.keep_best,
            save,
        )
        self.judges = self.keeps_best or self.rules.patience is not None
        many = self.judges or trainer.batches.objective.is_contrastive
        least = max(4096, round(MIN_JUDGED * trainer.batches.work.tokens) * many)
        self.tokens = max(least, between // 10) if tokens == "auto" else tokens
        if self.judges:
            self._prepare_to_judge(trainer)

    def _prepare_to_judge(self, trainer: Trainer) -> None:
        if not (self.records and self.every):
            key = "checkpoint.keep_best" if self.keeps_best else "validation.patience"
            raise UserError(f"{key}: this needs validations. Set data.valid and validation.every.")
        metric, objective = self.rules.metric, trainer.batches.objective
        if isinstance(objective, Task):
            names: Any = objective.measured(self.records)
        else:
            names = self._score(trainer, trainer.config.train.precision, most_tokens=1)
        known = [name for name in names if name not in ("tokens", "candidates")]
        if metric in ("bleu", "chrf") and not importlib.util.find_spec("sacrebleu"):
            raise missing_extra(f"validation.metric={metric}", "metrics")
        if metric not in known:
            raise UserError(f"validation.metric: there is no {metric}. {suggest(metric, known)}")
        if self.state.judged_by != (judged_by := f"{metric} on {self.tokens} tokens"):
            self.state.judged_by, self.state.best_value, self.state.stale = judged_by, None, 0

    @property
    def stopped(self) -> bool:
        """Whether the run is to end before its budget does."""
        if self.rules.patience is None or self.state.step == self.steps:
            return False
        perfect = self.rules.metric.startswith("acc") and self.state.best_value == 1
        return perfect or self.state.stale >= self.rules.patience

    def should_sync(self, step: int) -> bool:
        if step == self.steps:  # the whole data follows, but only the same part compares
            return self.judges
        return bool(self.records and self.every and step % self.every == 0)

    def _score(self, trainer: Trainer, precision: str, **options: Any) -> dict[str, Any]:
        size, objective = trainer.config.train.micro_batch_size, trainer.batches.objective
        with autocast(trainer.model.device, precision):
            return score(
                trainer.parallel_model, objective, self.records, size, comm=trainer.comm, **options
            )

    def _judge(self, value: float, loss: float) -> None:
        state, sign = self.state, -1 if better_low(self.rules.metric) else 1
        gain = math.inf if state.best_value is None else sign * (value - state.best_value)
        state.stale = 0 if gain > self.rules.min_delta else state.stale + 1
        if gain > 0 or (gain == 0 and loss < state.best_loss):
            state.best_loss = loss
            state.best_step, state.best_value, state.best_tokens = state.step, value, state.tokens
        if self.stopped:
            notice(
                f"Stopping early: {self.rules.metric} was at its best at step {state.best_step}."
            )

    def on_sync(self, trainer: Trainer) -> None:
        if self.task:
            metrics = self._whole(trainer, self.state.step)
        else:
            metrics = self._score(trainer, trainer.config.train.precision, most_tokens=self.tokens)
        if not math.isfinite(metrics["loss"]):
            return
        if self.judges:
            self._judge(metrics[self.rules.metric], metrics["loss"])
        if self.state.step < self.steps and not self.stopped:
            for callback in trainer.callbacks:
                callback.on_validation(trainer.state.step, figures(metrics))
        if self.keeps_best and self.state.best_step == self.state.step:
            self._save(trainer)  # only now, since a resume from it does not validate again

    def _whole(self, trainer: Trainer, step: int) -> dict[str, Any]:
        if step not in self._wholes:
            precision = "fp32"
            if trainer.config.train.precision == "bf16" and (
                trainer.mesh.dims.sharded or trainer.model.device.type != "cpu"
            ):
                precision = "bf16"
            with Progress("Validating", 1) as progress:
                self._wholes[step] = self._score(trainer, precision, progress=progress)
        return self._wholes[step]

    def whole(self, trainer: Trainer, step: int) -> dict[str, Any] | None:
        """Score all of the held-out data with the trainer's weights, which are those of `step`.

        That is in fp32, as in `pretrainer eval`. But a bf16 run stays in bf16 on a GPU, where fp32
        is many times slower, and under FSDP, which all-gathers the blocks in bf16.
        """
        if not self.records:
            return None
        if not math.isfinite((metrics := self._whole(trainer, step))["loss"]):
            raise diverged(trainer.state)
        return metrics
