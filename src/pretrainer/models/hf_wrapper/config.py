"""Between the `model` section and the config of a model that runs as its own class."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from pretrainer.core.errors import UserError, first_line, suggest
from pretrainer.models.architecture import Architecture
from pretrainer.models.hf_wrapper import registry
from pretrainer.models.hf_wrapper.experts import find_routers, idle_weights
from pretrainer.models.hf_wrapper.model import (
    KINDS,
    LANGUAGE_MODELS,
    build_config,
    kind_of,
    listed,
    model_class,
    quietly,
    weightless,
)
from pretrainer.models.labels import LABEL_KEYS, read_labels, write_labels
from pretrainer.models.requirements import ModelRequirements, require_fit
from pretrainer.models.rope_scaling import beyond_positions, read_rope, scaled_anew
from pretrainer.nn.config import RopeScaling

UNLIMITED = 2048  # the length that stands for the context of a model without positions
SPARE_POSITIONS = 2  # RoBERTa's kin count theirs from the pad token
_DROPOUT = re.compile(r"dropout(_prob|_rate)?$|pdrop$")
_TARGETS = {"causal_lm": ["lm"], "seq2seq_lm": ["lm"], "masked_lm": ["mlm"], "model": []}
# Each of our keys under the names that their configs give it.
_NAMES = {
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
    "max_positions": ("max_position_embeddings", "max_seq_len"),
    "vocab_size": ("vocab_size", "decoder_vocab_size"),
    "tie_embeddings": ("tie_word_embeddings",),
}


def _size(config: Any, key: str, default: int) -> int:
    found = (getattr(config, name, None) for name in _NAMES[key])
    return next((x for x in found if isinstance(x, int) and x > 0), default)


def _spelt(config: Any, key: str) -> list[str]:
    names = (config.attribute_map.get(name, name) for name in _NAMES[key])
    return [name for name in names if name in vars(config)]


def _dropouts(values: Mapping[str, Any]) -> list[str]:
    return [k for k, v in values.items() if _DROPOUT.search(k) and type(v) in (int, float)]


def _global_rope(values: Mapping[str, Any]) -> dict[str, Any] | None:
    """Of a model with local layers too, only the others reach further."""
    rope = values.get("rope_parameters") or {}
    return rope if "rope_theta" in rope else rope.get("full_attention")


def _positions(text: Any, model: nn.Module) -> dict[str, Any]:
    length = _size(text, "max_positions", 0)
    if rope := _global_rope(vars(text)):
        plain = {"rope_base": rope["rope_theta"], "max_positions": length or UNLIMITED}
        with suppress(UserError):  # a scaling that only its class knows
            own = {key: value for key, value in rope.items() if key != "partial_rotary_factor"}
            fields = read_rope(own, length or UNLIMITED)
            plain = fields | {
                "rope_scaling": (x := fields["rope_scaling"]) and RopeScaling.parse(x)
            }
        width = _size(text, "head_width", _size(text, "width", 2) // _size(text, "heads", 1))
        turned = int(width * rope.get("partial_rotary_factor", 1.0))
        return plain | {"positions": "rotary", "head_width": max(2, turned // 2 * 2)}
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            length = max(1, length - table.padding_idx - 1)
    return {"positions": "learned" if length else "none", "max_positions": length or UNLIMITED}


def _causal(family: str, kind: str) -> bool:
    if kind in LANGUAGE_MODELS:
        return kind == "causal_lm"
    return bool(registry.stock("causal_lm", family)) and not registry.stock("masked_lm", family)


def describe(values: dict[str, Any], kind: str) -> Architecture:
    """Return what a model of this config and of this one of KINDS is like."""
    family = values["model_type"]
    class_ = model_class(family, kind)
    try:
        config = build_config(values)
        config.architectures = [class_.__name__]
        stored = config.to_dict() | {"model_type": family, "dtype": "float32"}
        stored.pop("_name_or_path", None)
        model, text = weightless(class_, config), config.get_text_config()
    except Exception as error:  # each class has checks of its own
        raise UserError(
            f"model: {class_.__name__} does not take this config: {first_line(error)}. "
            "Set the key that it names under model.config."
        ) from None
    blocks = {id(x): x.numel() for _, block in listed(model) for x in block.parameters()}
    layers, width = _size(text, "layers", 1), model.get_input_embeddings().weight.shape[1]
    return Architecture.parse(
        {
            "family": family,
            "foreign": {
                "config": json.dumps(stored, sort_keys=True, default=str),
                "weights": sum(weight.numel() for weight in model.parameters()),
                "block_weights": sum(blocks.values()),
                "idle_weights": idle_weights(find_routers(model)),
            },
            "vocab_size": len(model.get_input_embeddings().weight),
            "layers": layers,
            "decoder_layers": _size(text, "decoder_layers", layers) * (kind == "seq2seq_lm"),
            "width": _size(text, "width", width),
            **dict.fromkeys(("heads", "kv_heads"), _size(text, "heads", 1)),
            "head_width": max(1, width // _size(text, "heads", 1)),
            "ffn_width": _size(text, "ffn_width", 4 * width),
            "dropout": max((vars(text)[key] for key in _dropouts(vars(text))), default=0.0),
            "segments": min(2, getattr(text, "type_vocab_size", 0)),
            "mask": "causal" if _causal(family, kind) else "fully_visible",
            "targets": _TARGETS.get(kind, [kind]),
            **(read_labels(stored, kind) if kind in ("cls", "tag") else {}),
            "pooling": "last" if _causal(family, kind) else "first",
            "tie_embeddings": bool(getattr(config, "tie_word_embeddings", False)),
            **_positions(text, model),
        }
    )


def stored_kind(values: Mapping[str, Any]) -> str:
    """Say which of KINDS a stored config was saved from."""
    family = values["model_type"]
    registry.config_class(family)
    classes = {
        x: c for x in KINDS if (c := registry.custom(x, family) or registry.stock(x, family))
    }
    if "seq2seq_lm" in classes or not classes.keys() - {"model"}:  # which is no plain encoder
        classes = {x: classes[x] for x in classes if x in LANGUAGE_MODELS}
    named = [x for x in classes if classes[x].__name__ in (values.get("architectures") or ())]
    if not (found := named or [x for x in classes if x in LANGUAGE_MODELS]):
        raise UserError(f"transformers has no language model of the type {family}. Use another.")
    return found[-1]


def _typed(value: Any) -> Any:
    """A config's scalars reach us as text, since only their keys say what they are."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    with suppress(ValueError, TypeError):
        return number if isinstance(number := json.loads(value), int | float) else value
    return value


