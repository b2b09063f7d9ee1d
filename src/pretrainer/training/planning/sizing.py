"""Sizes a new run: its model, sequence length, batch size, steps and optimizer settings."""

import math
import os
from typing import Any, cast

from pretrainer.core.config import value_or
from pretrainer.core.console import notice, warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path
from pretrainer.core.storage import is_remote
from pretrainer.data.config import Corpus
from pretrainer.data.schemas import schema_of
from pretrainer.model_io.embedding_defaults import inherited_settings
from pretrainer.models.architecture import Architecture
from pretrainer.models.compose import adjust_pretrained, apply_position_keys, compose
from pretrainer.models.costs import Workload
from pretrainer.models.document_isolation import can_isolate
from pretrainer.models.families.sizes import MODEL_SIZES
from pretrainer.nn.config import RopeScaling
from pretrainer.objectives.common.chat import MAX_AUTO_CHAT_LEN
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.parallel.config import build_parallel_dims
from pretrainer.tasks.base import Task
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import objective_class
from pretrainer.training.planning import lm_recipe, parallel_checks, scaling_rules
from pretrainer.training.planning.data_stats import DataStats, ExampleStats
from pretrainer.training.planning.hardware import Hardware, seconds_per_example
from pretrainer.training.planning.memory import adamw_state_bytes
from pretrainer.training.planning.resolved_run import Plan
from pretrainer.training.planning.stages import in_steps, naming_stage, new_timeline
from pretrainer.training.stages import Stage, shares_of

MIN_CONTRASTIVE_BATCH = 32


def max_epochs(config: Config) -> int:
    """Return the number of epochs beyond which a model would only memorise the data."""
    if value_or(config.train.regularization, 0):
        return lm_recipe.REGULARIZED_EPOCHS
    return 2 * OBJECTIVES[config.objective.name].epochs


