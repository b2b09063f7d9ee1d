"""Resolving a config: every `auto` becomes a value, and every budget a number of steps."""

import math
import os
from dataclasses import dataclass
from typing import Any, Self

from pretrainer.core.config import chosen
from pretrainer.core.console import notice
from pretrainer.core.files import user_path
from pretrainer.models.families import SIZES
from pretrainer.nn.config import Architecture
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.parallel.device import pick_device
from pretrainer.training import sizing
from pretrainer.training.config import Config, TrainConfig
from pretrainer.training.inputs import Inputs
from pretrainer.training.machine import profile
from pretrainer.training.resources import Hardware

DEFAULT_MINUTES = {"cpu": 10, "mps": 10, "cuda": 60}


@dataclass(frozen=True)
class Plan:
    """A resolved config. While `minutes` is set, `train.steps` is an estimate yet to be timed."""

    config: Config
    shape: Architecture
    minutes: float | None = None
    most_steps: float = math.inf

    def timed(self, seconds_per_step: float) -> Self:
        assert self.minutes is not None
        steps = max(1, round(60 * self.minutes / seconds_per_step))
        if steps > self.most_steps:
            steps = math.ceil(self.most_steps)
            notice(
                f"The run ends early, after {sizing.MOST_EPOCHS} epochs: more would only memorise "
                "this little text. Add data, or set train.epochs to insist."
            )
        train = self.config.train.with_steps(steps)
        return type(self)(self.config.replace(train=train), self.shape)


def find_hardware(train: TrainConfig) -> Hardware:
    device = pick_device(train.device, "train.device")
    machine = profile(device)
    return Hardware(device, machine, chosen(train.precision, machine.precision))


def budget_steps(train: TrainConfig, batch_size: int, seq_len: int, examples: int) -> int | None:
    """Return the steps of a budget that is not in minutes, rounded up."""
    if train.tokens:
        return math.ceil(train.tokens / (batch_size * seq_len))
    return math.ceil(train.epochs * examples / batch_size) if train.epochs else train.steps


class _Sizer:
    """Answers, for a candidate model, how long its examples are and how many tokens it gets."""

    def __init__(self, config: Config, inputs: Inputs, hardware: Hardware) -> None:
        self.config, self.inputs, self.hardware = config, inputs, hardware
        self.corpus = sum(part.main.tokens for part in inputs.train)
        self.minutes = config.train.minutes
        if not config.train.budget:
            self.minutes = DEFAULT_MINUTES[hardware.device.type]

    def seq_len(self, width: int) -> int:
        base = self.inputs.base
        return chosen(
            self.config.data.seq_len, base.seq_len if base else sizing.auto_seq_len(width)
        )

    def tokens_in_time(self, shape: Architecture) -> float:
        seconds = self.hardware.seconds_per_token(shape, self.seq_len(shape.width))
        return 60 * (self.minutes or 0) / seconds

    def tokens(self, shape: Architecture) -> float:
        train = self.config.train
        if train.steps:
            return train.steps * self.batch_size(shape) * self.seq_len(shape.width)
        if self.minutes:
            most = math.inf if train.minutes else sizing.USEFUL_EPOCHS * self.corpus
            return min(self.tokens_in_time(shape), most)
        return train.tokens or (train.epochs or 0) * self.corpus

    def batch_size(self, shape: Architecture) -> int:
        train, seq_len = self.config.train, self.seq_len(shape.width)
        tokens = None if train.steps else self.tokens(shape)
        if tokens and self.shortens:
            tokens = min(tokens, sizing.MOST_EPOCHS * self.corpus)
        auto = sizing.auto_batch_size(tokens, train.steps, shape.width, seq_len)
        return chosen(train.batch_size, auto)

    @property
    def shortens(self) -> bool:
        """Whether a budget in minutes is only a limit, because the size is left to us."""
        model = self.config.model
        sized = model.path or (model.size, model.layers, model.width) != ("auto",) * 3
        return bool(self.minutes) and not sized

    def shape(self) -> Architecture:
        model, base = self.config.model, self.inputs.base
        if base:
            return model.adjust(base.shape, self.seq_len(base.shape.width))
        family = OBJECTIVES[self.config.objective.name].family

        def build(layers: int, width: int) -> Architecture:
            seq_len = self.seq_len(chosen(model.width, width))
            return model.architecture(family, layers, width, self.inputs.tokenizer.size, seq_len)

        if model.size != "auto":
            if "auto" not in (given := (model.layers, model.width)) and given != SIZES[model.size]:
                notice("Warning: model.size is unused, since model.layers and width override it.")
            return build(*SIZES[model.size])
        if model.width != "auto":  # keep the ladder's proportions
            width = model.width
            return build(*min(reversed(sizing.LADDER), key=lambda rung: abs(rung[1] - width)))
        return sizing.pick_shape(build, self.tokens, self.hardware.holds, self.corpus)


def _absolute(name: str | None) -> Any:
    """Spell a local path so that the run's config.yaml works from any folder."""
    return name and os.path.abspath(user_path(name))


def portable(config: Config) -> Config:
    data = {
        part: tuple(c if "://" in c.path else c.replace(path=_absolute(c.path)) for c in corpora)
        for part in ("train", "valid")
        if (corpora := getattr(config.data, part))
    }
    changes = {"out": _absolute(config.out), "data": config.data.replace(**data)}
    for key in ("model", "tokenizer"):
        section = getattr(config, key)
        if section.path and os.path.exists(_absolute(section.path)):
            changes[key] = section.replace(path=_absolute(section.path))
    return config.replace(**changes)


def make_plan(config: Config, inputs: Inputs, hardware: Hardware) -> Plan:
    sizer = _Sizer(config, inputs, hardware)
    shape = sizer.shape()
    seq_len, batch_size = sizer.seq_len(shape.width), sizer.batch_size(shape)
    examples = sum(map(len, inputs.sources(inputs.objective(config, seq_len))))
    train, minutes = config.train, sizer.minutes
    if not train.budget and sizer.tokens(shape) < sizer.tokens_in_time(shape):
        train, minutes = train.replace(epochs=sizing.USEFUL_EPOCHS), None
    most = sizing.MOST_EPOCHS * examples / batch_size if sizer.shortens else math.inf
    estimate = math.ceil(min(sizer.tokens(shape) / (batch_size * seq_len), most))
    steps = budget_steps(train, batch_size, seq_len, examples) or estimate
    resolved = portable(config).replace(
        optim=sizing.auto_optim(config.optim, shape, steps, continued=inputs.base is not None),
        train=train.with_steps(steps).replace(batch_size=batch_size, precision=hardware.precision),
    )
    resolved = resolved.replace(
        data=resolved.data.replace(seq_len=seq_len),
        model=resolved.model.resolved(shape),
        tokenizer=resolved.tokenizer.replace(vocab_size=inputs.tokenizer.size),
    )
    return Plan(hardware.choose_speed(resolved, shape, steps), shape, minutes, most)
