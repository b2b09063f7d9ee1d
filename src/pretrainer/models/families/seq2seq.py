"""The encoder-decoder families for text: T5, T5 v1.1, BART and Pegasus."""

from collections.abc import Mapping
from typing import Any

from pretrainer.models.architecture import Architecture
from pretrainer.models.families.encoders import POST_NORM
from pretrainer.models.families.mapping import (
    BRANCHES,
    DECODER_BLOCK,
    ENCODER_BLOCK,
    Family,
    HFHead,
    HFMapping,
    Values,
    attention_modules,
    hf_value,
    in_layers,
)

_T5 = {
    "mask": "fully_visible",
    "positions": "relative",
    "attention_scale": False,
    "init": "zero_output",
}
_COPIES_OF_SHARED = r"(en|de)coder\.embed_tokens\.weight$"
_POSITIONS = tuple(f"model.{stack}.embed_positions.weight" for stack in ("encoder", "decoder"))
FINAL_NORMS = {f"model.{stack}.layer_norm": f"{stack}.norm" for stack in ("encoder", "decoder")}


def _t5_block(is_decoder: bool, up_name: str) -> Values:
    block = attention_modules("layer.0.SelfAttention", "q k v o")
    block["layer.0.layer_norm"] = "attention_norm"
    if is_decoder:
        block |= attention_modules("layer.1.EncDecAttention", "q k v o", "cross")
        block["layer.1.layer_norm"] = "cross_norm"
    ffn = "layer.2" if is_decoder else "layer.1"
    return block | {
        f"{ffn}.DenseReluDense.wi_0": "ffn.gate",
        f"{ffn}.DenseReluDense.wo": "ffn.output",
        f"{ffn}.layer_norm": "ffn_norm",
        f"{ffn}.DenseReluDense.{up_name}": "ffn.up",
    }


def _write_t5(arch: Architecture) -> Values:
    name = hf_value(arch, "activation")
    if arch.ffn.gated:
        name = "gated-gelu" if arch.ffn.activation == "gelu_fast" else f"gated-{name}"
    return {"feed_forward_proj": name, "is_encoder_decoder": True}


def _read_t5(config: Mapping[str, Any], names: list[str]) -> Values:
    """Read the T5 variant, the activation and the weight tying from a config.

    transformers 5 saves every T5 as tied, and records the difference in `scale_decoder_outputs`.
    """
    projection = config.get("feed_forward_proj", "relu")
    scaled = config.get("scale_decoder_outputs", config.get("tie_word_embeddings") is not False)
    gated = projection.startswith("gated-")
    return {
        "family": "t5-v1_1" if gated else "t5",
        "gated": gated,
        "activation": "gelu_new"
        if projection == "gated-gelu"
        else projection.removeprefix("gated-"),
        "scale_outputs": scaled,
        "tie_embeddings": scaled or "lm_head.weight" not in names,
        "decoder_layers": config.get("num_decoder_layers") or config.get("num_layers", 6),
    }


def _t5(up_name: str) -> HFMapping:
    """Return T5's mapping. `up_name` is the HF name of the feed-forward's up projection."""
    modules: Values = {"shared": "embedding.tokens"}
    for stack, block in (("encoder", ENCODER_BLOCK), ("decoder", DECODER_BLOCK)):
        parts = _t5_block(stack == "decoder", up_name)
        modules |= in_layers(f"{stack}.block.{{}}", block, parts) | {
            f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias": f"{stack}.distances",
            f"{stack}.final_layer_norm": f"{stack}.norm",
        }
    return HFMapping(
        "t5",
        {
            "vocab_size": ("vocab_size", 32128),
            "layers": ("num_layers", 6),
            "decoder_layers": ("num_decoder_layers", None),
            "width": ("d_model", 512),
            "heads": ("num_heads", 8),
            "head_width": ("d_kv", 64),
            "ffn_width": ("d_ff", 2048),
            "max_positions": ("n_positions", 512),
            "relative_buckets": ("relative_attention_num_buckets", 32),
            "relative_distance": ("relative_attention_max_distance", 128),
            "norm_eps": ("layer_norm_epsilon", 1e-6),
            "tie_embeddings": ("tie_word_embeddings", True),
        },
        modules,
        {"lm": HFHead("T5ForConditionalGeneration", "", {"lm_head": "heads.lm"})},
        objective="t5",
        dropouts={"dropout_rate": (0.1, ("embedding", "attention", *BRANCHES))},
        aliases={"shared.weight": "encoder.embed_tokens.weight"},
        unused=rf"{_COPIES_OF_SHARED}|EncDecAttention\.relative_attention_bias",
        write=_write_t5,
        read=_read_t5,
    )


