"""One table per Hugging Face family, for its config and its weights. It serves both directions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.models.families import FAMILIES
from pretrainer.nn.config import Architecture

_ACTIVATIONS = {"gelu_new": "gelu_fast", "gelu_pytorch_tanh": "gelu_fast", "swish": "silu"}
_NEEDED = object()


@dataclass(frozen=True)
class Family:
    class_name: str
    # Our field: (their key, its value where a config leaves it out).
    settings: Mapping[str, tuple[str, Any]]
    # Their module: ours, or several of ours side by side. {} is the layer.
    modules: Mapping[str, str | tuple[str, ...]]
    base_prefix: str  # missing from the names in a checkpoint of the model without its head
    transposed: bool = False  # their blocks store matrices as (inputs, outputs)
    copies: Mapping[str, str] = field(default_factory=dict)  # further keys for a field of ours
    derived: str = r"rotary_emb\.inv_freq$"  # buffers that old checkpoints store


_ROTARY_SETTINGS = {
    "vocab_size": ("vocab_size", _NEEDED),
    "layers": ("num_hidden_layers", _NEEDED),
    "width": ("hidden_size", _NEEDED),
    "heads": ("num_attention_heads", _NEEDED),
    "ffn_width": ("intermediate_size", _NEEDED),
    "kv_heads": ("num_key_value_heads", None),
    "head_width": ("head_dim", None),
    "max_positions": ("max_position_embeddings", 2048),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "attention_bias": ("attention_bias", False),
    "dropout": ("attention_dropout", 0.0),
    "tie_embeddings": ("tie_word_embeddings", False),
}
_ROTARY_MODULES = {
    "model.embed_tokens": "embedding.tokens",
    "model.layers.{}.self_attn.q_proj": "encoder.blocks.{}.attention.query",
    "model.layers.{}.self_attn.k_proj": "encoder.blocks.{}.attention.key",
    "model.layers.{}.self_attn.v_proj": "encoder.blocks.{}.attention.value",
    "model.layers.{}.self_attn.o_proj": "encoder.blocks.{}.attention.output",
    "lm_head": "heads.lm",
}

HF_FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        _ROTARY_SETTINGS | {"activation": ("hidden_act", "silu"), "ffn_bias": ("mlp_bias", False)},
        _ROTARY_MODULES
        | {
            "model.layers.{}.input_layernorm": "encoder.blocks.{}.attention_norm",
            "model.layers.{}.post_attention_layernorm": "encoder.blocks.{}.ffn_norm",
            "model.layers.{}.mlp.gate_proj": "encoder.blocks.{}.ffn.gate",
            "model.layers.{}.mlp.up_proj": "encoder.blocks.{}.ffn.up",
            "model.layers.{}.mlp.down_proj": "encoder.blocks.{}.ffn.output",
            "model.norm": "encoder.norm",
        },
        base_prefix="model.",
    ),
    "nanochat": Family(
        "NanoChatForCausalLM",
        _ROTARY_SETTINGS
        | {"activation": ("hidden_act", "relu2"), "logit_cap": ("final_logit_softcapping", 15.0)},
        _ROTARY_MODULES
        | {
            "model.layers.{}.mlp.fc1": "encoder.blocks.{}.ffn.up",
            "model.layers.{}.mlp.fc2": "encoder.blocks.{}.ffn.output",
        },
        base_prefix="model.",
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        {
            "vocab_size": ("vocab_size", 50257),
            "layers": ("n_layer", 12),
            "width": ("n_embd", 768),
            "heads": ("n_head", 12),
            "ffn_width": ("n_inner", None),
            "max_positions": ("n_positions", 1024),
            "norm_eps": ("layer_norm_epsilon", 1e-5),
            "activation": ("activation_function", "gelu_new"),
            "dropout": ("resid_pdrop", 0.1),
            "tie_embeddings": ("tie_word_embeddings", True),
        },
        {
            "transformer.wte": "embedding.tokens",
            "transformer.wpe": "embedding.positions",
            "transformer.h.{}.ln_1": "encoder.blocks.{}.attention_norm",
            "transformer.h.{}.attn.c_attn": tuple(
                f"encoder.blocks.{{}}.attention.{part}" for part in ("query", "key", "value")
            ),
            "transformer.h.{}.attn.c_proj": "encoder.blocks.{}.attention.output",
            "transformer.h.{}.ln_2": "encoder.blocks.{}.ffn_norm",
            "transformer.h.{}.mlp.c_fc": "encoder.blocks.{}.ffn.up",
            "transformer.h.{}.mlp.c_proj": "encoder.blocks.{}.ffn.output",
            "transformer.ln_f": "encoder.norm",
            "lm_head": "heads.lm",
        },
        base_prefix="transformer.",
        transposed=True,
        copies={"embd_pdrop": "dropout", "attn_pdrop": "dropout"},
        derived=r"\.attn\.(masked_)?bias$",
    ),
}


def to_hf_config(shape: Architecture) -> dict[str, Any]:
    family = HF_FAMILIES[shape.family]
    ours = shape.model_dump()
    if shape.activation == "gelu_fast":
        ours["activation"] = "gelu_new"
    config = {key: ours[name] for name, (key, _) in family.settings.items()}
    config |= {key: ours[name] for key, name in family.copies.items()}
    if shape.positions == "rotary":
        scaling = ours["rope_scaling"] or {"type": "default"}
        kind = scaling.pop("type")
        scaling = {"factor": scaling["factor"]} if kind == "linear" else scaling
        config["rope_parameters"] = {"rope_type": kind, "rope_theta": shape.rope_base, **scaling}
        # Readers older than transformers 5 know only these two, and would ignore the one above.
        config["rope_theta"] = shape.rope_base
        config["rope_scaling"] = {"rope_type": kind, **scaling} if scaling else None
    return {"architectures": [family.class_name], "model_type": shape.family, **config}


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    base = rope.pop("rope_theta", config.get("rope_theta", 10_000.0))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    return {
        "rope_base": base,
        "rope_scaling": None if kind == "default" else {"type": kind, **rope},
    }


def from_hf_config(config: Mapping[str, Any], place: str) -> Architecture:
    kind = config.get("model_type")
    if kind not in HF_FAMILIES:
        raise UserError(
            f"{place}: the model type {kind!r} is not supported. "
            f"Use a model of one of these types: {', '.join(HF_FAMILIES)}."
        )
    values = {"family": kind, **FAMILIES[kind]}
    for name, (key, default) in HF_FAMILIES[kind].settings.items():
        values[name] = config.get(key, default)
        if values[name] is _NEEDED:
            raise UserError(f"{place} has no {key}. Restore the file.")
    try:
        values["kv_heads"] = values.get("kv_heads") or values["heads"]
        values["head_width"] = values.get("head_width") or values["width"] // values["heads"]
        values["ffn_width"] = values["ffn_width"] or 4 * values["width"]
        values["activation"] = _ACTIVATIONS.get(values["activation"], values["activation"])
        rotary = values.get("positions") != "learned"
        return Architecture.parse(values | (_rope(config) if rotary else {}))
    except (UserError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{place} describes a model that is not supported. {error}") from None