class _Sizer:
    """Works out the examples, the batch size and the token budget that a candidate model gets."""

    def __init__(self, config: Config, stats: DataStats, hardware: Hardware) -> None:
        self.config = config
        self.stats = stats
        self.hardware = hardware
        self.objective = objective_class(config)
        self._examples_by_length: dict[int, ExampleStats] = {}
        self.minutes = config.train.minutes
        if not config.train.budget:
            self.minutes = scaling_rules.DEFAULT_MINUTES[hardware.device.type]
        self.max_epochs = max_epochs(config)
        self.sizes = scaling_rules.AUTO_SIZES

    def regularize(self) -> None:
        """Size the run for `train.regularization`."""
        model = self.config.model
        if model.tie_embeddings == "auto" and model.bigram_init is not True:
            self.config = self.config.replace(model=model.replace(tie_embeddings=True))
        self.max_epochs, self.sizes = lm_recipe.REGULARIZED_EPOCHS, lm_recipe.REGULARIZED_SIZES

    def _auto_seq_len(self, hidden_size: int) -> int:
        config, base, objective = self.config, self.stats.base, self.objective
        if base is None:
            return self.stats.auto_seq_len(scaling_rules.auto_seq_len(hidden_size))
        max_positions = apply_position_keys(config.model, base.arch).max_positions
        seq_len = base.seq_len
        if scaling := config.model.rope_scaling:  # a longer context is learnt on longer examples
            seq_len = min(max_positions, round(seq_len * scaling.factor))
        # Given the smallest default, 2, these objectives return the length that their records need.
        if objective.requirements.keeps_records_whole or objective.layout == "transcribed":
            seq_len = max(seq_len, min(max_positions, self.stats.auto_seq_len(2)))
        if schema_of(objective.layout).is_task:
            seq_len = min(max_positions, self.stats.auto_seq_len(2))
        if (settings := inherited_settings(objective, base)) and settings.max_length:
            seq_len = min(max_positions, settings.max_length)
        base_objective = base.training.get("objective", {}).get("name")
        if objective.requirements.needs_image_tokenizer and base_objective != config.objective.name:
            seq_len = self.stats.auto_seq_len(2)  # the VQ tokens need the remaining positions
        return seq_len

    def _stage_lengths(self, hidden_size: int) -> list[int]:
        auto_seq_len = self._auto_seq_len(hidden_size)
        if self.stats.teacher:
            auto_seq_len = int(min(auto_seq_len, self.stats.teacher.max_length))
        own = value_or(self.config.data.seq_len, auto_seq_len)
        return [stage.seq_len or own for stage in self.config.stages or [Stage()]]

    def examples(self, hidden_size: int) -> ExampleStats:
        """Describe the examples at the longest length, which is also that of validation."""
        config = self.config
        seq_len = max(value_or(config.data.seq_len, 0), *self._stage_lengths(hidden_size))
        if seq_len not in self._examples_by_length:
            candidate = config.replace(data=config.data.replace(seq_len=seq_len))
            self._examples_by_length[seq_len] = self.stats.examples_for(candidate)
        return self._examples_by_length[seq_len]

    def epoch_tokens(self, arch: Architecture) -> float:
        examples = self.examples(arch.hidden_size)
        return examples.count * examples.work.tokens

    def tokens_before_repeats(self, arch: Architecture) -> float:
        """Return the run's tokens divided by how often it has seen an average one of them.

        That is an epoch's tokens, unless the weights of a mixture repeat a small corpus sooner.
        """
        examples = self.examples(arch.hidden_size)
        shares = [weight / sum(examples.weights) for weight in examples.weights]
        repeats = sum(x**2 / size for x, size in zip(shares, examples.sizes, strict=True) if size)
        return examples.work.tokens / repeats if repeats else 0.0

    def samples_softmax(self, arch: Architecture) -> bool:
        """Resolve `train.sampled_softmax`."""
        if self.config.train.sampled_softmax != "auto":
            return self.config.train.sampled_softmax
        run_tokens, batch_tokens = self._rough_tokens(arch)
        epochs = run_tokens / max(1, self.tokens_before_repeats(arch))
        device = self.hardware.device.type
        return lm_recipe.sampling_pays(self.config, arch, batch_tokens, epochs, device)

    def _rough_tokens(self, arch: Architecture) -> tuple[float, float]:
        """Estimate the tokens of the run and of a step, as they would be with the full softmax."""
        train, work = self.config.train, self.examples(arch.hidden_size).work
        tokens = train.tokens or (train.epochs or 0) * self.epoch_tokens(arch)
        if self.minutes:
            tokens = self._tokens_at(arch, work)
        size = scaling_rules.auto_batch_size(
            tokens or None, train.steps, arch.hidden_size, work.tokens, factor=1
        )
        batch_tokens = value_or(train.batch_size, size) * work.tokens
        return tokens or (train.steps or 0) * batch_tokens, batch_tokens

    def _tokens_at(self, arch: Architecture, work: Workload) -> float:
        seconds = seconds_per_example(self.hardware, arch, work)
        return 60 * (self.minutes or 0) * work.tokens / seconds

    def tokens_in_time(self, arch: Architecture) -> float:
        """Estimate the tokens that the budget in minutes allows."""
        work = self.examples(arch.hidden_size).work
        if self.samples_softmax(arch):  # the optimizer still updates every row, hence the factor
            share = 2 * lm_recipe.sampled_share(arch, self._rough_tokens(arch)[1])
            work = work._replace(scored=min(1, share) * work.scored)
        return self._tokens_at(arch, work)

    def budget_tokens(self, arch: Architecture) -> float:
        train = self.config.train
        if train.steps:
            tokens = self.examples(arch.hidden_size).work.tokens
            return train.steps * self._mean_batch_size(arch) * tokens
        if self.minutes:
            limit = math.inf if train.minutes else self.objective.epochs * self.epoch_tokens(arch)
            return min(self.tokens_in_time(arch), limit)
        return train.tokens or (train.epochs or 0) * self.epoch_tokens(arch)

    def useful_tokens(self, arch: Architecture) -> float:
        """Return the tokens of the budget that come before `max_epochs` is reached."""
        return min(self.budget_tokens(arch), self.max_epochs * self.epoch_tokens(arch))

    def ideal_batch_size(self, arch: Architecture) -> int:
        """Return the batch size that a single process would take."""
        train, length = self.config.train, self.examples(arch.hidden_size).work.tokens
        tokens = None
        if not train.steps:
            tokens = self.useful_tokens(arch) if self.may_end_early else self.budget_tokens(arch)
        factor = lm_recipe.SAMPLED_BATCH_FACTOR if self.samples_softmax(arch) else 1
        size = scaling_rules.auto_batch_size(tokens, train.steps, arch.hidden_size, length, factor)
        if self.objective.is_task and self.stats.base:
            size = cast(type[Task], self.objective).defaults.task_batch_size
        if self.objective.requirements.is_contrastive:
            if train.batch_size == 1:
                raise UserError(
                    "train.batch_size: one example has none to contrast with. Raise it."
                )
            size = max(size, MIN_CONTRASTIVE_BATCH)
        return value_or(train.batch_size, size)

    def _to_suit_ranks(self, batch_size: int) -> int:
        # Whether the run shards is not known yet, but it does not affect the batch size.
        dims = build_parallel_dims(self.config.parallel, self.hardware.world_size)
        return parallel_checks.round_batch_size(batch_size, dims)

    def batch_size(self, arch: Architecture) -> int:
        size = self._to_suit_ranks(self.ideal_batch_size(arch))
        return value_or(self.config.train.batch_size, size)

    def stages(self, arch: Architecture) -> tuple[Stage, ...]:
        """Return the stages, each with its length and batch size if they are not the run's own.

        An `auto` batch grows in a stage of shorter examples, so that a step keeps its tokens.
        """
        longest = self.examples(arch.hidden_size).seq_len
        stages = []
        lengths = self._stage_lengths(arch.hidden_size)
        for stage, seq_len in zip(self.config.stages or (), lengths, strict=False):
            changes = {"seq_len": seq_len} if seq_len < longest else {}
            if changes and not stage.batch_size and self.config.train.batch_size == "auto":
                size = round(self.ideal_batch_size(arch) * longest / seq_len)
                changes["batch_size"] = self._to_suit_ranks(size)
            stages.append(stage.replace(**changes))
        return tuple(stages)

    def _mean_batch_size(self, arch: Architecture) -> float:
        """Return the size of an average step, in examples of the longest length."""
        own, longest = self.batch_size(arch), self.examples(arch.hidden_size).seq_len
        stages = self.stages(arch) or [Stage()]
        sizes = [(x.batch_size or own) * (x.seq_len or longest) / longest for x in stages]
        return sum(share * size for share, size in zip(shares_of(stages), sizes, strict=True))

    @property
    def may_end_early(self) -> bool:
        """Whether a budget in minutes is only an upper limit, because the model size is `auto`."""
        model = self.config.model
        size_given = model.path or (model.size, model.layers, model.width) != ("auto",) * 3
        return bool(self.minutes) and not size_given

    def _fits_in_memory(self, arch: Architecture) -> bool:
        needed = adamw_state_bytes(arch, self.examples(arch.hidden_size).work.teacher)
        return needed <= 0.6 * self.hardware.memory * self.hardware.world_size

    def architecture(self) -> Architecture:
        model, base, name = self.config.model, self.stats.base, self.config.objective.name
        if base:
            requirements = self.examples(base.arch.hidden_size).requirements(name)
            known_tokens = self.stats.base_vocab_size
            return adjust_pretrained(model, requirements, base.arch, known_tokens, base.dtype)

        def build(layers: int, hidden_size: int) -> Architecture:
            requirements = self.examples(value_or(model.width, hidden_size)).requirements(name)
            return compose(model, requirements, layers, hidden_size)

        if model.size != "auto":
            given = (model.layers, model.width)
            if "auto" not in given and given != MODEL_SIZES[model.size]:
                warn("model.size is unused, since model.layers and width override it.")
        if size := scaling_rules.given_model_size(model):
            return build(*size)
        fits = self._fits_in_memory
        return scaling_rules.pick_architecture(build, self.useful_tokens, fits, self.sizes)


