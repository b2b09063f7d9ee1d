"""The families that read or generate images: ViT, BEiT, ViLT, CLIP and DALL-E."""

from collections.abc import Mapping
from typing import Any

from pretrainer.media.config import Patches
from pretrainer.models.architecture import Architecture
from pretrainer.models.families.causal import NANOCHAT
from pretrainer.models.families.encoders import bert_embeddings, mlm_head
from pretrainer.models.families.mapping import (
    BRANCHES,
    ENCODER_BLOCK,
    LAYER_NORM_AND_BIASES,
    Dropouts,
    Family,
    HFHead,
    HFMapping,
    Reshapes,
    Values,
    attention_modules,
    hf_value,
    in_layers,
    read_dropouts,
    write_dropouts,
)

_VIT = LAYER_NORM_AND_BIASES | {
    "mask": "fully_visible",
    "positions": "learned",
    "norm_eps": 1e-12,
    "activation": "gelu",
    "classifier": "linear",
    "init": "zero_output",
}
_CLIP = LAYER_NORM_AND_BIASES | {
    "positions": "learned",
    "activation": "quick_gelu",
    "init": "zero_output",
}
# In a dual encoder of text and images, the image encoder overrides these settings of the preset.
IMAGE_STREAM = {"mask": "fully_visible", "embedding_norm": True, "patch_bias": False}

_SIZES = {
    "layers": ("num_hidden_layers", 12),
    "width": ("hidden_size", 768),
    "heads": ("num_attention_heads", 12),
    "ffn_width": ("intermediate_size", 3072),
}
_SETTINGS = _SIZES | {
    "activation": ("hidden_act", "gelu"),
    "norm_eps": ("layer_norm_eps", 1e-12),
}
_DROPOUTS: Dropouts = {
    "hidden_dropout_prob": (0.0, ("embedding", *BRANCHES)),
    "attention_probs_dropout_prob": (0.0, ("attention",)),
}
_BLOCK = attention_modules(
    "attention", "attention.query attention.key attention.value output.dense"
) | {
    "layernorm_before": "attention_norm",
    "layernorm_after": "ffn_norm",
    "intermediate.dense": "ffn.up",
    "output.dense": "ffn.output",
}
_CLASSIFIER = {"classifier": "heads.cls.output"}
_UNUSED = r"\.(position|token_type)_ids$|pooler\.dense\.|\.relative_position_index$"
_RELATIVE_BIAS = "relative_position_bias.relative_position_bias_table"