def bart_like(
    model_type: str, class_prefix: str, objective: str, outer_modules: Values, **fields: Any
) -> HFMapping:
    """Return the mapping of a model with BART's blocks.

    `outer_modules` lie outside the blocks, and `fields` are passed on to `HFMapping`.
    """
    block = attention_modules("self_attn", "q_proj k_proj v_proj out_proj") | {
        "self_attn_layer_norm": "attention_norm",
        "fc1": "ffn.up",
        "fc2": "ffn.output",
        "final_layer_norm": "ffn_norm",
    }
    cross = attention_modules("encoder_attn", "q_proj k_proj v_proj out_proj", "cross")
    cross["encoder_attn_layer_norm"] = "cross_norm"
    head = {"lm_head.weight": "heads.lm.weight", "final_logits_bias": "heads.lm.bias"}
    return HFMapping(
        model_type,
        {
            "vocab_size": ("vocab_size", 50265),
            "layers": ("encoder_layers", 12),
            "decoder_layers": ("decoder_layers", 12),
            "width": ("d_model", 1024),
            "heads": ("encoder_attention_heads", 16),
            "ffn_width": ("encoder_ffn_dim", 4096),
            "max_positions": ("max_position_embeddings", 1024),
            "activation": ("activation_function", "gelu"),
            "scale_embeddings": ("scale_embedding", False),
        },
        {
            "model.shared": "embedding.tokens",
            **in_layers("model.encoder.layers.{}", ENCODER_BLOCK, block),
            **in_layers("model.decoder.layers.{}", DECODER_BLOCK, block | cross),
            **outer_modules,
        },
        {"lm": HFHead(f"{class_prefix}ForConditionalGeneration", "", head)},
        base_prefix="model.",
        objective=objective,
        duplicate_keys={"decoder_attention_heads": "heads", "decoder_ffn_dim": "ffn_width"},
        dropouts={
            "dropout": (0.1, ("embedding", *BRANCHES)),
            "attention_dropout": (0.0, ("attention",)),
            "activation_dropout": (0.0, ("activation",)),
        },
        storage={"final_logits_bias": "row", "embed_positions": "offset"},
        aliases={"model.shared.weight": "model.decoder.embed_tokens.weight"},
        unused=rf"{_COPIES_OF_SHARED}|\.version$|embed_positions",
        write=lambda arch: {"is_encoder_decoder": True, "forced_eos_token_id": None},
        **fields,
    )


ENTRIES = {
    "t5": Family(
        _T5 | {"activation": "relu", "tie_embeddings": True, "scale_outputs": True}, _t5("wi")
    ),
    "t5-v1_1": Family(_T5 | {"activation": "gelu_fast", "gated": True}, _t5("wi_1")),
    "bart": Family(
        POST_NORM,
        bart_like(
            "bart",
            "Bart",
            "bart",
            {
                "model.encoder.embed_positions": "embedding.positions",
                "model.encoder.layernorm_embedding": "embedding.norm",
                "model.decoder.embed_positions": "target_embedding.positions",
                "model.decoder.layernorm_embedding": "target_embedding.norm",
            },
            offset=lambda config: 2,
        ),
    ),
    "pegasus": Family(
        POST_NORM
        | {
            "positions": "sinusoidal",
            "scale_embeddings": True,
            "norm_position": "pre",
            "embedding_norm": False,
            "activation": "relu",
        },
        bart_like("pegasus", "Pegasus", "gsg", FINAL_NORMS, sinusoid_weights=_POSITIONS),
    ),
}
