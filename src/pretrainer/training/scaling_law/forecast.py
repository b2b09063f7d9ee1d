"""Forecasts a run from a ladder's measurements, and tests the method on the ladder itself."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pretrainer.core.config import flatten
from pretrainer.core.console import quantity
from pretrainer.models.build import build_on_meta
from pretrainer.models.costs import parameter_counts
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.training.config import Config
from pretrainer.training.planning.lm_recipe import recipe_settings
from pretrainer.training.planning.sizer import max_epochs
from pretrainer.training.scaling_law.curves import Curves
from pretrainer.training.scaling_law.runs import Run, Runs
from pretrainer.training.scaling_law.stored import DataFacts, Optimum, ScalingLaw, format_flops
from pretrainer.training.sweep.trial import as_text

SEED_NOISE = 0.005  # the share by which the loss of one run varies
MIN_DRIFT = 0.01  # the error at 10 times the largest budget, however well the back-test went
TESTED_REACH = 30  # a forecast beyond this multiple of the largest budget gets a warning
MIN_WORTH = 1 / 3  # of the compute, below which memorising decides the loss
MAX_SIZE_RATIO = 4  # to the best size, beyond which no trial says what the loss is


def fit_curves(optima: Sequence[Optimum], data: DataFacts, runs: Runs) -> Curves:
    factors = [x.lr / runs.at(runs.build(x.layers, x.width), x.budget).lr for x in optima]
    return Curves(optima, factors, data, OBJECTIVES[runs.config.objective.name].epochs)


def tokenizer_settings(requested: Config, shared: Config) -> dict[str, Any]:
    """Return the keys that make a run of the `requested` config load the ladder's tokenizers."""
    sections = {"tokenizer", "target_tokenizer"}
    was, now = (flatten(x.model_dump(mode="json", include=sections)) for x in (requested, shared))
    return {key: value for key, value in now.items() if value != was.get(key)}


