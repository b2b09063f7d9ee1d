"""A model's config as our sections `model`, `image` and `audio`."""

from typing import Any

from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.compat.tencentpretrain.vocabulary import WITH_CODES
from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.families.presets import FAMILIES, IMAGE_STREAM

Fields = dict[str, Any]
_MEDIA = {"patch": "vit", "masked_patch": "beit", "word_patch": "vilt", "speech": "speech_to_text"}
_POSITIONS = {"pos": "learned", "sinusoidalpos": "sinusoidal"}
_IN_ATTENTION = ("relative", "rotary", "alibi")


def size(settings: Settings, name: str) -> int:
    if (value := getattr(settings, name)) is None:
        raise UserError(f"The model's config has no {name}. Add it there, or give --{name}.")
    return value


def medium(settings: Settings) -> str | None:
    """Name the embedding that reads images or speech, if there is one."""
    return next((name for name in _MEDIA if name in settings.embedding), None)


def streams(settings: Settings) -> list[Settings]:
    if (settings.encoder == "dual") != ("dual" in settings.embedding):
        raise settings.refusal("encoder", "a dual encoder and a dual embedding go together.")
    return [settings.stream(0), settings.stream(1)] if settings.encoder == "dual" else [settings]


def _embedding(settings: Settings) -> Fields:
    names, kind = settings.embedding, medium(settings)
    if ("word" in names) + sum(name in _MEDIA for name in names) != 1:
        raise settings.refusal("embedding", f"it needs exactly one of word, {', '.join(_MEDIA)}.")
    if "seg" in names and kind not in (None, "word_patch"):
        raise settings.refusal("embedding", f"{kind} has one segment. Remove seg.")
    positions = [ours for theirs, ours in _POSITIONS.items() if theirs in names]
    written = {"word", *_POSITIONS.keys() & names}
    if settings.decoder and set(settings.tgt_embedding) != written:
        raise settings.refusal(
            "tgt_embedding",
            "both sides have one kind of positions. Use "
            f"{' '.join(sorted(written, reverse=True))}.",
        )
    if settings.encoder == "transformer":
        positions += [x for x in _IN_ATTENTION if getattr(settings, f"{x}_position_embedding")]
    fields: Fields = {
        "positions": tuple(positions),
        "embedding_norm": not settings.remove_embedding_layernorm,
        "scale_embeddings": "sinusoidal" in positions and kind not in ("patch", "masked_patch"),
    }
    if kind in (None, "word_patch"):
        fields["segments"] = 2 * ("seg" in names)
    if kind not in ("patch", "masked_patch"):
        frames = settings.max_audio_frames if kind == "speech" else 0
        fields["max_positions"] = max(settings.max_seq_length, frames)
    width, table = size(settings, "hidden_size"), size(settings, "emb_size")
    if settings.factorized_embedding_parameterization or table != width:
        if settings.encoder == "transformer" and not settings.factorized_embedding_parameterization:
            raise settings.refusal(
                "emb_size",
                "it differs from hidden_size. Add --factorized_embedding_parameterization.",
            )
        fields["embedding_width"] = table
    return fields


def _attention(settings: Settings) -> Fields:
    heads, biased = size(settings, "heads_num"), not settings.remove_transformer_bias
    fields: Fields = {
        "heads": heads,
        "kv_heads": settings.local_kv_heads_num or heads,
        "head_width": settings.attention_head_size or settings.hidden_size // heads,
        "ffn_width": size(settings, "feedforward_size"),
        "norm": "layer" if settings.layernorm == "normal" else "rms",
        "norm_position": settings.layernorm_positioning,
        "attention_scale": not settings.remove_attention_scale,
        "attention_bias": biased,
        "ffn_bias": biased,
        "gated": settings.feed_forward == "gated",
        "activation": settings.hidden_act,
    }
    if settings.relative_position_embedding:
        fields["relative_buckets"] = settings.relative_attention_buckets_num
    return fields


def stream_fields(settings: Settings) -> Fields:
    """Return what our config and our Architecture both say of an embedding and its encoder."""
    encoder = settings.encoder
    fields = {"layers": size(settings, "layers_num"), "width": size(settings, "hidden_size")}
    fields |= {"dropout": settings.dropout, "encoder": encoder} | _embedding(settings)
    if encoder == "transformer" or settings.decoder:
        fields |= _attention(settings)
    if encoder == "transformer":
        return fields | {
            "mask": "causal_with_prefix" if settings.mask == "prefix" else settings.mask,
            "share_layers": settings.parameter_sharing,
            "residual_attention": settings.has_residual_attention,
        }
    if encoder == "gatedcnn":
        return fields | {name: size(settings, name) for name in ("kernel_size", "block_size")}
    return (
        fields if encoder.startswith("bi") else fields | {"bidirectional": settings.bidirectional}
    )


