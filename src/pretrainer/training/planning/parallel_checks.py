"""Rejects a parallel layout that does not suit the model or the batch, and suggests a fix."""

import math
from collections.abc import Mapping

from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.compose import compose
from pretrainer.models.families.sizes import MODEL_SIZES
from pretrainer.objectives.base import Objective
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.parallel.config import (
    ParallelDims,
    build_parallel_dims,
    divisors,
    format_multiples,
    format_nearest,
)
from pretrainer.training.config import Config

_TP_SPLIT_KEYS = ("heads", "kv_heads", "ffn_width")


def _check_sizes(sizes: Mapping[str, object], dims: ParallelDims) -> None:
    """Check that the model's sizes divide among the ranks. Sizes still at `auto` are skipped."""
    split = {key: size for key in _TP_SPLIT_KEYS if isinstance(size := sizes[key], int)}
    for key, size in split.items():
        if size % dims.tp:
            tp_sizes = divisors(math.gcd(*split.values(), dims.world_size // dims.pp))
            raise UserError(
                f"parallel.tensor: {dims.tp} does not divide model.{key}={size}. Set it to "
                f"{format_nearest(dims.tp, tp_sizes)}, or model.{key} to "
                f"{format_multiples(size, dims.tp)}."
            )
    layers = sizes["layers"]
    if isinstance(layers, int) and layers < dims.pp:
        stages = max(x for x in divisors(dims.world_size // dims.tp) if x <= layers)
        raise UserError(
            f"parallel.pipeline: {dims.pp} stages need as many layers, and the model has "
            f"{layers}. Set it to {stages}."
        )


def check_batch_size(size: int, dims: ParallelDims, allow_uneven: bool) -> None:
    """Check that the batch divides among the data-parallel ranks.

    `allow_uneven` lets some ranks get one example less. It is for a resumed run, whose batch size
    the user cannot change.
    """
    min_size = dims.dp * dims.pp
    if size >= min_size and (size % dims.dp == 0 or (allow_uneven and dims.pp == 1)):
        return
    fixes = []
    if not allow_uneven:
        fixes.append(
            f"set it to {format_multiples(size, dims.dp) if size > min_size else min_size}"
        )
    world_sizes = [dp * dims.tp * dims.pp for dp in divisors(size) if size // dp >= dims.pp]
    if world_sizes:
        fixes.append(f"run {format_nearest(dims.world_size, world_sizes)} ranks")
    else:
        fixes.append("use fewer stages")
    stages = f", with one for each of {dims.pp} stages" if dims.pp > 1 else ""
    raise UserError(
        f"train.batch_size: {size} examples do not divide among {dims.dp} data-parallel ranks"
        f"{stages}. {', or '.join(fixes).capitalize()}."
    )


def round_batch_size(size: int, dims: ParallelDims) -> int:
    """Round an `auto` batch size up only if the layout requires it, as that changes the result."""
    if dims.pp > 1:
        size = -(-size // dims.dp) * dims.dp
    return max(size, dims.dp * dims.pp)


def check_config(config: Config, world_size: int, new: bool) -> None:
    """Make the checks that need only the config, so they can run before any process is started."""
    dims = build_parallel_dims(config.parallel, world_size)
    name, model = config.objective.name, config.model
    _check_sizes(model.model_dump(), dims)
    objective = OBJECTIVES[name]
    if dims.pp > 1 and objective.is_task:
        raise UserError(f"parallel.pipeline: the task {name} has none. Use parallel.shard=true.")
    if dims.pp > 1 and objective.step is not Objective.step:
        raise UserError(
            f"parallel.pipeline: the objective {name} has a `step` of its own, which a pipeline's "
            "schedule would bypass. Remove parallel.pipeline, or override `loss` instead."
        )
    if dims.tp > 1 and objective.requirements.is_contrastive:
        raise UserError(
            f"parallel.tensor: {name} compares the examples of all ranks, so each rank needs its "
            "own. Use parallel.shard=true."
        )
    layers, width = MODEL_SIZES.get(model.size, (dims.pp, model.width))
    is_new_text_model = not model.path and objective.requirements.modality == "text"
    if dims.tp * dims.pp > 1 and width != "auto" and is_new_text_model:
        # The number of heads follows from the width alone, so placeholders serve for the data.
        labels = ("a", "b") if "cls" in objective.heads else ()
        check_model(
            compose(model, objective.static_model_requirements(name, 2, 2, labels), layers, width),
            dims,
        )
    if config.train.batch_size != "auto":
        check_batch_size(config.train.batch_size, dims, allow_uneven=not new)


def _why_unsupported(arch: Architecture, key: str) -> str | None:
    """Return why the model cannot use `parallel.tensor` or `parallel.pipeline`, or None."""
    causal = arch.encoder == "transformer" and arch.mask != "fully_visible"
    pipeline = key == "pipeline"
    reasons = {
        "uses the transformers implementation": arch.hf_model,
        "has adapters": not pipeline and arch.finetuning.lora,
        "has stages with nothing to train": pipeline and arch.finetuning.trainable != "all",
        "is not a causal Transformer": not causal or arch.decoder_layers or arch.dual,
        "has residual attention": arch.attention.residual,
        "shares one block among its layers": pipeline and arch.share_layers,
        "has relative positions": pipeline and "relative" in arch.positions.kinds,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def check_model(arch: Architecture, dims: ParallelDims) -> None:
    """Check that the model supports the layout's tensor and pipeline parallelism."""
    for key, size in (("tensor", dims.tp), ("pipeline", dims.pp)):
        if size > 1 and (reason := _why_unsupported(arch, key)):
            raise UserError(
                f"parallel.{key}: this model {reason}. Remove parallel.{key}; sharding serves "
                "every model."
            )
    _check_sizes(arch.model_dump(), dims)