def _conv_kernel_shape(arch: Architecture, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of the patch projection as the kernel of a `Conv2d`."""
    patches = arch.image_patches
    assert patches is not None
    return shape[0], patches.channels, patches.patch_size, patches.patch_size


_RESHAPES: Reshapes = {
    r"patch_embeddings?\.(projection\.)?weight$": _conv_kernel_shape,
    r"\.(cls_token|mask_token|position_embeddings)$": lambda _, shape: (1, *shape),
    r"\.class_embedding$": lambda _, shape: shape[1:],
    r"^logit_scale$": lambda _, shape: (),
}


def _body(prefix: str) -> Values:
    return {
        f"{prefix}.embeddings.patch_embeddings.projection": "embedding.patches.projection",
        f"{prefix}.embeddings.cls_token": "embedding.patches.first.weight",
        f"{prefix}.embeddings.mask_token": "embedding.patches.blank.weight",
        f"{prefix}.embeddings.position_embeddings": "embedding.patches.positions.weight",
        **in_layers(f"{prefix}.encoder.layer.{{}}", ENCODER_BLOCK, _BLOCK),
    }


def _write_patches(arch: Architecture, square: bool = False) -> Values:
    """Return the HF keys for the image and patch sizes.

    If the class takes only `square` images, just the height is written. A model for other images
    then reads back differently, which shows that it has no equivalent class.
    """
    patches = arch.embedding.patches
    assert patches is not None
    height, width = patches.size
    size = height if square or height == width else [height, width]
    return {"image_size": size, "patch_size": patches.patch_size, "num_channels": patches.channels}


def _read_patches(config: Mapping[str, Any], size: int = 224, patch_size: int = 16) -> Values:
    patches = {
        "size": config.get("image_size", size),
        "patch_size": config.get("patch_size", patch_size),
        "channels": config.get("num_channels", 3),
    }
    return {"patches": patches}


def _read_image(config: Mapping[str, Any], patch_size: int = 16) -> Values:
    """Return the settings of an encoder that reads only images."""
    values = _read_patches(config, 224, patch_size)
    count = Patches.parse(values["patches"]).count
    return values | {"vocab_size": 0, "max_positions": 1 + count}


def _write_beit(arch: Architecture) -> Values:
    grid = "grid" in arch.positions.kinds
    return _write_patches(arch, square=True) | {
        "vocab_size": arch.target_vocab_size or 8192,
        "use_absolute_position_embeddings": "learned" in arch.positions.kinds,
        "use_relative_position_bias": grid and arch.positions.grid_per_layer,
        "use_shared_relative_position_bias": grid and not arch.positions.grid_per_layer,
        "layer_scale_init_value": float(arch.layer_scale),
        "drop_path_rate": 0.0,
    }


def _read_beit(config: Mapping[str, Any], names: list[str]) -> Values:
    per_layer = bool(config.get("use_relative_position_bias"))
    kinds = {
        "learned": config.get("use_absolute_position_embeddings"),
        "grid": per_layer or config.get("use_shared_relative_position_bias"),
    }
    vq_tokens = (
        config.get("vocab_size", 8192)
        if any(name.startswith("lm_head") for name in names)
        else None
    )
    return _read_image(config) | {
        "positions": [kind for kind, used in kinds.items() if used],
        "grid_per_layer": per_layer,
        "layer_scale": config.get("layer_scale_init_value", 0.1) > 0,
        "target_vocab_size": vq_tokens,
    }


def _beit_extra_modules(arch: Architecture) -> Values:
    """Map BEiT's final norm and relative position bias, whose HF names depend on the settings."""
    norm = "beit.layernorm"
    if arch.mean_first:
        norm = "layernorm" if "mlm" in arch.head.kinds else "beit.pooler.layernorm"
    owner = "beit.encoder"
    if arch.positions.grid_per_layer:
        owner = "beit.encoder.layer.{}.attention.attention"
    return {norm: "encoder.norm", f"{owner}.{_RELATIVE_BIAS}": "encoder.offsets.{}.weight"}


def _clip_stream(hf_prefix: str, native_prefix: str) -> Values:
    block = attention_modules("self_attn", "q_proj k_proj v_proj out_proj") | {
        "layer_norm1": "attention_norm",
        "layer_norm2": "ffn_norm",
        "mlp.fc1": "ffn.up",
        "mlp.fc2": "ffn.output",
    }
    return in_layers(f"{hf_prefix}.encoder.layers.{{}}", native_prefix + ENCODER_BLOCK, block)


_CLIP_IMAGE = _SIZES | {
    "activation": ("hidden_act", "quick_gelu"),
    "norm_eps": ("layer_norm_eps", 1e-5),
}
_CLIP_DROPOUTS: Dropouts = {"attention_dropout": (0.0, ("attention",))}
_CLIP_TEXT = _CLIP_IMAGE | {
    "width": ("hidden_size", 512),
    "heads": ("num_attention_heads", 8),
    "ffn_width": ("intermediate_size", 2048),
    "vocab_size": ("vocab_size", 49408),
    "max_positions": ("max_position_embeddings", 77),
}


def _write_clip(arch: Architecture) -> Values:
    def encoder_config(encoder: Architecture, settings: Values) -> Values:
        config = {key: hf_value(encoder, name) for name, (key, _) in settings.items()}
        config |= write_dropouts(_CLIP_DROPOUTS, encoder)
        return config | {"projection_dim": arch.head.feature_size}

    assert arch.second is not None
    image = encoder_config(arch.second, _CLIP_IMAGE) | _write_patches(arch.second, square=True)
    return {"text_config": encoder_config(arch, _CLIP_TEXT), "vision_config": image}


def _read_clip(config: Mapping[str, Any], names: list[str]) -> Values:
    text, image = (
        config.get(f"{side}_config_dict") or config.get(f"{side}_config") or {}
        for side in ("text", "vision")
    )
    second: Values = {name: image.get(*setting) for name, setting in _CLIP_IMAGE.items()}
    second |= {"kv_heads": second["heads"], "head_width": second["width"] // second["heads"]}
    second |= read_dropouts(_CLIP_DROPOUTS, image)
    second |= {
        "family": "clip",
        "targets": ["clr"],
        "feature_size": config.get("projection_dim", 512),
    }
    return {name: text.get(*setting) for name, setting in _CLIP_TEXT.items()} | {
        **read_dropouts(_CLIP_DROPOUTS, text),
        "dual": True,
        "pooling": "last",
        "second": _CLIP | IMAGE_STREAM | second | _read_image(image, 32),
    }


ENTRIES = {
    "vit": Family(
        _VIT,
        HFMapping(
            "vit",
            _SETTINGS,
            _body("vit") | {"vit.layernorm": "encoder.norm"},
            {"cls": HFHead("ViTForImageClassification", "classifier.", _CLASSIFIER)},
            base_prefix="vit.",
            objective="vit",
            dropouts=_DROPOUTS,
            reshapes=_RESHAPES,
            unused=_UNUSED,
            write=_write_patches,
            read=lambda config, names: _read_image(config),
            with_ids=lambda config, ids: config,
        ),
        modality="images",
    ),
    "beit": Family(
        _VIT
        | {
            "attention_key_bias": False,
            "mean_first": True,
            "head_transform": False,
            "head_bias": True,
        },
        HFMapping(
            "beit",
            _SETTINGS
            | {"patch_mask": ("use_mask_token", False), "mean_first": ("use_mean_pooling", True)},
            _body("beit")
            | in_layers(
                "beit.encoder.layer.{}",
                ENCODER_BLOCK,
                {"lambda_1": "attention_gain", "lambda_2": "ffn_gain"},
            ),
            {
                "mlm": HFHead("BeitForMaskedImageModeling", "lm_head.", {"lm_head": "heads.mlm"}),
                "cls": HFHead("BeitForImageClassification", "classifier.", _CLASSIFIER),
            },
            base_prefix="beit.",
            objective="beit",
            dropouts=_DROPOUTS,
            reshapes=_RESHAPES,
            unused=_UNUSED,
            write=_write_beit,
            read=_read_beit,
            extra_modules=_beit_extra_modules,
            with_ids=lambda config, ids: config,
        ),
        modality="images",
    ),
    "vilt": Family(
        _VIT
        | {
            "embedding_norm": True,
            "segments": 2,
            "classifier": "score",
            "tie_embeddings": True,
            "head_bias": True,
        },
        HFMapping(
            "vilt",
            _SETTINGS
            | {
                "vocab_size": ("vocab_size", 30522),
                "max_positions": ("max_position_embeddings", 40),
                "segments": ("type_vocab_size", 2),
            },
            _body("vilt")
            | bert_embeddings("vilt.embeddings.text_embeddings")
            | {
                "vilt.embeddings.token_type_embeddings": "embedding.modalities",
                "vilt.layernorm": "encoder.norm",
            },
            {
                "mlm": mlm_head(
                    "ViltForMaskedLM",
                    "mlm_score.transform.dense",
                    "mlm_score.transform.LayerNorm",
                    "mlm_score.decoder",
                ),
                "sp": HFHead(
                    "ViltForImageAndTextRetrieval",
                    "rank_output.",
                    {"vilt.pooler.dense": "heads.sp.dense", "rank_output": "heads.sp.output"},
                ),
            },
            base_prefix="vilt.",
            objective="vilt",
            dropouts=_DROPOUTS,
            reshapes=_RESHAPES,
            aliases={"mlm_score.decoder.bias": "mlm_score.bias"},
            stores_aliases=True,
            unused=_UNUSED,
            write=lambda arch: _write_patches(arch, square=True),
            read=lambda config, names: _read_patches(config, 384, 32),
        ),
        modality="text with images",
    ),
    "clip": Family(
        _CLIP,
        HFMapping(
            "clip",
            {"feature_size": ("projection_dim", 512)},
            {
                "text_model.embeddings.token_embedding": "embedding.tokens",
                "text_model.embeddings.position_embedding": "embedding.positions",
                **_clip_stream("text_model", ""),
                "text_model.final_layer_norm": "encoder.norm",
                "vision_model.embeddings.patch_embedding": "second.embedding.patches.projection",
                "vision_model.embeddings.class_embedding": "second.embedding.patches.first.weight",
                "vision_model.embeddings.position_embedding": "second.embedding.patches.positions",
                "vision_model.pre_layrnorm": "second.embedding.norm",
                **_clip_stream("vision_model", "second."),
                "vision_model.post_layernorm": "second.encoder.norm",
            },
            {
                "clr": HFHead(
                    "CLIPModel",
                    "",
                    {
                        "text_projection": "heads.clr.first_dense",
                        "visual_projection": "heads.clr.second_dense",
                        "logit_scale": "heads.clr.logit_scale",
                    },
                )
            },
            objective="clip",
            reshapes=_RESHAPES,
            write=_write_clip,
            read=_read_clip,
            with_ids=lambda config, ids: config | {"text_config": {**config["text_config"], **ids}},
        ),
        modality="text beside images",
    ),
    "dalle": Family(NANOCHAT | {"positions": ("learned", "rotary")}),
}
