"""Lays out a text encoder's weights as llama.cpp's `bert` or `modern-bert` expects them.

Both compute GELU by its tanh approximation, which is within 0.0005 of the exact function.
"""

import numpy as np

from pretrainer.model_io.gguf.arrays import concatenate, constant
from pretrainer.model_io.gguf.layout import Layout, refusal, require_settings
from pretrainer.model_io.gguf.weights import TOKENS, NativeWeights
from pretrainer.models.architecture import Architecture

_FIXED = {"mask": "fully_visible", "norm": "layer", "embedding_norm": True}
_BERT_FIXED = _FIXED | {"positions": ("learned",), "norm_position": "post"}
_MODERN_FIXED = _FIXED | {"gated": True, "norm_bias": False}
# The output heads are left out, so their settings do not matter.
_FREE = ("activation", "targets", "tie_embeddings", "head_bias", "scale_outputs", "logit_cap")
_BERT_FREE = (*_FREE, "segments", "norm_bias", "attention_bias", "ffn_bias")
_MODERN_FREE = (*_FREE, "first_norm", "rope_base", "local_layers")


def encoder_layout(arch: Architecture, weights: NativeWeights) -> Layout:
    """Return the layout of a bidirectional Transformer, without its output heads."""
    if arch.embedding.size or arch.share_layers:
        raise refusal("llama.cpp has no ALBERT, whose embeddings are projected and layers shared")
    free: tuple[str, ...]
    if "rotary" in arch.positions.kinds:
        name, fixed, free, add_body = "modern-bert", _MODERN_FIXED, _MODERN_FREE, _add_modernbert
    else:
        name, fixed, free, add_body = "bert", _BERT_FIXED, _BERT_FREE, _add_bert
    require_settings(arch, name, fixed, free)
    if arch.ffn.activation not in ("gelu", "gelu_fast"):
        raise refusal(f"it has model.activation={arch.ffn.activation}, and {name} needs gelu")
    heads = arch.attention.num_heads
    if (arch.attention.num_kv_heads, heads * arch.attention.head_dim) != (heads, arch.hidden_size):
        raise refusal(f"llama.cpp's {name} has neither model.kv_heads nor model.head_width")
    layout = Layout(name, arch.max_positions)
    layout.metadata |= {
        "vocab_size": arch.vocab_size,
        "embedding_length": arch.hidden_size,
        "block_count": arch.layers,
        "feed_forward_length": arch.ffn.intermediate_size,
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": float(arch.norm.eps),
        "attention.causal": False,
    }
    layout.tensors["token_embd.weight"] = weights.get(TOKENS, arch.vocab_size, arch.hidden_size)
    add_body(layout, arch, weights)
    return layout


def _add_bert(layout: Layout, arch: Architecture, weights: NativeWeights) -> None:
    """Add the post-norm encoder of BERT, RoBERTa and XLM-R."""
    size, inner, tensors = arch.hidden_size, arch.ffn.intermediate_size, layout.tensors

    def add(name: str, native: str, has_bias: bool, *shape: int) -> None:
        tensors[f"{name}.weight"] = weights.get(f"{native}.weight", *shape)
        zeros = constant(np.zeros(shape[0]))
        tensors[f"{name}.bias"] = weights.get(f"{native}.bias", shape[0]) if has_bias else zeros

    # The runtime gives every token the first type, as sentence-transformers does for one text.
    types = constant(np.zeros((1, size)))
    if arch.embedding.segments:
        types = weights.get("embedding.segments.weight", arch.embedding.segments, size)
    tensors["token_types.weight"] = types
    layout.metadata["/tokenizer.ggml.token_type_count"] = types.shape[0]
    # Native weights lack the rows that RoBERTa keeps before its first position.
    positions = weights.get("embedding.positions.weight", arch.max_positions, size)
    tensors["position_embd.weight"] = positions
    add("token_embd_norm", "embedding.norm", arch.norm.bias, size)
    for layer in range(arch.layers):
        block, native = f"blk.{layer}", f"encoder.blocks.{layer}"
        for name, part in {"q": "query", "k": "key", "v": "value", "output": "output"}.items():
            add(
                f"{block}.attn_{name}",
                f"{native}.attention.{part}",
                arch.attention.bias,
                size,
                size,
            )
        add(f"{block}.attn_output_norm", f"{native}.attention_norm", arch.norm.bias, size)
        add(f"{block}.ffn_up", f"{native}.ffn.up", arch.ffn.bias, inner, size)
        add(f"{block}.ffn_down", f"{native}.ffn.output", arch.ffn.bias, size, inner)
        add(f"{block}.layer_output_norm", f"{native}.ffn_norm", arch.norm.bias, size)


def _add_local_attention(layout: Layout, arch: Architecture) -> None:
    """Describe ModernBERT's local layers. The runtime makes every n-th layer a global one."""
    for period in range(2, arch.layers + 1):
        if set(arch.attention.local_layers) == {x for x in range(arch.layers) if x % period}:
            layout.metadata |= {
                "attention.sliding_window": 2 * arch.attention.local_distance,  # both sides
                "attention.sliding_window_pattern": period,
                "rope.freq_base_swa": float(arch.positions.local_rope_base),
            }
            return
    raise refusal(
        "llama.cpp's modern-bert needs global attention in every n-th layer from the first"
    )


def _add_modernbert(layout: Layout, arch: Architecture, weights: NativeWeights) -> None:
    """Add ModernBERT's pre-norm encoder, which has no biases."""
    size, inner = arch.hidden_size, arch.ffn.intermediate_size
    layout.metadata["rope.freq_base"] = float(arch.positions.rope_base)
    if arch.attention.local_layers:
        _add_local_attention(layout, arch)

    def add(name: str, natives: list[str], *shape: int) -> None:
        parts = [weights.get(f"{native}.weight", *shape) for native in natives]
        layout.tensors[f"{name}.weight"] = concatenate(*parts)

    add("token_embd_norm", ["embedding.norm"], size)
    for layer in range(arch.layers):
        block, native = f"blk.{layer}", f"encoder.blocks.{layer}"
        if layer > 0 or arch.norm.before_first_attention:
            add(f"{block}.attn_norm", [f"{native}.attention_norm"], size)
        projections = [f"{native}.attention.{part}" for part in ("query", "key", "value")]
        add(f"{block}.attn_qkv", projections, size, size)
        add(f"{block}.attn_output", [f"{native}.attention.output"], size, size)
        add(f"{block}.ffn_norm", [f"{native}.ffn_norm"], size)
        add(f"{block}.ffn_up", [f"{native}.ffn.gate", f"{native}.ffn.up"], inner, size)
        add(f"{block}.ffn_down", [f"{native}.ffn.output"], size, inner)
    add("output_norm", ["encoder.norm"], size)
