"""Resolving a config: every `auto` becomes a value, and every budget a number of steps."""

import math
import os
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch

from pretrainer.core.config import chosen
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path
from pretrainer.core.storage import is_remote
from pretrainer.data.config import TASK_LAYOUTS, Corpus
from pretrainer.models.compose import adjust, compose, repositioned
from pretrainer.models.document_isolation import can_isolate
from pretrainer.models.families.presets import SIZES
from pretrainer.nn.config import Architecture
from pretrainer.nn.native import library
from pretrainer.objectives.batch_sampler import Batches
from pretrainer.objectives.common.data_checks import for_corpora
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.objectives.lm import LanguageModeling
from pretrainer.parallel.comm import ALONE, Team
from pretrainer.parallel.config import lay_out
from pretrainer.parallel.device import DTYPES, pick_device, total_memory
from pretrainer.tasks.base import Task
from pretrainer.training.config import Config, TrainConfig
from pretrainer.training.inputs.corpora import Inputs
from pretrainer.training.planning import parallel_checks, scaling_rules
from pretrainer.training.planning.device_profile import Machine, profile
from pretrainer.training.planning.hardware import Hardware

DEFAULT_MINUTES = {"cpu": 10, "mps": 10, "cuda": 60}
FEWEST_COMPARED = 32


def most_epochs(config: Config) -> int:
    return 2 * OBJECTIVES[config.objective.name].epochs


@dataclass(frozen=True)
class Plan:
    """A resolved config. While `minutes` is set, `train.steps` is an estimate yet to be timed."""

    config: Config
    shape: Architecture
    minutes: float | None = None
    most_steps: float = math.inf

    def plain(self) -> list[Any]:
        return [
            self.config.plain(),
            self.shape.model_dump(mode="json"),
            self.minutes,
            self.most_steps,
        ]

    @classmethod
    def parse(cls, values: list[Any]) -> Self:
        return cls(Config.parse(values[0]), Architecture.parse(values[1]), *values[2:])

    def timed(self, seconds_per_step: float) -> Self:
        assert self.minutes is not None
        steps = max(1, round(60 * self.minutes / seconds_per_step))
        if steps > self.most_steps:
            steps = math.ceil(self.most_steps)
            notice(
                f"The run ends early, after {most_epochs(self.config)} epochs: more would only "
                "memorise this little text. Add data, or set train.epochs to insist."
            )
        train = self.config.train.with_steps(steps)
        return type(self)(self.config.replace(train=train), self.shape)


def find_hardware(config: Config, team: Team = ALONE) -> Hardware:
    """Every rank goes by what the first one finds, so that all choose alike."""
    device, cpu = pick_device(config.train.device, "train.device"), torch.device("cpu")
    machine, memory, host = team.from_leader(
        lambda: [
            profile(device).model_dump(),
            total_memory(device) / (team.local_size if device == cpu else 1),
            total_memory(cpu) / team.local_size,
        ]
    )
    machine, layout = Machine.parse(machine), lay_out(config.parallel, team.size)
    precision = chosen(config.train.precision, machine.precision)
    native = device == cpu and all(map(library.available, (torch.float32, DTYPES[precision])))
    return Hardware(device, machine, precision, memory, host, layout, all(team.gather(native)))


def budget_steps(train: TrainConfig, batch_size: int, batches: Batches) -> int | None:
    """Return the steps of a budget that is not in minutes, rounded up."""
    if train.tokens:
        return math.ceil(train.tokens / (batch_size * batches.work.tokens))
    return math.ceil(train.epochs * batches.examples / batch_size) if train.epochs else train.steps


