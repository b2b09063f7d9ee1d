"""The mixtures of experts: Qwen3-MoE, Mixtral and OLMoE.

model_io/mapping/expert_names.py pairs the experts' weights, of which a file may have one for each.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pretrainer.models.architecture import Architecture
from pretrainer.models.families import causal
from pretrainer.models.families.mapping import Family, HFExperts, HFMapping, Values
from pretrainer.nn.config import EXPERT_ALIGNMENT

DEFAULT_EXPERTS = 8
Config = Mapping[str, Any]
_COUNT_KEYS = ("num_experts", "num_local_experts")  # each class takes both
_QK_NORMS = {"self_attn.q_norm": "attention.query_norm", "self_attn.k_norm": "attention.key_norm"}
_ATTENTION_BIAS = {"attention_bias": ("attention_bias", False)}
_NORMALIZES = {"normalize_routing": ("norm_topk_prob", False)}


def _read_count(config: Config, default: int) -> Values:
    count = next((config[key] for key in _COUNT_KEYS if key in config), default)
    if not count:
        raise ValueError("It has no experts.")
    return {"experts": count}


def _read_qwen3_moe(config: Config) -> Values:
    step, listed = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    layers = range(config["num_hidden_layers"])
    dense_layers = [layer for layer in layers if layer in listed or (layer + 1) % step]
    return _read_count(config, 128) | {"dense_layers": dense_layers}


def _write_qwen3_moe(arch: Architecture) -> Values:
    return {
        "num_experts": arch.moe.num_experts,
        "mlp_only_layers": list(arch.moe.dense_layers),
        "decoder_sparse_step": 1,
    }


def _read_mixtral(config: Config) -> Values:
    if config.get("router_jitter_noise"):
        raise ValueError("It has router_jitter_noise.")
    return _read_count(config, 8) | {"expert_width": config["intermediate_size"]}


def _read_olmoe(config: Config) -> Values:
    # Its norms need the heads to be as wide together as the hidden states.
    sizes = {"expert_width": config["intermediate_size"], "head_width": None}
    return _read_count(config, 64) | sizes


def _write_kernel(arch: Architecture) -> Values:
    """Turn off the grouped matmuls of `transformers` if they would fail on these sizes."""
    if arch.hidden_size % EXPERT_ALIGNMENT or arch.moe.intermediate_size % EXPERT_ALIGNMENT:
        return {"experts_implementation": "eager"}
    return {}


def _with_experts(
    dense: HFMapping,
    read: Callable[[Config], Values],
    write: Callable[[Architecture], Values],
    names: HFExperts,
    rope_base: float = 10_000.0,
) -> HFMapping:
    """Add the experts' settings to a mapping. `rope_base` is the HF config's default."""
    return replace(
        dense,
        modules={**dense.modules, "model.layers.{}.mlp.gate": "encoder.blocks.{}.ffn.router"},
        experts=names,
        read=lambda config, weights: (
            dense.read({"rope_theta": rope_base, **config}, weights) | read(config)
        ),
        write=lambda arch: dense.write(arch) | write(arch) | _write_kernel(arch),
    )


_QWEN3_MOE = causal.like_llama(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    {
        **_ATTENTION_BIAS,
        **_NORMALIZES,
        "max_positions": ("max_position_embeddings", 32768),
        "kv_heads": ("num_key_value_heads", 4),
        "active_experts": ("num_experts_per_tok", 8),
        "expert_width": ("moe_intermediate_size", 768),
    },
    _QK_NORMS,
)
_MIXTRAL = causal.like_llama(
    "mixtral",
    "MixtralForCausalLM",
    {
        "window": ("sliding_window", None),
        "max_positions": ("max_position_embeddings", 131072),
        "kv_heads": ("num_key_value_heads", 8),
        "norm_eps": ("rms_norm_eps", 1e-5),
        "active_experts": ("num_experts_per_tok", 2),
    },
    {},
)
_OLMOE = causal.like_llama(
    "olmoe",
    "OlmoeForCausalLM",
    {
        **_ATTENTION_BIAS,
        **_NORMALIZES,
        "clip_qkv": ("clip_qkv", None),
        "max_positions": ("max_position_embeddings", 4096),
        "norm_eps": ("rms_norm_eps", 1e-5),
        "active_experts": ("num_experts_per_tok", 8),
    },
    _QK_NORMS,
)
_LLAMA, _QWEN3 = causal.ENTRIES["llama"], causal.ENTRIES["qwen3"]
_EXPERTS = {"experts": DEFAULT_EXPERTS}
ENTRIES = {
    "qwen3_moe": Family(
        _QWEN3.preset | _EXPERTS,
        _with_experts(_QWEN3_MOE, _read_qwen3_moe, _write_qwen3_moe, HFExperts()),
        from_scratch=_QWEN3.from_scratch,
    ),
    "mixtral": Family(
        _LLAMA.preset | _EXPERTS,
        _with_experts(
            _MIXTRAL,
            _read_mixtral,
            lambda arch: {"num_local_experts": arch.moe.num_experts},
            HFExperts("block_sparse_moe", gate="w1", up="w3", output="w2"),
            rope_base=1_000_000.0,
        ),
    ),
    "olmoe": Family(
        _QWEN3.preset | _EXPERTS | {"qk_norm_across_heads": True, "normalize_routing": False},
        _with_experts(
            replace(_OLMOE, heads={"lm": _OLMOE.heads["lm"]}),
            _read_olmoe,
            lambda arch: {"num_experts": arch.moe.num_experts},
            HFExperts(),
        ),
    ),
}
