"""Scores a run's validation data with the model's current weights."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, cast

import torch

from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError, missing_extra, suggest
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.evaluation.by_source import PREFIX, fair_strides, numbers_of, split_metric
from pretrainer.evaluation.loss import evaluate_objective
from pretrainer.models.parallelize import ParallelModel
from pretrainer.objectives.base import Objective
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.device import autocast
from pretrainer.tasks.base import Task
from pretrainer.training.planning.resolved_run import ResolvedRun, ValidationSettings

MIN_SOURCE_TOKENS = 4096  # that `validation.tokens=auto` scores of each source


def _subset_strides(run: ResolvedRun, datasets: Mapping[str, TokenizedDataset]) -> dict[str, int]:
    """Choose how densely each source is sampled by the validations before the last."""
    budget, is_auto = run.validation.tokens, run.config.validation.tokens == "auto"
    sizes = {name: dataset.tokens for name, dataset in datasets.items()}
    strides = fair_strides(sizes, budget, MIN_SOURCE_TOKENS if is_auto else 0)
    judged, _ = split_metric(run.validation.metric)
    if is_auto and judged in sizes:  # it needs as many examples as a pooled metric would
        strides |= fair_strides({judged: sizes[judged]}, budget)
    return strides


def require_known_metric(
    metric: str,
    datasets: Mapping[str, TokenizedDataset],
    metric_names: Callable[[Mapping[str, TokenizedDataset]], Iterable[str]],
) -> None:
    """Raise unless validation computes `metric`. `metric_names` lists those of some sources."""
    source, name = split_metric(metric)
    if source is not None and len(datasets) < 2:
        raise UserError(
            f"validation.metric: {metric} needs several validation sources. Write {name}, or add "
            "entries to data.valid."
        )
    if source is not None and source not in datasets:
        choices = [f"{PREFIX}{other}.{name}" for other in datasets]
        raise UserError(
            f"validation.metric: there is no {metric}. Write one of {', '.join(choices)}."
        )
    if name in ("bleu", "chrf") and not importlib.util.find_spec("sacrebleu"):
        raise missing_extra(f"validation.metric={name}", "metrics")
    scored = datasets if source is None else {source: datasets[source]}
    choices = [x for x in metric_names(scored) if x not in ("tokens", "candidates")]
    if name not in choices:
        hint = suggest(name, choices)
        if source is None and len(datasets) > 1:
            hint += f" One source's is written {PREFIX}{next(iter(datasets))}.loss."
        raise UserError(f"validation.metric: there is no {name}. {hint}")


class ValidationScorer:
    """Computes the metrics on a fixed subset of each source, or on all of the data."""

    def __init__(
        self,
        run: ResolvedRun,
        parallel_model: ParallelModel,
        objective: Objective,
        datasets: Mapping[str, TokenizedDataset],
        comm: Comm,
    ) -> None:
        self.datasets = datasets
        self._run = run
        self._parallel_model = parallel_model
        self._objective = objective
        self._comm = comm
        self._strides = _subset_strides(run, datasets)
        self._subset_scores: dict[int, dict[str, Any]] = {}  # by step
        self._full_scores: dict[int, dict[str, Any]] = {}

    @property
    def subset_is_smaller(self) -> bool:
        """Whether the subset leaves out any of the data. That of a task never does."""
        return not self._objective.is_task and any(x > 1 for x in self._strides.values())

    @property
    def settings(self) -> ValidationSettings:
        """The run's settings, with a number of `tokens` that changes when the subset does."""
        if len(self.datasets) < 2 or not self.subset_is_smaller:
            return self._run.validation
        tokens = sum(x.tokens // self._strides[name] for name, x in self.datasets.items())
        return replace(self._run.validation, tokens=tokens)

    def require_metric(self) -> None:
        """Raise an error if `validation.metric` is needed, and will never be computed."""
        settings = self._run.validation
        source, _ = split_metric(settings.metric)
        if settings.tracks_best and not (self.datasets and settings.every):
            key = "checkpoint.keep_best" if settings.keep_best else "validation.patience"
            raise UserError(f"{key}: this needs validations. Set data.valid and validation.every.")
        if source is not None or settings.tracks_best:
            require_known_metric(settings.metric, self.datasets, self._metric_names)

    def _metric_names(self, datasets: Mapping[str, TokenizedDataset]) -> Iterable[str]:
        if self._objective.is_task:
            return cast(Task, self._objective).reported_metrics(list(datasets.values()))
        one_example = {name: len(x) + x.tokens for name, x in datasets.items()}
        metrics = self._score(datasets, self._run.hardware.precision, strides=one_example)
        return [name for name in numbers_of(metrics) if name != "sources"]

    def _score(
        self, datasets: Mapping[str, TokenizedDataset], precision: str, **options: Any
    ) -> dict[str, Any]:
        run, model = self._run, self._parallel_model
        with ExitStack() as stack:
            stack.enter_context(autocast(model.model.device, precision))
            # Having seen validation's many shapes, the compiler would build other training kernels.
            if run.kernels.compile and run.arch.hf_model:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            return evaluate_objective(
                model, self._objective, datasets, run.micro_batch_size, comm=self._comm, **options
            )

    def score_subset(self, step: int) -> dict[str, Any]:
        """Score the same examples each time. `step` names the current weights, for the cache."""
        if self._objective.is_task:
            return self.score_all(step)
        if step not in self._subset_scores:
            precision = self._run.hardware.precision
            scores = self._score(self.datasets, precision, strides=self._strides)
            self._subset_scores = {step: scores}
        return self._subset_scores[step]

    def score_all(self, step: int) -> dict[str, Any]:
        """Score all of the validation data. `step` names the current weights, for the cache.

        This runs in fp32, like `pretrainer eval`. But a bf16 run stays in bf16 on a GPU, where
        fp32 is many times slower, and under FSDP, which all-gathers the blocks in bf16.
        """
        if step not in self._full_scores:
            hardware = self._run.hardware
            stays_bf16 = self._run.dims.uses_fsdp or hardware.device.type != "cpu"
            precision = "bf16" if hardware.precision == "bf16" and stays_bf16 else "fp32"
            with Progress("Validating", 1) as progress:
                self._full_scores[step] = self._score(self.datasets, precision, progress=progress)
        return self._full_scores[step]
