"""Between an Architecture and a config.json, through its family's table."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pretrainer.core.console import notice
from pretrainer.core.errors import PretrainerError, UserError, first_line
from pretrainer.core.files import read_json
from pretrainer.models.architecture import Architecture
from pretrainer.models.families import HF_FAMILIES
from pretrainer.models.families.mapping import (
    NEEDED,
    Family,
    hf_value,
    read_dropouts,
    write_dropouts,
)
from pretrainer.models.families.presets import FAMILIES, FAMILY_MODALITIES
from pretrainer.models.hf_wrapper.registry import uses_hf_implementation
from pretrainer.models.hf_wrapper.sanitize import RUNTIME_KEYS
from pretrainer.models.labels import LABEL_KEYS, read_labels, write_labels
from pretrainer.nn.config import POOLING_HEADS, TASK_HEADS, Head

# The fields of an Architecture that change nothing in evaluation mode.
OF_TRAINING = {"init", "dropout", "site_dropouts", "first_new_token"}
_ACTIVATIONS = {"gelu_new": "gelu_fast", "gelu_pytorch_tanh": "gelu_fast", "swish": "silu"}


def read_config(folder: Path) -> dict[str, Any]:
    """Read a config.json, with the type that `AutoConfig` would give it."""
    config = read_json(folder / "config.json")
    alternates = config.get("model_type") == "mistral" and "layer_types" in config
    return config | {"model_type": "ministral"} if alternates else config


@contextmanager
def refusing_config(path: Path) -> Iterator[None]:
    try:
        yield
    except PretrainerError:
        raise
    except Exception as error:  # each class has checks of its own
        reason = first_line(error.__cause__ or error)
        raise UserError(f"transformers does not take {path}: {reason}. Correct it.") from None


def class_name(arch: Architecture) -> str:
    """Name the class of the model's last head. Others load the rest from the same folder."""
    if arch.hf_model:
        return json.loads(arch.hf_model.config)["architectures"][0]
    heads = HF_FAMILIES[arch.family].heads
    if arch.head.kinds:
        return heads[arch.head.kinds[-1]].class_name
    return next(iter(heads.values())).class_name.partition("For")[0] + "Model"


def _unused_rows(family: Family, config: Mapping[str, Any]) -> int:
    return family.offset(config) if family.counts_offset else 0


def to_hf_config(arch: Architecture, ids: Mapping[str, int | None]) -> dict[str, Any]:
    """`ids` are the config's keys for special tokens."""
    family, ours = HF_FAMILIES[arch.family], arch.model_dump()
    ours["activation"] = hf_value(arch, "activation")
    ours["max_positions"] += _unused_rows(family, ids)
    config = {key: ours[name] for name, (key, _) in family.settings.items()}
    config |= {key: ours[name] for key, name in family.copies.items()} | family.write(arch)
    config |= write_dropouts(family.dropouts, arch) | write_labels(
        arch.head.labels, arch.head.problem
    )
    config = {"architectures": [class_name(arch)], "model_type": family.model_type, **config}
    return family.with_ids(config, ids)


def _targets(family: Family, config: Mapping[str, Any], names: list[str]) -> list[Head]:
    """Several heads of tasks store a `classifier`, so the class that was saved tells them apart."""
    marked = [
        h for h, x in family.heads.items() if any(name.startswith(x.marker) for name in names)
    ]
    classes = config.get("architectures") or ()
    saved = [x for x in TASK_HEADS if x in family.heads and family.heads[x].class_name in classes]
    saved = [x for x in saved if x in marked or not names]
    task = (saved or [x for x in TASK_HEADS if x in marked])[:1]
    return [x for x in marked if x not in TASK_HEADS and not (task and x == "lm")] + task


def _shape(family: Family, config: Mapping[str, Any], names: list[str]) -> Architecture:
    special = family.read(config, names)
    name = special.get("family", family.model_type)
    values = {"family": name, **FAMILIES[name], **read_dropouts(family.dropouts, config)}
    values |= {field: config.get(*setting) for field, setting in family.settings.items()} | special
    values["max_positions"] -= _unused_rows(family, config)
    values["kv_heads"] = values.get("kv_heads") or values["heads"]
    values["head_width"] = values.get("head_width") or values["width"] // values["heads"]
    values["ffn_width"] = values.get("ffn_width") or 4 * values["width"]
    for stream in filter(None, (values, values.get("second"))):
        stream["activation"] = _ACTIVATIONS.get(stream["activation"], stream["activation"])
    targets = values["targets"] = _targets(family, config, names)
    if {"cls", "tag"} & set(targets):
        values |= read_labels(config, targets[-1])
    if not POOLING_HEADS & set(targets):
        values["pooling"] = "first"
    elif values.get("classifier") == "bare":
        values["pooling"] = "last"
    return Architecture.parse(values)


def _head_names(arch: Architecture) -> list[str]:
    """Return weights' names by which `_shape` finds the heads of `shape`."""
    heads = HF_FAMILIES[arch.family].heads
    names = [heads[head].marker or "weight" for head in arch.head.kinds]
    return names + ["lm_head.weight"] * ("lm" in arch.head.kinds and not arch.head.tied)


