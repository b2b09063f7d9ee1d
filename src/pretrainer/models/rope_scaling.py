"""How far a model's positions reach, and stretching them."""

import math
from collections.abc import Mapping
from typing import Any

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import RopeScaling


def read_rope(parameters: Mapping[str, Any], length: int) -> dict[str, Any]:
    """Return our fields for a config's rotary parameters and `max_position_embeddings`."""
    rope = {key: value for key, value in parameters.items() if value is not None}
    values = {"rope_base": rope.pop("rope_theta"), "rope_scaling": None, "max_positions": length}
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind == "default":
        return values
    original = rope.pop(key := "original_max_position_embeddings", length)
    if kind != "linear":
        rope[key] = length if kind == "dynamic" else original
    if kind == "dynamic" or (kind == "yarn" and original == length):  # its length is the old one
        values["max_positions"] = round(length * rope.get("factor", 1))
    return values | {"rope_scaling": {"type": kind, **rope}}


def unstretched(arch: Architecture) -> int:
    """The context before any scaling, which a factor refers to."""
    if (scaling := arch.positions.rope_scaling) is None:
        return arch.max_positions
    return scaling.original_max_position_embeddings or round(arch.max_positions / scaling.factor)


def stretched(arch: Architecture, scaling: RopeScaling, original: int) -> dict[str, Any]:
    """Return the fields that `scaling` changes, for a model that was trained at `original`."""
    if "rotary" not in arch.positions.kinds:
        raise UserError("model.rope_scaling: this model has no rotary positions. Remove it.")
    original = scaling.original_max_position_embeddings or original
    if scaling.type == "ntk":  # only another base, which is how `transformers` gets it too
        power = arch.attention.head_dim / max(1, arch.attention.head_dim - 2)
        reach = (
            max(original, arch.max_positions * bool(arch.positions.rope_scaling)) * scaling.factor
        )
        return {
            "rope_base": arch.positions.rope_base * scaling.factor**power,
            "max_positions": round(reach),
        }
    kept = None if scaling.type == "linear" else original
    return {
        "rope_scaling": scaling.replace(original_max_position_embeddings=kept),
        "max_positions": round(original * scaling.factor),
    }


def scaled_anew(arch: Architecture, scaling: RopeScaling) -> Architecture:
    """In a new model, the scaled context is the one that it is trained at."""
    plain = arch.with_settings(rope_scaling=None)
    changes = stretched(plain, scaling, math.ceil(arch.max_positions / scaling.factor))
    longest = max(changes["max_positions"], arch.max_positions)
    return plain.with_settings(**changes | {"max_positions": longest})


def beyond_positions(arch: Architecture, length: int, name: str) -> str | None:
    """Say what is wrong with sequences of `length` tokens, if anything is, and how to mend it."""
    limited = {"learned", "rotary"} & set(arch.positions.kinds)
    if length <= arch.max_positions or not limited:
        return None
    problem = f"{name} has {arch.max_positions:,} positions, not {length:,}."
    if "learned" in limited:
        return problem
    factor = math.ceil(length / unstretched(arch))
    kind = arch.positions.rope_scaling.type if arch.positions.rope_scaling else "yarn"
    stretch = f"them with 'model.rope_scaling={{type: {kind}, factor: {factor}}}'."
    if kind != "linear":
        return f"{problem} Stretch {stretch}"
    return (
        f"{problem} If its config gives the length before its scaling, as older ones do, set "
        f"model.max_positions. Otherwise stretch {stretch}"
    )


def review_length(arch: Architecture, length: int, name: str, fix: str) -> None:
    """Before scoring: a model that can go past its positions does, and is measured there."""
    if problem := beyond_positions(arch, length, name):
        if "learned" in arch.positions.kinds:
            raise UserError(f"{problem} {fix}")
        notice(f"Warning: {problem} That is for `train`; here the model is scored as it is.")
