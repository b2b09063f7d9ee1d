"""Refuses the options in a `transformers` config that a built-in family does not read.

Loading a model finds those by comparing its logits with `transformers`. A GGUF export imports
neither library, so it checks the keys themselves. A test compares this list with the config classes
of the installed `transformers`.
"""

from collections.abc import Mapping
from typing import Any

from pretrainer.model_io.gguf.layout import refusal

# The keys that change what a class computes, each with the value that the built-in family has.
NEUTRAL_VALUES: dict[str, Any] = {
    "add_cross_attention": False,
    "apply_residual_connection_post_layernorm": False,
    "is_decoder": False,
    "partial_rotary_factor": 1.0,
    "position_embedding_type": "absolute",
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
}


def require_plain_config(config: Mapping[str, Any], place: str) -> None:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    values = {**config, **rope}
    layer_types = set(config.get("layer_types") or ())
    if config["model_type"] == "modernbert":  # its family reads the layer types
        values["position_embedding_type"] = None  # its configs have this key, which it ignores
        layer_types -= {"sliding_attention"}
        kinds = [rope, *(part for part in rope.values() if isinstance(part, Mapping))]
        if any(x.get("rope_type", x.get("type", "default")) != "default" for x in kinds):
            raise refusal(f"the config of {place} scales RoPE, which modern-bert cannot")
    for key, neutral in NEUTRAL_VALUES.items():
        if values.get(key) not in (None, neutral):
            raise refusal(f"the config of {place} sets {key} to {values[key]}")
    if layer_types - {"full_attention"}:
        raise refusal(f"the config of {place} has layer_types other than full_attention")
