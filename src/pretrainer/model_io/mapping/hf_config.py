"""Converts between an `Architecture` and a config.json, using the family's `HFMapping`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pretrainer.core.console import notice
from pretrainer.core.errors import PretrainerError, UserError, first_line
from pretrainer.core.files import read_json
from pretrainer.models.architecture import Architecture
from pretrainer.models.families import FAMILIES, FAMILY_MODALITIES, HF_FAMILIES
from pretrainer.models.families.mapping import (
    REQUIRED,
    HFMapping,
    hf_value,
    read_dropouts,
    write_dropouts,
)
from pretrainer.models.hf_wrapper.registry import uses_hf_implementation
from pretrainer.models.hf_wrapper.sanitize import RUNTIME_KEYS
from pretrainer.models.labels import LABEL_KEYS, read_labels, write_labels
from pretrainer.nn.config import POOLING_HEADS, TASK_HEADS, Head

# The settings that change nothing in evaluation mode.
TRAINING_SETTINGS = {
    *("init", "embedding_std", "vocab_lr_factor"),
    *("dropout", "site_dropouts", "regularization", "first_new_token"),
    *("load_balancing", "router_z_loss"),
}
_ACTIVATIONS = {"gelu_new": "gelu_fast", "gelu_pytorch_tanh": "gelu_fast", "swish": "silu"}


def read_config(folder: Path) -> dict[str, Any]:
    """Read a folder's config.json, with the `model_type` that `AutoConfig` would choose."""
    config = read_json(folder / "config.json")
    alternates = config.get("model_type") == "mistral" and "layer_types" in config
    return config | {"model_type": "ministral"} if alternates else config


@contextmanager
def hf_config_errors(path: Path) -> Iterator[None]:
    """Turn any error that `transformers` raises about the config at `path` into a UserError."""
    try:
        yield
    except PretrainerError:
        raise
    except Exception as error:  # each class validates its config in its own way
        reason = first_line(error.__cause__ or error)
        raise UserError(f"transformers does not take {path}: {reason}. Correct it.") from None


def class_name(arch: Architecture) -> str:
    """Return the name of the HF class for the model's last head.

    The classes for its other heads can load the same folder.
    """
    if arch.hf_model:
        return json.loads(arch.hf_model.config)["architectures"][0]
    if arch.head.kinds:
        return HF_FAMILIES[arch.family].heads[arch.head.kinds[-1]].class_name
    return _headless_class(HF_FAMILIES[arch.family])


def _headless_class(family: HFMapping) -> str:
    """Return the name of the family's HF class without an output head, such as `LlamaModel`."""
    with_head = next(iter(family.heads.values())).class_name
    return with_head.partition("For")[0].removesuffix("LMHeadModel") + "Model"


def _unused_rows(family: HFMapping, config: Mapping[str, Any]) -> int:
    """Return how many rows of the HF context length lie before the first position."""
    return family.offset(config) if family.counts_offset else 0


def to_hf_config(arch: Architecture, ids: Mapping[str, int | None]) -> dict[str, Any]:
    """Return the config.json for `arch`. `ids` are the special token ids, by config key."""
    family = HF_FAMILIES[arch.family]
    settings = arch.model_dump()
    settings["activation"] = hf_value(arch, "activation")
    settings["max_positions"] += _unused_rows(family, ids)
    config = {key: settings[name] for name, (key, _) in family.settings.items()}
    config |= {key: settings[name] for key, name in family.duplicate_keys.items()} | family.write(
        arch
    )
    config |= write_dropouts(family.dropouts, arch)
    config |= write_labels(arch.head.labels, arch.head.problem)
    config = {"architectures": [class_name(arch)], "model_type": family.model_type, **config}
    return family.with_ids(config, ids)


def _detect_heads(family: HFMapping, config: Mapping[str, Any], names: list[str]) -> list[Head]:
    """Return the output heads of a checkpoint with these weight `names`.

    Several task heads store a `classifier`, so the config's class name tells them apart.
    """
    heads = family.heads
    stored = [head for head in heads if any(name.startswith(heads[head].marker) for name in names)]
    classes = config.get("architectures") or ()
    by_class = [head for head in TASK_HEADS if head in heads and heads[head].class_name in classes]
    if names:
        by_class = [head for head in by_class if head in stored]
    tasks = by_class or [head for head in TASK_HEADS if head in stored]
    others = [head for head in stored if head not in TASK_HEADS]
    if not tasks:
        return others
    return [*(head for head in others if head != "lm"), tasks[0]]


