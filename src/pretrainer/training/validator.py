"""Decides when a run is validated, logs the metrics, and records the best step."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pretrainer.core.console import notice
from pretrainer.evaluation.benchmarks.suites import Suite
from pretrainer.evaluation.by_source import metric_value, numbers_of
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.suite_runner import Scores, SuiteRunner
from pretrainer.training.validation_scorer import ValidationScorer

if TYPE_CHECKING:
    from pretrainer.training.trainer import Trainer


class Validator:
    """Validates before the first step, at intervals, and after the last step.

    All but the last validation score the same subset of the data, so that they can be compared.
    The benchmarks of `validation.tasks` run at the same three times, at intervals of their own.
    """

    def __init__(
        self,
        run: ResolvedRun,
        scorer: ValidationScorer,
        suite_runner: SuiteRunner,
        baseline_step: int,
    ) -> None:
        """`baseline_step` is that of the first validation: 0, or the step that a branch leaves."""
        self._run = run
        self._scorer = scorer
        self._suite_runner = suite_runner
        self._baseline_step = baseline_step
        self._every = run.validation.every if scorer.datasets else None
        self.task_scores: Scores | None = None  # of the weights that a finished run exports

    def _validation_is_due(self, step: int) -> bool:
        if step == self._run.steps:
            # All of the data is scored next, but only the subset compares with earlier steps.
            return self._run.validation.tracks_best
        return bool(self._every and step % self._every == 0)

    def _due_suites(self, step: int) -> list[Suite]:
        """Return the benchmarks to run at `step`. At the last step, `after_training` runs all."""
        due = []
        for suite in self._suite_runner.suites:
            every = self._run.validation.every if suite.entry.every == "auto" else suite.entry.every
            if every and (step % every == 0 or step == self._baseline_step):
                due.append(suite)
        return due if step < self._run.steps else []

    def is_due(self, step: int) -> bool:
        """Return whether `between_steps` has anything to do after `step`."""
        return self._validation_is_due(step) or bool(self._due_suites(step))

    def before_training(self, trainer: "Trainer") -> None:
        """Log the baseline. It cannot be the best step, since the run has not trained it."""
        step = trainer.state.step
        if step != self._baseline_step or step == self._run.steps:
            return
        if self._every:
            metrics = self._scorer.score_subset(step)
            if math.isfinite(metrics["loss"]):
                self._log(trainer, numbers_of(metrics))
        self._run_suites(trainer, self._due_suites(step))

    def between_steps(self, trainer: "Trainer") -> None:
        """Validate and run the benchmarks, as far as they are due."""
        state = trainer.state
        if self._validation_is_due(state.step):
            self._validate(trainer)
        if not state.stops_early(self._run):
            self._run_suites(trainer, self._due_suites(state.step))

    def _validate(self, trainer: "Trainer") -> None:
        """Score the subset, and record whether this is the best step so far."""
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
        metrics = self._score_all(trainer, step)
        if metrics and finished:
            logged = numbers_of(metrics)
            if self._every and self._scorer.subset_is_smaller:
                logged["subset"] = numbers_of(self._scorer.score_subset(step))
            self._log(trainer, logged)
        if finished:
            self.task_scores = self._run_suites(trainer, self._suite_runner.suites)
        return metrics

    def final_metrics(self, trainer: "Trainer", weights_step: int) -> dict[str, Any] | None:
        """Return the result's metrics. The model now has the weights of `weights_step`."""
        runner = self._suite_runner
        if runner.suites and weights_step != trainer.state.step:
            self.task_scores = runner.score(trainer.parallel_model, runner.suites)
        return self._score_all(trainer, weights_step)

    def _score_all(self, trainer: "Trainer", weights_step: int) -> dict[str, Any] | None:
        if not self._scorer.datasets:
            return None
        metrics = self._scorer.score_all(weights_step)
        if not math.isfinite(metrics["loss"]):
            raise trainer.state.divergence_error()
        return metrics

    def _log(self, trainer: "Trainer", metrics: Mapping[str, Any]) -> None:
        for callback in trainer.callbacks:
            callback.on_validation(trainer.context, trainer.state.step, metrics)

    def _run_suites(self, trainer: "Trainer", suites: Sequence[Suite]) -> Scores | None:
        """Run these benchmarks, if there are any, and log their scores."""
        if not suites:
            return None
        has_trained = trainer.state.step > self._baseline_step
        scores = self._suite_runner.score(trainer.parallel_model, suites, has_trained)
        logged = {label: numbers_of(summary) for label, summary in scores.items()}
        if logged:
            for callback in trainer.callbacks:
                callback.on_task_scores(trainer.context, trainer.state.step, logged)
        return scores