def _overlaid(
    base: Mapping[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `base` with the keys that it lacks, and those that differ from `before` to `after`."""
    config = dict(base)
    for key, value in after.items():
        if key.endswith("_config") and isinstance(base.get(key), dict):
            config[key] = _overlaid(base[key], before[key], value)
        elif (key, value) not in before.items() or (key not in base and value is not None):
            config[key] = value
    return config


def over_base(
    arch: Architecture,
    ours: Mapping[str, Any],
    base: Mapping[str, Any],
    base_ids: Mapping[str, int | None],
) -> dict[str, Any]:
    """Write our config of `shape` over that of its base model, and change only what has changed.

    So the keys that we do not know stay, and the others keep the base's spelling. `base_ids` are
    the special tokens of the base's tokenizer.
    """
    family, names = HF_FAMILIES[arch.family], _head_names(arch)
    if base.get("model_type") != family.model_type:
        return dict(ours)
    base = {key: x for key, x in base.items() if not RUNTIME_KEYS.fullmatch(key)}
    for side in ("text_config", "vision_config"):  # an older CLIP has both spellings
        if older := base.pop(f"{side}_dict", None):
            base[side] = older
    before = to_hf_config(_shape(family, base, names), base_ids)
    config = _overlaid(base, before, ours) | {"architectures": ours["architectures"]}
    if config["architectures"] != base.get("architectures") or any(
        before.get(key) != ours.get(key) for key in LABEL_KEYS
    ):
        config = {key: x for key, x in config.items() if key.lstrip("_") not in LABEL_KEYS}
        # A causal classifier finds the end of a text by the pad token.
        config |= {key: ours[key] for key in (*LABEL_KEYS, "pad_token_id") if key in ours}
    if _shape(family, config, names) != _shape(family, ours, names):
        config |= ours  # a changed key has given one of the others a new meaning
    if config.get("max_position_embeddings") != base.get("max_position_embeddings"):
        config.pop("max_sequence_length", None)
    return config


def with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """Set the dtype under each name that it has, in the config and in those of its parts."""

    def changed(values: Mapping[str, Any]) -> dict[str, Any]:
        parts = {k: changed(x) for k, x in values.items() if isinstance(x, dict)}
        return {**values, **parts} | {k: dtype for k in ("dtype", "torch_dtype") if values.get(k)}

    return changed(config) | {"dtype": dtype}


def misread_field(
    arch: Architecture, stored: Mapping[str, Any], full: Mapping[str, Any]
) -> str | None:
    """Name a key that we read otherwise from `stored` than from `full`, if there is one.

    `full` is the same config with the defaults that `transformers` gives to the missing keys.
    """
    family, names = HF_FAMILIES[arch.family], _head_names(arch)
    ours, theirs = _shape(family, stored, names), _shape(family, full, names)
    for name, (key, _) in family.settings.items():
        if ours.setting(name) != theirs.setting(name):
            return key
    return None


def _with_scaled_length(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """FastChat's models give the length that a linear scaling reaches under a key of its own."""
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
    """`names` are those of the stored weights, which show what heads the model has."""
    kind = config.get("model_type")
    if not isinstance(kind, str):
        raise UserError(f"{place} has no model_type. Restore the file.")
    parts = (config, config.get("text_config"))
    if any(isinstance(x, Mapping) and x.get("quantization_config") for x in parts):
        raise UserError(f"{place}: the model is quantized. Use the one that it was made from.")
    config = _with_scaled_length(config)
    if kind in HF_FAMILIES and not uses_hf_implementation(kind, implementation):
        for key, default in HF_FAMILIES[kind].settings.values():
            if default is NEEDED and key not in config:
                raise UserError(f"{place} has no {key}. Restore the file.")
        try:
            return _shape(HF_FAMILIES[kind], config, names)
        except (UserError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            if kind in FAMILY_MODALITIES:
                raise UserError(f"{place} has an option that is not supported. {error}") from None
            notice(f"{place} is beyond the fast model, so it runs as its own class. {error}")
    from pretrainer.models.hf_wrapper.config import describe, stored_kind

    try:
        return describe(dict(config), stored_kind(config))
    except UserError as error:
        raise UserError(f"{place}: {str(error).removeprefix('model: ')}") from None


_KEYS = {"dual": "encoder", "second": "encoder"}  # fields that the config spells otherwise


def _training_settings(arch: Architecture) -> dict[str, Any]:
    return {key: value for key, value in arch.model_dump().items() if key in OF_TRAINING}


def why_no_hf_class(arch: Architecture) -> str | None:
    """Say why no class of `transformers` computes this model, if none does.

    One does exactly if the model's config survives the way there and back.
    """
    family, arch = HF_FAMILIES.get(arch.family), arch.merged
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
    if strange := [head for head in arch.head.kinds if head not in family.heads]:
        return f"{arch.family} with the head {strange[0]}"
    if (
        "segments" in family.settings and not arch.embedding.segments
    ):  # the class needs a row to look up
        return f"{arch.family} without segments"
    try:
        back = _shape(family, to_hf_config(arch, {}), _head_names(arch))
    except UserError:
        return f"{arch.family} with these options"
    theirs = back.model_dump() | _training_settings(arch)
    if arch.second and theirs["second"]:
        theirs["second"] |= _training_settings(arch.second)
    if arch.positions.rope_scaling:  # their config may give the length before the scaling
        theirs["max_positions"] = arch.max_positions
    changed = [key for key, value in arch.model_dump().items() if theirs[key] != value]
    if "target_vocab_size" in changed and arch.decoder_layers:
        return "two vocabularies"
    changed = sorted(changed, key=lambda key: key == "family")
    return f"{arch.family} with this model.{_KEYS.get(changed[0], changed[0])}" if changed else None
