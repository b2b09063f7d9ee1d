"""ViT, BEiT, ViLT and CLIP."""

from collections.abc import Mapping
from typing import Any

from pretrainer.media.config import Patches
from pretrainer.models.architecture import Architecture
from pretrainer.models.families.encoders import embeddings, masked
from pretrainer.models.families.mapping import (
    BRANCHES,
    ENCODER_BLOCK,
    Dropouts,
    Family,
    Forms,
    Output,
    Values,
    attention,
    hf_value,
    in_layers,
    read_dropouts,
    write_dropouts,
)
from pretrainer.models.families.presets import FAMILIES, IMAGE_STREAM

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
_BLOCK = attention("attention", "attention.query attention.key attention.value output.dense") | {
    "layernorm_before": "attention_norm",
    "layernorm_after": "ffn_norm",
    "intermediate.dense": "ffn.up",
    "output.dense": "ffn.output",
}
_CLASSIFIER = {"classifier": "heads.cls.output"}
_UNUSED = r"\.(position|token_type)_ids$|pooler\.dense\.|\.relative_position_index$"
_OFFSETS = "relative_position_bias.relative_position_bias_table"


def _kernel(arch: Architecture, size: tuple[int, ...]) -> tuple[int, ...]:
    patches = arch.image_patches
    assert patches is not None
    return size[0], patches.channels, patches.patch_size, patches.patch_size


_FORMS: Forms = {
    r"patch_embeddings?\.(projection\.)?weight$": _kernel,
    r"\.(cls_token|mask_token|position_embeddings)$": lambda _, size: (1, *size),
    r"\.class_embedding$": lambda _, size: size[1:],
    r"^logit_scale$": lambda _, size: (),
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
    """A class that takes only `square` images then reads back as another model."""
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
    each = bool(config.get("use_relative_position_bias"))
    kinds = {
        "learned": config.get("use_absolute_position_embeddings"),
        "grid": each or config.get("use_shared_relative_position_bias"),
    }
    codes = config.get("vocab_size", 8192) if any(x.startswith("lm_head") for x in names) else None
    return _read_image(config) | {
        "positions": [kind for kind, used in kinds.items() if used],
        "grid_per_layer": each,
        "layer_scale": config.get("layer_scale_init_value", 0.1) > 0,
        "target_vocab_size": codes,
    }


def _beit_ends(arch: Architecture) -> Values:
    """Its last norm has three homes, and its offsets two."""
    norm = "layernorm" if "mlm" in arch.head.kinds else "beit.pooler.layernorm"
    table = f"beit.encoder.layer.{{}}.attention.attention.{_OFFSETS}"
    return {
        norm if arch.mean_first else "beit.layernorm": "encoder.norm",
        table
        if arch.positions.grid_per_layer
        else f"beit.encoder.{_OFFSETS}": "encoder.offsets.{}.weight",
    }


def _clip_stream(theirs: str, ours: str) -> Values:
    block = attention("self_attn", "q_proj k_proj v_proj out_proj") | {
        "layer_norm1": "attention_norm",
        "layer_norm2": "ffn_norm",
        "mlp.fc1": "ffn.up",
        "mlp.fc2": "ffn.output",
    }
    return in_layers(f"{theirs}.encoder.layers.{{}}", ours + ENCODER_BLOCK, block)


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
    assert arch.second is not None
    text, image = (
        {key: hf_value(stream, name) for name, (key, _) in settings.items()}
        | write_dropouts(_CLIP_DROPOUTS, stream)
        | {"projection_dim": arch.head.feature_size}
        for stream, settings in ((arch, _CLIP_TEXT), (arch.second, _CLIP_IMAGE))
    )
    return {"text_config": text, "vision_config": image | _write_patches(arch.second, square=True)}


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
        "second": FAMILIES["clip"] | IMAGE_STREAM | second | _read_image(image, 32),
    }


TABLES = {
    "vit": Family(
        "vit",
        _SETTINGS,
        _body("vit") | {"vit.layernorm": "encoder.norm"},
        {"cls": Output("ViTForImageClassification", "classifier.", _CLASSIFIER)},
        base_prefix="vit.",
        objective="vit",
        dropouts=_DROPOUTS,
        forms=_FORMS,
        unused=_UNUSED,
        write=_write_patches,
        read=lambda config, names: _read_image(config),
        with_ids=lambda config, ids: config,
    ),
    "beit": Family(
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
            "mlm": Output("BeitForMaskedImageModeling", "lm_head.", {"lm_head": "heads.mlm"}),
            "cls": Output("BeitForImageClassification", "classifier.", _CLASSIFIER),
        },
        base_prefix="beit.",
        objective="beit",
        dropouts=_DROPOUTS,
        forms=_FORMS,
        unused=_UNUSED,
        write=_write_beit,
        read=_read_beit,
        more_modules=_beit_ends,
        with_ids=lambda config, ids: config,
    ),
    "vilt": Family(
        "vilt",
        _SETTINGS
        | {
            "vocab_size": ("vocab_size", 30522),
            "max_positions": ("max_position_embeddings", 40),
            "segments": ("type_vocab_size", 2),
        },
        _body("vilt")
        | embeddings("vilt.embeddings.text_embeddings")
        | {
            "vilt.embeddings.token_type_embeddings": "embedding.modalities",
            "vilt.layernorm": "encoder.norm",
        },
        {
            "mlm": masked(
                "ViltForMaskedLM",
                "mlm_score.transform.dense",
                "mlm_score.transform.LayerNorm",
                "mlm_score.decoder",
            ),
            "sp": Output(
                "ViltForImageAndTextRetrieval",
                "rank_output.",
                {"vilt.pooler.dense": "heads.sp.dense", "rank_output": "heads.sp.output"},
            ),
        },
        base_prefix="vilt.",
        objective="vilt",
        dropouts=_DROPOUTS,
        forms=_FORMS,
        twins={"mlm_score.decoder.bias": "mlm_score.bias"},
        keeps_twins=True,
        unused=_UNUSED,
        write=lambda arch: _write_patches(arch, square=True),
        read=lambda config, names: _read_patches(config, 384, 32),
    ),
    "clip": Family(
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
            "clr": Output(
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
        forms=_FORMS,
        write=_write_clip,
        read=_read_clip,
        with_ids=lambda config, ids: config | {"text_config": {**config["text_config"], **ids}},
    ),
}
