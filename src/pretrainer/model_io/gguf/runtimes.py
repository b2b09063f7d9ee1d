"""Chooses the architecture in llama.cpp that computes a causal language model.

The choice follows from the model's settings and not from its family, because users can change most
of a family's settings.
"""

from dataclasses import dataclass
from typing import Any

from pretrainer.model_io.gguf.layout import refusal, require_settings
from pretrainer.models.architecture import Architecture


@dataclass(frozen=True)
class Runtime:
    """One of llama.cpp's architectures, described by the settings that it can compute."""

    name: str
    fixed: dict[str, Any]  # the settings that need another value than their default
    free: tuple[str, ...]  # the settings that may have any value
    interleaved: bool = False  # RoPE pairs neighbouring dimensions, and not a head's two halves
    can_tie: bool = True  # the embeddings serve as the output head if there is none


# `decoders.py` folds most of these into the weights. A logit cap is approximated.
_FREE = (
    *("tie_embeddings", "scale_embeddings", "attention_scale", "scale_outputs", "qk_gain"),
    *("window", "norm_bias", "attention_bias", "attention_output_bias", "attention_key_bias"),
)
_ROTARY = (
    *(*_FREE, "norm", "embedding_norm", "logit_cap"),
    *("rope_base", "rope_scaling", "rope_reversed"),
)
_SWIGLU = {"activation": "silu", "gated": True}
_GELU = {"activation": "gelu_fast", "norm": "layer"}

LLAMA = Runtime("llama", _SWIGLU, (*_ROTARY, "ffn_bias"), interleaved=True)
QWEN2 = Runtime("qwen2", _SWIGLU, _ROTARY)
QWEN3 = Runtime("qwen3", _SWIGLU | {"qk_norm": True}, _ROTARY)
_EXPERTS = ("experts", "active_experts", "expert_width")
MIXTRAL = Runtime("llama", _SWIGLU, (*_ROTARY, *_EXPERTS), interleaved=True)
QWEN3_MOE = Runtime("qwen3moe", QWEN3.fixed, (*_ROTARY, *_EXPERTS))
OLMOE = Runtime(
    "olmoe",
    QWEN3.fixed | {"qk_norm_across_heads": True, "normalize_routing": False},
    (*(key for key in _ROTARY if key != "attention_bias"), *_EXPERTS),
    can_tie=False,
)
APERTUS = Runtime("apertus", {"activation": "relu2", "qk_norm": True}, _ROTARY, can_tie=False)
ARCEE = Runtime("arcee", {"activation": "relu2"}, _ROTARY, interleaved=True)
GPT2 = Runtime("gpt2", _GELU | {"positions": ("learned",)}, (*_FREE, "ffn_bias"))
BLOOM = Runtime(
    "bloom", _GELU | {"positions": ("alibi",), "embedding_norm": True}, (*_FREE, "ffn_bias")
)


def _nearest(arch: Architecture) -> Runtime:
    attention, scaling = arch.attention, arch.positions.rope_scaling
    if arch.moe.num_experts and arch.norm.kind != "layer":
        if attention.qk_norm:
            return OLMOE if attention.qk_norm_across_heads else QWEN3_MOE
        return MIXTRAL
    if arch.norm.kind == "layer":
        return BLOOM if "alibi" in arch.positions.kinds else GPT2
    if not arch.ffn.gated and arch.ffn.activation != "silu":
        return APERTUS if attention.qk_norm else ARCEE
    if attention.qk_norm:
        return QWEN3
    # llama.cpp's llama computes every Qwen2, including those that its qwen2 cannot.
    is_plain_qwen2 = (
        arch.family == "qwen2"
        and attention.num_heads * attention.head_dim == arch.hidden_size
        and not (attention.output_bias or arch.ffn.bias or (scaling and scaling.type == "llama3"))
    )
    return QWEN2 if is_plain_qwen2 else LLAMA


def _require_causal_lm(arch: Architecture) -> None:
    if arch.modality != "text":
        raise refusal(f"it reads {arch.modality}, and only text models are covered")
    if arch.decoder_layers:
        raise refusal("it is an encoder-decoder, and only decoders and BERT encoders are covered")
    if arch.encoder != "transformer":
        raise refusal(f"llama.cpp has no model.encoder={arch.encoder}")
    if arch.mask != "causal":
        raise refusal(f"it has model.mask={arch.mask}, and llama.cpp generates with a causal mask")
    if arch.head.kinds != ("lm",):
        heads = " and ".join(arch.head.kinds) or "none"
        raise refusal(f"its output head is {heads}, and llama.cpp needs one for the next token")


def choose_runtime(arch: Architecture) -> Runtime:
    """Return the architecture that computes `arch`, or raise a UserError that names a setting."""
    _require_causal_lm(arch)
    runtime, attention = _nearest(arch), arch.attention
    if arch.moe.num_experts and arch.head.logit_cap:
        raise refusal("it has a logit cap, which is approximated only for a dense model")
    require_settings(arch, runtime.name, runtime.fixed, runtime.free)
    if runtime in (QWEN3, QWEN3_MOE, ARCEE) and attention.bias and attention.output_bias:
        raise refusal(f"llama.cpp's {runtime.name} has no output bias (model.attention_bias)")
    if (
        runtime in (GPT2, BLOOM, OLMOE)
        and attention.num_heads * attention.head_dim != arch.hidden_size
    ):
        raise refusal(f"llama.cpp's {runtime.name} needs model.head_width to be width / heads")
    if runtime is OLMOE and attention.num_kv_heads != attention.num_heads:
        raise refusal("llama.cpp's olmoe needs model.kv_heads to equal model.heads")
    return runtime
