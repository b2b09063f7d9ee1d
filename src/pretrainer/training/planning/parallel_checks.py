"""Refusing a layout that does not suit the model or the batch, with the nearest that does."""

import math

from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.compose import compose
from pretrainer.models.families.presets import MODEL_SIZES
from pretrainer.objectives.base import Objective
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.parallel.config import (
    ParallelDims,
    build_parallel_dims,
    divisors,
    multiples_near,
    nearest,
)
from pretrainer.training.config import Config

_CUT = ("heads", "kv_heads", "ffn_width")


def _require_sizes(sizes: dict[str, object], layout: ParallelDims) -> None:
    known = {key: size for key in _CUT if isinstance(size := sizes[key], int)}
    for key, size in known.items():
        if size % layout.tp:
            ways = divisors(math.gcd(*known.values(), layout.world_size // layout.pp))
            raise UserError(
                f"parallel.tensor: {layout.tp} does not divide model.{key}={size}. Set it to "
                f"{nearest(layout.tp, ways)}, or model.{key} to "
                f"{multiples_near(size, layout.tp)}."
            )
    if isinstance(layers := sizes["layers"], int) and layers < layout.pp:
        stages = max(x for x in divisors(layout.world_size // layout.tp) if x <= layers)
        raise UserError(
            f"parallel.pipeline: {layout.pp} stages need as many layers, and the model has "
            f"{layers}. Set it to {stages}."
        )


def require_batch(size: int, layout: ParallelDims, uneven: bool) -> None:
    """A batch that the user cannot or did not choose may be `uneven`: some ranks get one less."""
    data, least = layout.dp, layout.dp * layout.pp
    if size >= least and (size % data == 0 or (uneven and layout.pp == 1)):
        return
    each = layout.world_size // data
    ranks = [x * each for x in divisors(size) if size // x >= layout.pp]
    fixes = [] if uneven else [f"set it to {multiples_near(size, data) if size > least else least}"]
    fixes += [f"run {nearest(layout.world_size, ranks)} ranks"] if ranks else ["use fewer stages"]
    stages = f", with one for each of {layout.pp} stages" * (layout.pp > 1)
    raise UserError(
        f"train.batch_size: {size} examples do not divide among {data} data-parallel ranks"
        f"{stages}. {', or '.join(fixes).capitalize()}."
    )


def fitted_batch(size: int, layout: ParallelDims) -> int:
    """Change an `auto` batch only where it must, so that the ranks do not change the result."""
    if layout.pp > 1:
        size = -(-size // layout.dp) * layout.dp
    return max(size, layout.dp * layout.pp)


def require_config(config: Config, ranks: int, new: bool) -> None:
    """Check what the config alone decides, before any process is started."""
    layout = build_parallel_dims(config.parallel, ranks)
    _require_sizes(config.model.model_dump(), layout)
    name, model = config.objective.name, config.model
    if layout.pp > 1 and OBJECTIVES[name].is_task:
        raise UserError(f"parallel.pipeline: the task {name} has none. Use parallel.shard=true.")
    if layout.pp > 1 and OBJECTIVES[name].step is not Objective.step:
        raise UserError(
            f"parallel.pipeline: the objective {name} has a `step` of its own, which a pipeline's "
            "schedule would bypass. Remove parallel.pipeline, or override `loss` instead."
        )
    if layout.tp > 1 and OBJECTIVES[name].is_contrastive:
        raise UserError(
            f"parallel.tensor: {name} compares the examples of all ranks, so each rank needs its "
            "own. Use parallel.shard=true."
        )
    layers, width = MODEL_SIZES.get(model.size, (layout.pp, model.width))
    if (
        layout.tp * layout.pp > 1
        and width != "auto"
        and not model.path
        and OBJECTIVES[name].modality == "text"
    ):
        kind = OBJECTIVES[name]  # the heads follow from the width, whatever the data
        needs = kind.declared(name, 2, 2, ("a", "b") * ("cls" in kind.heads))
        require_shape(compose(model, needs, layers, width), layout)
    if config.train.batch_size != "auto":
        require_batch(config.train.batch_size, layout, uneven=not new)


def _obstacle(arch: Architecture, key: str) -> str | None:
    causal = arch.encoder == "transformer" and arch.mask != "fully_visible"
    obstacles = {
        "runs as its own class": arch.hf_model,
        "has adapters": key == "tensor" and arch.finetuning.lora,
        "has stages with nothing to train": key == "pipeline"
        and arch.finetuning.trainable != "all",
        "is not a causal Transformer": not causal or arch.decoder_layers or arch.dual,
        "has residual attention": arch.attention.residual,
        "shares one block among its layers": key == "pipeline" and arch.share_layers,
        "has relative positions": key == "pipeline" and "relative" in arch.positions.kinds,
    }
    return next((reason for reason, found in obstacles.items() if found), None)


def require_shape(arch: Architecture, layout: ParallelDims) -> None:
    for key, size in (("tensor", layout.tp), ("pipeline", layout.pp)):
        if size > 1 and (reason := _obstacle(arch, key)):
            raise UserError(
                f"parallel.{key}: this model {reason}. Remove parallel.{key}; sharding serves "
                "every model."
            )
    _require_sizes(arch.model_dump(), layout)