def family(settings: Settings) -> str:
    """Name the preset that is nearest, and so the class that `transformers` may have for it."""
    if len(each := streams(settings)) > 1:
        return "clip" if medium(each[1]) else family(each[0])
    if kind := medium(settings):
        return _MEDIA[kind]
    if settings.decoder:
        if settings.relative_position_embedding:
            return "t5-v1_1" if settings.feed_forward == "gated" else "t5"
        return "pegasus" if "sinusoidalpos" in settings.embedding else "bart"
    if settings.encoder != "transformer":
        return "plain"
    if settings.mask == "causal":
        return (
            "llama"
            if settings.rotary_position_embedding
            else "bloom"
            if settings.alibi_position_embedding
            else "gpt2"
        )
    narrow = settings.parameter_sharing and settings.factorized_embedding_parameterization
    return "albert" if narrow else "bert"


def _beyond(fields: Fields, preset: Fields) -> Fields:
    """Leave out what the preset says anyway, unless an objective would overrule that."""
    usual = Architecture.default_settings() | preset
    usual |= {
        "kv_heads": fields.get("heads"),
        "head_width": fields["width"] / fields.get("heads", 1),
        "dropout": None,
    }
    usual["positions"] = (named,) if isinstance(named := usual["positions"], str) else named
    if "sinusoidal" in fields["positions"] and fields["positions"] != usual["positions"]:
        usual["scale_embeddings"] = True
    return {
        key: value
        for key, value in fields.items()
        if key not in usual or value != usual[key] or key in ("encoder", "mask")
    }


def speech_keys(settings: Settings) -> Fields:
    channels = settings.conv_channels
    if channels[1:] not in ((), (2 * settings.emb_size,)):
        raise settings.refusal(
            "conv_channels", "there are two layers, and the last has twice emb_size."
        )
    return {"speech_channels": channels[0], "speech_kernels": settings.conv_kernel_sizes}


def model_keys(settings: Settings) -> Fields:
    """Return the section `model` for training from scratch."""
    name, each = family(settings), streams(settings)
    keys: Fields = {"family": name, "init": "scaled" if settings.deep_init else "normal"}
    if (
        name == "t5" and not settings.deep_init
    ):  # its tied head is scaled for tables of its own size
        del keys["init"]
    if len(each) > 1:
        keys |= {"encoder": "dual"} | (
            {} if name == "clip" else {"tie_streams": settings.tie_weights}
        )
        for number, stream in enumerate(each):
            preset = FAMILIES[name] | (IMAGE_STREAM if medium(stream) else {})
            keys[f"stream_{number}"] = _beyond(stream_fields(stream), preset) | {
                "pooling": stream.pooling
            }
        projected = settings.projection and name == "clip"
        return keys | ({"feature_size": size(settings, "feature_size")} if projected else {})
    keys |= _beyond(stream_fields(settings), FAMILIES[name])
    if settings.layernorm != "normal" or settings.given("layernorm_eps"):
        keys["norm_eps"] = settings.layernorm_eps
    if settings.decoder:
        keys["decoder_layers"] = size(settings, "decoder_layers_num")
    if name == "speech_to_text":
        keys |= speech_keys(settings)
    elif settings.decoder:
        keys["share_embedding"] = settings.share_embedding
    if name not in ("vit", "beit"):
        biased = "mlm" in settings.target or settings.has_lmtarget_bias
        keys |= {"tie_embeddings": settings.tie_weights, "head_bias": biased}
    return keys


def sees(settings: Settings) -> bool:
    coded = settings.tokenizer in WITH_CODES or settings.data_processor == "dalle"
    return coded or any(medium(stream) not in (None, "speech") for stream in streams(settings))


def image_keys(settings: Settings) -> Fields:
    sides = settings.image_height, settings.image_width
    return {"size": sides, "patch_size": settings.patch_size, "channels": settings.channels_num}


def audio_keys(settings: Settings) -> Fields:
    steps = settings.audio_preprocess if "ceptral_normalize" in settings.audio_preprocess else ()
    keys = {"sampling_rate": settings.sampling_rate, "bins": settings.audio_feature_size}
    return keys | {name: name in steps for name in ("normalize_means", "normalize_vars")}
