"""Builds an `Architecture` from the `model` section and the objective's requirements.

`compose` describes a new model, and `adjust` adapts a pretrained one. A *stream* is one embedding
layer with its encoder. A dual encoder has two.
"""

from dataclasses import replace
from typing import Any

from pretrainer.core.config import value_or
from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture, WeightDtype
from pretrainer.models.config import ModelConfig, choose_family
from pretrainer.models.experts import expert_settings, upcycled, without_unused_expert_keys
from pretrainer.models.families import FAMILIES, FAMILY_MODALITIES, FROM_SCRATCH, IMAGE_STREAM
from pretrainer.models.hf_wrapper.registry import uses_hf_implementation
from pretrainer.models.requirements import (
    BALANCING_KEYS,
    ModelRequirements,
    require_compatible,
    require_effective_keys,
    require_experts_for_keys,
)
from pretrainer.models.rope_scaling import (
    explain_length_overflow,
    scale_new_model,
    scaled_settings,
    unscaled_length,
)
from pretrainer.nn.config import POOLING_HEADS, TASK_HEADS

# Keys that may change in a pretrained model, since they change no weight's shape.
ADJUSTABLE = (
    "dropout",
    "rope_base",
    "rope_scaling",
    "max_positions",
    "mask",
    "pooling",
    "init",
    *BALANCING_KEYS,
)
# Keys of the `model` section that are not copied to the Architecture as they are.
_NOT_SETTINGS = (
    *("path", "size", "stream_0", "stream_1", "tie_streams"),
    *("implementation", "config", "trust_remote_code", "lora", "trainable", "bigram_init"),
)
_SIAMESE = {"classifier": "linear", "pooling": "mean"}
_SPEECH_KEYS = {"speech_channels": "channels", "speech_kernels": "kernel_sizes"}
_TEXT_KEYS = ("vocab_size", "max_positions", "segments", "pooling")  # not for an image stream


def _given_settings(config: ModelConfig) -> dict[str, Any]:
    given = without_unused_expert_keys(config.given())
    return {key: value for key, value in given.items() if key not in _NOT_SETTINGS}


def _default_num_heads(width: int, kv_heads: int) -> int:
    """Choose a number of attention heads that is a multiple of `kv_heads`.

    It aims at a head size of 64 (32 below a hidden size of 128, and 128 from 2,048 on).
    """
    head_dim = 128 if width >= 2048 else 64 if width >= 128 else 32
    counts = [n for n in range(kv_heads, width + 1, kv_heads) if width % (2 * n) == 0] or [1]
    return min(counts, key=lambda count: abs(width / count - head_dim))


