"""Families and sizes: the presets that an Architecture is made from."""

from typing import Any

FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"gated": True, "activation": "silu", "norm": "rms", "norm_eps": 1e-6},
    "gpt2": {
        "activation": "gelu_fast",
        "norm": "layer",
        "norm_eps": 1e-5,
        "positions": "learned",
        "attention_bias": True,
        "ffn_bias": True,
        "tie_embeddings": True,
        "init": "scaled",
    },
    "nanochat": {
        "activation": "relu2",
        "norm": "plain_rms",
        "norm_eps": 1e-6,
        "embedding_norm": True,
        "qk_norm": True,
        "rope_reversed": True,
        "logit_cap": 15.0,
        "init": "zero_output",
    },
}

# (layers, width)
SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (8, 512),
    "124m": (12, 768),
    "350m": (24, 1024),
    "1b": (20, 2048),
    "3b": (26, 3072),
    "7b": (32, 4096),
}
