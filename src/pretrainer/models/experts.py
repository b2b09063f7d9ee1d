"""The expert settings of a new model, and upcycling: a dense model's conversion to a mixture."""

from collections.abc import Mapping
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.families import MIXTURES
from pretrainer.nn.config import EXPERT_ALIGNMENT

MAX_DEFAULT_ACTIVE = 8
BALANCING_KEYS = ("load_balancing", "router_z_loss")
_FAMILY_NAMES = f"{', '.join(MIXTURES[:-1])} or {MIXTURES[-1]}"


def _default_active(experts: int) -> int:
    """Return 2 of 8, as in Mixtral, or 8 of 64 and more, as in OLMoE and Qwen3."""
    return max(1, min(max(2, experts // 8), experts // 2, MAX_DEFAULT_ACTIVE))


def expert_settings(
    values: Mapping[str, Any], given: Mapping[str, Any], has_named_size: bool
) -> dict[str, Any]:
    """Complete the settings `values` of a new model, of which the user has `given` some.

    By default, a token's experts together are as wide as a dense MLP. But a named size states the
    total parameters, so then all of the experts share that width.
    """
    family, experts = values["family"], values.get("experts", 0)
    if family not in MIXTURES:
        if experts:
            raise UserError(
                f"model.experts: {family} has no experts. Set model.family to {_FAMILY_NAMES}."
            )
        return {}
    if not experts:
        raise UserError(f"model.experts: {family} needs experts. Raise it, or remove model.family.")
    active = given.get("active_experts", _default_active(experts))
    share = values["ffn_width"] / (experts if has_named_size else active)
    default_width = EXPERT_ALIGNMENT * max(1, round(share / EXPERT_ALIGNMENT))
    width = given.get("expert_width", given.get("ffn_width", default_width))
    settings = {"active_experts": active, "expert_width": width}
    if not given.get("dense_layers"):
        settings["ffn_width"] = width
    if active == 1 and family != "mixtral":  # a weight that is always 1 gives a router no gradient
        settings["normalize_routing"] = given.get("normalize_routing", False)
    return settings


def _why_not_upcyclable(dense: Architecture) -> str | None:
    if dense.hf_model:
        return "uses the transformers implementation"
    if dense.family not in ("llama", "mistral", "qwen2", "qwen3"):
        return f"is a {dense.family}"
    return "has no gated MLP without biases" if dense.ffn.bias or not dense.ffn.gated else None


def upcycled(dense: Architecture, given: Mapping[str, Any], path: str) -> Architecture:
    """Return the mixture in which each expert is a copy of the dense model's MLP.

    A token's weights sum to 1, so the mixture starts with the same logits.
    """
    if reason := _why_not_upcyclable(dense):
        raise UserError(
            f"model.experts: {path} {reason}, and only a built-in llama, mistral, qwen2 or qwen3 "
            "can be upcycled. Remove model.experts."
        )
    if given.get("lora") or given.get("trainable"):
        key = "lora" if given.get("lora") else "trainable"
        raise UserError(f"model.{key}: upcycled experts stay equal unless they train. Remove it.")
    experts = given["experts"]
    settings = {
        "family": "qwen3_moe" if dense.attention.qk_norm else "mixtral",
        "experts": experts,
        "active_experts": given.get("active_experts", _default_active(experts)),
        "expert_width": dense.ffn.intermediate_size,
        "normalize_routing": True,
    }
    for key in ("family", "expert_width", "normalize_routing"):
        if given.get(key, settings[key]) != settings[key]:
            raise UserError(
                f"model.{key}: {path} keeps its logits only as a mixture with "
                f"model.{key}={str(settings[key]).lower()}. Remove model.{key}."
            )
    settings["dense_layers"] = given.get("dense_layers", ())
    return Architecture.parse(dense.model_dump() | settings)