def _to_architecture(
    family: HFMapping, config: Mapping[str, Any], names: list[str]
) -> Architecture:
    """Return the native `Architecture` for an HF config and the stored weight `names`."""
    extra = family.read(config, names)
    name = extra.get("family", family.model_type)
    values = {"family": name, **FAMILIES[name], **read_dropouts(family.dropouts, config)}
    values |= {field: config.get(*setting) for field, setting in family.settings.items()} | extra
    values["max_positions"] -= _unused_rows(family, config)
    values["kv_heads"] = values.get("kv_heads") or values["heads"]
    values["head_width"] = values.get("head_width") or values["width"] // values["heads"]
    values["ffn_width"] = values.get("ffn_width") or 4 * values["width"]
    for stream in filter(None, (values, values.get("second"))):
        stream["activation"] = _ACTIVATIONS.get(stream["activation"], stream["activation"])
    heads = values["targets"] = _detect_heads(family, config, names)
    # A causal model that was saved without its head still has one if that is tied.
    if heads == ["lm"] and config.get("architectures") == [_headless_class(family)]:
        has_head = values.get("tie_embeddings") or "lm_head.weight" in names
        if not has_head and not values.get("decoder_layers"):
            heads.clear()
    if {"cls", "tag"} & set(heads):
        values |= read_labels(config, heads[-1])
    if not POOLING_HEADS & set(heads):
        values["pooling"] = "first"
    elif values.get("classifier") == "bare":
        values["pooling"] = "last"
    return Architecture.parse(values)


def _head_markers(arch: Architecture) -> list[str]:
    """Return stand-in weight names from which `_to_architecture` detects the heads of `arch`."""
    heads = HF_FAMILIES[arch.family].heads
    names = [heads[head].marker or "weight" for head in arch.head.kinds]
    if "lm" in arch.head.kinds and not arch.head.tied:
        names.append("lm_head.weight")
    return names