class _Sizer:
    """Answers, for a candidate model, what its examples are like and how many tokens it gets."""

    def __init__(self, config: Config, inputs: Inputs, hardware: Hardware) -> None:
        self.config, self.inputs, self.hardware = config, inputs, hardware
        self.kind = for_corpora(OBJECTIVES[config.objective.name], config.data)
        # An objective may scan every record for this.
        self._auto_seq_len = cache(lambda usual: self.kind.auto_seq_len(usual, inputs.records))
        self._by_length: dict[int, Batches] = {}
        self.minutes = config.train.minutes
        if not config.train.budget:
            self.minutes = DEFAULT_MINUTES[hardware.device.type]

    def batches(self, width: int) -> Batches:
        config, base = self.config, self.inputs.base
        usual = scaling_rules.auto_seq_len(width)
        if base:  # a longer context is learnt on longer examples
            scaling = config.model.rope_scaling
            reach = repositioned(config.model, base.shape).max_positions
            usual = min(reach, round(base.seq_len * scaling.factor)) if scaling else base.seq_len
            if self.kind.keeps_whole or self.kind.layout == "transcribed":  # records must fit
                usual = max(usual, min(reach, self._auto_seq_len(2)))
            if self.kind.layout in TASK_LAYOUTS:
                usual = min(reach, self._auto_seq_len(2))
            earlier = base.training.get("objective", {}).get("name")
            if self.kind.coded and earlier != config.objective.name:
                usual = self._auto_seq_len(2)  # the codes need the rest of its positions
        seq_len = chosen(config.data.seq_len, usual if base else self._auto_seq_len(usual))
        if seq_len not in self._by_length:
            data, train = config.data.replace(seq_len=seq_len), config.train.replace(batch_size=1)
            self._by_length[seq_len] = self.inputs.batches(config.replace(data=data, train=train))
        return self._by_length[seq_len]

    def epoch(self, shape: Architecture) -> float:
        batches = self.batches(shape.width)
        return batches.examples * batches.work.tokens

    def tokens_in_time(self, shape: Architecture) -> float:
        work = self.batches(shape.width).work
        return 60 * (self.minutes or 0) * work.tokens / self.hardware.seconds_for(shape, work)

    def tokens(self, shape: Architecture) -> float:
        train = self.config.train
        if train.steps:
            return train.steps * self.batch_size(shape) * self.batches(shape.width).work.tokens
        if self.minutes:
            most = math.inf if train.minutes else self.kind.epochs * self.epoch(shape)
            return min(self.tokens_in_time(shape), most)
        return train.tokens or (train.epochs or 0) * self.epoch(shape)

    def fresh_tokens(self, shape: Architecture) -> float:
        """The tokens of the budget that come before the corpus is worn out."""
        return min(self.tokens(shape), most_epochs(self.config) * self.epoch(shape))

    def best_batch_size(self, shape: Architecture) -> int:
        train, length = self.config.train, self.batches(shape.width).work.tokens
        count = self.fresh_tokens if self.shortens else self.tokens
        tokens = None if train.steps else count(shape)
        usual = scaling_rules.auto_batch_size(tokens, train.steps, shape.width, length)
        if issubclass(self.kind, Task) and self.inputs.base:
            usual = self.kind.tuning_batch
        if self.kind.compares and train.batch_size == 1:
            raise UserError("train.batch_size: one example has none to contrast with. Raise it.")
        return chosen(train.batch_size, max(usual, FEWEST_COMPARED * self.kind.compares))

    def batch_size(self, shape: Architecture) -> int:
        fitted = parallel_checks.fitted_batch(self.best_batch_size(shape), self.hardware.layout)
        return chosen(self.config.train.batch_size, fitted)

    @property
    def shortens(self) -> bool:
        """Whether a budget in minutes is only a limit, because the size is left to us."""
        model = self.config.model
        sized = model.path or (model.size, model.layers, model.width) != ("auto",) * 3
        return bool(self.minutes) and not sized

    def shape(self) -> Architecture:
        model, base, name = self.config.model, self.inputs.base, self.config.objective.name
        if base:
            needs = self.batches(base.shape.width).objective.needs(name)
            return adjust(model, needs, base.shape, self.inputs.known_tokens)

        def build(layers: int, width: int) -> Architecture:
            needs = self.batches(chosen(model.width, width)).objective.needs(name)
            return compose(model, needs, layers, width)

        if model.size != "auto":
            if "auto" not in (given := (model.layers, model.width)) and given != SIZES[model.size]:
                notice("Warning: model.size is unused, since model.layers and width override it.")
            return build(*SIZES[model.size])
        if model.width != "auto":  # keep the ladder's proportions
            width = model.width
            return build(
                *min(reversed(scaling_rules.LADDER), key=lambda rung: abs(rung[1] - width))
            )
        return scaling_rules.pick_shape(build, self.fresh_tokens, self.hardware.holds)


