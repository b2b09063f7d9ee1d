"""Families and sizes: the presets that an Architecture is made from."""

from typing import Any

_LLAMA = {"gated": True, "activation": "silu", "classifier": "bare"}
_CLASSIC = {"norm": "layer", "norm_eps": 1e-5, "attention_bias": True, "ffn_bias": True}
_GPT2 = _CLASSIC | {"activation": "gelu_fast", "tie_embeddings": True, "init": "scaled"}
_GPT2 |= {"classifier": "bare"}
_BART = _CLASSIC | {
    "mask": "fully_visible",
    "positions": "learned",
    "norm_position": "post",
    "embedding_norm": True,
    "activation": "gelu",
    "tie_embeddings": True,
    "head_bias": True,
    "init": "zero_output",
}
_BERT = _BART | {"segments": 2, "norm_eps": 1e-12}
_T5 = {
    "mask": "fully_visible",
    "positions": "relative",
    "attention_scale": False,
    "init": "zero_output",
}
_VIT = _CLASSIC | {
    "mask": "fully_visible",
    "positions": "learned",
    "norm_eps": 1e-12,
    "activation": "gelu",
    "classifier": "linear",
    "init": "zero_output",
}

_NANOCHAT = {
    "activation": "relu2",
    "norm": "plain_rms",
    "embedding_norm": True,
    "qk_norm": True,
    "rope_reversed": True,
    "logit_cap": 15.0,
    "init": "zero_output",
}

FAMILIES: dict[str, dict[str, Any]] = {
    "nanochat": _NANOCHAT,
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA | {"attention_bias": True, "attention_output_bias": False},
    "qwen3": _LLAMA | {"qk_norm": True, "qk_gain": True},
    "gpt2": _GPT2 | {"positions": "learned"},
    "bloom": _GPT2 | {"positions": "alibi", "embedding_norm": True},
    "modernbert": {
        "mask": "fully_visible",
        "norm": "layer",
        "norm_eps": 1e-5,
        "norm_bias": False,
        "embedding_norm": True,
        "first_norm": False,
        "gated": True,
        "activation": "gelu",
        "tie_embeddings": True,
        "head_bias": True,
        "classifier": "transform",
        "pooling": "mean",
        "init": "zero_output",
    },
    "bert": _BERT,
    "roberta": _BART | {"segments": 1},
    "xlm-roberta": _BART | {"segments": 1},
    "albert": _BERT | {"activation": "gelu_fast", "share_layers": True, "embedding_width": 128},
    "t5": _T5 | {"activation": "relu", "tie_embeddings": True, "scale_outputs": True},
    "t5-v1_1": _T5 | {"activation": "gelu_fast", "gated": True},
    "bart": _BART,
    "pegasus": _BART
    | {
        "positions": "sinusoidal",
        "scale_embeddings": True,
        "norm_position": "pre",
        "embedding_norm": False,
        "activation": "relu",
    },
    "vit": _VIT,
    "beit": _VIT
    | {"attention_key_bias": False, "mean_first": True, "head_transform": False, "head_bias": True},
    "vilt": _VIT
    | {
        "embedding_norm": True,
        "segments": 2,
        "classifier": "score",
        "tie_embeddings": True,
        "head_bias": True,
    },
    "clip": _CLASSIC | {"positions": "learned", "activation": "quick_gelu", "init": "zero_output"},
    "dalle": _NANOCHAT | {"positions": ("learned", "rotary")},
    "speech_to_text": _CLASSIC
    | {
        "mask": "fully_visible",
        "positions": "sinusoidal",
        "sinusoids": "fairseq",
        "scale_embeddings": True,
        "activation": "relu",
        "tie_embeddings": True,
        "init": "zero_output",
    },
    # For recurrent and convolutional encoders, which know the order by themselves.
    "plain": _CLASSIC | {"positions": "none", "activation": "gelu", "init": "zero_output"},
}
# What the stream for images changes in a model that has one beside its text.
IMAGE_STREAM = {"mask": "fully_visible", "embedding_norm": True, "patch_bias": False}
# These serve nothing else.
FAMILY_MODALITIES = {
    "vit": "images",
    "beit": "images",
    "vilt": "text with images",
    "clip": "text beside images",
    "speech_to_text": "speech",
}
# The positions of these families' classes in `transformers` are counted from the pad token.
NEED_PAD = ("roberta", "xlm-roberta")

# (layers, width)
MODEL_SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (8, 512),
    "124m": (12, 768),
    "350m": (24, 1024),
    "1b": (20, 2048),
    "3b": (26, 3072),
    "7b": (32, 4096),
}
