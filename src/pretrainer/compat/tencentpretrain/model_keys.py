"""Translates a TencentPretrain model config into the `model`, `image` and `audio` config sections.

A stream is an embedding with its encoder. A dual encoder has two streams, and other models one.
"""

from pretrainer.compat.tencentpretrain.settings import Keys, Settings
from pretrainer.compat.tencentpretrain.tokenizer_keys import WITH_VQ_TOKENS
from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.families import FAMILIES, IMAGE_STREAM
from pretrainer.objectives.base import Objective

# The embeddings that read images or speech, each with its model family.
_MEDIA = {"patch": "vit", "masked_patch": "beit", "word_patch": "vilt", "speech": "speech_to_text"}
_EMBEDDING_POSITIONS = {"pos": "learned", "sinusoidalpos": "sinusoidal"}
_ATTENTION_POSITIONS = ("relative", "rotary", "alibi")


def require_size(settings: Settings, name: str) -> int:
    if (value := getattr(settings, name)) is None:
        raise UserError(f"The model's config has no {name}. Add it there, or give --{name}.")
    return value


def media_embedding(settings: Settings) -> str | None:
    """Return the name of the embedding that reads images or speech, if there is one."""
    return next((name for name in _MEDIA if name in settings.embedding), None)


def split_streams(settings: Settings) -> list[Settings]:
    """Return the settings of each stream of the model."""
    if (settings.encoder == "dual") != ("dual" in settings.embedding):
        raise settings.unsupported("encoder", "a dual encoder and a dual embedding go together.")
    return [settings.stream(0), settings.stream(1)] if settings.encoder == "dual" else [settings]


def _embedding_fields(settings: Settings) -> Keys:
    names = settings.embedding
    media = media_embedding(settings)
    if ("word" in names) + sum(name in _MEDIA for name in names) != 1:
        reason = f"it needs exactly one of word, {', '.join(_MEDIA)}."
        raise settings.unsupported("embedding", reason)
    if "seg" in names and media not in (None, "word_patch"):
        raise settings.unsupported("embedding", f"{media} has one segment. Remove seg.")
    positions = [kind for name, kind in _EMBEDDING_POSITIONS.items() if name in names]
    decoder_names = {"word", *_EMBEDDING_POSITIONS.keys() & names}
    if settings.decoder and set(settings.tgt_embedding) != decoder_names:
        fix = f"Use {' '.join(sorted(decoder_names, reverse=True))}."
        reason = f"the encoder and the decoder must use the same kind of positions. {fix}"
        raise settings.unsupported("tgt_embedding", reason)
    if settings.encoder == "transformer":
        positions += [
            kind for kind in _ATTENTION_POSITIONS if getattr(settings, f"{kind}_position_embedding")
        ]
    only_patches = media in ("patch", "masked_patch")
    fields: Keys = {
        "positions": tuple(positions),
        "embedding_norm": not settings.remove_embedding_layernorm,
        "scale_embeddings": "sinusoidal" in positions and not only_patches,
    }
    if media in (None, "word_patch"):
        fields["segments"] = 2 if "seg" in names else 0
    if not only_patches:
        frames = settings.max_audio_frames if media == "speech" else 0
        fields["max_positions"] = max(settings.max_seq_length, frames)
    hidden_size = require_size(settings, "hidden_size")
    embedding_size = require_size(settings, "emb_size")
    if settings.factorized_embedding_parameterization or embedding_size != hidden_size:
        if settings.encoder == "transformer" and not settings.factorized_embedding_parameterization:
            reason = "it differs from hidden_size. Add --factorized_embedding_parameterization."
            raise settings.unsupported("emb_size", reason)
        fields["embedding_width"] = embedding_size
    return fields


def _block_fields(settings: Settings) -> Keys:
    heads = require_size(settings, "heads_num")
    fields: Keys = {
        "heads": heads,
        "kv_heads": settings.local_kv_heads_num or heads,
        "head_width": settings.attention_head_size or settings.hidden_size // heads,
        "ffn_width": require_size(settings, "feedforward_size"),
        "norm": "layer" if settings.layernorm == "normal" else "rms",
        "norm_position": settings.layernorm_positioning,
        "attention_scale": not settings.remove_attention_scale,
        "attention_bias": not settings.remove_transformer_bias,
        "ffn_bias": not settings.remove_transformer_bias,
        "gated": settings.feed_forward == "gated",
        "activation": settings.hidden_act,
    }
    if settings.relative_position_embedding:
        fields["relative_buckets"] = settings.relative_attention_buckets_num
    return fields


def stream_fields(settings: Settings) -> Keys:
    """Describe one stream, in keys that both the `model` section and `Architecture` accept."""
    encoder = settings.encoder
    fields = {
        "layers": require_size(settings, "layers_num"),
        "width": require_size(settings, "hidden_size"),
        "dropout": settings.dropout,
        "encoder": encoder,
        **_embedding_fields(settings),
    }
    if encoder == "transformer" or settings.decoder:
        fields |= _block_fields(settings)
    if encoder == "transformer":
        fields["mask"] = "causal_with_prefix" if settings.mask == "prefix" else settings.mask
        fields["share_layers"] = settings.parameter_sharing
        fields["residual_attention"] = settings.has_residual_attention
    elif encoder == "gatedcnn":
        fields |= {name: require_size(settings, name) for name in ("kernel_size", "block_size")}
    elif not encoder.startswith("bi"):
        fields["bidirectional"] = settings.bidirectional
    return fields