def _overrides(config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    values = {config.attribute_map.get(key, key): _typed(x) for key, x in given.items()}
    known = [key for key in vars(config) if not key.startswith("_")]
    for key in values.keys() - set(known):
        raise UserError(
            f"model.config.{key}: {type(config).__name__} has no such key. {suggest(key, known)}"
        )
    floats = {
        key for key, x in values.items() if type(x) is int and type(vars(config)[key]) is float
    }
    return values | {key: float(values[key]) for key in floats}  # a config's types are strict


def changed_hf_model(
    old: Architecture, wanted: Architecture, overrides: Mapping[str, Any]
) -> Architecture:
    """Write into the config of `old` the fields that `wanted` has otherwise, and `overrides`."""
    assert old.hf_model is not None
    values = json.loads(old.hf_model.config)
    whole = build_config(values)
    text = values.get("text_config") or values
    config = whole.get_text_config() if text is not values else whole
    if wanted.vocab_size != old.vocab_size:
        text |= dict.fromkeys(_spelt(config, "vocab_size"), wanted.vocab_size)
    if wanted.dropout != old.dropout:
        text |= dict.fromkeys(_dropouts(text), wanted.dropout)
    scaling, length = wanted.positions.rope_scaling, wanted.max_positions
    if (rope := _global_rope(text)) is not None:
        if scaling and scaling != old.positions.rope_scaling:
            for key in rope.keys() - {"partial_rotary_factor"}:
                del rope[key]
            rope |= scaling.parameters()
        rope["rope_theta"] = wanted.positions.rope_base
    if scaling and scaling.type == "dynamic":
        length = scaling.original_max_position_embeddings or length
    if wanted.max_positions != old.max_positions:
        text |= dict.fromkeys(_spelt(config, "max_positions"), length)
    arch = describe(values | _overrides(whole, overrides), kind_of(old))
    kept = ("lora", "trainable", "first_new_token", "max_positions")
    return arch.with_settings(**{key: wanted.setting(key) for key in kept})


def _needed_kind(needs: ModelRequirements) -> str:
    kinds = {tuple(_TARGETS.get(kind, [kind])): kind for kind in KINDS if kind != "seq2seq_lm"}
    special = needs.crf or needs.groups or needs.dual or needs.mask == "causal_with_prefix"
    if needs.heads not in kinds or special:
        raise UserError(
            f"objective: {needs.objective}{' with a CRF' * needs.crf} needs a model of one of "
            "Pretrainer's own families. Use one, or an objective such as lm, mlm or classifier."
        )
    return "seq2seq_lm" if needs.decoder else kinds[needs.heads]


def with_head(
    loaded: Architecture, needs: ModelRequirements, changed: Collection[str], path: str
) -> Architecture:
    """Return the same body under the class that the objective needs."""
    for key in changed:
        raise _not_its_key(key, loaded.family)
    kind, had = _needed_kind(needs), kind_of(loaded)
    if kind != had and (kind in LANGUAGE_MODELS or had == "seq2seq_lm"):
        raise UserError(
            f"objective: {needs.objective} needs a {KINDS[kind]}, and {path} is a {KINDS[had]} "
            "that runs as its own class. Name an objective for that."
        )
    if kind in LANGUAGE_MODELS:
        return loaded
    assert loaded.hf_model is not None
    stored = json.loads(loaded.hf_model.config)
    values = {key: x for key, x in stored.items() if key not in LABEL_KEYS}
    if loaded.mask == "causal":  # its class finds a text's end by this
        values["pad_token_id"] = needs.token_ids["pad_token_id"]
    return describe(values | write_labels(needs.labels, needs.problem), kind)


def _not_its_key(key: str, family: str) -> UserError:
    return UserError(
        f"model.{key}: {family} runs as its own class, which has no such key. Remove it; "
        "model.config takes the keys of that class."
    )


def _narrower_experts(values: dict[str, Any], kind: str, ffn_width: int) -> dict[str, int]:
    """Return the key that divides a dense model's feed-forward weights among the experts."""
    config = build_config(values)
    routers = find_routers(weightless(model_class(values["model_type"], kind), config))
    names = (x for x in ("moe_intermediate_size", "intermediate_size") if x in vars(config))
    if not routers or not (name := next(names, None)):
        return {}
    return {name: 8 * max(1, round(ffn_width / routers[0].experts / 8))}


def new_foreign(
    given: dict[str, Any],
    sizes: dict[str, int],
    overrides: Mapping[str, Any],
    needs: ModelRequirements,
) -> Architecture:
    """Describe a new model. `sizes` stand in for the keys that are not `given`."""
    family, kind = given.pop("family"), _needed_kind(needs)
    with quietly():
        default = registry.config_class(family)()
    if "text_config" in vars(default):
        raise UserError(
            f"model.family: {family} reads more than text. Use {default.text_config.model_type}."
        )
    later = {
        key: given.pop(key) for key in ("dropout", "rope_base", "rope_scaling") if key in given
    }
    for key in given:
        if key not in _NAMES or not (_spelt(default, key) or given[key] == 0):
            raise _not_its_key(key, family)
    length = needs.positions + SPARE_POSITIONS * (kind not in ("causal_lm", "seq2seq_lm"))
    values: dict[str, Any] = {"model_type": family}
    ours = sizes | {"vocab_size": needs.vocab_size, "max_positions": length} | given
    for key, size in ours.items():
        values |= dict.fromkeys(
            _spelt(default, key) if size or key == "tie_embeddings" else (), size
        )
    values |= {key: number for key, number in needs.token_ids.items() if key in vars(default)}
    values |= write_labels(needs.labels, needs.problem)
    if "is_decoder" in vars(default) and kind == "causal_lm":
        values["is_decoder"] = True
    own = _overrides(default, overrides)
    arch = describe(values | own, kind)
    sized = not given.keys() & {"width", "ffn_width"}  # by model.size, or by us
    if sized and (narrower := _narrower_experts(values | own, kind, ours["ffn_width"])):
        arch = describe(values | narrower | own, kind)
    wanted = arch.with_settings(dropout=later.get("dropout", needs.dropout))
    if not arch.positions.kinds:
        wanted = wanted.with_settings(max_positions=needs.positions)
    if later.keys() - {"dropout"} and "rotary" not in arch.positions.kinds:
        raise UserError(f"model: {family} has no rotary positions. Remove the keys for them.")
    wanted = wanted.with_settings(rope_base=later.get("rope_base", arch.positions.rope_base))
    if scaling := later.get("rope_scaling"):
        wanted = scaled_anew(wanted, scaling)
    arch = changed_hf_model(arch, wanted, overrides)
    if problem := beyond_positions(arch, needs.positions, family):
        raise UserError(f"model.max_positions: {problem} Raise it.")
    require_fit(arch, needs)
    return arch