def _gated_ffn_size(width: int) -> int:
    """Return two thirds of the usual 4 * `width`, rounded up as Llama does."""
    unit = 256 if width >= 256 else 32
    return -(-8 * width // (3 * unit)) * unit


def _default_sizes(values: dict[str, Any], layers: int, width: int) -> dict[str, int]:
    """Derive the default sizes from `layers` and `width`, so that they suit those in `values`."""
    kv_heads = values.get("kv_heads", 1)
    unit = 2 * values.get("heads", kv_heads)
    width = values.get("width", -(-width // unit) * unit)
    heads = values.get("heads", _default_num_heads(width, kv_heads))
    return {
        "layers": layers,
        "width": width,
        "heads": heads,
        "kv_heads": heads,
        "head_width": width // heads,
        "ffn_width": _gated_ffn_size(width) if values.get("gated") else 4 * width,
    }


def _default_pooling(arch: Architecture, preferred: str) -> str:
    if not POOLING_HEADS & set(arch.head.kinds):
        return "first"
    if arch.encoder != "transformer":
        return "max"
    return preferred if arch.first_sees_all else "last"


def _head_settings(required: ModelRequirements) -> dict[str, Any]:
    values = {"targets": required.heads, "labels": required.labels, "label_groups": required.groups}
    return values | {"problem": required.problem, "crf": required.crf}


def _modality_settings(required: ModelRequirements) -> dict[str, Any]:
    """Return the settings that follow from the kind of input that the objective provides."""
    values: dict[str, Any] = {"unequal": required.export_blocker}
    if required.modality == "images":
        values |= {"tie_embeddings": False, "segments": 0, "share_embedding": True}
        values["target_vocab_size"] = required.target_vocab_size
        values["patch_mask"] = "mlm" in required.heads
    if required.modality != "text beside images":
        values["patches"] = required.patches
    return values


def _compose_stream(
    given: dict[str, Any],
    required: ModelRequirements,
    layers: int,
    width: int,
    named_size: bool = False,
) -> Architecture:
    """Describe one stream. The objective overrides the family, and the user overrides both."""
    encoder = given.get("encoder", required.encoder)
    has_transformer = encoder == "transformer" or required.decoder
    family = choose_family(given, required.family if has_transformer else "plain")
    values = FAMILIES[family] | FROM_SCRATCH[family]
    values |= {"family": family, "encoder": encoder, "dropout": required.dropout}
    values |= _head_settings(required)
    values |= {"vocab_size": required.vocab_size, "max_positions": required.positions}
    if required.dual:
        values |= _SIAMESE
    if required.mask:
        values["mask"] = required.mask
    values = _default_sizes(values | given, layers, width) | values
    if "embedding_width" in values:
        values["embedding_width"] = min(values["embedding_width"], values["width"])
    if required.decoder:
        values["decoder_layers"] = given.get("layers", layers)
    if required.target_vocab_size and required.decoder:
        values |= {"target_vocab_size": required.target_vocab_size, "share_embedding": False}
    values |= _modality_settings(required)
    if required.bins:
        values["speech"] = {
            "bins": required.bins,
            "channels": given.get("speech_channels", 4 * values["width"]),
            "kernel_sizes": given.get("speech_kernels", (5, 5)),
        }
    if "clr" in required.heads:
        values["feature_size"] = values["width"]
    if "sinusoidal" in given.get("positions", ()):
        values["scale_embeddings"] = True  # or the sinusoids would drown the tokens
    values |= {key: value for key, value in given.items() if key not in _SPEECH_KEYS}
    values |= expert_settings(values, given, named_size)
    values["logit_cap"] = values.get("logit_cap") or None  # the config turns it off with 0
    arch = Architecture.parse(values | {"tie_embeddings": False})
    if "tie_embeddings" not in given and arch.head_input_size not in (None, arch.embedding_size):
        values["tie_embeddings"] = False
    if not values.get("tie_embeddings"):
        values["scale_outputs"] = False
    values["pooling"] = given.get("pooling", _default_pooling(arch, arch.head.pooling))
    arch = Architecture.parse(values)
    return (
        scale_new_model(arch, arch.positions.rope_scaling) if arch.positions.rope_scaling else arch
    )


def _compose_dual(
    config: ModelConfig,
    shared: dict[str, Any],
    required: ModelRequirements,
    layers: int,
    width: int,
) -> list[Architecture]:
    """Describe both streams of a dual encoder. Each `shared` key must affect at least one."""
    stream_keys = [
        stream.given() if stream else {} for stream in (config.stream_0, config.stream_1)
    ]
    first = _compose_stream(shared | stream_keys[0], required, layers, width)
    if required.patches:
        count = 1 + required.patches.count
        image_needs = replace(
            required, modality="images", vocab_size=0, positions=count, export_blocker=None
        )
        common = {key: value for key, value in shared.items() if key not in _TEXT_KEYS}
        given = common | IMAGE_STREAM | stream_keys[1] | {"feature_size": first.head.feature_size}
        second = _compose_stream(given, image_needs, layers, width)
    else:
        second = _compose_stream(shared | stream_keys[1], required, layers, width)
    streams = [first, second]
    for keys, arch in zip(stream_keys, streams, strict=True):
        require_effective_keys(keys, arch)
    for key, value in shared.items():
        try:
            require_effective_keys({key: value}, second)
        except UserError:
            require_effective_keys({key: value}, first)
    return streams


def _hf_config_error() -> UserError:
    return UserError(
        "model.config: these keys are for a model that uses the transformers implementation. "
        "Use the keys of `model` instead, or set model.implementation=transformers."
    )


def compose(
    config: ModelConfig, required: ModelRequirements, layers: int, width: int
) -> Architecture:
    """Describe a new model. `layers` and `width` apply unless the config sets them."""
    given = _given_settings(config)
    uses_hf = uses_hf_implementation(config.family, config.requested_implementation)
    modality = FAMILY_MODALITIES.get(config.family, "text" if uses_hf else required.modality)
    if modality != required.modality:
        raise UserError(
            f"model.family: {config.family} cannot read {required.modality} here, as "
            f"{required.objective} needs. Use {required.family}."
        )
    if required.modality == "images" and given.get("vocab_size"):
        raise UserError(f"model.vocab_size: {required.objective} reads no text. Remove it.")
    if required.patches and config.tie_streams:
        raise UserError("model.tie_streams: text and images need a stream each. Remove it.")
    if uses_hf:
        from pretrainer.models.hf_wrapper.config import compose_hf_model

        given["family"] = choose_family(config.given(), required.family)
        sizes = _default_sizes(given | {"gated": True}, layers, width)
        return compose_hf_model(given, sizes, config.config or {}, required)
    if config.config:
        raise _hf_config_error()
    if config.encoder == "dual" or "clr" in required.heads or required.dual:
        given = {key: value for key, value in given.items() if value != "dual"}
        first, second = _compose_dual(config, given, required, layers, width)
        tied = value_or(config.tie_streams, required.dual and first == second)
        arch = first.with_settings(dual=True, second=None if tied else second)
    else:
        arch = _compose_stream(given, required, layers, width, config.size != "auto")
        require_effective_keys(given, arch)
    require_experts_for_keys(given, arch)
    require_compatible(arch, required)
    return arch


def apply_position_keys(config: ModelConfig, loaded: Architecture) -> Architecture:
    """Apply `rope_base`, `rope_scaling` and `max_positions` to a pretrained model."""
    arch = loaded
    if loaded.second:
        return _apply_to_both_streams(config, loaded.with_settings(second=None), loaded.second)
    if config.rope_base:
        require_effective_keys({"rope_base": config.rope_base}, loaded)
        arch = arch.with_settings(rope_base=config.rope_base)
    if config.rope_scaling and config.rope_scaling != loaded.positions.rope_scaling:
        arch = arch.with_settings(
            **scaled_settings(arch, config.rope_scaling, unscaled_length(loaded))
        )
    if config.max_positions and config.max_positions != arch.max_positions:
        if "learned" in loaded.positions.kinds:
            raise UserError(
                f"model.max_positions: {config.path} has {loaded.max_positions:,} learned "
                "positions. Remove model.max_positions."
            )
        arch = arch.with_settings(max_positions=config.max_positions)
    if arch.hf_model and arch != loaded:
        from pretrainer.models.hf_wrapper.config import changed_hf_model

        return changed_hf_model(loaded, arch, {})
    return arch


def _apply_to_both_streams(config: ModelConfig, *streams: Architecture) -> Architecture:
    """Apply the position keys to a dual encoder. The RoPE keys skip a stream without RoPE."""
    without_rope = config.replace(rope_base=None, rope_scaling=None)
    rotary = ["rotary" in stream.positions.kinds for stream in streams]
    first, second = (
        apply_position_keys(config if has_rope or not any(rotary) else without_rope, stream)
        for stream, has_rope in zip(streams, rotary, strict=True)
    )
    return first.with_settings(second=second)


def with_vocab_size(arch: Architecture, rows: int) -> Architecture:
    """Return the architecture with a vocabulary of at least `rows` tokens."""
    if rows <= arch.vocab_size:
        return arch
    if not arch.hf_model:
        return arch.with_settings(vocab_size=rows)
    from pretrainer.models.hf_wrapper.config import changed_hf_model

    return changed_hf_model(arch, arch.with_settings(vocab_size=rows), {})


def _fit_context(
    config: ModelConfig, required: ModelRequirements, arch: Architecture
) -> Architecture:
    """Extend the context to the examples' length, or raise if the positions do not allow it."""
    if problem := explain_length_overflow(arch, required.positions, str(config.path)):
        fix = "Lower data.seq_len."
        if "learned" not in arch.positions.kinds:
            fix = (
                f"Or lower data.seq_len, or set model.max_positions={required.positions} to insist."
            )
        raise UserError(f"data.seq_len: {problem} {fix}")
    second = arch.second
    if second and not second.embedding.patches:
        second = _fit_context(config, required, second)
    max_positions = max(required.positions, arch.max_positions)
    return arch.with_settings(max_positions=max_positions, second=second)


def _finetuning_settings(
    config: ModelConfig, required: ModelRequirements, loaded: Architecture, known_tokens: int
) -> dict[str, Any]:
    """Return the settings for which weights train, and the vocabulary size with any new tokens."""
    grown = required.vocab_size > known_tokens
    first_new_token = loaded.finetuning.first_new_token
    trainable = value_or(config.trainable, "adapters" if config.lora else "all")
    if trainable == "adapters" and grown:
        raise UserError(
            f"model.lora: {config.path} gains special tokens, whose rows would stay untrained. Add "
            "model.trainable=new_embeddings, or use a template whose tokens it has."
        )
    new_heads = set(required.heads) - {*loaded.head.kinds, "sp", *TASK_HEADS}
    if trainable != "all" and new_heads:
        key = "lora" if config.lora else "trainable"
        raise UserError(
            f"model.{key}: {config.path} has no {min(new_heads)} head, and a new one would stay "
            "untrained. Remove this key."
        )
    if trainable == "new_embeddings" and not (first_new_token or grown):
        raise UserError(
            f"model.trainable: {config.path} has no new tokens. Add some with `pretrainer "
            "tokenizer extend`, or set model.trainable=embeddings."
        )
    return {
        "lora": config.lora,
        "trainable": trainable,
        "vocab_size": max(required.vocab_size, loaded.vocab_size),
        "first_new_token": first_new_token or (known_tokens if grown else None),
    }


def _with_heads(
    config: ModelConfig, required: ModelRequirements, loaded: Architecture, changes: dict[str, Any]
) -> Architecture:
    """Give a pretrained native model the objective's output heads, and apply `changes`."""
    values: dict[str, Any] = loaded.model_dump() | _head_settings(required)
    if required.mask and loaded.mask != "fully_visible" and loaded.encoder == "transformer":
        values["mask"] = required.mask
    if changes.get("dropout", loaded.dropout) != loaded.dropout or changes.get("dropout") == 0:
        changes = changes | {"site_dropouts": ()}  # a new probability applies to every site
    values |= changes | _modality_settings(required)
    values["patch_mask"] |= loaded.embedding.patch_mask
    if loaded.second:
        values["second"] = loaded.second.model_dump() | changes
    arch = Architecture.parse(values | {"tie_embeddings": False})
    if arch.head_input_size not in (None, arch.embedding_size):
        values["tie_embeddings"] = False
    if required.dual and not loaded.dual:
        values |= _SIAMESE | {"pooling": value_or(config.pooling, _default_pooling(arch, "mean"))}
        values |= {"dual": True, "second": values.copy() if config.tie_streams is False else None}
    elif not (
        POOLING_HEADS & set(required.heads)
        and (POOLING_HEADS & set(loaded.head.kinds) or loaded.dual)
    ):
        default = FAMILIES[loaded.family].get("pooling", "first")
        values["pooling"] = value_or(config.pooling, _default_pooling(arch, default))
    return Architecture.parse(values)


def adjust_pretrained(
    config: ModelConfig,
    required: ModelRequirements,
    loaded: Architecture,
    known_tokens: int | None = None,
    dtype: WeightDtype = "fp32",
) -> Architecture:
    """Apply the config to the pretrained model `loaded`. Raise if its weights cannot follow.

    `known_tokens` is the size of its tokenizer, since the embeddings may have spare rows.
    `dtype` is that of its stored weights, which the frozen ones keep.
    """
    given = _given_settings(config)
    if config.experts and not loaded.moe.num_experts:
        loaded = upcycled(loaded, config.given(), str(config.path))
    require_experts_for_keys(given, loaded)
    finetuning = _finetuning_settings(config, required, loaded, known_tokens or loaded.vocab_size)
    stored = loaded.model_dump() | finetuning
    if loaded.dual or required.dual:
        stored["encoder"] = "dual"
    stored["logit_cap"] = loaded.head.logit_cap or 0
    speech = loaded.embedding.speech
    stored |= {key: getattr(speech, field, None) for key, field in _SPEECH_KEYS.items()}
    for key in given.keys() - set(ADJUSTABLE):
        if given[key] != stored[key]:
            raise UserError(
                f"model.{key}: {config.path} has {stored[key]}, not {given[key]}. "
                f"Remove model.{key}."
            )
    if config.stream_0 or config.stream_1:
        raise UserError(f"model.stream_0 and stream_1: {config.path} has its own. Remove them.")
    changes = {"dropout": 0.0} if required.disables_dropout else {}
    if required.needs_dropout and not loaded.dropout:
        changes["dropout"] = required.dropout
    changes |= {key: given[key] for key in ("dropout", "mask", "pooling", "init") if key in given}
    arch = _fit_context(config, required, apply_position_keys(config, loaded)).with_settings(
        **finetuning, vocab_lr_factor=1.0, regularization=0.0
    )
    if loaded.hf_model:
        from pretrainer.models.hf_wrapper.config import changed_hf_model, with_head

        with_new_head = with_head(loaded, required, changes.keys() - {"dropout"}, str(config.path))
        arch = changed_hf_model(with_new_head, arch.with_settings(**changes), config.config or {})
    elif config.config:
        raise _hf_config_error()
    else:
        arch = _with_heads(config, required, arch, changes)
    if arch.moe.num_experts:
        # Frozen experts cannot follow a change of their tokens, so nothing should push for one.
        defaults = Architecture.default_settings() if arch.finetuning.trainable == "all" else {}
        arch = arch.with_settings(**{x: given.get(x, defaults.get(x, 0.0)) for x in BALANCING_KEYS})
    require_effective_keys(changes, arch)
    require_compatible(arch, required, config.path)
    if arch.finetuning.trainable != "all":
        arch = arch.with_settings(frozen_dtype=dtype)
    return arch
