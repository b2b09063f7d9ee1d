"""Scores the validation data during a run and at its end."""

import importlib.util
from collections.abc import Iterable, Sequence
from typing import Any, cast

from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError, missing_extra, suggest
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.evaluation.loss import evaluate_objective
from pretrainer.models.parallelize import ParallelModel
from pretrainer.objectives.base import Objective
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.device import autocast
from pretrainer.tasks.base import Task
from pretrainer.training.planning.resolved_run import ResolvedRun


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