def _absolute(name: str | None) -> Any:
    """Spell a local path so that the run's config.yaml works from any folder."""
    return name if not name or is_remote(name) else os.path.abspath(user_path(name))


def _located_anywhere(corpus: Corpus) -> Corpus:
    if corpus.answers:
        corpus = corpus.replace(answers=_absolute(corpus.answers))
    return corpus if "://" in corpus.path else corpus.replace(path=_absolute(corpus.path))


def portable(config: Config) -> Config:
    data = {
        part: tuple(map(_located_anywhere, corpora))
        for part in ("train", "valid")
        if (corpora := getattr(config.data, part))
    }
    changes = {"out": _absolute(config.out), "data": config.data.replace(**data)}
    for key in ("model", "tokenizer", "target_tokenizer", "image_tokenizer"):
        if section := getattr(config, key):
            paths = {name: _absolute(getattr(section, name, None)) for name in ("path", "merges")}
            local = {name: path for name, path in paths.items() if path and os.path.exists(path)}
            changes[key] = section.replace(**local)
    return config.replace(**changes)


def _with_task_defaults(config: Config) -> Config:
    """A task takes its epochs however long they last, and tunes a model as is customary."""
    kind, train, optim = OBJECTIVES[config.objective.name], config.train, config.optim
    if not issubclass(kind, Task):
        return config
    if not train.budget:
        train = train.replace(epochs=kind.tuning_epochs if config.model.path else kind.epochs)
    if config.model.path and optim.name != "muon":
        usual = {"schedule": "linear", "weight_decay": 0.01}
        usual |= {} if optim.name == "adafactor" else {"betas": (0.9, 0.999)}
        optim = optim.replace(**{key: chosen(getattr(optim, key), x) for key, x in usual.items()})
    return config.replace(train=train, optim=optim)


def _with_isolation(config: Config, isolate: bool) -> Config:
    return config.replace(data=config.data.replace(isolate_documents=isolate))


def _isolates_by_default(sizer: _Sizer, shape: Architecture) -> bool:
    """A run that goes on from one without isolation keeps to the examples of that one."""
    config, objective = sizer.config, sizer.batches(shape.width).objective
    if config.train.take_over or config.data.version == 1:
        return False
    packs = isinstance(objective, LanguageModeling) and objective.options.full_sentences
    return packs and can_isolate(shape)


def make_plan(config: Config, inputs: Inputs, hardware: Hardware) -> Plan:
    config = _with_task_defaults(inputs.with_options(config))
    sizer = _Sizer(config, inputs, hardware)
    shape = sizer.shape()
    if config.data.isolate_documents == "auto":
        config = _with_isolation(config, _isolates_by_default(sizer, shape))
        sizer = _Sizer(config, inputs, hardware)
    hardware = hardware.laid_out(config, shape)
    parallel_checks.require_shape(shape, hardware.layout)
    batches, batch_size = sizer.batches(shape.width), sizer.batch_size(shape)
    if batch_size != (best := sizer.best_batch_size(shape)):
        notice(f"The batch is {batch_size}, to suit the ranks; one process would take {best}.")
    train, minutes = config.train, sizer.minutes
    if not train.budget and sizer.tokens(shape) < sizer.tokens_in_time(shape):
        train, minutes = train.replace(epochs=sizer.kind.epochs), None
    most = most_epochs(config) * batches.examples / batch_size if sizer.shortens else math.inf
    estimate = math.ceil(min(sizer.tokens(shape) / (batch_size * batches.work.tokens), most))
    steps = budget_steps(train, batch_size, batches) or estimate
    resolved = portable(config).replace(
        optim=scaling_rules.auto_optim(
            config.optim,
            shape,
            steps,
            sizer.kind.continued_rate * bool(inputs.base),
            issubclass(sizer.kind, Task),
        ),
        train=train.with_steps(steps).replace(batch_size=batch_size, precision=hardware.precision),
    )
    resolved = resolved.replace(
        data=resolved.data.replace(seq_len=batches.objective.seq_len),
        model=resolved.model.resolved(shape),
        tokenizer=resolved.tokenizer.replace(vocab_size=inputs.tokenizer.size or "auto"),
    )
    return Plan(hardware.choose_speed(resolved, shape, batches), shape, minutes, most)
