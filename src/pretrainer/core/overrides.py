"""Settings from a YAML file and from `key=value` words."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from pretrainer.core.errors import UserError
from pretrainer.core.text_files import MAX_LEVELS, read_text

# `objective: lm` is short for `objective: {name: lm}`.
NAMED_SECTIONS = ("objective", "adversarial")
MAX_BYTES = 2**24
MAX_REPEATED = 2**20  # characters that all aliases together stand for
_LOOK_ALIKES = {
    "\t": "a tab. Use spaces",
    "\xa0": "a no-break space. Use a plain one",
    "\u3000": "a full-width space. Use a plain one",
    "\uff1a": "a full-width colon. Use a plain one and a space",
}


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the config to convert, and refuses a key given twice.

    YAML's own guesses turn `out: 2026_01` into 202601, `text_field: no` into False and `010`
    into 8.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._level = self._repeated = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # characters and levels, expanded

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Bound the nesting and the aliases before anything is built from them."""
        event: Any = self.peek_event()
        mark = event.start_mark
        deep = yaml.MarkedYAMLError(
            problem=f"this is nested over {MAX_LEVELS} levels deep", problem_mark=mark
        )
        if self._level > MAX_LEVELS:
            raise deep
        self._level += 1
        node: Any = super().compose_node(parent, index)
        self._level -= 1
        if isinstance(event, yaml.AliasEvent):
            size, levels = self._extents.get(node, (0, MAX_LEVELS))  # or it lies inside itself
            if self._level + levels > MAX_LEVELS:
                raise deep
            self._repeated += size
            if self._repeated > MAX_REPEATED:
                problem = f"the aliases stand for over {MAX_REPEATED:,} characters"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        elif isinstance(node, yaml.ScalarNode):
            self._extents[node] = 1 + len(node.value), 0
        else:
            inner = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            sizes, depths = zip((1, 0), *(self._extents[x] for x in inner), strict=True)
            self._extents[node] = sum(sizes), 1 + max(depths)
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


def _fix(text: str, error: yaml.MarkedYAMLError) -> str:
    """YAML stumbles on the line of a character that only looks right, or on the next."""
    if "escape" in str(error.problem):
        return "Put a path with backslashes in single quotes"
    last = error.problem_mark.line + 1 if error.problem_mark else 0
    for number, line in list(enumerate(text.split("\n"), 1))[max(0, last - 2) : last]:
        for char in filter(line.partition("#")[0].__contains__, _LOOK_ALIKES):
            return f"Line {number} has {_LOOK_ALIKES[char]}"
    return "Correct the YAML there"


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES)
    try:
        values = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{place}: {error.problem}. {_fix(text, error)}.") from None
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


def _value(key: str, text: str) -> Any:
    if re.match(r"\[\w+\].", text):  # a template that begins with a slot
        return text
    if key.rpartition(".")[2] in ("out", "path") and text != "null":  # never a list
        return text
    if text in ("null", "true", "false") or re.fullmatch(r"\[.*\]|\{.*\}", text, re.DOTALL):
        try:
            return yaml.load(text, _Loader)
        except yaml.YAMLError:
            raise UserError(
                f"{key}: cannot read {text!r}. Write a list as [a, b] and a section as {{a: 1}}."
            ) from None
    return text


def assign(settings: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. A section is merged into the one already there."""
    root, (*parents, last) = settings, key.split(".")
    if len(parents) > MAX_LEVELS:
        raise UserError(f"{key[:40]}: this is nested over {MAX_LEVELS} levels deep. Check it.")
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
            assign(root, f"{key}.{inner_key}", inner_value)
    elif last in NAMED_SECTIONS and value is not None and isinstance(settings.get(last), dict):
        settings[last]["name"] = value
    else:
        settings[last] = value


def parse_override(word: str) -> tuple[str, Any]:
    key, equals, text = word.partition("=")
    if not equals or not key:
        raise UserError(f"{word!r} is not a setting. Write key=value, with no spaces around the =.")
    return key, _value(key, text)