def _apply_changes(
    base: Mapping[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `base` with the keys of `after` that differ from `before`, or that `base` lacks."""
    config = dict(base)
    for key, value in after.items():
        if key.endswith("_config") and isinstance(base.get(key), dict):
            config[key] = _apply_changes(base[key], before[key], value)
        elif (key, value) not in before.items() or (key not in base and value is not None):
            config[key] = value
    return config


def merge_into_base(
    arch: Architecture,
    generated: Mapping[str, Any],
    base: Mapping[str, Any],
    base_ids: Mapping[str, int | None],
) -> dict[str, Any]:
    """Merge the `generated` config of `arch` into its base model's, changing as little as possible.

    Unknown keys stay, and unchanged values keep the base's spelling. `base_ids` are the special
    token ids of the base's tokenizer.
    """
    family = HF_FAMILIES[arch.family]
    names = _head_markers(arch)
    if base.get("model_type") != family.model_type:
        return dict(generated)
    base = {key: value for key, value in base.items() if not RUNTIME_KEYS.fullmatch(key)}
    for side in ("text_config", "vision_config"):  # an older CLIP has both spellings
        if older := base.pop(f"{side}_dict", None):
            base[side] = older
    before = to_hf_config(_to_architecture(family, base, names), base_ids)
    config = _apply_changes(base, before, generated) | {"architectures": generated["architectures"]}
    new_labels = any(before.get(key) != generated.get(key) for key in LABEL_KEYS)
    if new_labels or config["architectures"] != base.get("architectures"):
        config = {key: value for key, value in config.items() if key.lstrip("_") not in LABEL_KEYS}
        # A causal classifier finds the end of a text by the pad token.
        config |= {key: generated[key] for key in (*LABEL_KEYS, "pad_token_id") if key in generated}
    if _to_architecture(family, config, names) != _to_architecture(family, generated, names):
        config |= generated  # a changed key has given one of the others a new meaning
    if config.get("max_position_embeddings") != base.get("max_position_embeddings"):
        config.pop("max_sequence_length", None)
    return config


def with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """Set `dtype` in a config, and update any `dtype` or `torch_dtype` in it or its sub-configs."""

    def update(values: Mapping[str, Any]) -> dict[str, Any]:
        parts = {key: update(value) for key, value in values.items() if isinstance(value, dict)}
        return {**values, **parts} | {
            key: dtype for key in ("dtype", "torch_dtype") if values.get(key)
        }

    return update(config) | {"dtype": dtype}


def find_misread_key(
    arch: Architecture, stored: Mapping[str, Any], full: Mapping[str, Any]
) -> str | None:
    """Return a key that is read differently from `stored` and from `full`, or None.

    `full` is the same config with the missing keys set to the defaults of `transformers`.
    """
    family = HF_FAMILIES[arch.family]
    names = _head_markers(arch)
    from_stored, from_full = (
        _to_architecture(family, stored, names),
        _to_architecture(family, full, names),
    )
    for name, (key, _) in family.settings.items():
        if from_stored.setting(name) != from_full.setting(name):
            return key
    return None


def _with_scaled_length(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Take the context length from `max_sequence_length`, as FastChat's scaled models need."""
    match config:
        case {
            "rope_scaling": {"type": "linear"},
            "max_sequence_length": int(scaled),
            "max_position_embeddings": int(length),
        }:
            return {**config, "max_position_embeddings": max(scaled, length)}
    return config


def from_hf_config(
    config: Mapping[str, Any], names: list[str], place: str, implementation: str = "auto"
) -> Architecture:
    """Return the `Architecture` for a config.json: a native one if possible, else a wrapped one.

    `names` are the stored weight names, which show the model's heads. `place` names the file in
    errors.
    """
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise UserError(f"{place} has no model_type. Restore the file.")
    parts = (config, config.get("text_config"))
    if any(isinstance(part, Mapping) and part.get("quantization_config") for part in parts):
        raise UserError(f"{place}: the model is quantized. Use the one that it was made from.")
    config = _with_scaled_length(config)
    if model_type in HF_FAMILIES and not uses_hf_implementation(model_type, implementation):
        for key, default in HF_FAMILIES[model_type].settings.values():
            if default is REQUIRED and key not in config:
                raise UserError(f"{place} has no {key}. Restore the file.")
        try:
            return _to_architecture(HF_FAMILIES[model_type], config, names)
        except (UserError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            if model_type in FAMILY_MODALITIES:
                raise UserError(f"{place} has an option that is not supported. {error}") from None
            notice(
                f"{place} has options that the built-in family lacks, so it uses the transformers "
                f"implementation. {error}"
            )
    from pretrainer.models.hf_wrapper.config import describe_hf_model, stored_kind

    try:
        return describe_hf_model(dict(config), stored_kind(config))
    except UserError as error:
        raise UserError(f"{place}: {str(error).removeprefix('model: ')}") from None


_CONFIG_KEYS = {"dual": "encoder", "second": "encoder"}  # setting -> key in the `model` section


def _training_settings(arch: Architecture) -> dict[str, Any]:
    return {key: value for key, value in arch.model_dump().items() if key in TRAINING_SETTINGS}


def why_no_hf_class(arch: Architecture) -> str | None:
    """Describe what no `transformers` class can compute about this model, or return None.

    An equivalent class exists exactly if the architecture survives a round trip through an HF
    config. The result completes the sentence "transformers has no class for ...".
    """
    family = HF_FAMILIES.get(arch.family)
    arch = arch.merged
    if arch.hf_model:
        return arch.export_blocker and f"{arch.family} with {arch.export_blocker}"
    if family is None:
        return f"the encoder {arch.encoder}" if arch.encoder != "transformer" else "this family"
    if arch.modality != FAMILY_MODALITIES.get(arch.family, "text"):
        return f"{arch.family} over {arch.modality}"
    if arch.export_blocker:
        return f"{arch.family} with {arch.export_blocker}"
    if arch.head.crf or arch.head.label_groups:
        return "a CRF" if arch.head.crf else "a head for each of several tasks"
    if unsupported := [head for head in arch.head.kinds if head not in family.heads]:
        return f"{arch.family} with the head {unsupported[0]}"
    if "segments" in family.settings and not arch.embedding.segments:  # the class needs one
        return f"{arch.family} without segments"
    try:
        read_back = _to_architecture(family, to_hf_config(arch, {}), _head_markers(arch))
    except UserError:
        return f"{arch.family} with these options"
    round_trip = read_back.model_dump() | _training_settings(arch)
    if arch.second and round_trip["second"]:
        round_trip["second"] |= _training_settings(arch.second)
    if arch.positions.rope_scaling:  # the HF config may give the length before the scaling
        round_trip["max_positions"] = arch.max_positions
    changed = [key for key, value in arch.model_dump().items() if round_trip[key] != value]
    if "target_vocab_size" in changed and arch.decoder_layers:
        return "two vocabularies"
    # These two change along with others, which are the cause.
    changed = sorted(changed, key=lambda key: key in ("family", "expert_width"))
    return (
        f"{arch.family} with this model.{_CONFIG_KEYS.get(changed[0], changed[0])}"
        if changed
        else None
    )
