"""Weighs a budget against the data and the devices, for each model that a new run might get."""

import math
from typing import cast

from pretrainer.core.config import value_or
from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.data.schemas import schema_of
from pretrainer.model_io.embedding_defaults import inherited_settings
from pretrainer.models.architecture import Architecture
from pretrainer.models.compose import adjust_pretrained, apply_position_keys, compose
from pretrainer.models.costs import Workload
from pretrainer.models.families.sizes import MODEL_SIZES
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.parallel.config import build_parallel_dims
from pretrainer.tasks.base import Task
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import objective_class
from pretrainer.training.planning import lm_recipe, parallel_checks, scaling_rules
from pretrainer.training.planning.data_stats import DataStats, ExampleStats
from pretrainer.training.planning.hardware import Hardware, seconds_per_example
from pretrainer.training.planning.memory import adamw_state_bytes
from pretrainer.training.stages import Stage, shares_of

MIN_CONTRASTIVE_BATCH = 32


def max_epochs(config: Config) -> int:
    """Return the number of epochs beyond which a model would only memorise the data."""
    if value_or(config.train.regularization, 0):
        return lm_recipe.REGULARIZED_EPOCHS
    return 2 * OBJECTIVES[config.objective.name].epochs


class Sizer:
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
