"""Sizes a new run: its model, sequence length, batch size, steps and optimizer settings."""

import math
import os
from typing import Any, cast

from pretrainer.core.config import value_or
from pretrainer.core.console import notice
from pretrainer.core.files import user_path
from pretrainer.core.storage import is_remote
from pretrainer.data.config import Corpus
from pretrainer.models.architecture import Architecture
from pretrainer.models.document_isolation import can_isolate
from pretrainer.nn.config import RopeScaling
from pretrainer.objectives.common.chat import MAX_AUTO_CHAT_LEN
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.tasks.base import Task
from pretrainer.training.config import Config
from pretrainer.training.planning import lm_recipe, scaling_rules
from pretrainer.training.planning.data_stats import DataStats, ExampleStats
from pretrainer.training.planning.hardware import Hardware
from pretrainer.training.planning.resolved_run import Plan
from pretrainer.training.planning.sizer import Sizer
from pretrainer.training.planning.stages import in_steps, naming_stage, new_timeline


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


def _regularized(sizer: Sizer, arch: Architecture) -> Architecture:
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
    config: Config, arch: Architecture, sizer: Sizer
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
    sizer = Sizer(config, stats, hardware)
    with naming_stage(config, _longest_stage_length(config)):
        arch = sizer.architecture()
    if config.data.isolate_documents == "auto":
        isolate = _auto_isolate_documents(config, arch, sizer.examples(arch.hidden_size))
        if isolate and stats.teacher:  # both models must see the same text before each token
            isolate = can_isolate(stats.teacher.model.arch)
        config = config.replace(data=config.data.replace(isolate_documents=isolate))
        sizer = Sizer(config, stats, hardware)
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

    config = with_absolute_paths(config)
    model = config.model.resolved(arch)
    if arch.regularization:  # its own dropout is not this key's 0
        model = model.replace(dropout=config.model.dropout)
    lr_factor = sizer.objective.defaults.pretrained_lr_factor if stats.base else None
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
