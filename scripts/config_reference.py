"""Write docs/reference/config.md from the config's classes: python scripts/config_reference.py

A key's description is the string under its field. It is read from the source here, since having
pydantic read it would slow every command's start.
"""

import ast
import inspect
import json
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from pretrainer.core.config import inner_sections
from pretrainer.evaluation.benchmarks.config import BENCHMARKS
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.training.config import Config
from pretrainer.training.run_dir.manifest import MAY_CHANGE

Model = type[BaseModel]
PAGE = Path(__file__).parents[1] / "docs/reference/config.md"
# The keys that open their section's table. The others keep the order of their class.
FIRST = {
    "data": ("train", "valid", "seq_len"),
    "model": ("path", "family", "implementation", "config", "trust_remote_code", "size"),
}
KINDS = {bool: "true or false", int: "integer", float: "number", str: "text", dict: "section"}
OPENING = """\
<!-- Written by scripts/config_reference.py. Edit the string under a key's field, and run that. -->
# Config

A recipe's name, a YAML file, `key=value` words and Python all build the same config. Words
override the file, and a budget among them replaces the file's. Only `data.train` and `out` have no
default. [auto.md](auto.md) says what `auto` picks, and the run's `config.yaml` shows the result.

```yaml
out: runs/books
data:
  train: books.txt
  seq_len: 256
model: {family: llama, size: mini}
train: {tokens: 20M}
```

```sh
pretrainer train books.yaml optim.lr=0.004 'data.valid=[a.txt, b.txt]'
```

A value is taken as typed, except `null`, `true`, `false`, `[lists]` and `{sections}`. Counts may be
written `2.5e6`, `500k`, `20M` or `3B`. Relative paths start from the working folder. An unknown key
or value is refused with the nearest match.

Keys marked † may change when a run [resumes](runs.md)."""


class Undescribed(Exception):
    pass


@cache
def _body(module: str, qualified_name: str) -> list[ast.stmt]:
    """Return the statements of a class or, given no name, of its module."""
    if not qualified_name:
        return ast.parse(inspect.getsource(sys.modules[module])).body
    outer, _, name = qualified_name.rpartition(".")
    classes = (x for x in _body(module, outer) if isinstance(x, ast.ClassDef))
    return next(x.body for x in classes if x.name == name)


def _owner(section: Model, name: str) -> type:
    return next(x for x in section.__mro__ if name in inspect.get_annotations(x))


def description(section: Model, name: str) -> str:
    owner = _owner(section, name)
    body = _body(owner.__module__, owner.__qualname__)
    for field, below in pairwise(body):
        match field, below:
            case ast.AnnAssign(ast.Name(found)), ast.Expr(ast.Constant(str(text))) if found == name:
                return " ".join(text.split())
    raise Undescribed(
        f"{owner.__module__}.{owner.__qualname__}.{name} has no description. Put a string on the "
        "line under the field."
    )


def takes(annotation: Any) -> list[str]:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return takes(arguments[0])
    if origin is Literal:
        return [f"`{choice}`" for choice in arguments if choice != "auto"]
    if origin is tuple:
        items = takes(arguments[0])
        return [f"list of {', '.join(items)}" if items[0][0] == "`" else "list"]
    if origin in KINDS:
        return [KINDS[origin]]
    if isinstance(origin, type) and issubclass(origin, BaseModel):
        return ["section"]
    return [word for argument in arguments for word in takes(argument)]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, "", (), {}):
        return ""
    value = field.default
    return f"`{value if isinstance(value, str) else json.dumps(value).removesuffix('.0')}`"


def _cells(section: Model, name: str) -> tuple[str, str, str]:
    field = section.model_fields[name]
    return ", ".join(takes(field.annotation)), _default(field), description(section, name)


def keys_of(section: Model, prefix: str, shown: set[type]) -> Iterator[tuple[str, Model, str]]:
    """Yield each key with its class and field, but for the classes that are `shown` already."""
    names = dict.fromkeys([*FIRST.get(prefix.rstrip("."), ()), *section.model_fields])
    own = [name for name in names if _owner(section, name) not in shown]
    shown.update(section.__mro__)
    for name in own:
        yield prefix + name, section, name
        field = section.model_fields[name]
        for inner in inner_sections(field.annotation):
            listed = "list" in takes(field.annotation)
            yield from keys_of(inner, f"{prefix}{name}{'[]' * listed}.", shown)


def _table(heads: str, rows: list[tuple[str, ...]]) -> str:
    names = heads.split()
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in [names, *rows]]
    lines = [f"| {line} |".replace("|  |", "| |") for line in lines]
    return "\n".join([lines[0], "|---" * len(names) + "|", *lines[1:]])


def _key_table(keys: list[tuple[str, Model, str]]) -> str:
    rows = [
        (f"`{key}`" + " †" * (key.startswith(MAY_CHANGE) and "[]" not in key), *_cells(*place))
        for key, *place in keys
    ]
    return _table("Key Takes Default Meaning", rows)


def _option_table(prefix: str, options: Mapping[str, Model]) -> str:
    """List each option once, with all who take it in that sense."""
    takers: dict[tuple[str, ...], list[str]] = {}
    for taker, section in options.items():
        for key, *place in keys_of(section, prefix, set()):
            takers.setdefault((f"`{key}`", *_cells(*place)), []).append(f"`{taker}`")
    rows = [(key, ", ".join(names), *cells) for (key, *cells), names in takers.items()]
    return _table("Key Of Takes Default Meaning", rows)


def objectives() -> dict[str, Model]:
    """Return the options of each objective and task that comes with the package."""
    own = [name for name, place in OBJECTIVES.places().items() if place.startswith("pretrainer.")]
    in_order = sorted(own, key=lambda name: (OBJECTIVES[name].is_task, name))
    return {name: OBJECTIVES[name].Options for name in in_order}


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def _relative_link(name: re.Match[str]) -> str:
    """Return the path of a page of the manual, which a description names without its folder."""
    (target,) = PAGE.parents[1].rglob(name[0])
    return name[0] if target.parent == PAGE.parent else f"../{target.parent.name}/{name[0]}"


def page() -> str:
    parts, homes = [OPENING], {}
    for name, field in Config.model_fields.items():
        if not (section := next(inner_sections(field.annotation), None)):
            parts.append(_key_table([(name, Config, name)]))
            continue
        parts += [f"## `{name}`", _paragraph(description(Config, name))]
        if homes.setdefault(section, name) != name:
            parts[-1] += f" It takes the keys of `{homes[section]}`."
        else:
            parts.append(_key_table(list(keys_of(section, f"{name}.", set()))))
        if name == "objective":
            parts.append(_option_table("objective.", objectives()))
    parts += [
        "## `task`",
        "These belong to [`eval --task` and `cases`](evaluation.md#tasks).",
    ]
    text = "\n\n".join([*parts, _option_table("task.", BENCHMARKS)]) + "\n"
    return re.sub(r"(?<=\]\()[\w-]+\.md", _relative_link, text)


if __name__ == "__main__":
    try:
        PAGE.write_text(page(), encoding="utf-8", newline="\n")
    except Undescribed as error:
        sys.exit(str(error))
