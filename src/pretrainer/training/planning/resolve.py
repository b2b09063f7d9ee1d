"""Resolving a config: every `auto` becomes a value, and every budget a number of steps."""

import math
import os
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch

from pretrainer.core.config import value_or
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path
from pretrainer.core.storage import is_remote
from pretrainer.data.config import Corpus
from pretrainer.data.schemas import schema_of
from pretrainer.models.architecture import Architecture
from pretrainer.models.compose import adjust, compose, repositioned
from pretrainer.models.document_isolation import can_isolate
from pretrainer.models.families.presets import MODEL_SIZES
from pretrainer.nn.native import library
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.objectives.common.data_checks import for_corpora
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.objectives.lm import LanguageModeling
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.config import build_parallel_dims
from pretrainer.parallel.device import DTYPES, pick_device, total_memory
from pretrainer.tasks.base import Task
from pretrainer.training.config import Config, TrainConfig
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.planning import parallel_checks, scaling_rules
from pretrainer.training.planning.device_profile import Machine, profile
from pretrainer.training.planning.hardware import Hardware

DEFAULT_MINUTES = {"cpu": 10, "mps": 10, "cuda": 60}
MIN_COMPARED = 32


def most_epochs(config: Config) -> int:
    return 2 * OBJECTIVES[config.objective.name].epochs


