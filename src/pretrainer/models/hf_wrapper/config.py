"""Builds and changes the `Architecture` of a model that uses the `transformers` implementation.

The HF config is the source of truth: a change is written into it, and the `Architecture` is then
derived again. A *kind* is a key of `KINDS`, and says which class of a model type is used.
"""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from pretrainer.core.errors import UserError, first_line, suggest
from pretrainer.models.architecture import Architecture, too_many_active_experts
from pretrainer.models.experts import default_active
from pretrainer.models.hf_wrapper import registry
from pretrainer.models.hf_wrapper.experts import count_inactive_parameters, find_routers
from pretrainer.models.hf_wrapper.model import (
    KINDS,
    LANGUAGE_MODELS,
    build_config,
    build_hf_on_meta,
    hf_model_kind,
    model_class,
    module_list_members,
    quiet_transformers,
)
from pretrainer.models.labels import LABEL_KEYS, read_labels, write_labels
from pretrainer.models.requirements import ModelRequirements, require_compatible
from pretrainer.models.rope_scaling import explain_length_overflow, read_rope, scale_new_model
from pretrainer.nn.config import RopeScaling

UNLIMITED = 2048  # the nominal context length of a model without position embeddings
SPARE_POSITIONS = 2  # RoBERTa-like models count positions from the pad token's id
_DROPOUT = re.compile(r"dropout(_prob|_rate)?$|pdrop$")
_HEADS = {"causal_lm": ["lm"], "seq2seq_lm": ["lm"], "masked_lm": ["mlm"], "model": []}
# setting -> the keys that HF configs use for it
_HF_KEYS = {
    "layers": ("num_hidden_layers", "decoder_layers", "num_decoder_layers"),
    "decoder_layers": ("decoder_layers", "num_decoder_layers"),
    "width": ("hidden_size", "word_embed_proj_dim"),
    "heads": ("num_attention_heads", "decoder_attention_heads"),
    "kv_heads": ("num_key_value_heads",),
    "head_width": ("head_dim", "d_kv"),
    "ffn_width": (
        *("intermediate_size", "ffn_dim", "hidden_dim", "d_ff", "n_inner", "moe_intermediate_size"),
        *("encoder_ffn_dim", "decoder_ffn_dim"),
    ),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "active_experts": ("num_experts_per_tok",),
    "expert_width": ("moe_intermediate_size",),
    "max_positions": ("max_position_embeddings", "max_seq_len"),
    "vocab_size": ("vocab_size", "decoder_vocab_size"),
    "tie_embeddings": ("tie_word_embeddings",),
}


def _read_size(config: Any, key: str, default: int) -> int:
    """Return the positive integer that an HF config has for the setting `key`, or `default`."""
    sizes = (getattr(config, name, None) for name in _HF_KEYS[key])
    return next((size for size in sizes if isinstance(size, int) and size > 0), default)


def _hf_keys(config: Any, key: str) -> list[str]:
    """Return the keys under which this HF config stores the setting `key`."""
    names = (config.attribute_map.get(name, name) for name in _HF_KEYS[key])
    return [name for name in names if name in vars(config)]


def _dropout_keys(values: Mapping[str, Any]) -> list[str]:
    return [
        key for key, value in values.items() if _DROPOUT.search(key) and type(value) in (int, float)
    ]


