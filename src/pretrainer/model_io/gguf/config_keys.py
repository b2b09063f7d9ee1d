"""Refuses the options in a `transformers` config that a built-in family does not read.

Loading a model finds those by comparing its logits with `transformers`. A GGUF export imports
neither library, so it checks the keys themselves. A test compares this list with the config classes
of the installed `transformers`.
"""

from collections.abc import Mapping
from typing import Any

from pretrainer.model_io.gguf.layout import refusal
from pretrainer.models.architecture import Architecture

# The keys that change what a class computes, each with the value that the built-in family has.
NEUTRAL_VALUES: dict[str, Any] = {
    "add_cross_attention": False,
    "apply_residual_connection_post_layernorm": False,
    "partial_rotary_factor": 1.0,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "slow_but_exact": False,
}
_CAUSAL_VALUES = {"is_causal": True}
_ENCODER_VALUES = {"is_decoder": False, "position_embedding_type": "absolute"}
# Further spellings of sizes, which the classes of GPT-2 and BLOOM prefer to their own keys.
SIZE_ALIASES = {
    "hidden_size": "width",
    "num_attention_heads": "heads",
    "num_hidden_layers": "layers",
}
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def require_plain_config(config: Mapping[str, Any], arch: Architecture, place: str) -> None:
    """Raise if `transformers` would build another model from `config` than `arch` is."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    values = {**config, **rope}
    layer_types = set(config.get("layer_types") or ())
    if config["model_type"] == "modernbert":  # its family reads the layer types
        values["position_embedding_type"] = None  # its configs have this key, which it ignores
        layer_types -= {"sliding_attention"}
        kinds = [rope, *(part for part in rope.values() if isinstance(part, Mapping))]
        if any(x.get("rope_type", x.get("type", "default")) != "default" for x in kinds):
            raise refusal(f"the config of {place} scales RoPE, which modern-bert cannot")
    expected = NEUTRAL_VALUES | (_CAUSAL_VALUES if arch.mask == "causal" else _ENCODER_VALUES)
    if arch.family in ("gpt2", "bloom"):
        expected |= {key: arch.setting(name) for key, name in SIZE_ALIASES.items()}
    scaling = arch.positions.rope_scaling
    if scaling and scaling.type in ("yarn", "llama3"):  # the outer key overrides the scaling's own
        values[_ORIGINAL_LENGTH] = config.get(_ORIGINAL_LENGTH)
        expected[_ORIGINAL_LENGTH] = scaling.original_max_position_embeddings
    for key, neutral in expected.items():
        if values.get(key) not in (None, neutral):
            raise refusal(f"the config of {place} sets {key} to {values[key]}")
    if layer_types - {"full_attention"}:
        raise refusal(f"the config of {place} has layer_types other than full_attention")