class Forecaster:
    """Answers for any budget. `runs` must be those of the ladder's config."""

    def __init__(self, law: ScalingLaw, runs: Runs) -> None:
        self.law, self.runs = law, runs
        self.curves = fit_curves(law.optima, law.data, runs)

    def best_run(self, flops: float) -> Run:
        size = self.runs.sizes[self.runs.nearest(self.curves.flops_per_token(flops))]
        return self.runs.at(size, flops).with_lr_times(self.curves.lr_factor(flops))

    def best_lr(self, flops: float) -> float:
        """Return the learning rate for the best size, even if that lies between two models."""
        size = self.curves.flops_per_token(flops)
        index = self.runs.nearest(size)
        around = self.runs.sizes[max(0, index - 1) : index + 2]
        points = np.log([(x.flops_per_token, self.runs.at(x, flops).lr) for x in around])
        return math.exp(np.interp(math.log(size), *points.T)) * self.curves.lr_factor(flops)

    def describe_optima(self) -> list[dict[str, Any]]:
        """Return the `budgets` of a ladder's result. Each optimum may lie between two trials."""
        return [
            {
                "flops": x.budget,
                "run": x.run,
                "loss": x.loss,
                "parameters": round(self.runs.parameters(x.flops_per_token)),
                "active_parameters": round(self.runs.parameters(x.flops_per_token, active=True)),
                "tokens": round(x.budget / x.flops_per_token),
                "lr": x.lr,
                "at_edge": x.curvature is None,
            }
            for x in self.law.optima
        ]

    def _backtest(self, known: Sequence[Optimum], actual: Optimum) -> dict[str, Any]:
        curves = fit_curves(known, self.law.data, self.runs)
        flops, size = actual.flops, curves.flops_per_token(actual.flops)
        auto_lr = self.runs.at(self.runs.build(actual.layers, actual.width), actual.budget).lr
        pairs = {
            "loss": (curves.loss(flops), actual.loss),
            "parameters": tuple(map(self.runs.parameters, (size, actual.flops_per_token))),
            "lr": (auto_lr * curves.lr_factor(flops), actual.lr),
        }
        return {"flops": actual.budget, "extrapolation": actual.budget / known[-1].budget} | {
            name: {"predicted": predicted, "actual": real, "error": predicted / real - 1}
            for name, (predicted, real) in pairs.items()
        }

    @cached_property
    def backtests(self) -> list[dict[str, Any]]:
        """For each budget from the third on, its forecast from the smaller ones alone."""
        optima = self.law.optima
        return [self._backtest(optima[:index], optima[index]) for index in range(2, len(optima))]

    def reach(self, flops: float) -> float:
        """Return how many times `flops` lies above or below the ladder, or 1 if within it."""
        return max(1, flops / self.law.optima[-1].budget, self.law.optima[0].budget / flops)

    def error(self, flops: float, flops_per_token: float) -> float:
        """Return the share by which the predicted loss may be off.

        The worst back-test gives the error for each factor of 10 in compute. It grows faster than
        the distance, since a wrong slope and a wrong bend both add to it. The corrections for
        repeated data and for another size add to it too, since they are partly assumed.
        """
        drifts = (abs(x["loss"]["error"]) / math.log10(x["extrapolation"]) for x in self.backtests)
        decades = math.log10(self.reach(flops))
        drift = max(MIN_DRIFT, *drifts) * decades * (1 + decades) / 2
        repeats = self.curves.loss(flops) / self.curves.loss_on_new_data(flops) - 1
        size = self.curves.size_penalty(flops, flops_per_token)
        return SEED_NOISE + drift + abs(repeats) / 2 + size

    def _warnings(self, run: Run) -> list[str]:
        curves, largest = self.curves, self.law.optima[-1]
        epochs, limit = curves.repeats.epochs(run.tokens), max_epochs(self.runs.config)
        warnings = []
        if epochs > limit or curves.repeats.worth(run.flops) < MIN_WORTH:
            warnings.append(
                f"the data cannot support this forecast. The run's {quantity(run.tokens)} tokens "
                f"are {epochs:,.1f} epochs, so the model will memorise the data, and may end far "
                f"worse than predicted. On new data of the same kind, the loss would be about "
                f"{curves.loss_on_new_data(run.flops):.3g}. Add data, or lower the budget."
            )
        if not curves.falls or largest.loss >= self.law.optima[-2].loss:
            warnings.append(
                f"the loss at {format_flops(largest.budget)} FLOPs is no lower than with less, so "
                "the ladder shows no law. Add data, or spread the budgets further apart."
            )
        if self.backtests[-1]["loss"]["error"] > MIN_DRIFT:
            warnings.append(
                f"the loss at {format_flops(largest.budget)} FLOPs fell faster than the smaller "
                "budgets predicted, so these runs are too small to follow a power law yet. The "
                "real loss may be well below the forecast. Add a larger budget."
            )
        if (reach := self.reach(run.flops)) > TESTED_REACH:
            warnings.append(
                f"the run is a factor of {quantity(reach)} in compute from the nearest budget of "
                "the ladder, so the forecast is rough. Add budgets within a factor of 10 of it."
            )
        ratio = run.size.flops_per_token / curves.flops_per_token(run.flops)
        if not 1 / MAX_SIZE_RATIO <= ratio <= MAX_SIZE_RATIO:
            warnings.append(
                f"the model takes {ratio:.2g} times the FLOPs per token of the best size for this "
                "budget. The ladder tried only sizes near the best, so the forecast is rough."
            )
        return warnings

    def predict(self, run: Run, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the `prediction` of `sweep` and `plan`. `settings` join the run's overrides."""
        curves, size = self.curves, run.size.flops_per_token
        loss = curves.loss(run.flops) * (1 + curves.size_penalty(run.flops, size))
        error = self.error(run.flops, size)
        warnings = self._warnings(run)
        overrides = recipe_settings(self.runs.config) | dict(settings) | run.settings
        return {
            "flops": run.flops,
            "extrapolation": run.flops / self.law.optima[-1].budget,
            "loss": loss,
            "error": error,
            "loss_range": [loss / (1 + error), loss * (1 + error)],
            "loss_on_new_data": curves.loss_on_new_data(run.flops),
            "backtest": self.backtests[-1],
            **parameter_counts(run.size.arch, build_on_meta(run.size.arch).num_parameters),
            "tokens": round(run.tokens),
            "epochs": curves.repeats.epochs(run.tokens),
            "lr": run.lr,
            "reliable": not warnings,
            "warnings": warnings,
            "overrides": [f"{key}={as_text(x)}" for key, x in overrides.items()],
        }