def nearest_family(settings: Settings) -> str:
    """Return the most similar model family, which decides the `transformers` class to export."""
    streams = split_streams(settings)
    if len(streams) > 1:
        return "clip" if media_embedding(streams[1]) else nearest_family(streams[0])
    if media := media_embedding(settings):
        return _MEDIA[media]
    if settings.decoder:
        if settings.relative_position_embedding:
            return "t5-v1_1" if settings.feed_forward == "gated" else "t5"
        return "pegasus" if "sinusoidalpos" in settings.embedding else "bart"
    if settings.encoder != "transformer":
        return "plain"
    if settings.mask == "causal":
        if settings.rotary_position_embedding:
            return "llama"
        return "bloom" if settings.alibi_position_embedding else "gpt2"
    is_albert = settings.parameter_sharing and settings.factorized_embedding_parameterization
    return "albert" if is_albert else "bert"


def _without_defaults(fields: Keys, preset: Keys) -> Keys:
    """Drop the fields that `preset` implies, except those that an objective would override."""
    defaults = Architecture.default_settings() | preset
    defaults["kv_heads"] = fields.get("heads")
    defaults["head_width"] = fields["width"] / fields.get("heads", 1)
    defaults["dropout"] = None
    if isinstance(defaults["positions"], str):
        defaults["positions"] = (defaults["positions"],)
    if "sinusoidal" in fields["positions"] and fields["positions"] != defaults["positions"]:
        defaults["scale_embeddings"] = True
    return {
        key: value
        for key, value in fields.items()
        if key not in defaults or value != defaults[key] or key in ("encoder", "mask")
    }


def speech_keys(settings: Settings) -> Keys:
    """Return the `model` keys for the convolutions in front of a speech encoder."""
    channels = settings.conv_channels
    if channels[1:] not in ((), (2 * settings.emb_size,)):
        reason = "there are two layers, and the last has twice emb_size."
        raise settings.unsupported("conv_channels", reason)
    return {"speech_channels": channels[0], "speech_kernels": settings.conv_kernel_sizes}


def model_section(settings: Settings) -> Keys:
    """Return the `model` config section for training from scratch."""
    family = nearest_family(settings)
    streams = split_streams(settings)
    keys: Keys = {"family": family}
    if settings.deep_init:
        keys["init"] = "scaled"
    elif family != "t5":  # T5's tied head is scaled for embeddings with T5's own initialisation
        keys["init"] = "normal"
    if len(streams) > 1:
        keys["encoder"] = "dual"
        if family != "clip":
            keys["tie_streams"] = settings.tie_weights
        for index, stream in enumerate(streams):
            preset = FAMILIES[family] | (IMAGE_STREAM if media_embedding(stream) else {})
            fields = _without_defaults(stream_fields(stream), preset)
            keys[f"stream_{index}"] = fields | {"pooling": stream.pooling}
        if settings.projection and family == "clip":
            keys["feature_size"] = require_size(settings, "feature_size")
        return keys
    keys |= _without_defaults(stream_fields(settings), FAMILIES[family])
    if settings.layernorm != "normal" or settings.is_set("layernorm_eps"):
        keys["norm_eps"] = settings.layernorm_eps
    if settings.decoder:
        keys["decoder_layers"] = require_size(settings, "decoder_layers_num")
    if family == "speech_to_text":
        keys |= speech_keys(settings)
    elif settings.decoder:
        keys["share_embedding"] = settings.share_embedding
    if family not in ("vit", "beit"):
        keys["tie_embeddings"] = settings.tie_weights
        keys["head_bias"] = "mlm" in settings.target or settings.has_lmtarget_bias
    return keys


def reads_images(settings: Settings) -> bool:
    """Return whether the model reads images, either as patches or as VQ tokens."""
    if settings.tokenizer in WITH_VQ_TOKENS or settings.data_processor == "dalle":
        return True
    return any(media_embedding(x) not in (None, "speech") for x in split_streams(settings))


def image_section(settings: Settings) -> Keys:
    size = settings.image_height, settings.image_width
    return {"size": size, "patch_size": settings.patch_size, "channels": settings.channels_num}


def audio_section(settings: Settings) -> Keys:
    steps = settings.audio_preprocess if "ceptral_normalize" in settings.audio_preprocess else ()
    keys = {"sampling_rate": settings.sampling_rate, "bins": settings.audio_feature_size}
    return keys | {name: name in steps for name in ("normalize_means", "normalize_vars")}


def media_keys(settings: Settings, objective: type[Objective], pretrained: bool) -> Keys:
    """Return the config keys for images and audio. A `pretrained` model has its own processor."""
    keys: Keys = {}
    if objective.requirements.modality == "speech":
        # Frames are 10 ms apart, and each covers 25 ms.
        keys["data.max_seconds"] = min(3600, settings.max_audio_frames / 100 + 0.015)
        if not pretrained:
            keys["audio"] = audio_section(settings)
    elif (
        objective.requirements.modality != "text" or objective.requirements.needs_image_tokenizer
    ) and not pretrained:
        keys["image"] = image_section(settings)
    if objective.requirements.needs_image_tokenizer:
        if settings.vqgan_model_path:
            keys["image_tokenizer.path"] = settings.vqgan_model_path
        elif not pretrained and settings.image_tokenizer.get("image_vocab_size"):
            keys["image_tokenizer.vocab_size"] = settings.image_tokenizer["image_vocab_size"]
    return keys
