"""The expert settings of a new model, and upcycling: a dense model's conversion to a mixture."""

from collections.abc import Mapping
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.families import MIXTURES
from pretrainer.models.requirements import EXPERT_KEYS
from pretrainer.nn.config import EXPERT_ALIGNMENT

MAX_DEFAULT_ACTIVE = 8
_FAMILY_NAMES = f"{', '.join(MIXTURES[:-1])} or {MIXTURES[-1]}"


def default_active(experts: int) -> int:
    """Return 2 of 8, as in Mixtral, or 8 of 64 and more, as in OLMoE and Qwen3."""
    return min(max(2, experts // 8), experts, MAX_DEFAULT_ACTIVE)


def without_unused_expert_keys(given: dict[str, Any]) -> dict[str, Any]:
    """Drop the experts' keys beside `experts=0`, so that a sweep can include a dense model."""
    if given.get("experts") != 0:
        return given
    return {key: value for key, value in given.items() if key not in EXPERT_KEYS}


def expert_settings(
    values: Mapping[str, Any], given: Mapping[str, Any], has_named_size: bool
) -> dict[str, Any]:
    """Complete the settings `values` of a new model, of which the user has `given` some.

    Each expert is as wide as a dense MLP if the user gives the model's shape. A named size states
    the total parameters, so then all experts share that width. Under `auto`, the active ones do.
    """
    family, experts = values["family"], values.get("experts", 0)
    reads_text = not (values.get("patches") or values.get("speech"))
    if experts and (
        values.get("decoder_layers") or values["encoder"] != "transformer" or not reads_text
    ):
        raise UserError(
            "model.experts: only a Transformer over text, without a decoder, can have experts. "
            "Choose another objective or model.encoder, or a dense model."
        )
    if family not in MIXTURES:
        if experts:
            raise UserError(
                f"model.experts: {family} has no experts. Set model.family to {_FAMILY_NAMES}."
            )
        return {}
    if not experts:
        raise UserError(f"model.experts: {family} needs experts. Raise it, or remove model.family.")
    active = given.get("active_experts", default_active(experts))
    width = given.get("expert_width", values["ffn_width"])
    if not given.keys() & {"width", "ffn_width", "expert_width"}:
        share = width / (experts if has_named_size else active)
        width = EXPERT_ALIGNMENT * max(1, round(share / EXPERT_ALIGNMENT))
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
    if dense.hf_model and dense.hf_model.num_inactive_parameters:
        raise UserError(f"model.experts: {path} has its own experts. Remove model.experts.")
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
        "active_experts": given.get("active_experts", default_active(experts)),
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
