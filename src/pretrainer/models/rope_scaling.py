"""RoPE scaling, and the checks of a sequence length against a model's context length."""

import math
from collections.abc import Mapping
from typing import Any

from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import RopeScaling


def read_rope(parameters: Mapping[str, Any], length: int) -> dict[str, Any]:
    """Return the settings for an HF config's RoPE `parameters` and its context `length`."""
    rope = {key: value for key, value in parameters.items() if value is not None}
    values = {"rope_base": rope.pop("rope_theta"), "rope_scaling": None, "max_positions": length}
    rope_type = rope.pop("rope_type", rope.pop("type", "default"))
    if rope_type == "default":
        return values
    key = "original_max_position_embeddings"
    original = rope.pop(key, length)
    if rope_type != "linear":
        rope[key] = length if rope_type == "dynamic" else original
    if rope_type == "dynamic" or (rope_type == "yarn" and original == length):
        # In these cases the config gives the length before scaling.
        values["max_positions"] = round(length * rope.get("factor", 1))
    return values | {"rope_scaling": {"type": rope_type, **rope}}


def unscaled_length(arch: Architecture) -> int:
    """Return the context length before any RoPE scaling, which a scaling factor multiplies."""
    if (scaling := arch.positions.rope_scaling) is None:
        return arch.max_positions
    return scaling.original_max_position_embeddings or round(arch.max_positions / scaling.factor)


def scaled_settings(arch: Architecture, scaling: RopeScaling, original: int) -> dict[str, Any]:
    """Return the settings that `scaling` changes in a model trained at the length `original`."""
    if "rotary" not in arch.positions.kinds:
        raise UserError("model.rope_scaling: this model has no rotary positions. Remove it.")
    original = scaling.original_max_position_embeddings or original
    if scaling.type == "ntk":  # NTK scaling only changes the base, as in `transformers`
        head_dim, positions = arch.attention.head_dim, arch.positions
        power = head_dim / max(1, head_dim - 2)
        length = max(original, arch.max_positions) if positions.rope_scaling else original
        return {
            "rope_base": positions.rope_base * scaling.factor**power,
            "max_positions": round(length * scaling.factor),
        }
    stored_length = None if scaling.type == "linear" else original
    return {
        "rope_scaling": scaling.replace(original_max_position_embeddings=stored_length),
        "max_positions": round(original * scaling.factor),
    }


def scale_new_model(arch: Architecture, scaling: RopeScaling) -> Architecture:
    """Apply `scaling` to a new model, so that its training length is the scaled length."""
    unscaled = arch.with_settings(rope_scaling=None)
    changes = scaled_settings(unscaled, scaling, math.ceil(arch.max_positions / scaling.factor))
    longest = max(changes["max_positions"], arch.max_positions)
    return unscaled.with_settings(**changes | {"max_positions": longest})


def explain_length_overflow(arch: Architecture, length: int, name: str) -> str | None:
    """Explain why `length` tokens exceed the model's context, or return None if they fit."""
    limited = {"learned", "rotary"} & set(arch.positions.kinds)
    if length <= arch.max_positions or not limited:
        return None
    problem = f"{name} has {arch.max_positions:,} positions, not {length:,}."
    if "learned" in limited:
        return problem
    factor = math.ceil(length / unscaled_length(arch))
    rope_type = arch.positions.rope_scaling.type if arch.positions.rope_scaling else "yarn"
    stretch = f"them with 'model.rope_scaling={{type: {rope_type}, factor: {factor}}}'."
    if rope_type != "linear":
        return f"{problem} Stretch {stretch}"
    return (
        f"{problem} If its config gives the length before its scaling, as older ones do, set "
        f"model.max_positions. Otherwise stretch {stretch}"
    )


def check_eval_length(arch: Architecture, length: int, name: str, fix: str) -> None:
    """Check an evaluation length against the model's context length.

    Exceeding learned positions is an error, which ends with `fix`. A RoPE model can run beyond its
    context, so it gets a warning and is evaluated there.
    """
    if problem := explain_length_overflow(arch, length, name):
        if "learned" in arch.positions.kinds:
            raise UserError(f"{problem} {fix}")
        warn(
            f"{name} has {arch.max_positions:,} positions, and is scored on up to {length:,} "
            "tokens, which may lower its scores. Training with model.rope_scaling adds positions."
        )
