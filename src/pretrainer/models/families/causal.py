"""The decoder-only families: NanoChat, Llama, Mistral, Qwen, GPT-2 and BLOOM."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pretrainer.models.architecture import Architecture
from pretrainer.models.families.mapping import (
    BRANCHES,
    ENCODER_BLOCK,
    FUSED_QKV,
    LAYER_NORM_AND_BIASES,
    REQUIRED,
    Family,
    HFHead,
    HFMapping,
    Values,
    attention_modules,
    in_layers,
    token_heads,
)
from pretrainer.models.rope_scaling import read_rope
from pretrainer.nn.config import Head

NANOCHAT = {
    "activation": "relu2",
    "norm": "plain_rms",
    "embedding_norm": True,
    "qk_norm": True,
    "rope_reversed": True,
    "logit_cap": 15.0,
    "init": "zero_output",
}
_LLAMA = {"gated": True, "activation": "silu", "classifier": "bare"}
_GPT2 = LAYER_NORM_AND_BIASES | {
    "activation": "gelu_fast",
    "tie_embeddings": True,
    "init": "scaled",
    "classifier": "bare",
}


def _lm_head(class_name: str) -> dict[Head, HFHead]:
    return {"lm": HFHead(class_name, "", {"lm_head": "heads.lm"})}


def _heads(class_name: str, tag_module: str = "score") -> dict[Head, HFHead]:
    """Return the language modelling, classification and tagging heads of a causal LM class."""
    prefix = re.sub("ForCausalLM|LMHeadModel", "", class_name)
    classifier = HFHead(
        f"{prefix}ForSequenceClassification", "score.", {"score": "heads.cls.output"}
    )
    return {
        **_lm_head(class_name),
        "cls": classifier,
        "tag": token_heads(prefix, tag_module)["tag"],
    }


def _write_rope(arch: Architecture) -> Values:
    base, scaling = arch.positions.rope_base, arch.positions.rope_scaling
    parameters = scaling.parameters() if scaling else None
    values: Values = {
        "rope_parameters": {"rope_theta": base} | (parameters or {"rope_type": "default"}),
        # Versions before transformers 5 ignore `rope_parameters` and read these two keys.
        "rope_theta": base,
        "rope_scaling": parameters,
    }
    if scaling and scaling.type == "dynamic":
        values["max_position_embeddings"] = scaling.original_max_position_embeddings
    return values


def _read_rope(length: tuple[str, int], config: Mapping[str, Any], names: list[str]) -> Values:
    """Read the RoPE settings. `length` is the HF key for the context length, and its default."""
    if config.get("use_sliding_window"):
        raise ValueError("It has a sliding window in some layers.")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {"rope_theta": config.get("rope_theta", 10_000.0), **rope}
    return read_rope(rope, config.get(*length))


def _rotary(
    model_type: str,
    class_name: str,
    settings: Values,
    block: Values,
    modules: Values,
    heads: Callable[[str], dict[Head, HFHead]] = _heads,
) -> HFMapping:
    """Return the mapping of a model with RoPE and with Llama's names for attention.

    The arguments add `settings`, the other modules of each `block`, and `modules` outside the
    blocks.
    """
    length = settings.get("max_positions", ("max_position_embeddings", 2048))
    return HFMapping(
        model_type,
        {
            "vocab_size": ("vocab_size", REQUIRED),
            "layers": ("num_hidden_layers", REQUIRED),
            "width": ("hidden_size", REQUIRED),
            "heads": ("num_attention_heads", REQUIRED),
            "ffn_width": ("intermediate_size", REQUIRED),
            "kv_heads": ("num_key_value_heads", None),
            "head_width": ("head_dim", None),
            "max_positions": length,
            "norm_eps": ("rms_norm_eps", 1e-6),
            "tie_embeddings": ("tie_word_embeddings", False),
            **settings,
        },
        {
            "model.embed_tokens": "embedding.tokens",
            **in_layers(
                "model.layers.{}",
                ENCODER_BLOCK,
                attention_modules("self_attn", "q_proj k_proj v_proj o_proj") | block,
            ),
            **modules,
        },
        heads(class_name),
        base_prefix="model.",
        dropouts={"attention_dropout": (0.0, ("attention",))},
        write=_write_rope,
        read=partial(_read_rope, length),
    )


def _read_bloom(config: Mapping[str, Any], names: list[str]) -> Values:
    """Read the two sizes that the first BLOOM configs stored under other keys."""
    older = {"width": config.get("n_embed"), "heads": config.get("num_attention_heads")}
    return {name: value for name, value in older.items() if value}


def like_llama(model_type: str, class_name: str, settings: Values, block: Values) -> HFMapping:
    block = block | {
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn.gate",
        "mlp.up_proj": "ffn.up",
        "mlp.down_proj": "ffn.output",
    }
    settings = settings | {"activation": ("hidden_act", "silu")}
    return _rotary(model_type, class_name, settings, block, {"model.norm": "encoder.norm"})


_BIAS = {"attention_bias": ("attention_bias", False)}
_QWEN = {
    "max_positions": ("max_position_embeddings", 32768),
    "kv_heads": ("num_key_value_heads", 32),
}
ENTRIES = {
    "nanochat": Family(
        NANOCHAT,
        _rotary(
            "nanochat",
            "NanoChatForCausalLM",
            _BIAS
            | {
                "activation": ("hidden_act", "relu2"),
                "logit_cap": ("final_logit_softcapping", 15.0),
            },
            {"mlp.fc1": "ffn.up", "mlp.fc2": "ffn.output"},
            {},
            heads=_lm_head,
        ),
    ),
    "llama": Family(
        _LLAMA,
        like_llama("llama", "LlamaForCausalLM", _BIAS | {"ffn_bias": ("mlp_bias", False)}, {}),
    ),
    "mistral": Family(
        _LLAMA,
        like_llama(
            "mistral",
            "MistralForCausalLM",
            {
                "window": ("sliding_window", 4096),
                "kv_heads": ("num_key_value_heads", 8),
                "max_positions": ("max_position_embeddings", 131072),
            },
            {},
        ),
    ),
    "qwen2": Family(
        _LLAMA | {"attention_bias": True, "attention_output_bias": False},
        like_llama("qwen2", "Qwen2ForCausalLM", _QWEN, {}),
    ),
    "qwen3": Family(
        _LLAMA | {"qk_norm": True, "qk_gain": True},
        like_llama(
            "qwen3",
            "Qwen3ForCausalLM",
            _BIAS | _QWEN | {"head_width": ("head_dim", 128)},
            {"self_attn.q_norm": "attention.query_norm", "self_attn.k_norm": "attention.key_norm"},
        ),
        # With no norm after them, larger embeddings would drown the blocks' first outputs.
        from_scratch={"init": "zero_output", "embedding_std": 0.3},
    ),
    "gpt2": Family(
        _GPT2 | {"positions": "learned"},
        HFMapping(
            "gpt2",
            {
                "vocab_size": ("vocab_size", 50257),
                "layers": ("n_layer", 12),
                "width": ("n_embd", 768),
                "heads": ("n_head", 12),
                "ffn_width": ("n_inner", None),
                "max_positions": ("n_positions", 1024),
                "norm_eps": ("layer_norm_epsilon", 1e-5),
                "activation": ("activation_function", "gelu_new"),
                "tie_embeddings": ("tie_word_embeddings", True),
            },
            {
                "transformer.wte": "embedding.tokens",
                "transformer.wpe": "embedding.positions",
                **in_layers(
                    "transformer.h.{}",
                    ENCODER_BLOCK,
                    {
                        "ln_1": "attention_norm",
                        "attn.c_attn": FUSED_QKV,
                        "attn.c_proj": "attention.output",
                        "ln_2": "ffn_norm",
                        "mlp.c_fc": "ffn.up",
                        "mlp.c_proj": "ffn.output",
                    },
                ),
                "transformer.ln_f": "encoder.norm",
            },
            _heads("GPT2LMHeadModel", "classifier"),
            base_prefix="transformer.",
            dropouts={
                "resid_pdrop": (0.1, BRANCHES),
                "embd_pdrop": (0.1, ("embedding",)),
                "attn_pdrop": (0.1, ("attention",)),
            },
            storage={r"\.c_\w+\.weight$": "transposed"},
            unused=r"\.attn\.(masked_)?bias$",
        ),
    ),
    "bloom": Family(
        _GPT2 | {"positions": "alibi", "embedding_norm": True},
        HFMapping(
            "bloom",
            {
                "vocab_size": ("vocab_size", 250880),
                "layers": ("n_layer", 2),
                "width": ("hidden_size", 64),
                "heads": ("n_head", 8),
                "max_positions": ("seq_length", 2048),
                "norm_eps": ("layer_norm_epsilon", 1e-5),
                "tie_embeddings": ("tie_word_embeddings", True),
            },
            {
                "transformer.word_embeddings": "embedding.tokens",
                "transformer.word_embeddings_layernorm": "embedding.norm",
                **in_layers(
                    "transformer.h.{}",
                    ENCODER_BLOCK,
                    {
                        "input_layernorm": "attention_norm",
                        "self_attention.query_key_value": FUSED_QKV,
                        "self_attention.dense": "attention.output",
                        "post_attention_layernorm": "ffn_norm",
                        "mlp.dense_h_to_4h": "ffn.up",
                        "mlp.dense_4h_to_h": "ffn.output",
                    },
                ),
                "transformer.ln_f": "encoder.norm",
            },
            _heads("BloomForCausalLM", "classifier"),
            base_prefix="transformer.",
            dropouts={
                "hidden_dropout": (0.0, (*BRANCHES, "classifier")),
                "attention_dropout": (0.0, ("attention",)),
            },
            storage={r"\.query_key_value\.": "by_head"},
            read=_read_bloom,
        ),
    ),
}
