"""Write docs/reference/config.md from the config's classes: python scripts/config_reference.py

A key's description is the string under its field. This script reads it from the source, since
having pydantic read it would slow the start of every command.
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

from pretrainer.core.config import nested_sections
from pretrainer.curation.config import CurateConfig, CurationJob
from pretrainer.data.config import Corpus
from pretrainer.evaluation.benchmarks.config import BENCHMARKS
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.training.config import Config
from pretrainer.training.run_dir.manifest import MAY_CHANGE

Model = type[BaseModel]
PAGE = Path(__file__).parents[1] / "docs/reference/config.md"
# The keys that come first in their section's table. The others keep the order of their class.
FIRST_KEYS = {
    "data": ("train", "valid", "seq_len"),
    "curate": ("preset",),
    "model": ("path", "family", "implementation", "config", "trust_remote_code", "size"),
}
TYPE_NAMES = {bool: "true or false", int: "integer", float: "number", str: "text", dict: "mapping"}
INTRODUCTION = """\
<!-- Written by scripts/config_reference.py. Edit the string under a key's field, and run that. -->
# Config

A recipe's name, a YAML file, `key=value` arguments and Python all build the same config. Arguments
override the file, and a training budget given as an argument replaces the file's budget. Only
`data.train` and `out` have no default. [auto.md](auto.md) says what `auto` picks, and the run's
`config.yaml` shows the result.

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

A value is taken as typed, except `null`, `true`, `false`, `[lists]` and `{mappings}`. Counts may be
written `2.5e6`, `500k`, `20M` or `3B`. Relative paths start from the working folder. An unknown key
or value is refused with the nearest match.

Keys marked † may change when a run [resumes](runs.md)."""


class Undescribed(Exception):
    """A config field has no description string under it."""


@cache
def _statements(module: str, qualified_name: str) -> list[ast.stmt]:
    """Return the statements of a class or, given no name, of its module."""
    if not qualified_name:
        return ast.parse(inspect.getsource(sys.modules[module])).body
    outer, _, name = qualified_name.rpartition(".")
    classes = (x for x in _statements(module, outer) if isinstance(x, ast.ClassDef))
    return next(x.body for x in classes if x.name == name)


def _declaring_class(section: Model, name: str) -> type:
    """Return the class, among `section` and its bases, that declares the field `name`."""
    return next(x for x in section.__mro__ if name in inspect.get_annotations(x))


def description(section: Model, name: str) -> str:
    """Return the string under a field in the source, as one line."""
    owner = _declaring_class(section, name)
    body = _statements(owner.__module__, owner.__qualname__)
    for field, below in pairwise(body):
        match field, below:
            case ast.AnnAssign(ast.Name(field_name)), ast.Expr(ast.Constant(str(text))) if (
                field_name == name
            ):
                return " ".join(text.split())
    raise Undescribed(
        f"{owner.__module__}.{owner.__qualname__}.{name} has no description. Put a string on the "
        "line under the field."
    )


def accepted_values(annotation: Any) -> list[str]:
    """Describe the values of a type for the Takes column. Literal choices are in backticks."""
    origin = get_origin(annotation) or annotation
    arguments = get_args(annotation)
    if origin is Annotated:
        return accepted_values(arguments[0])
    if origin is Literal:
        return [f"`{choice}`" for choice in arguments if choice != "auto"]
    if origin is tuple:
        items = accepted_values(arguments[0])
        return [f"list of {', '.join(items)}" if items[0][0] == "`" else "list"]
    if origin in TYPE_NAMES:
        return [TYPE_NAMES[origin]]
    if isinstance(origin, type) and issubclass(origin, BaseModel):
        return ["mapping"]
    return [text for argument in arguments for text in accepted_values(argument)]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory or field.default in (None, "", (), {}):
        return ""
    value = field.default
    return f"`{value if isinstance(value, str) else json.dumps(value).removesuffix('.0')}`"


def _cells(section: Model, name: str) -> tuple[str, str, str]:
    field = section.model_fields[name]
    return ", ".join(accepted_values(field.annotation)), _default(field), description(section, name)


def walk_keys(section: Model, prefix: str, shown: set[type]) -> Iterator[tuple[str, Model, str]]:
    """Yield each dotted key with its class and field name, skipping classes already `shown`."""
    names = dict.fromkeys([*FIRST_KEYS.get(prefix.rstrip("."), ()), *section.model_fields])
    new_names = [name for name in names if _declaring_class(section, name) not in shown]
    shown.update(section.__mro__)
    for name in new_names:
        yield prefix + name, section, name
        field = section.model_fields[name]
        for inner in nested_sections(field.annotation):
            suffix = "[]" if "list" in accepted_values(field.annotation) else ""
            yield from walk_keys(inner, f"{prefix}{name}{suffix}.", shown)


def _table(header: str, rows: list[tuple[str, ...]]) -> str:
    names = header.split()
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in [names, *rows]]
    lines = [f"| {line} |".replace("|  |", "| |") for line in lines]
    return "\n".join([lines[0], "|---" * len(names) + "|", *lines[1:]])


def _key_table(keys: list[tuple[str, Model, str]]) -> str:
    rows = []
    for key, section, name in keys:
        mark = " †" if key.startswith(MAY_CHANGE) and "[]" not in key else ""
        rows.append((f"`{key}`{mark}", *_cells(section, name)))
    return _table("Key Takes Default Meaning", rows)


def _option_table(prefix: str, options: Mapping[str, Model]) -> str:
    """Tabulate options, with one row for all objectives or tasks that define an option alike."""
    owners: dict[tuple[str, ...], list[str]] = {}
    for owner, section in options.items():
        for key, *field in walk_keys(section, prefix, set()):
            owners.setdefault((f"`{key}`", *_cells(*field)), []).append(f"`{owner}`")
    rows = [(key, ", ".join(names), *cells) for (key, *cells), names in owners.items()]
    return _table("Key Of Takes Default Meaning", rows)


def objectives() -> dict[str, Model]:
    """Return the options of each objective and task that comes with the package."""
    names = [
        name for name, path in OBJECTIVES.import_paths().items() if path.startswith("pretrainer.")
    ]
    in_order = sorted(names, key=lambda name: (OBJECTIVES[name].is_task, name))
    return {name: OBJECTIVES[name].Options for name in in_order}


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def _relative_link(name: re.Match[str]) -> str:
    """Return the path of a page of the manual, which a description names without its folder."""
    (target,) = PAGE.parents[1].rglob(name[0])
    return name[0] if target.parent == PAGE.parent else f"../{target.parent.name}/{name[0]}"


def page() -> str:
    parts = [INTRODUCTION]
    first_use = {}  # the first top-level key that has each section class
    for name, field in Config.model_fields.items():
        if not (section := next(nested_sections(field.annotation), None)):
            parts.append(_key_table([(name, Config, name)]))
            continue
        parts += [f"## `{name}`", _paragraph(description(Config, name))]
        if first_use.setdefault(section, name) != name:
            parts[-1] += f" It takes the keys of `{first_use[section]}`."
        else:
            shown = set() if name == "data" else set(Corpus.__mro__)
            parts.append(_key_table(list(walk_keys(section, f"{name}.", shown))))
        if name == "objective":
            parts.append(_option_table("objective.", objectives()))
    # The entries of `curate.decontaminate` are written like those of `data.train`.
    curate_keys = list(walk_keys(CurateConfig, "curate.", set(Corpus.__mro__)))
    parts += [
        "## `curate`",
        _paragraph(description(CurationJob, "curate")),
        _key_table(curate_keys),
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
