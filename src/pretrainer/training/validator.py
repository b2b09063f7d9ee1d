"""Scores the validation data during a run and at its end."""

import importlib.util
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from pretrainer.core.console import Progress, notice
from pretrainer.core.errors import UserError, missing_extra, suggest
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.evaluation.loss import evaluate_objective
from pretrainer.models.parallelize import ParallelModel
from pretrainer.objectives.base import Objective
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.device import autocast
from pretrainer.tasks.base import Task
from pretrainer.training.planning.resolved_run import ResolvedRun

if TYPE_CHECKING:
    from pretrainer.training.trainer import Trainer


class Validator:
    """Computes validation metrics for the model's current weights."""

    def __init__(
        self,
        run: ResolvedRun,
        parallel_model: ParallelModel,
        objective: Objective,
        datasets: Sequence[TokenizedDataset],
        comm: Comm,
    ) -> None:
        self.datasets = datasets
        self._run = run
        self._parallel_model = parallel_model
        self._objective = objective
        self._comm = comm
        self._full_scores: dict[int, dict[str, Any]] = {}  # by step
        if run.validation.tracks_best:
            self._require_metric()

    def _require_metric(self) -> None:
        """Raise now if the metric that picks the best step will never be computed."""
        settings = self._run.validation
        if not (self.datasets and settings.every):
            key = "checkpoint.keep_best" if settings.keep_best else "validation.patience"
            raise UserError(f"{key}: this needs validations. Set data.valid and validation.every.")
        names: Iterable[str]
        if self._objective.is_task:
            names = cast(Task, self._objective).reported_metrics(self.datasets)
        else:
            names = self._score(self._run.hardware.precision, max_tokens=1)
        choices = [name for name in names if name not in ("tokens", "candidates")]
        metric = settings.metric
        if metric in ("bleu", "chrf") and not importlib.util.find_spec("sacrebleu"):
            raise missing_extra(f"validation.metric={metric}", "metrics")
        if metric not in choices:
            raise UserError(f"validation.metric: there is no {metric}. {suggest(metric, choices)}")

    def is_due(self, step: int) -> bool:
        settings = self._run.validation
        if step == self._run.steps:
            # All of the data is scored next, but only the subset compares with earlier steps.
            return settings.tracks_best
        return bool(self.datasets and settings.every and step % settings.every == 0)

    def before_training(self, trainer: "Trainer") -> None:
        """Called before this command's first step, after the callbacks' `on_start`."""

    def between_steps(self, trainer: "Trainer") -> None:
        """Validate after a step that `is_due`, and record whether it is the best one so far."""
        state, settings = trainer.state, self._run.validation
        metrics = self.score_subset(state.step)
        if not math.isfinite(metrics["loss"]):
            return
        if settings.tracks_best:
            state.record_validation(metrics[settings.metric], metrics["loss"], settings)
        # If the run ends here, `after_training` logs the metrics on all of the data instead.
        if state.stops_early(self._run):
            notice(f"Stopping early: {settings.metric} was at its best at step {state.best_step}.")
        elif state.step < self._run.steps:
            self._log(trainer, metrics)

    def after_training(self, trainer: "Trainer", finished: bool) -> dict[str, Any] | None:
        """Score all of the data after this command's last step, and log it if the run is over."""
        metrics = self.final_metrics(trainer, trainer.state.step)
        if metrics and finished:
            self._log(trainer, metrics)
        return metrics

    def final_metrics(self, trainer: "Trainer", weights_step: int) -> dict[str, Any] | None:
        """Return the result's metrics. The model now has the weights of `weights_step`."""
        if not self.datasets:
            return None
        metrics = self.score_all(weights_step)
        if not math.isfinite(metrics["loss"]):
            raise trainer.state.divergence_error()
        return metrics

    def _log(self, trainer: "Trainer", metrics: Mapping[str, Any]) -> None:
        scalars = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        for callback in trainer.callbacks:
            callback.on_validation(trainer.context, trainer.state.step, scalars)

    def _score(self, precision: str, **options: Any) -> dict[str, Any]:
        model, size = self._parallel_model, self._run.micro_batch_size
        with autocast(model.model.device, precision):
            return evaluate_objective(
                model, self._objective, self.datasets, size, comm=self._comm, **options
            )

    def score_subset(self, step: int) -> dict[str, Any]:
        """Score the same `validation.tokens` tokens each time. A task scores all of its data."""
        if self._objective.is_task:
            return self.score_all(step)
        return self._score(self._run.hardware.precision, max_tokens=self._run.validation.tokens)

    def score_all(self, step: int) -> dict[str, Any]:
        """Score all of the validation data. `step` names the current weights, to cache the result.

        This runs in fp32, like `pretrainer eval`. But a bf16 run stays in bf16 on a GPU, where
        fp32 is many times slower, and under FSDP, which all-gathers the blocks in bf16.
        """
        if step not in self._full_scores:
            hardware = self._run.hardware
            stays_bf16 = self._run.dims.uses_fsdp or hardware.device.type != "cpu"
            precision = "bf16" if hardware.precision == "bf16" and stays_bf16 else "fp32"
            with Progress("Validating", 1) as progress:
                self._full_scores[step] = self._score(precision, progress=progress)
        return self._full_scores[step]