def _absolute(path: str | None) -> Any:
    return path if not path or is_remote(path) else os.path.abspath(user_path(path))


def _absolute_corpus(corpus: Corpus) -> Corpus:
    if corpus.answers:
        corpus = corpus.replace(answers=_absolute(corpus.answers))
    return corpus if is_remote(corpus.path) else corpus.replace(path=_absolute(corpus.path))


def with_absolute_paths(config: Config) -> Config:
    """Make every local path absolute, so that the run's config.yaml works from any folder."""
    data = {
        split: tuple(map(_absolute_corpus, corpora))
        for split in ("train", "valid")
        if (corpora := getattr(config.data, split))
    }
    changes = {"out": _absolute(config.out), "data": config.data.replace(**data)}
    for key in ("model", "tokenizer", "target_tokenizer", "image_tokenizer"):
        if section := getattr(config, key):
            paths = {name: _absolute(getattr(section, name, None)) for name in ("path", "merges")}
            local = {name: path for name, path in paths.items() if path and os.path.exists(path)}
            changes[key] = section.replace(**local)
    if (teacher := _absolute(config.objective.teacher_name)) and os.path.exists(teacher):
        changes["objective"] = config.objective.with_teacher(teacher)
    return config.replace(**changes)


def _with_task_defaults(config: Config) -> Config:
    """Give a task a budget in epochs, and the customary optimizer settings for fine-tuning."""
    objective = OBJECTIVES[config.objective.name]
    if not objective.is_task:
        return config
    task = cast(type[Task], objective)
    train, optim = config.train, config.optim
    if not train.budget:
        train = train.replace(
            epochs=task.defaults.task_epochs if config.model.path else task.epochs
        )
    if config.model.path and optim.name != "muon":
        optim = optim.replace(
            schedule=value_or(optim.schedule, "linear"),
            weight_decay=value_or(optim.weight_decay, 0.01),
        )
        if optim.name != "adafactor":
            optim = optim.replace(betas=value_or(optim.betas, (0.9, 0.999)))
    return config.replace(train=train, optim=optim)


