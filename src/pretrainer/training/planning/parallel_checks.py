"""Refusing a layout that does not suit the model or the batch, with the nearest that does."""

import math

from pretrainer.core.errors import UserError
from pretrainer.models.compose import compose
from pretrainer.models.families.presets import SIZES
from pretrainer.nn.config import Architecture
from pretrainer.objectives.base import Objective
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.parallel.config import RankLayout, divisors, lay_out, multiples_near, nearest
from pretrainer.training.config import Config

_CUT = ("heads", "kv_heads", "ffn_width")


def _require_sizes(sizes: dict[str, object], layout: RankLayout) -> None:
    known = {key: size for key in _CUT if isinstance(size := sizes[key], int)}
    for key, size in known.items():
        if size % layout.tensor:
            ways = divisors(math.gcd(*known.values(), layout.ranks // layout.pipeline))
            raise UserError(
                f"parallel.tensor: {layout.tensor} does not divide model.{key}={size}. Set it to "
                f"{nearest(layout.tensor, ways)}, or model.{key} to "
                f"{multiples_near(size, layout.tensor)}."
            )
    if isinstance(layers := sizes["layers"], int) and layers < layout.pipeline:
        stages = max(x for x in divisors(layout.ranks // layout.tensor) if x <= layers)
        raise UserError(
            f"parallel.pipeline: {layout.pipeline} stages need as many layers, and the model has "
            f"{layers}. Set it to {stages}."
        )


def require_batch(size: int, layout: RankLayout, uneven: bool) -> None:
    """A batch that the user cannot or did not choose may be `uneven`: some ranks get one less."""
    data, least = layout.data, layout.data * layout.pipeline
    if size >= least and (size % data == 0 or (uneven and layout.pipeline == 1)):
        return
    each = layout.ranks // data
    ranks = [x * each for x in divisors(size) if size // x >= layout.pipeline]
    fixes = [] if uneven else [f"set it to {multiples_near(size, data) if size > least else least}"]
    fixes += [f"run {nearest(layout.ranks, ranks)} ranks"] if ranks else ["use fewer stages"]
    stages = f", with one for each of {layout.pipeline} stages" * (layout.pipeline > 1)
    raise UserError(
        f"train.batch_size: {size} examples do not divide among {data} data-parallel ranks"
        f"{stages}. {', or '.join(fixes).capitalize()}."
    )


def fitted_batch(size: int, layout: RankLayout) -> int:
    """Change an `auto` batch only where it must, so that the ranks do not change the result."""
    if layout.pipeline > 1:
        size = -(-size // layout.data) * layout.data
    return max(size, layout.data * layout.pipeline)


def require_config(config: Config, ranks: int, new: bool) -> None:
    """Check what the config alone decides, before any process is started."""
    layout = lay_out(config.parallel, ranks)
    _require_sizes(config.model.model_dump(), layout)
    name, model = config.objective.name, config.model
    if layout.pipeline > 1 and OBJECTIVES[name].judged:
        raise UserError(f"parallel.pipeline: the task {name} has none. Use parallel.shard=true.")
    if layout.pipeline > 1 and OBJECTIVES[name].step is not Objective.step:
        raise UserError(
            f"parallel.pipeline: the objective {name} has a `step` of its own, which a pipeline's "
            "schedule would bypass. Remove parallel.pipeline, or override `loss` instead."
        )
    if layout.tensor > 1 and OBJECTIVES[name].compares:
        raise UserError(
            f"parallel.tensor: {name} compares the examples of all ranks, so each rank needs its "
            "own. Use parallel.shard=true."
        )
    layers, width = SIZES.get(model.size, (layout.pipeline, model.width))
    if (
        layout.tensor * layout.pipeline > 1
        and width != "auto"
        and not model.path
        and OBJECTIVES[name].reads == "text"
    ):
        kind = OBJECTIVES[name]  # the heads follow from the width, whatever the data
        needs = kind.declared(name, 2, 2, ("a", "b") * ("cls" in kind.heads))
        require_shape(compose(model, needs, layers, width), layout)
    if config.train.batch_size != "auto":
        require_batch(config.train.batch_size, layout, uneven=not new)


def _obstacle(shape: Architecture, key: str) -> str | None:
    causal = shape.encoder == "transformer" and shape.mask != "fully_visible"
    obstacles = {
        "runs as its own class": shape.foreign,
        "has adapters": key == "tensor" and shape.lora,
        "has stages with nothing to train": key == "pipeline" and shape.trainable != "all",
        "is not a causal Transformer": not causal or shape.decoder_layers or shape.dual,
        "has residual attention": shape.residual_attention,
        "shares one block among its layers": key == "pipeline" and shape.share_layers,
        "has relative positions": key == "pipeline" and "relative" in shape.positions,
    }
    return next((reason for reason, found in obstacles.items() if found), None)


def require_shape(shape: Architecture, layout: RankLayout) -> None:
    for key in ("tensor", "pipeline"):
        if getattr(layout, key) > 1 and (reason := _obstacle(shape, key)):
            raise UserError(
                f"parallel.{key}: this model {reason}. Remove parallel.{key}; sharding serves "
                "every model."
            )
    _require_sizes(shape.model_dump(), layout)
