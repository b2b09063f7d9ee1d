"""Writes rotary positions and their scaling as llama.cpp reads them."""

import math

import numpy as np

from pretrainer.model_io.gguf.arrays import constant
from pretrainer.model_io.gguf.layout import Layout, refusal
from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import AttentionConfig, RopeScaling

_READ_FREQUENCY_FACTORS = ("llama", "apertus", "arcee")  # the others ignore `rope_freqs`


def _llama3_factors(scaling: RopeScaling, head_dim: int, base: float) -> np.ndarray:
    """Return the number by which Llama 3's scaling divides each pair's frequency."""
    frequencies = base ** -(np.arange(0, head_dim, 2) / head_dim)
    turns = frequencies * (scaling.original_max_position_embeddings or 0) / (2 * math.pi)
    bounds = scaling.low_freq_factor, scaling.high_freq_factor
    return 1 / np.interp(turns, bounds, (1 / scaling.factor, 1))


def _usual_attention_factor(scaling: RopeScaling) -> float:
    return 1 + 0.1 * math.log(scaling.factor)


def yarn_attention_factor(scaling: RopeScaling, attention: AttentionConfig) -> float:
    """Return the number by which YaRN in effect multiplies the queries and the keys."""
    if attention.qk_norm and not attention.qk_norm_weight:
        return 1.0  # this norm comes after the rotation, and so undoes any factor
    return scaling.attention_factor or _usual_attention_factor(scaling)


def _add_yarn(layout: Layout, scaling: RopeScaling, attention: AttentionConfig) -> None:
    for key in ("beta_fast", "beta_slow", "truncate"):
        if getattr(scaling, key) != RopeScaling.model_fields[key].default:
            raise refusal(f"llama.cpp does not read YaRN's {key} (model.rope_scaling) from a file")
    layout.metadata |= {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": float(scaling.factor),
        "rope.scaling.original_context_length": scaling.original_max_position_embeddings or 0,
    }
    # llama.cpp multiplies the stored number with YaRN's usual factor.
    factor, usual = yarn_attention_factor(scaling, attention), _usual_attention_factor(scaling)
    if factor != usual:
        layout.metadata["rope.scaling.attn_factor"] = factor / usual


def add_rope(layout: Layout, arch: Architecture) -> None:
    head_dim, base = arch.attention.head_dim, float(arch.positions.rope_base)
    layout.metadata |= {"rope.freq_base": base, "rope.dimension_count": head_dim}
    if (scaling := arch.positions.rope_scaling) is None:
        return
    if scaling.type == "linear":
        layout.metadata["rope.scaling.type"] = "linear"
        layout.metadata["rope.scaling.factor"] = float(scaling.factor)
    elif scaling.type == "yarn":
        _add_yarn(layout, scaling, arch.attention)
    elif scaling.type == "dynamic":  # it changes nothing within the original context
        original = scaling.original_max_position_embeddings or 0
        layout.limit_context(original, "llama.cpp has no dynamic RoPE scaling")
    elif scaling.type == "llama3" and layout.architecture in _READ_FREQUENCY_FACTORS:
        layout.tensors["rope_freqs.weight"] = constant(_llama3_factors(scaling, head_dim, base))
    else:
        raise refusal(
            f"llama.cpp's {layout.architecture} has no RoPE scaling of the type {scaling.type} "
            "(model.rope_scaling)",
            "Train with the type yarn or linear, or export it to a folder instead.",
        )