def _with_room_for_chats(config: Config, stats: DataStats) -> Config:
    """Extend a base model's short context, if too many of the conversations would not fit it.

    A short pre-training run has a context of a few hundred tokens. NTK scaling only changes the
    base of RoPE, so every runtime serves the result exactly.
    """
    model, data = config.model, config.data
    user_decides = model.rope_scaling or model.rope_base or model.max_positions
    if user_decides or (data.seq_len, data.long_records) != ("auto", "auto") or data.version == 1:
        return config
    if not stats.base or not stats.chat_length:
        return config
    arch = stats.base.arch
    if arch.hf_model or arch.positions.kinds != ("rotary",) or arch.positions.rope_scaling:
        return config
    factor = math.ceil(min(stats.chat_length(), MAX_AUTO_CHAT_LEN) / arch.max_positions)
    if factor == 1:
        return config
    notice(
        f"The conversations are longer than the model's context of {arch.max_positions:,} tokens, "
        f"so it grows to {factor * arch.max_positions:,} with "
        f"'model.rope_scaling={{type: ntk, factor: {factor}}}'."
    )
    return config.replace(model=model.replace(rope_scaling=RopeScaling(type="ntk", factor=factor)))


def _auto_isolate_documents(config: Config, arch: Architecture, examples: ExampleStats) -> bool:
    if config.train.take_over or config.data.version == 1:
        return False  # the run that is being continued had no isolation
    return examples.packs_documents and can_isolate(arch)


def _regularized(sizer: _Sizer, arch: Architecture) -> Architecture:
    """Resolve `train.regularization`. If it is on, choose the model again in place of `arch`."""
    config, corpus_tokens = sizer.config, sizer.epoch_tokens(arch)
    strength = config.train.regularization
    if lm_recipe.may_regularize(config, arch, corpus_tokens):
        if not lm_recipe.needs_regularization(sizer.budget_tokens(arch), corpus_tokens):
            sizer.max_epochs = lm_recipe.PLAIN_EPOCHS  # in case the steps are faster than expected
            return arch
    elif strength in ("auto", 0):
        return arch
    sizer.regularize()
    arch = sizer.architecture()
    tokens = sizer.useful_tokens(arch) if sizer.may_end_early else sizer.budget_tokens(arch)
    auto = lm_recipe.regularization(arch, tokens, corpus_tokens)
    return arch.with_settings(regularization=value_or(strength, auto))


