"""Settings from a YAML file and from `key=value` words."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from pretrainer.core.errors import UserError

# `objective: lm` is short for `objective: {name: lm}`.
NAMED_SECTIONS = ("objective", "adversarial")


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the config to convert, and refuses a key given twice.

    YAML's own guesses turn `out: 2026_01` into 202601, `text_field: no` into False and `010`
    into 8.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key.value} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag in ("int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)
_Loader.add_constructor(
    "tag:yaml.org,2002:bool",
    lambda _, node: {"true": True, "false": False}.get(node.value.lower(), node.value),
)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        values = yaml.load(raw.decode("utf-16" if wide else "utf-8-sig"), _Loader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Name a YAML file.") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{place}: {error.problem}. Correct the YAML there.") from None
    except (yaml.YAMLError, RecursionError):
        raise UserError(f"{path} is not YAML text. Name a YAML file.") from None
    if not isinstance(values, dict | None):
        raise UserError(
            f"{path} does not hold `key: value` settings. To train on it, write data.train={path}"
        )
    settings: dict[str, Any] = {}
    for key, value in (values or {}).items():
        assign(settings, str(key), value)
    return settings


def _value(key: str, text: str) -> Any:
    if re.match(r"\[\w+\].", text):  # a template that begins with a slot
        return text
    if text in ("null", "true", "false") or re.fullmatch(r"\[.*\]|\{.*\}", text, re.DOTALL):
        try:
            return yaml.load(text, _Loader)
        except (yaml.YAMLError, RecursionError):
            raise UserError(
                f"{key}: cannot read {text!r}. Write a list as [a, b] and a section as {{a: 1}}."
            ) from None
    return text


def assign(settings: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. A section is merged into the one already there."""
    *parents, last = key.split(".")
    for parent in parents:
        inner = settings.get(parent)
        if not isinstance(inner, dict):
            if inner is not None and parent not in NAMED_SECTIONS:
                raise UserError(
                    f"{parent}: expected a section of keys, not {inner!r}. "
                    f"Name the key that it is for, as in {parent}.KEY={inner}"
                )
            settings[parent] = {} if inner is None else {"name": inner}
        settings = settings[parent]
    if isinstance(value, dict) and value:
        for inner_key, inner_value in value.items():
            assign(settings, f"{last}.{inner_key}", inner_value)
    elif last in NAMED_SECTIONS and value is not None and isinstance(settings.get(last), dict):
        settings[last]["name"] = value
    else:
        settings[last] = value


def parse_override(word: str) -> tuple[str, Any]:
    key, equals, text = word.partition("=")
    if not equals or not key:
        raise UserError(f"{word!r} is not a setting. Write key=value, with no spaces around the =.")
    return key, _value(key, text)
