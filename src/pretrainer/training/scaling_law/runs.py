"""Lays out the run that a model of each size gets from a budget of FLOPs."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from pretrainer.core.config import value_or
from pretrainer.core.console import muted
from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.compose import compose
from pretrainer.models.config import ModelConfig
from pretrainer.models.costs import count_flops, count_parameters, parameter_counts
from pretrainer.training.config import BUDGETS, Config
from pretrainer.training.planning.data_stats import DataStats
from pretrainer.training.planning.estimate import cluster_hardware
from pretrainer.training.planning.gpu_specs import Cluster
from pretrainer.training.planning.resolved_run import Plan
from pretrainer.training.planning.scaling_rules import AUTO_SIZES
from pretrainer.training.planning.sizing import make_plan
from pretrainer.training.stages import shares_of

# Under about 1e13 FLOPs, the best model is narrower than any that `auto` picks.
SIZES = [(2, 8), (2, 16), (2, 24), (2, 32), (2, 48), *AUTO_SIZES]
MIN_STEPS = 3  # a size that gets fewer is not tried


def plan_anywhere(config: Config, stats: DataStats) -> Plan:
    """Plan a run whose budget is not a time. It then needs no device, so any GPU stands in."""
    hardware = cluster_hardware(config, Cluster(gpu="h100"), config.parallel.processes)
    with muted(True):
        return make_plan(config, stats, hardware)


def with_tokens(config: Config, tokens: float) -> Config:
    budget = dict.fromkeys(BUDGETS) | {"tokens": max(1, round(tokens))}
    return config.replace(train=config.train.replace(**budget))


class Size(NamedTuple):
    """A model, with its training FLOPs for each token. Those measure its size in the fit."""

    arch: Architecture
    flops_per_token: float

    def __str__(self) -> str:
        return f"{self.arch.layers}x{self.arch.hidden_size}"

    def set_in(self, config: Config) -> Config:
        model = config.model.replace(layers=self.arch.layers, width=self.arch.hidden_size)
        return config.replace(model=model)


@dataclass(frozen=True)
class Run:
    """The settings of a trial, or of a run to forecast."""

    size: Size
    seq_len: int
    batch_size: int
    steps: int
    lr: float
    example_tokens: float

    @property
    def tokens(self) -> float:
        return self.steps * self.batch_size * self.example_tokens

    @property
    def flops(self) -> float:
        return self.tokens * self.size.flops_per_token

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "model.layers": self.size.arch.layers,
            "model.width": self.size.arch.hidden_size,
            "data.seq_len": self.seq_len,
            "train.batch_size": self.batch_size,
            "train.steps": self.steps,
            "optim.lr": self.lr,
        }

    def nearest_to(self, flops: float) -> Self:
        """Return the run with the number of steps that comes nearest to `flops`."""
        return replace(self, steps=max(1, round(self.steps * flops / self.flops)))

    def with_lr_times(self, factor: float) -> Self:
        return replace(self, lr=float(f"{self.lr * factor:.2g}"))


class Runs:
    """The runs that differ from `config` only in size and budget. Its `data.seq_len` must be set.

    Their batch sizes and learning rates are those of `auto`.
    """

    def __init__(self, config: Config, stats: DataStats) -> None:
        self.config, self.stats = config, stats
        self.examples = stats.examples_for(config)
        self.sizes = self._list_sizes()
        shortest_stage = min(shares_of(config.stages or ()), default=1)
        self.min_steps = max(MIN_STEPS, math.ceil(1 / shortest_stage) + 1)

    def build(self, layers: int, width: int) -> Size:
        given = self.config.model.model_dump(exclude_unset=True)
        model = ModelConfig.parse(given | {"layers": layers, "width": width}, "model.")
        requirements = self.examples.requirements(self.config.objective.name)
        with muted(True):
            return self.size_of(compose(model, requirements, layers, width))

    def _list_sizes(self) -> list[Size]:
        """List the sizes that suit the config's other keys, such as `model.heads`."""
        sizes = []
        for layers, width in SIZES:
            with suppress(UserError):
                sizes.append(self.build(value_or(self.config.model.layers, layers), width))
        if not sizes:
            self.build(*AUTO_SIZES[0])  # which raises the reason
        return sizes

    def size_of(self, arch: Architecture) -> Size:
        work = self.examples.work._replace(teacher=None)  # a budget counts only the student
        return Size(arch, count_flops(arch, work) / work.tokens)

    def nearest(self, flops_per_token: float) -> int:
        """Return the index of the size that is nearest by ratio."""
        ratios = [size.flops_per_token / flops_per_token for size in self.sizes]
        return int(np.abs(np.log(ratios)).argmin())

    def parameters(self, flops_per_token: float, active: bool = False) -> float:
        """Return the parameters of a model that may lie between two sizes, or beyond them."""
        known = np.log([size.flops_per_token for size in self.sizes])
        counts = [parameter_counts(arch, count_parameters(arch)) for arch, _ in self.sizes]
        key = "active_parameters" if active else "parameters"
        ratios = [x[key] / size.flops_per_token for x, size in zip(counts, self.sizes, strict=True)]
        return flops_per_token * float(np.interp(math.log(flops_per_token), known, ratios))

    def of_plan(self, plan: Plan) -> Run:
        config = plan.config
        return Run(
            size=self.size_of(plan.arch),
            seq_len=self.examples.seq_len,
            batch_size=int(config.train.batch_size),
            steps=config.train.steps or 0,
            lr=float(config.optim.lr),
            example_tokens=self.examples.work.tokens,
        )

    def at(self, size: Size, flops: float) -> Run:
        """Return the run of this size for a budget, even if it is too short for the stages."""
        config = with_tokens(size.set_in(self.config), flops / size.flops_per_token)
        plan = plan_anywhere(config.replace(stages=None), self.stats)
        return self.of_plan(plan).nearest_to(flops)
