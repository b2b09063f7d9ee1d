"""T5, T5 v1.1, BART, Pegasus and Speech2Text."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pretrainer.media.config import STRIDE
from pretrainer.models.architecture import Architecture
from pretrainer.models.families.mapping import (
    BRANCHES,
    DECODER_BLOCK,
    ENCODER_BLOCK,
    Family,
    Output,
    Values,
    attention,
    hf_value,
    in_layers,
)

_COPIES_OF_SHARED = r"(en|de)coder\.embed_tokens\.weight$"
_POSITIONS = tuple(f"model.{stack}.embed_positions.weight" for stack in ("encoder", "decoder"))
_LAST_NORMS = {f"model.{stack}.layer_norm": f"{stack}.norm" for stack in ("encoder", "decoder")}


def _t5_block(decodes: bool) -> Values:
    last = f"layer.{1 + decodes}"
    cross = attention("layer.1.EncDecAttention", "q k v o", "cross")
    return {
        **attention("layer.0.SelfAttention", "q k v o"),
        "layer.0.layer_norm": "attention_norm",
        **(cross | {"layer.1.layer_norm": "cross_norm"} if decodes else {}),
        f"{last}.DenseReluDense.wi_0": "ffn.gate",
        f"{last}.DenseReluDense.wo": "ffn.output",
        f"{last}.layer_norm": "ffn_norm",
    }


def _write_t5(arch: Architecture) -> Values:
    name = hf_value(arch, "activation")
    if arch.ffn.gated:
        name = "gated-gelu" if arch.ffn.activation == "gelu_fast" else f"gated-{name}"
    return {"feed_forward_proj": name, "is_encoder_decoder": True}


def _read_t5(config: Mapping[str, Any], names: list[str]) -> Values:
    """transformers 5 saves every T5 as tied, with the difference in `scale_decoder_outputs`."""
    kind = config.get("feed_forward_proj", "relu")
    scaled = config.get("scale_decoder_outputs", config.get("tie_word_embeddings") is not False)
    gated = kind.startswith("gated-")
    return {
        "family": "t5-v1_1" if gated else "t5",
        "gated": gated,
        "activation": "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"),
        "scale_outputs": scaled,
        "tie_embeddings": scaled or "lm_head.weight" not in names,
        "decoder_layers": config.get("num_decoder_layers") or config.get("num_layers", 6),
    }


def _t5(up: str) -> Family:
    modules: Values = {"shared": "embedding.tokens"}
    for stack, block in (("encoder", ENCODER_BLOCK), ("decoder", DECODER_BLOCK)):
        decodes = stack == "decoder"
        parts = _t5_block(decodes) | {f"layer.{1 + decodes}.DenseReluDense.{up}": "ffn.up"}
        modules |= in_layers(f"{stack}.block.{{}}", block, parts) | {
            f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias": f"{stack}.distances",
            f"{stack}.final_layer_norm": f"{stack}.norm",
        }
    return Family(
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
        {"lm": Output("T5ForConditionalGeneration", "", {"lm_head": "heads.lm"})},
        objective="t5",
        dropouts={"dropout_rate": (0.1, ("embedding", "attention", *BRANCHES))},
        twins={"shared.weight": "encoder.embed_tokens.weight"},
        unused=rf"{_COPIES_OF_SHARED}|EncDecAttention\.relative_attention_bias",
        write=_write_t5,
        read=_read_t5,
    )


def _bart(model_type: str, name: str, objective: str, ends: Values, **more: Any) -> Family:
    block = attention("self_attn", "q_proj k_proj v_proj out_proj") | {
        "self_attn_layer_norm": "attention_norm",
        "fc1": "ffn.up",
        "fc2": "ffn.output",
        "final_layer_norm": "ffn_norm",
    }
    cross = attention("encoder_attn", "q_proj k_proj v_proj out_proj", "cross")
    cross["encoder_attn_layer_norm"] = "cross_norm"
    head = {"lm_head.weight": "heads.lm.weight", "final_logits_bias": "heads.lm.bias"}
    return Family(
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
            **ends,
        },
        {"lm": Output(f"{name}ForConditionalGeneration", "", head)},
        base_prefix="model.",
        objective=objective,
        copies={"decoder_attention_heads": "heads", "decoder_ffn_dim": "ffn_width"},
        dropouts={
            "dropout": (0.1, ("embedding", *BRANCHES)),
            "attention_dropout": (0.0, ("attention",)),
            "activation_dropout": (0.0, ("activation",)),
        },
        storage={"final_logits_bias": "row", "embed_positions": "offset"},
        twins={"model.shared.weight": "model.decoder.embed_tokens.weight"},
        unused=rf"{_COPIES_OF_SHARED}|\.version$|embed_positions",
        write=lambda arch: {"is_encoder_decoder": True, "forced_eos_token_id": None},
        **more,
    )


def _write_speech(arch: Architecture) -> Values:
    speech = arch.embedding.speech
    assert speech is not None
    return {
        "is_encoder_decoder": True,
        "max_source_positions": STRIDE * arch.max_positions,
        "input_feat_per_channel": speech.bins,
        "conv_channels": speech.channels,
        "conv_kernel_sizes": speech.kernel_sizes,
    }


def _read_speech(config: Mapping[str, Any], names: list[str]) -> Values:
    speech = {
        "bins": config.get("input_feat_per_channel", 80) * config.get("input_channels", 1),
        "channels": config.get("conv_channels", 1024),
        "kernel_sizes": config.get("conv_kernel_sizes", (5, 5)),
    }
    return {"speech": speech}


def _speech_to_text() -> Family:
    convolutions = {"model.encoder.conv.conv_layers.{}": "embedding.convolutions.{}"}
    like = _bart("speech_to_text", "Speech2Text", "s2t", _LAST_NORMS | convolutions)
    modules = {theirs: ours for theirs, ours in like.modules.items() if theirs != "model.shared"}

    def form(number: int) -> Any:
        return lambda arch, _: arch.embedding.speech.forms(arch.hidden_size)[number]

    return replace(
        like,
        settings={
            **like.settings,
            "vocab_size": ("vocab_size", 10000),
            "decoder_layers": ("decoder_layers", 6),
            "width": ("d_model", 256),
            "heads": ("encoder_attention_heads", 4),
            "ffn_width": ("encoder_ffn_dim", 2048),
            "max_positions": ("max_target_positions", 1024),
            "activation": ("activation_function", "relu"),
            "scale_embeddings": ("scale_embedding", True),
            "tie_embeddings": ("tie_word_embeddings", True),
        },
        modules=modules | {"model.decoder.embed_tokens": "target_embedding.tokens"},
        forms={rf"conv_layers\.{number}\.weight$": form(number) for number in range(2)},
        twins={},
        write=_write_speech,
        read=_read_speech,
        with_ids=lambda config, ids: {**config, **ids, "pad_token_id": 1},  # as its encoder needs
    )


TABLES = {
    "t5": _t5("wi"),
    "t5-v1_1": _t5("wi_1"),
    "bart": _bart(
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
    "pegasus": _bart("pegasus", "Pegasus", "gsg", _LAST_NORMS, sinusoid_tables=_POSITIONS),
    "speech_to_text": _speech_to_text(),
}
