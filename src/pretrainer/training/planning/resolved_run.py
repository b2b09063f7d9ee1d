"""The settings of a run once every `auto` has a value. `resolve.py` makes them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pretrainer.data.sampling.timeline import Timeline
from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import Kernels
from pretrainer.optim.lr_phases import LrPhase, lr_at
from pretrainer.optim.resolved_settings import OptimSettings
from pretrainer.optim.schedules import lr_multiplier
from pretrainer.parallel.config import ParallelDims
from pretrainer.training.config import Config
from pretrainer.training.planning.data_stats import ExampleStats
from pretrainer.training.planning.hardware import Hardware, device_label
from pretrainer.training.planning.memory import Footprint, Step, estimate_footprint


@dataclass(frozen=True)
class Plan:
    """The choices that a run stores in run.json and keeps when it resumes.

    Some keys of `config` stay `auto`, so that a resume on other hardware decides them again: the
    sharding, the pipeline's chunks, the intervals, background saving and the number of workers.
    """

    config: Config
    arch: Architecture
    timeline: Timeline
    minutes: float | None = None  # a budget that is not timed yet; `train.steps` is an estimate
    max_tokens: float = math.inf  # caps that budget, so that a small corpus is not memorised
    lr_phases: tuple[LrPhase, ...] = ()  # of a run that was extended or branched

    def to_json(self) -> list[Any]:
        arch, timeline = (x.model_dump(mode="json") for x in (self.arch, self.timeline))
        return [self.config.plain(), arch, timeline, self.minutes, self.max_tokens]

    @classmethod
    def from_json(cls, values: list[Any]) -> Self:
        config, arch, timeline, *limits = values
        return cls(
            Config.parse(config), Architecture.parse(arch), Timeline.parse(timeline), *limits
        )


class Backends(NamedTuple):
    """What a run computes with, where its stored config does not say."""

    matmul: str = "torch"
    native: bool = False  # whether the other kernels in C are used
    cuda_graphs: bool = False  # whether `train.cuda_graphs=auto` is on


@dataclass(frozen=True)
class ValidationSettings:
    every: int | None  # steps between validations; None validates only at the end
    tokens: int  # scored by each validation but the last
    metric: str
    patience: int | None
    min_delta: float
    keep_best: bool

    @property
    def tracks_best(self) -> bool:
        """Whether the exported step or the end of the run depends on the validations."""
        return self.keep_best or self.patience is not None


@dataclass(frozen=True)
class ResolvedRun:
    """Everything that the trainer needs to know, with no `auto` left."""

    plan: Plan
    hardware: Hardware
    dims: ParallelDims
    examples: ExampleStats
    backends: Backends

    # The rest follows from the fields above.
    kernels: Kernels
    batch_size: int  # examples per optimizer step, over all ranks, unless a stage has its own
    peak_batch_size: int  # the largest step, in examples of the longest length
    micro_batch_size: int  # for that step
    micro_batch_sizes: Mapping[int, int]  # for each phase, by its first step
    steps: int  # the length of the learning-rate schedule
    last_step: int  # where this command stops: `steps`, or an earlier `train.stop_at`
    optim: OptimSettings
    validation: ValidationSettings
    checkpoint_every: int
    background_save: bool
    workers: int  # data-loading processes per rank
    keep_gathered: bool  # FSDP all-gathers the weights once per optimizer step
    defer_reduce: bool  # FSDP reduces the gradients once per optimizer step

    @property
    def config(self) -> Config:
        """The config as it is stored. Read only keys that cannot be `auto` from it."""
        return self.plan.config

    @property
    def arch(self) -> Architecture:
        return self.plan.arch

    @property
    def timeline(self) -> Timeline:
        return self.plan.timeline

    @property
    def tokens(self) -> float:
        """The tokens of all steps. It is an estimate if examples differ in length."""
        return self.timeline.tokens(self.steps)

    def micro_batch_size_at(self, step: int) -> int:
        return self.micro_batch_sizes[self.timeline.phase(step).start]

    def max_micro_batches(self, step: int) -> int:
        """Return the largest number of micro-batches that any rank has in `step`."""
        per_pass = self.dims.dp * self.micro_batch_size_at(step)
        return -(-self.timeline.phase(step).batch_size // per_pass)

    @property
    def footprint(self) -> Footprint:
        teacher = self.examples.work.teacher
        return estimate_footprint(self.config, self.arch, self.hardware, self.dims, teacher)

    @property
    def step(self) -> Step:
        """How the busiest rank runs an optimizer step."""
        return Step(
            micro_batch_size=self.micro_batch_size,
            length=self.examples.max_tokens,
            micro_batches=math.ceil(self.peak_batch_size / (self.dims.dp * self.micro_batch_size)),
            recompute=self.kernels.recompute,
            keep_gathered=self.keep_gathered,
            defer_reduce=self.defer_reduce,
        )

    @property
    def step_summary(self) -> str:
        """Name the settings that trade memory for time, for the banner and for `plan`."""
        choices = {
            f"micro-batch {self.micro_batch_size}": True,
            "activation checkpointing": self.kernels.recompute is True,
            "selective activation checkpointing": self.kernels.recompute == "selective",
            "weights all-gathered once a step": self.keep_gathered,
            "gradients reduced once a step": self.defer_reduce,
        }
        return ", ".join(text for text, chosen in choices.items() if chosen)

    @property
    def device_label(self) -> str:
        return device_label(self.hardware, self.dims)

    def lr(self, step: int) -> float:
        """Return the learning rate of `step`, which counts from 1."""
        if self.plan.lr_phases:
            return lr_at(self.plan.lr_phases, step)
        return self.optim.lr * lr_multiplier(self.optim, step, self.steps)
