"""Reads settings from a YAML file and from `key=value` arguments."""

import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from pretrainer.core.errors import UserError
from pretrainer.core.objects import is_dataset_dict
from pretrainer.core.text_files import MAX_LEVELS, read_text

# `objective: lm` is short for `objective: {name: lm}`.
NAMED_SECTIONS = ("objective", "adversarial")
MAX_BYTES = 2**24
MAX_ALIAS_CHARS = 2**20  # the total size to which a file's YAML aliases may expand
_LOOK_ALIKES = {
    "\t": "a tab. Use spaces",
    "\xa0": "a no-break space. Use a plain one",
    "\u3000": "a full-width space. Use a plain one",
    "\uff1a": "a full-width colon. Use a plain one and a space",
}


class _Loader(yaml.SafeLoader):
    """A YAML loader that leaves scalars as strings for pydantic, and rejects duplicate keys.

    YAML's own type inference would turn `out: 2026_01` into 202601, `text_field: no` into False and
    `010` into 8.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._level = self._alias_chars = 0
        self._expanded: dict[yaml.Node, tuple[int, int]] = {}  # each node's characters and depth

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Limit the nesting depth and the expansion of aliases, before any object is built."""
        event: Any = self.peek_event()
        mark = event.start_mark
        too_deep = yaml.MarkedYAMLError(
            problem=f"this is nested over {MAX_LEVELS} levels deep", problem_mark=mark
        )
        if self._level > MAX_LEVELS:
            raise too_deep
        self._level += 1
        node: Any = super().compose_node(parent, index)
        self._level -= 1
        if isinstance(event, yaml.AliasEvent):
            # A node that is not finished yet contains an alias to itself, so its depth is infinite.
            size, levels = self._expanded.get(node, (0, MAX_LEVELS))
            if self._level + levels > MAX_LEVELS:
                raise too_deep
            self._alias_chars += size
            if self._alias_chars > MAX_ALIAS_CHARS:
                problem = f"the aliases stand for over {MAX_ALIAS_CHARS:,} characters"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        elif isinstance(node, yaml.ScalarNode):
            self._expanded[node] = 1 + len(node.value), 0
        else:
            children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            sizes, depths = zip((1, 0), *(self._expanded[child] for child in children), strict=True)
            self._expanded[node] = sum(sizes), 1 + max(depths)
        return node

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


def _suggest_fix(text: str, error: yaml.MarkedYAMLError) -> str:
    """Suggest a fix for a YAML syntax error.

    PyYAML reports a look-alike character, such as a tab, on its own line or on the next, so both
    lines are searched.
    """
    if "escape" in str(error.problem):
        return "Put a path with backslashes in single quotes"
    last = error.problem_mark.line + 1 if error.problem_mark else 0
    for number, line in list(enumerate(text.split("\n"), 1))[max(0, last - 2) : last]:
        for char, description in _LOOK_ALIKES.items():
            if char in line.partition("#")[0]:
                return f"Line {number} has {description}"
    return "Correct the YAML there"


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML config as nested dictionaries, expanding dotted keys."""
    text = read_text(path, MAX_BYTES)
    try:
        values = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: {error.problem}. {_suggest_fix(text, error)}.") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not YAML text. Name a YAML file.") from None
    if not isinstance(values, dict | None):
        raise UserError(
            f"{path} does not hold `key: value` settings. To train on it, write data.train={path}"
        )
    settings: dict[str, Any] = {}
    for key, value in (values or {}).items():
        assign(settings, str(key), value)
    return settings


def _parse_value(key: str, text: str) -> Any:
    """Parse an override's value as YAML if it is a list, mapping, boolean or null."""
    if re.match(r"\[\w+\].", text):  # a template that begins with a placeholder, such as [TEXT]
        return text
    if key.rpartition(".")[2] in ("out", "path") and text != "null":  # never a list
        return text
    if text in ("null", "true", "false") or re.fullmatch(r"\[.*\]|\{.*\}", text, re.DOTALL):
        try:
            return yaml.load(text, _Loader)
        except yaml.YAMLError:
            raise UserError(
                f"{key}: cannot read {text!r}. Write a list as [a, b] and a mapping as {{a: 1}}."
            ) from None
    return text


def _list_error(key: str, name: str) -> UserError:
    return UserError(f"{key}: {name} is a list. Set all of it, as in '{name}=[a, b]'.")


def assign(settings: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in nested settings. A mapping is merged into the existing one."""
    root = settings
    *parents, last = key.split(".")
    if len(parents) > MAX_LEVELS:
        raise UserError(f"{key[:40]}: this is nested over {MAX_LEVELS} levels deep. Check it.")
    for depth, parent in enumerate(parents, 1):
        inner = settings.get(parent)
        if isinstance(inner, list):
            raise _list_error(key, ".".join(parents[:depth]))
        if not isinstance(inner, dict):
            if inner is not None and parent not in NAMED_SECTIONS:
                raise UserError(
                    f"{parent}: expected a mapping, not {inner!r}. "
                    f"Name the key that it is for, as in {parent}.KEY={inner}"
                )
            settings[parent] = {} if inner is None else {"name": inner}
        settings = settings[parent]
    if isinstance(value, dict) and value and not is_dataset_dict(value):
        for inner_key, inner_value in value.items():
            assign(root, f"{key}.{inner_key}", inner_value)
    elif last in NAMED_SECTIONS and value is not None and isinstance(settings.get(last), dict):
        settings[last]["name"] = value
    else:
        settings[last] = value


def from_mapping(source: object) -> dict[str, Any]:
    """Return a config that was passed from Python as nested dictionaries, expanding dotted keys."""
    if not isinstance(source, Mapping) or is_dataset_dict(source):
        raise UserError(
            f"A {type(source).__name__} is not a config. Pass data or a model under its key, as in "
            "{'data.train': dataset, 'model.path': model}."
        )
    settings: dict[str, Any] = {}
    for key, value in source.items():
        assign(settings, key, value)
    return settings


def parse_override(argument: str) -> tuple[str, Any]:
    """Split a `key=value` argument into its key and its parsed value."""
    if not isinstance(argument, str):
        raise UserError(
            f"An override is a key=value string, not a {type(argument).__name__}. Put other "
            "values in the config, which is the first argument, as in {'data.train': dataset}."
        )
    key, equals, text = argument.partition("=")
    if not equals or not key:
        raise UserError(
            f"{argument!r} is not a setting. Write key=value, with no spaces around the =."
        )
    if indexed := re.match(r"([\w.]+)\[\d+\]", key):  # as error messages name an entry
        raise _list_error(key, indexed[1])
    return key, _parse_value(key, text)


def parse_list_override(argument: str) -> tuple[str, Any]:
    """Split `key=[a, b]` into its key and its list, whatever kind of value the key takes."""
    key, value = parse_override(argument)
    return key, _parse_value(f"{key}[]", value) if isinstance(value, str) else value