def _with_lm_recipe(
    config: Config, arch: Architecture, sizer: _Sizer
) -> tuple[Config, Architecture]:
    """Resolve the keys of `lm_recipe`, and return the config and the model that go with them."""
    lm_recipe.check_recipe(config, arch)
    arch = _regularized(sizer, arch)
    tokens = sizer.budget_tokens(arch), sizer.tokens_before_repeats(arch)
    pays = lm_recipe.bigram_init_pays(config, arch, *tokens)
    if bigram_init := value_or(config.model.bigram_init, pays):
        arch = arch.with_settings(vocab_lr_factor=lm_recipe.vocab_lr_factor(*tokens))
    train = config.train.replace(
        sampled_softmax=sizer.samples_softmax(arch), regularization=arch.regularization
    )
    return config.replace(model=config.model.replace(bigram_init=bigram_init), train=train), arch


def _longest_stage_length(config: Config) -> int | None:
    """Return the longest `seq_len` of any stage, unless `data.seq_len` is set to as much."""
    longest = max((stage.seq_len or 0 for stage in config.stages or ()), default=0)
    return longest if longest > value_or(config.data.seq_len, 0) else None


def make_plan(config: Config, stats: DataStats, hardware: Hardware) -> Plan:
    """Fill in every `auto` key that affects what a new run learns."""
    config = _with_room_for_chats(_with_task_defaults(config), stats)
    sizer = _Sizer(config, stats, hardware)
    with naming_stage(config, _longest_stage_length(config)):
        arch = sizer.architecture()
    if config.data.isolate_documents == "auto":
        isolate = _auto_isolate_documents(config, arch, sizer.examples(arch.hidden_size))
        if isolate and stats.teacher:  # both models must see the same text before each token
            isolate = can_isolate(stats.teacher.model.arch)
        config = config.replace(data=config.data.replace(isolate_documents=isolate))
        sizer = _Sizer(config, stats, hardware)
    config, arch = _with_lm_recipe(config, arch, sizer)
    examples = sizer.examples(arch.hidden_size)
    batch_size = sizer.batch_size(arch)
    if batch_size != (ideal := sizer.ideal_batch_size(arch)):
        notice(f"The batch is {batch_size}, to suit the ranks; one process would take {ideal}.")

    train, minutes = config.train, sizer.minutes
    tokens = sizer.budget_tokens(arch)
    if not train.budget and tokens < sizer.tokens_in_time(arch):  # the data runs out first
        train = train.replace(epochs=sizer.objective.epochs)
        minutes = None
    max_tokens = math.inf
    if sizer.may_end_early:
        max_tokens = sizer.max_epochs * sizer.epoch_tokens(arch)
    if minutes:  # an estimate, until the steps are timed
        train = train.replace(minutes=None, tokens=math.ceil(min(tokens, max_tokens)))
    has_budget = bool(config.train.budget) and not minutes
    config = config.replace(
        train=train.replace(batch_size=batch_size, precision=hardware.precision),
        data=config.data.replace(seq_len=examples.seq_len),
        stages=sizer.stages(arch) or None,
    )
    examples_for = stats.examples_for if config.stages else lambda _: examples
    timeline, steps, costs = new_timeline(config, examples_for, lenient=not has_budget)

    model = config.model.resolved(arch)
    if arch.regularization:  # its own dropout is not this key's 0
        model = model.replace(dropout=config.model.dropout)
    lr_factor = sizer.objective.defaults.pretrained_lr_factor if stats.base else None
    config = with_absolute_paths(config)
    config = config.replace(
        optim=scaling_rules.auto_optim(
            config.optim, arch, steps, lr_factor, sizer.objective.is_task
        ),
        train=config.train.with_steps(steps),
        model=model,
        tokenizer=config.tokenizer.replace(vocab_size=stats.vocab_size or "auto"),
    )
    if not minutes:
        config = in_steps(config, timeline, steps, costs)
    return Plan(config, arch, timeline, minutes, max_tokens)
