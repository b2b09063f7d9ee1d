"""The base class of config sections, their field types, and their error messages."""

import math
import os
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from pretrainer.core.errors import UserError, suggest

T = TypeVar("T")
Auto = Literal["auto"]
PARSED = "parsed"  # the validation context of `Section.parse`, which a constructor call lacks


def _parse_count(value: object) -> object:
    """Accept 1e6, 2.5M and 1,000 as counts. Reject `true`, which would otherwise pass as 1."""
    if isinstance(value, bool):
        raise ValueError("expected a whole number")
    if isinstance(value, str) and not value.isdigit():
        if re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", value):
            raise ValueError(f"{value} may have a decimal point. Write {value.replace('.', '')}.")
        if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", value):
            return int(value.replace(",", ""))
        scale = {"k": "e3", "K": "e3", "M": "e6", "B": "e9", "T": "e12"}.get(value[-1:])
        with suppress(ValueError):
            value = float(value[:-1] + scale if scale else value)
    if isinstance(value, float) and 2**63 <= value < math.inf:
        raise ValueError(f"{value:g} is too large for a count. Lower it.")
    return value


def _parse_path(value: object) -> object:
    """Convert a path object to a string, and reject a file name that is not valid UTF-8."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and re.search("[\udc80-\udcff]", value):
        raise ValueError(f"the name {value!a} is not UTF-8. Rename it, or name its folder.")
    return value


Count = Annotated[int, Field(gt=0), BeforeValidator(_parse_count)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_parse_count)]
Location = Annotated[str, Field(min_length=1), BeforeValidator(_parse_path)]


class Section(BaseModel):
    """The base class of config sections: an immutable pydantic model that rejects unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Build the section, or raise a `UserError` that names each wrong key after `prefix`."""
        try:
            return cls.model_validate(values, context=PARSED)
        except ValidationError as error:
            raise UserError(_describe_error(cls, error, prefix)) from None

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed. The new values are not validated."""
        return self.model_copy(update=changes)


def value_or(value: T | Auto | None, default: T) -> T:
    """Return `value`, or `default` if the value is None or "auto"."""
    return default if value is None or value == "auto" else value


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested mappings into one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nested_sections(annotation: object) -> Iterator[type[BaseModel]]:
    """Yield the section classes in a type annotation, looking inside unions and containers."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from nested_sections(argument)


def all_keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every key in `section`, including those of nested sections."""
    for name, field in section.model_fields.items():
        yield prefix + name
        for inner in nested_sections(field.annotation):
            yield from all_keys(inner, f"{prefix}{name}.")


def _dotted_key(root: type[BaseModel], location: Sequence[int | str]) -> tuple[str, list[str]]:
    """Convert a pydantic error location to a dotted key, dropping the labels of union members.

    If the key is a section, also return the names of its fields.
    """
    section: type[BaseModel] | None = root
    parts = []
    for part in location:
        if isinstance(part, int):
            parts.append(str(part))
        elif section and part in section.model_fields:
            parts.append(part)
            section = next(nested_sections(section.model_fields[part].annotation), None)
    return ".".join(parts), list(section.model_fields) if section else []


# Settings of the `transformers` Trainer and of Axolotl, and the keys that take their place.
_OTHER_TOOLS_KEYS = {
    "learning_rate": "optim.lr",
    "lr_scheduler_type": "optim.schedule",
    "warmup_steps": "optim.warmup",
    "warmup_ratio": "optim.warmup",
    "max_grad_norm": "optim.clip",
    "max_steps": "train.steps",
    "num_train_epochs": "train.epochs",
    "per_device_train_batch_size": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.batch_size",
    "gradient_checkpointing": "train.activation_checkpointing",
    "eval_steps": "validation.every",
    "save_steps": "checkpoint.every",
    "output_dir": "out",
    "num_local_experts": "model.experts",
    "num_experts_per_tok": "model.active_experts",
    "router_aux_loss_coef": "model.load_balancing",
}


def _describe_unknown_key(root: type[BaseModel], location: Sequence[int | str], prefix: str) -> str:
    """Name an unknown key, and suggest the same name in another section or a similar name."""
    parent, siblings = _dotted_key(root, location[:-1])
    parent = prefix + (f"{parent}." if parent else "")
    name = str(location[-1])
    if matches := [key for key in all_keys(root) if key.rpartition(".")[2] == name]:
        # `stages` is a list, so its keys cannot be set by such a name.
        matches = [key for key in matches if not key.startswith("stages.")] or matches
        min_depth = min(key.count(".") for key in matches)
        elsewhere = [prefix + key for key in matches if key.count(".") == min_depth]
        elsewhere.sort(key=len)  # the likelier section has the shorter name
        hint = f"Did you mean {' or '.join(elsewhere)}?"
    elif _OTHER_TOOLS_KEYS.get(name, "") in all_keys(root):
        hint = f"Use {_OTHER_TOOLS_KEYS[name]}; docs/guides/migrating.md explains the differences."
    else:
        hint = suggest(name, siblings).replace("mean ", f"mean {parent}")
    return f"{parent}{name}: unknown key. {hint}"


def describe_problems(problems: list[Any]) -> str:
    """Merge pydantic's errors for one key, one for each member of a union, into a sentence."""
    for problem in problems:
        if problem["type"] == "value_error":
            return str(problem["ctx"]["error"])
        if problem["type"] == "missing":
            return "this key is required."
    value = problems[0]["input"]
    literals = [problem for problem in problems if problem["type"] == "literal_error"]
    choices = [word for p in literals for word in p["ctx"]["expected"].split("'")[1::2]]
    if len(literals) == len(problems):
        return f"{value!r:.200} is not a choice. {suggest(value, choices)}"
    if problems[0]["type"] == "bool_parsing" and set(choices) - {"auto"}:
        return f"{value!r:.200} is not a choice. {suggest(value, ['true', 'false', *choices])}"
    is_number = any(problem["type"] == "float_parsing" for problem in problems)
    if is_number and (percent := re.fullmatch(r"(\d+(?:\.\d+)?) ?%", str(value))):
        return (
            f"expected a number, not a percentage. For {value}, write {float(percent[1]) / 100:g}."
        )
    expected = [
        "a mapping"
        if problem["type"] == "model_type"
        else problem["msg"].removeprefix("Input should be ").split(", ")[0]
        for problem in problems
    ]
    return f"expected {' or '.join(dict.fromkeys(expected))}, not {value!r:.200}."


def _describe_error(root: type[BaseModel], error: ValidationError, prefix: str) -> str:
    """Turn a `ValidationError` into a message with one line for each wrong key."""
    lines = []
    by_key: dict[str, list[Any]] = {}
    for problem in error.errors():
        if problem["type"] == "extra_forbidden":
            lines.append(_describe_unknown_key(root, problem["loc"], prefix))
        else:
            by_key.setdefault(prefix + _dotted_key(root, problem["loc"])[0], []).append(problem)
    for key, problems in by_key.items():
        # A misspelt key also shows up as a missing one.
        if not (lines and problems[0]["type"] in ("missing", "too_short")):
            lines.append(f"{key.rstrip('.')}: {describe_problems(problems)}".removeprefix(": "))
    return "\n".join(lines)