@dataclass(frozen=True)
class Plan:
    """A resolved config. While `minutes` is set, `train.steps` is an estimate yet to be timed."""

    config: Config
    arch: Architecture
    minutes: float | None = None
    most_steps: float = math.inf

    def plain(self) -> list[Any]:
        return [
            self.config.plain(),
            self.arch.model_dump(mode="json"),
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
        return type(self)(self.config.replace(train=train), self.arch)


def find_hardware(config: Config, comm: Comm = SINGLE_PROCESS) -> Hardware:
    """Every rank goes by what the first one finds, so that all choose alike."""
    device, cpu = pick_device(config.train.device, "train.device"), torch.device("cpu")
    machine, memory, host = comm.broadcast_object(
        lambda: [
            profile(device).model_dump(),
            total_memory(device) / (comm.local_size if device == cpu else 1),
            total_memory(cpu) / comm.local_size,
        ]
    )
    machine, layout = Machine.parse(machine), build_parallel_dims(config.parallel, comm.size)
    precision = value_or(config.train.precision, machine.precision)
    native = device == cpu and all(map(library.available, (torch.float32, DTYPES[precision])))
    return Hardware(
        device, machine, precision, memory, host, layout, all(comm.all_gather_object(native))
    )


def budget_steps(train: TrainConfig, batch_size: int, batches: BatchSampler) -> int | None:
    """Return the steps of a budget that is not in minutes, rounded up."""
    if train.tokens:
        return math.ceil(train.tokens / (batch_size * batches.work.tokens))
    return math.ceil(train.epochs * batches.examples / batch_size) if train.epochs else train.steps


class _Sizer:
    """Answers, for a candidate model, what its examples are like and how many tokens it gets."""

    def __init__(self, config: Config, inputs: PreparedData, hardware: Hardware) -> None:
        self.config, self.inputs, self.hardware = config, inputs, hardware
        self.kind = for_corpora(OBJECTIVES[config.objective.name], config.data)
        # An objective may scan every record for this.
        self._auto_seq_len = cache(lambda usual: self.kind.auto_seq_len(usual, inputs.records))
        self._by_length: dict[int, BatchSampler] = {}
        self.minutes = config.train.minutes
        if not config.train.budget:
            self.minutes = DEFAULT_MINUTES[hardware.device.type]

    def batches(self, width: int) -> BatchSampler:
        config, base = self.config, self.inputs.base
        usual = scaling_rules.auto_seq_len(width)
        if base:  # a longer context is learnt on longer examples
            scaling = config.model.rope_scaling
            reach = repositioned(config.model, base.arch).max_positions
            usual = min(reach, round(base.seq_len * scaling.factor)) if scaling else base.seq_len
            if (
                self.kind.keeps_records_whole or self.kind.layout == "transcribed"
            ):  # records must fit
                usual = max(usual, min(reach, self._auto_seq_len(2)))
            if schema_of(self.kind.layout).is_task:
                usual = min(reach, self._auto_seq_len(2))
            earlier = base.training.get("objective", {}).get("name")
            if self.kind.needs_image_tokenizer and earlier != config.objective.name:
                usual = self._auto_seq_len(2)  # the codes need the rest of its positions
        seq_len = value_or(config.data.seq_len, usual if base else self._auto_seq_len(usual))
        if seq_len not in self._by_length:
            data, train = config.data.replace(seq_len=seq_len), config.train.replace(batch_size=1)
            self._by_length[seq_len] = self.inputs.batches(config.replace(data=data, train=train))
        return self._by_length[seq_len]

    def epoch(self, arch: Architecture) -> float:
        batches = self.batches(arch.hidden_size)
        return batches.examples * batches.work.tokens

    def tokens_in_time(self, arch: Architecture) -> float:
        work = self.batches(arch.hidden_size).work
        return 60 * (self.minutes or 0) * work.tokens / self.hardware.seconds_for(arch, work)

    def tokens(self, arch: Architecture) -> float:
        train = self.config.train
        if train.steps:
            return train.steps * self.batch_size(arch) * self.batches(arch.hidden_size).work.tokens
        if self.minutes:
            most = math.inf if train.minutes else self.kind.epochs * self.epoch(arch)
            return min(self.tokens_in_time(arch), most)
        return train.tokens or (train.epochs or 0) * self.epoch(arch)

    def fresh_tokens(self, arch: Architecture) -> float:
        """The tokens of the budget that come before the corpus is worn out."""
        return min(self.tokens(arch), most_epochs(self.config) * self.epoch(arch))

    def best_batch_size(self, arch: Architecture) -> int:
        train, length = self.config.train, self.batches(arch.hidden_size).work.tokens
        count = self.fresh_tokens if self.shortens else self.tokens
        tokens = None if train.steps else count(arch)
        usual = scaling_rules.auto_batch_size(tokens, train.steps, arch.hidden_size, length)
        if issubclass(self.kind, Task) and self.inputs.base:
            usual = self.kind.tuning_batch
        if self.kind.is_contrastive and train.batch_size == 1:
            raise UserError("train.batch_size: one example has none to contrast with. Raise it.")
        return value_or(train.batch_size, max(usual, MIN_COMPARED * self.kind.is_contrastive))

    def batch_size(self, arch: Architecture) -> int:
        fitted = parallel_checks.fitted_batch(self.best_batch_size(arch), self.hardware.dims)
        return value_or(self.config.train.batch_size, fitted)

    @property
    def shortens(self) -> bool:
        """Whether a budget in minutes is only a limit, because the size is left to us."""
        model = self.config.model
        sized = model.path or (model.size, model.layers, model.width) != ("auto",) * 3
        return bool(self.minutes) and not sized

    def architecture(self) -> Architecture:
        model, base, name = self.config.model, self.inputs.base, self.config.objective.name
        if base:
            needs = self.batches(base.arch.hidden_size).objective.needs(name)
            return adjust(model, needs, base.arch, self.inputs.known_tokens)

        def build(layers: int, width: int) -> Architecture:
            needs = self.batches(value_or(model.width, width)).objective.needs(name)
            return compose(model, needs, layers, width)

        if model.size != "auto":
            if (
                "auto" not in (given := (model.layers, model.width))
                and given != MODEL_SIZES[model.size]
            ):
                notice("Warning: model.size is unused, since model.layers and width override it.")
            return build(*MODEL_SIZES[model.size])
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
        optim = optim.replace(**{key: value_or(getattr(optim, key), x) for key, x in usual.items()})
    return config.replace(train=train, optim=optim)


def _with_isolation(config: Config, isolate: bool) -> Config:
    return config.replace(data=config.data.replace(isolate_documents=isolate))


def _isolates_by_default(sizer: _Sizer, arch: Architecture) -> bool:
    """A run that goes on from one without isolation keeps to the examples of that one."""
    config, objective = sizer.config, sizer.batches(arch.hidden_size).objective
    if config.train.take_over or config.data.version == 1:
        return False
    packs = isinstance(objective, LanguageModeling) and objective.options.full_sentences
    return packs and can_isolate(arch)


def make_plan(config: Config, inputs: PreparedData, hardware: Hardware) -> Plan:
    config = _with_task_defaults(inputs.with_options(config))
    sizer = _Sizer(config, inputs, hardware)
    arch = sizer.architecture()
    if config.data.isolate_documents == "auto":
        config = _with_isolation(config, _isolates_by_default(sizer, arch))
        sizer = _Sizer(config, inputs, hardware)
    hardware = hardware.laid_out(config, arch)
    parallel_checks.require_shape(arch, hardware.dims)
    batches, batch_size = sizer.batches(arch.hidden_size), sizer.batch_size(arch)
    if batch_size != (best := sizer.best_batch_size(arch)):
        notice(f"The batch is {batch_size}, to suit the ranks; one process would take {best}.")
    train, minutes = config.train, sizer.minutes
    if not train.budget and sizer.tokens(arch) < sizer.tokens_in_time(arch):
        train, minutes = train.replace(epochs=sizer.kind.epochs), None
    most = most_epochs(config) * batches.examples / batch_size if sizer.shortens else math.inf
    estimate = math.ceil(min(sizer.tokens(arch) / (batch_size * batches.work.tokens), most))
    steps = budget_steps(train, batch_size, batches) or estimate
    resolved = portable(config).replace(
        optim=scaling_rules.auto_optim(
            config.optim,
            arch,
            steps,
            sizer.kind.pretrained_lr_factor * bool(inputs.base),
            issubclass(sizer.kind, Task),
        ),
        train=train.with_steps(steps).replace(batch_size=batch_size, precision=hardware.precision),
    )
    resolved = resolved.replace(
        data=resolved.data.replace(seq_len=batches.objective.seq_len),
        model=resolved.model.resolved(arch),
        tokenizer=resolved.tokenizer.replace(vocab_size=inputs.tokenizer.size or "auto"),
    )
    return Plan(hardware.choose_speed(resolved, arch, batches), arch, minutes, most)
