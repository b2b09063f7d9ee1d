"""Decides when a run is validated, logs the metrics, and records the best step."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pretrainer.core.console import notice
from pretrainer.evaluation.by_source import metric_value, numbers_of
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.validation_scorer import ValidationScorer

if TYPE_CHECKING:
    from pretrainer.training.trainer import Trainer


class Validator:
    """Validates before the first step, at intervals, and after the last step.

    All but the last validation score the same subset of the data, so that they can be compared.
    """

    def __init__(self, run: ResolvedRun, scorer: ValidationScorer, baseline_step: int) -> None:
        """`baseline_step` is that of the first validation: 0, or the step that a branch leaves."""
        self._run = run
        self._scorer = scorer
        self._baseline_step = baseline_step
        self._every = run.validation.every if scorer.datasets else None

    def is_due(self, step: int) -> bool:
        """Return whether `between_steps` has anything to do after `step`."""
        if step == self._run.steps:
            # All of the data is scored next, but only the subset compares with earlier steps.
            return self._run.validation.tracks_best
        return bool(self._every and step % self._every == 0)

    def before_training(self, trainer: "Trainer") -> None:
        """Log the baseline. It cannot be the best step, since the run has not trained it."""
        step = trainer.state.step
        if self._every and step == self._baseline_step < self._run.steps:
            metrics = self._scorer.score_subset(step)
            if math.isfinite(metrics["loss"]):
                self._log(trainer, numbers_of(metrics))

    def between_steps(self, trainer: "Trainer") -> None:
        """Validate after a step that `is_due`, and record whether it is the best one so far."""
        state, settings = trainer.state, self._run.validation
        metrics = self._scorer.score_subset(state.step)
        if not math.isfinite(metrics["loss"]):
            return
        if settings.tracks_best:
            value = metric_value(metrics, settings.metric)
            state.record_validation(value, metrics["loss"], settings)
        # If the run ends here, `after_training` logs the metrics on all of the data instead.
        if state.stops_early(self._run):
            notice(f"Stopping early: {settings.metric} was at its best at step {state.best_step}.")
        elif state.step < self._run.steps:
            self._log(trainer, numbers_of(metrics))

    def after_training(self, trainer: "Trainer", finished: bool) -> dict[str, Any] | None:
        """Score all of the data after this command's last step, and log it if the run is over.

        The log also gets the metrics on the `subset`, which compare with the earlier validations.
        """
        step = trainer.state.step
        metrics = self.final_metrics(trainer, step)
        if metrics and finished:
            logged = numbers_of(metrics)
            if self._every and self._scorer.subset_is_smaller:
                logged["subset"] = numbers_of(self._scorer.score_subset(step))
            self._log(trainer, logged)
        return metrics

    def final_metrics(self, trainer: "Trainer", weights_step: int) -> dict[str, Any] | None:
        """Return the result's metrics. The model now has the weights of `weights_step`."""
        if not self._scorer.datasets:
            return None
        metrics = self._scorer.score_all(weights_step)
        if not math.isfinite(metrics["loss"]):
            raise trainer.state.divergence_error()
        return metrics

    def _log(self, trainer: "Trainer", metrics: Mapping[str, Any]) -> None:
        for callback in trainer.callbacks:
            callback.on_validation(trainer.context, trainer.state.step, metrics)