def _global_rope(values: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a config's RoPE parameters. With local layers, return those of the global layers.

    Only the global layers attend further when the context is extended.
    """
    rope = values.get("rope_parameters") or {}
    return rope if "rope_theta" in rope else rope.get("full_attention")


def _position_settings(text: Any, model: nn.Module) -> dict[str, Any]:
    """Return the settings for positions, given the model and its text config."""
    length = _read_size(text, "max_positions", 0)
    if rope := _global_rope(vars(text)):
        settings = {"rope_base": rope["rope_theta"], "max_positions": length or UNLIMITED}
        with suppress(UserError):  # a type of scaling that only the HF class implements
            parameters = {key: rope[key] for key in rope if key != "partial_rotary_factor"}
            scaled = read_rope(parameters, length or UNLIMITED)
            if scaled["rope_scaling"]:
                scaled["rope_scaling"] = RopeScaling.parse(scaled["rope_scaling"])
            settings = scaled
        default_head_dim = _read_size(text, "width", 2) // _read_size(text, "heads", 1)
        head_dim = _read_size(text, "head_width", default_head_dim)
        rotary_dim = int(head_dim * rope.get("partial_rotary_factor", 1.0))
        return settings | {"positions": "rotary", "head_width": max(2, rotary_dim // 2 * 2)}
    for name, module in model.named_modules():
        if (
            name.endswith("position_embeddings")
            and getattr(module, "padding_idx", None) is not None
        ):
            length = max(1, length - module.padding_idx - 1)
    return {"positions": "learned" if length else "none", "max_positions": length or UNLIMITED}


def _is_causal(family: str, kind: str) -> bool:
    if kind in LANGUAGE_MODELS:
        return kind == "causal_lm"
    return bool(registry.stock("causal_lm", family)) and not registry.stock("masked_lm", family)


def describe_hf_model(values: dict[str, Any], kind: str) -> Architecture:
    """Return the `Architecture` for the HF config `values` and the given kind of class."""
    family = values["model_type"]
    class_ = model_class(family, kind)
    try:
        config = build_config(values)
        config.architectures = [class_.__name__]
        stored = config.to_dict() | {"model_type": family, "dtype": "float32"}
        stored.pop("_name_or_path", None)
        model = build_hf_on_meta(class_, config)
        text = config.get_text_config()
    except Exception as error:  # each class validates its config in its own way
        raise UserError(
            f"model: {class_.__name__} does not take this config: {first_line(error)}. "
            "Set the key that it names under model.config."
        ) from None
    routers = find_routers(model)
    for router in routers:
        if router.top_k > router.experts > 1:
            raise UserError(f"model: {too_many_active_experts(router.top_k, router.experts)}")
    blocks = {
        id(weight): weight.numel()
        for _, block in module_list_members(model)
        for weight in block.parameters()
    }
    layers = _read_size(text, "layers", 1)
    decoder_layers = _read_size(text, "decoder_layers", layers) if kind == "seq2seq_lm" else 0
    width = model.get_input_embeddings().weight.shape[1]
    return Architecture.parse(
        {
            "family": family,
            "foreign": {
                "config": json.dumps(stored, sort_keys=True, default=str),
                "weights": sum(weight.numel() for weight in model.parameters()),
                "block_weights": sum(blocks.values()),
                "idle_weights": count_inactive_parameters(routers),
            },
            "vocab_size": len(model.get_input_embeddings().weight),
            "layers": layers,
            "decoder_layers": decoder_layers,
            "width": _read_size(text, "width", width),
            **dict.fromkeys(("heads", "kv_heads"), _read_size(text, "heads", 1)),
            "head_width": max(1, width // _read_size(text, "heads", 1)),
            "ffn_width": _read_size(text, "ffn_width", 4 * width),
            "dropout": max((vars(text)[key] for key in _dropout_keys(vars(text))), default=0.0),
            "segments": min(2, getattr(text, "type_vocab_size", 0)),
            "mask": "causal" if _is_causal(family, kind) else "fully_visible",
            "targets": _HEADS.get(kind, [kind]),
            **(read_labels(stored, kind) if kind in ("cls", "tag") else {}),
            "pooling": "last" if _is_causal(family, kind) else "first",
            "tie_embeddings": bool(getattr(config, "tie_word_embeddings", False)),
            **_position_settings(text, model),
        }
    )


def stored_kind(values: Mapping[str, Any]) -> str:
    """Return the kind of class that a stored config was saved from."""
    family = values["model_type"]
    registry.config_class(family)  # raises for an unknown model type
    classes = {}
    for kind in KINDS:
        if class_ := registry.custom(kind, family) or registry.stock(kind, family):
            classes[kind] = class_
    language_models = [kind for kind in classes if kind in LANGUAGE_MODELS]
    # The base model of an encoder-decoder, or of a type without any head, is no text encoder.
    only_lms = "seq2seq_lm" in classes or classes.keys() <= {"model"}
    allowed = language_models if only_lms else list(classes)
    saved_as = values.get("architectures") or ()
    kinds = [kind for kind in allowed if classes[kind].__name__ in saved_as] or language_models
    if not kinds:
        raise UserError(f"transformers has no language model of the type {family}. Use another.")
    return kinds[-1]


def _parse_numbers(value: Any) -> Any:
    """Convert numeric strings to numbers. `model.config` has no schema, so they arrive as text."""
    if isinstance(value, dict):
        return {key: _parse_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_parse_numbers, value))
    with suppress(ValueError, TypeError):
        if isinstance(number := json.loads(value), int | float):
            return number
    return value


def _parse_overrides(config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check the keys of `model.config` against an HF config, and convert their values."""
    values = {
        config.attribute_map.get(key, key): _parse_numbers(value) for key, value in given.items()
    }
    known = [key for key in vars(config) if not key.startswith("_")]
    for key in values.keys() - set(known):
        raise UserError(
            f"model.config.{key}: {type(config).__name__} has no such key. {suggest(key, known)}"
        )
    for key, value in values.items():
        if type(value) is int and type(vars(config)[key]) is float:
            values[key] = float(value)  # HF configs check types strictly
    return values


def changed_hf_model(
    old: Architecture, target: Architecture, overrides: Mapping[str, Any]
) -> Architecture:
    """Rewrite the HF config of `old` to match `target`, and return the new `Architecture`.

    The vocabulary size, dropout and positions are taken from `target`. `overrides` are the keys of
    `model.config`, and are applied last.
    """
    assert old.hf_model is not None
    values = json.loads(old.hf_model.config)
    full_config = build_config(values)
    text = values.get("text_config") or values
    config = full_config.get_text_config() if text is not values else full_config
    if target.vocab_size != old.vocab_size:
        text |= dict.fromkeys(_hf_keys(config, "vocab_size"), target.vocab_size)
    if target.dropout != old.dropout:
        text |= dict.fromkeys(_dropout_keys(text), target.dropout)
    scaling = target.positions.rope_scaling
    length = target.max_positions
    if (rope := _global_rope(text)) is not None:
        if scaling and scaling != old.positions.rope_scaling:
            for key in rope.keys() - {"partial_rotary_factor"}:
                del rope[key]
            rope |= scaling.parameters()
        rope["rope_theta"] = target.positions.rope_base
    if scaling and scaling.type == "dynamic":
        length = scaling.original_max_position_embeddings or length
    if target.max_positions != old.max_positions:
        text |= dict.fromkeys(_hf_keys(config, "max_positions"), length)
    arch = describe_hf_model(values | _parse_overrides(full_config, overrides), hf_model_kind(old))
    kept = ("lora", "trainable", "first_new_token", "max_positions")
    return arch.with_settings(**{key: target.setting(key) for key in kept})


def _required_kind(required: ModelRequirements) -> str:
    """Return the kind of HF class that the objective needs, or raise if there is none."""
    kinds = {tuple(_HEADS.get(kind, [kind])): kind for kind in KINDS if kind != "seq2seq_lm"}
    native_only = (
        required.crf or required.groups or required.dual or required.mask == "causal_with_prefix"
    )
    if required.heads not in kinds or native_only:
        objective = f"{required.objective} with a CRF" if required.crf else required.objective
        raise UserError(
            f"objective: {objective} needs a model of one of "
            "Pretrainer's own families. Use one, or an objective such as lm, mlm or classifier."
        )
    return "seq2seq_lm" if required.decoder else kinds[required.heads]


def with_head(
    loaded: Architecture, required: ModelRequirements, changed: Collection[str], path: str
) -> Architecture:
    """Return the `Architecture` of the same base model with the head that the objective needs.

    `changed` lists settings that the user has changed and that an HF class cannot follow. Any entry
    is an error.
    """
    for key in changed:
        raise _unknown_key_error(key, loaded.family)
    kind, current = _required_kind(required), hf_model_kind(loaded)
    if kind != current and (kind in LANGUAGE_MODELS or current == "seq2seq_lm"):
        raise UserError(
            f"objective: {required.objective} needs a {KINDS[kind]}, and {path} is a "
            f"{KINDS[current]} that uses the transformers implementation. Name an objective for "
            "that."
        )
    if kind in LANGUAGE_MODELS:
        return loaded
    assert loaded.hf_model is not None
    stored = json.loads(loaded.hf_model.config)
    values = {key: value for key, value in stored.items() if key not in LABEL_KEYS}
    if loaded.mask == "causal":  # a causal classifier finds a text's end by the pad token
        values["pad_token_id"] = required.token_ids["pad_token_id"]
    return describe_hf_model(values | write_labels(required.labels, required.problem), kind)


def _unknown_key_error(key: str, family: str) -> UserError:
    return UserError(
        f"model.{key}: {family} uses the transformers implementation, which has no such key. "
        "Remove it; model.config takes the keys of the transformers config."
    )


def _narrower_experts(values: dict[str, Any], kind: str, ffn_width: int) -> dict[str, int]:
    """Return the config override that splits `ffn_width` among the experts, if there are any."""
    config = build_config(values)
    routers = find_routers(build_hf_on_meta(model_class(values["model_type"], kind), config))
    keys = [key for key in ("moe_intermediate_size", "intermediate_size") if key in vars(config)]
    if not routers or not keys:
        return {}
    return {keys[0]: 8 * max(1, round(ffn_width / routers[0].experts / 8))}


def compose_hf_model(
    given: dict[str, Any],
    sizes: dict[str, int],
    overrides: Mapping[str, Any],
    required: ModelRequirements,
) -> Architecture:
    """Describe a new model that uses the `transformers` implementation.

    `given` holds the user's `model` keys, `sizes` the defaults for those, and `overrides` the keys
    of `model.config`.
    """
    family = given.pop("family")
    kind = _required_kind(required)
    with quiet_transformers():
        default = registry.config_class(family)()
    if "text_config" in vars(default):
        raise UserError(
            f"model.family: {family} reads more than text. Use {default.text_config.model_type}."
        )
    deferred = {
        key: given.pop(key) for key in ("dropout", "rope_base", "rope_scaling") if key in given
    }
    for key in given:
        if key not in _HF_KEYS or not (_hf_keys(default, key) or given[key] == 0):
            raise _unknown_key_error(key, family)
    if given.get("experts"):
        sizes = sizes | {"active_experts": default_active(given["experts"])}
    if "qk_rope_head_dim" in vars(default):  # in latent attention, `head_dim` must equal that
        sizes = {key: size for key, size in sizes.items() if key != "head_width"}
    length = required.positions
    if kind not in ("causal_lm", "seq2seq_lm"):
        length += SPARE_POSITIONS
    values: dict[str, Any] = {"model_type": family}
    settings = sizes | {"vocab_size": required.vocab_size, "max_positions": length} | given
    for key, size in settings.items():
        if size or key == "tie_embeddings":
            values |= dict.fromkeys(_hf_keys(default, key), size)
    values |= {
        key: token_id for key, token_id in required.token_ids.items() if key in vars(default)
    }
    values |= write_labels(required.labels, required.problem)
    if "is_decoder" in vars(default) and kind == "causal_lm":
        values["is_decoder"] = True
    user_keys = _parse_overrides(default, overrides)
    arch = describe_hf_model(values | user_keys, kind)
    auto_sized = not given.keys() & {"width", "ffn_width", "expert_width"}
    if auto_sized and (
        narrower := _narrower_experts(values | user_keys, kind, settings["ffn_width"])
    ):
        arch = describe_hf_model(values | narrower | user_keys, kind)
    target = arch.with_settings(dropout=deferred.get("dropout", required.dropout))
    if not arch.positions.kinds:
        target = target.with_settings(max_positions=required.positions)
    if deferred.keys() - {"dropout"} and "rotary" not in arch.positions.kinds:
        raise UserError(f"model: {family} has no rotary positions. Remove the keys for them.")
    target = target.with_settings(rope_base=deferred.get("rope_base", arch.positions.rope_base))
    if scaling := deferred.get("rope_scaling"):
        target = scale_new_model(target, scaling)
    arch = changed_hf_model(arch, target, overrides)
    if problem := explain_length_overflow(arch, required.positions, family):
        raise UserError(f"model.max_positions: {problem} Raise it.")
    require_compatible(arch, required)
    return arch
