"""Refuses a parallel layout that cannot work, and finds the nearest one that can.

Every fix that an error offers has itself passed all of the checks.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

from pretrainer.core.console import muted, pluralize
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path
from pretrainer.core.hub import is_hub_name
from pretrainer.core.objects import is_reference
from pretrainer.models.architecture import Architecture
from pretrainer.models.compose import adjust_pretrained, compose
from pretrainer.objectives.base import Objective
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.parallel.config import (
    ParallelConfig,
    ParallelDims,
    build_parallel_dims,
    divisors,
)
from pretrainer.training.config import Config
from pretrainer.training.planning.data_stats import find_base_without_weights
from pretrainer.training.planning.scaling_rules import given_model_size
from pretrainer.training.stages import batch_sizes

_SPLITS = ("tensor", "context", "pipeline", "expert")
_SIZE_KEYS = (*_SPLITS, "replicas")  # each of which must divide the ranks


def can_schedule(micro_batches: int, dims: ParallelDims) -> bool:
    """Return whether PyTorch's pipeline schedule takes this number of micro-batches."""
    rounds = micro_batches // dims.pp
    return rounds > 0 and (dims.pp_chunks == 1 or micro_batches % rounds == 0)


def round_batch_size(size: int, dims: ParallelDims) -> int:
    """Round an `auto` batch size up only if the layout requires it, as that changes the result."""
    if dims.pp == 1:
        return max(size, dims.dp)
    per_rank = -(-size // dims.dp)
    while not can_schedule(per_rank, dims):
        per_rank += 1
    return per_rank * dims.dp


def _why_objective_cannot(name: str, key: str) -> str | None:
    """Return why the objective rules out one of `_SPLITS`, or None."""
    objective = OBJECTIVES[name]
    if objective.requirements.has_teacher:
        return f"the objective {name} runs its teacher under data parallelism and FSDP only"
    if key == "expert":
        return None
    if key == "pipeline":
        reasons = {
            "is a task, which a pipeline does not run": objective.is_task,
            "has a `step` of its own, which a pipeline's schedule would bypass": (
                objective.step is not Objective.step
            ),
        }
    else:
        reasons = {
            "compares the examples of all ranks, so each rank needs its own": (
                objective.requirements.is_contrastive
            ),
            "needs a model that embeds image patches or speech": (
                objective.requirements.modality != "text"
            ),
        }
    return next((f"the objective {name} {x}" for x, applies in reasons.items() if applies), None)


def _why_model_cannot(arch: Architecture, key: str) -> str | None:
    """Return why the model rules out one of `_SPLITS`, or None."""
    if key == "expert" and not arch.hf_model:
        return None
    causal = arch.encoder == "transformer" and arch.mask != "fully_visible"
    pipeline = key == "pipeline"
    reasons = {
        "uses the transformers implementation": arch.hf_model,
        "has adapters": key == "tensor" and arch.finetuning.lora,
        "has stages with nothing to train": pipeline and arch.finetuning.trainable != "all",
        "is not a causal Transformer": not causal or arch.decoder_layers or arch.dual,
        "embeds image patches or speech": not pipeline and arch.modality != "text",
        "has residual attention": arch.attention.residual,
        "shares one block among its layers": pipeline and arch.share_layers,
        "has relative positions": pipeline and "relative" in arch.positions.kinds,
    }
    return next((f"this model {x}" for x, applies in reasons.items() if applies), None)


def _why_ranks_do_not_divide(parallel: ParallelConfig, ranks: int) -> str | None:
    # These are different divisions of the same ranks.
    for keys in (
        ("tensor", "pipeline", "replicas"),
        ("tensor", "pipeline", "context"),
        ("pipeline", "replicas", "expert"),
    ):
        remaining = ranks
        for key in keys:
            size = getattr(parallel, key)
            if remaining % size:
                available = pluralize(ranks, "rank")
                if remaining != ranks:
                    available = f"the {pluralize(remaining, 'group')} that {available} leave"
                return f"parallel.{key}: {size} does not divide {available}"
            remaining //= size
    return None


@dataclass(frozen=True)
class LayoutRules:
    """What a run requires of its layout, as far as the run is known."""

    config: Config
    arch: Architecture | None
    new: bool  # a resumed run cannot change its batch size, and may split it unevenly
    first_stage: int = 0  # the stages before it are over

    @cached_property
    def _sizes(self) -> dict[str, int]:
        """The model's sizes that a layout has to divide, without those that are still `auto`."""
        model = self.config.model
        setting = self.arch.setting if self.arch else partial(getattr, model)
        values = {key: setting(key) for key in ("heads", "kv_heads", "ffn_width", "layers")}
        values["experts"] = self.arch.moe.num_experts if self.arch else model.known_experts
        if values["experts"] and not setting("dense_layers"):  # no MLP is left to split
            del values["ffn_width"]
        return {key: size for key, size in values.items() if isinstance(size, int)}

    @cached_property
    def _unsupported(self) -> dict[str, str]:
        """The keys that must be 1, each with the reason."""
        reasons = {}
        for key in _SPLITS:
            reason = _why_objective_cannot(self.config.objective.name, key)
            if self.arch:
                reason = reason or _why_model_cannot(self.arch, key)
            if key == "expert" and self._sizes.get("experts") == 0:
                reason = reason or "this model has no experts"
            if self.config.train.cuda_graphs is True:
                reason = reason or "it excludes train.cuda_graphs, which needs the whole model"
            if reason:
                reasons[key] = reason
        return reasons

    def _why_model_does_not_divide(self, dims: ParallelDims) -> str | None:
        sizes = self._sizes
        for key in ("heads", "kv_heads", "ffn_width"):
            if sizes.get(key, 0) % dims.tp:
                return f"parallel.tensor: {dims.tp} does not divide model.{key}={sizes[key]}"
        if sizes.get("heads", 0) % dims.sequence_shards:
            tensor = f" x parallel.tensor={dims.tp}" if dims.tp > 1 else ""
            heads = sizes["heads"]
            return f"parallel.context: {dims.cp}{tensor} does not divide model.heads={heads}"
        if sizes.get("experts", 0) % dims.ep:
            return f"parallel.expert: {dims.ep} does not divide model.experts={sizes['experts']}"
        if sizes.get("layers", math.inf) < dims.num_stages:
            key = "pipeline" if sizes["layers"] < dims.pp else "pipeline_chunks"
            return (
                f"parallel.{key}: {dims.num_stages} stages need as many layers, and the model has "
                f"{sizes['layers']}"
            )
        return None

    def _suits_model(self, key: str, size: int) -> bool:
        """Return whether one of `_SIZE_KEYS` may have this size, if the others are 1."""
        tp, cp, pp, ep = (size if x == key else 1 for x in _SPLITS)
        dims = ParallelDims(pp=pp, dp_shard=cp, tp=tp, cp=cp, ep=ep)
        return key not in self._unsupported and not self._why_model_does_not_divide(dims)

    def _unsuitable_batch(self, dims: ParallelDims) -> tuple[str, int, str] | None:
        """Return the key and the size of the first batch that does not suit `dims`, and why."""
        for key, size in batch_sizes(self.config, self.first_stage).items():
            if problem := self._why_batch_does_not_divide(size, dims):
                return key, size, problem
        return None

    def _why_batch_does_not_divide(self, size: int, dims: ParallelDims) -> str | None:
        per_rank, left_over = divmod(size, dims.dp)
        if not per_rank or (left_over and (self.new or dims.pp > 1)):
            return f"{size} examples do not divide among {dims.dp} data-parallel ranks"
        if can_schedule(per_rank, dims):
            return None
        need = f"need at least {dims.pp}"
        if per_rank > dims.pp:
            need = f"that interleave need equal rounds of {dims.pp} or more"
        return (
            f"{size} gives each pipeline {pluralize(per_rank, 'example')}, and "
            f"{dims.pp} ranks {need}"
        )

    def problem(self, parallel: ParallelConfig, ranks: int) -> str | None:
        """Return the key and the cause of the first rule that a layout breaks, or None."""
        for key, reason in self._unsupported.items():
            if getattr(parallel, key) > 1:
                return f"parallel.{key}: {reason}"
        if problem := _why_ranks_do_not_divide(parallel, ranks):
            return problem
        dims = build_parallel_dims(parallel, ranks)
        if dims.pp_chunks > 1 and dims.pp == 1:
            return "parallel.pipeline_chunks: there is no pipeline to interleave"
        if problem := self._why_model_does_not_divide(dims):
            return problem
        batch = self._unsuitable_batch(dims)
        return f"{batch[0]}: {batch[2]}" if batch else None

    def _nearest_layout(self, ranks: int) -> dict[str, Any] | None:
        """Return the fewest and smallest changes that make the layout work on `ranks`, or None."""
        given = self.config.parallel

        def options(key: str) -> list[int]:
            may_grow = key in _SPLITS and self.arch is not None  # or the checks could not tell
            sizes = [x for x in divisors(ranks) if may_grow or x <= getattr(given, key)]
            return [x for x in sizes if x == 1 or self._suits_model(key, x)]

        choices = {key: options(key) for key in _SIZE_KEYS}
        if given.pipeline_chunks != "auto":
            most = min(given.pipeline_chunks, self._sizes.get("layers", given.pipeline_chunks))
            choices["pipeline_chunks"] = list(range(1, most + 1))
        candidates = [
            {key: x for key, x in zip(choices, sizes, strict=True) if x != getattr(given, key)}
            for sizes in product(*choices.values())
            if ranks % math.prod(sizes[:3]) == 0  # tensor, context and pipeline
        ]

        def distance(changes: dict[str, int]) -> tuple[bool, int, float]:
            ratios = [abs(math.log(x / getattr(given, key))) for key, x in changes.items()]
            adds_a_kind = any(getattr(given, key) == 1 for key in changes)
            return adds_a_kind, len(changes), round(sum(ratios), 6)

        for changes in sorted(candidates, key=distance):
            if not self.problem(given.replace(**changes), ranks):
                return changes
        return None

    def _nearest_batch_sizes(self, ranks: int) -> Iterator[str]:
        """Yield, as `key=size`, the batch size below and the one above that suit the layout."""
        parallel = self.config.parallel
        if not self.new or _why_ranks_do_not_divide(parallel, ranks):
            return
        dims = build_parallel_dims(parallel, ranks)
        batch = self._unsuitable_batch(dims)
        if not batch or not str(self.problem(parallel, ranks)).startswith(batch[0]):
            return
        key, size, _ = batch
        below = range(size // dims.dp * dims.dp, 0, -dims.dp)
        smaller = next((x for x in below if can_schedule(x // dims.dp, dims)), None)
        larger = round_batch_size(-(-size // dims.dp) * dims.dp, dims)
        for other in filter(None, (smaller, larger)):
            yield f"{key}={other}" if key.startswith("train.") else f"{key} to {other}"

    def _nearest_expert_counts(self, ranks: int) -> list[int]:
        """Return the numbers of experts below and above a new model's that suit the layout."""
        model, size = self.config.model, self.config.parallel.expert
        experts = self._sizes.get("experts", 0)
        if not experts % size or not self.new or (model.path and not model.experts):
            return []
        below = experts // size * size
        counts = [x for x in (below, below + size) if x >= (model.active_experts or 1)]
        config = self.config.replace(model=model.replace(experts=counts[-1]))
        arch = self.arch and self.arch.with_settings(experts=counts[-1])
        return (
            []
            if replace(self, config=config, arch=arch).problem(config.parallel, ranks)
            else counts
        )

    def _nearest_ranks(self, ranks: int) -> Iterator[int]:
        """Yield the number of ranks below and the one above on which the layout works as it is."""
        parallel = self.config.parallel
        unit = parallel.tensor * parallel.pipeline * math.lcm(parallel.context, parallel.replicas)
        unit = math.lcm(unit, parallel.pipeline * parallel.replicas * parallel.expert)
        below = ranks // unit * unit
        for counts in (range(below, 0, -unit), range(below + unit, 2 * ranks + unit + 1, unit)):
            if count := next((x for x in counts if not self.problem(parallel, x)), None):
                yield count

    def _fixes(self, ranks: int) -> list[str]:
        def as_keys(changes: dict[str, Any]) -> str:
            return " ".join(f"parallel.{key}={value}" for key, value in changes.items())

        fixes = [f"set {setting}" for setting in self._nearest_batch_sizes(ranks)]
        fixes += [f"set model.experts={count}" for count in self._nearest_expert_counts(ranks)]
        if changes := self._nearest_layout(ranks):
            fixes.append(f"set {as_keys(changes)}")
        fixes += [f"run {pluralize(count, 'rank')}" for count in self._nearest_ranks(ranks)]
        while not fixes:  # the layout and the ranks both have to change. One rank always works
            ranks -= 1
            if changes := self._nearest_layout(ranks):
                fixes.append(f"run {pluralize(ranks, 'rank')} with {as_keys(changes)}")
        return fixes

    def check(self, ranks: int) -> None:
        """Raise if the config's layout cannot work on `ranks`, with the nearest that can."""
        if problem := self.problem(self.config.parallel, ranks):
            fixes = ", or ".join(self._fixes(ranks))
            if "run " in fixes:
                fixes += ". The ranks come from parallel.processes or your launcher"
            raise UserError(f"{problem}. {fixes[0].upper()}{fixes[1:]}.")


def _foresee_architecture(config: Config, new: bool) -> Architecture | None:
    """Return the model that the config describes, or None if that depends on the data.

    Placeholders stand for the vocabulary, the length and the labels, which no layout depends on.
    """
    model, name = config.model, config.objective.name
    objective = OBJECTIVES[name]
    if objective.requirements.modality != "text":
        return None
    labels = ("a", "b") if {"cls", "tag"} & set(objective.heads) else ()
    # A mistake in the model's own keys is reported later, with the real data.
    with suppress(UserError), muted(True):
        if not model.path:
            size = given_model_size(model)
            required = objective.static_model_requirements(name, 2, 2, labels)
            return compose(model, required, *size) if size else None
        is_local = user_path(model.path).is_dir() or is_reference(model.path)
        if is_local or (new and is_hub_name(model.path)):
            # A model's own code runs only on the ranks.
            untrusted = config.replace(model=model.replace(trust_remote_code=False))
            base = find_base_without_weights(untrusted)
            assert base is not None
            required = objective.static_model_requirements(name, base.arch.vocab_size, 2, labels)
            return adjust_pretrained(model, required, base.arch)
    return None


def check_config(config: Config, world_size: int, new: bool) -> None:
    """Make the checks that need no data, so that they can run before any process is started."""
    # Which of a resumed run's stages are over is not known yet.
    rules = LayoutRules(config, None, new, first_stage=0 if new else len(config.stages or ()))
    is_split = any(getattr(config.parallel, key) > 1 for key in _SPLITS)
    if is_split or rules.problem(config.parallel, world_size):
        replace(rules, arch=_foresee_architecture(config, new)).check(world_size)
