"""Add what is new to the listing of the public interface: python scripts/public_surface.py

Each line of the listing is one thing that a program may rely on, so a compatible change only adds
lines. This script never removes one.
"""

import argparse
import inspect
import os
import shutil
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pretrainer
from pretrainer.cli.main import INTERRUPTED
from pretrainer.cli.parser import build_parser
from pretrainer.compat import tencentpretrain
from pretrainer.compat.tencentpretrain.scripts import SCRIPTS
from pretrainer.core.config import all_keys
from pretrainer.data.config import Reading
from pretrainer.evaluation.benchmarks.config import BENCHMARKS
from pretrainer.inference.config import Decoding
from pretrainer.models.families.presets import FAMILIES
from pretrainer.objectives.config import ALIASES
from pretrainer.optim.schedules import SCHEDULES
from pretrainer.tokenization.chat_templates import TEMPLATES
from pretrainer.training.load_config import RECIPES
from pretrainer.training.planning.gpu_specs import GPUS, Cluster

from config_reference import Model, keys_of, objectives, takes
from freeze_formats import FROZEN, PREPARED, RUNS, run

ROOT = Path(__file__).parents[1]
LISTING = ROOT / "tests" / "release" / "surface.txt"
# The parts of Objective that docs/guides/custom-objective.md describes. The others are internal.
OBJECTIVE = (
    "Options layout heads decoder special_tokens family dropout epochs mask labels source pieces "
    "example framed framed_pair source_to_target loss counts"
)
KEYWORDS = {"reading": Reading, "decoding": Decoding, "cluster": Cluster}  # behind `**name`
_STORY = "--data sources/story.txt"
# A line for each command whose --json is listed. They run in a copy of the frozen samples.
CALLS = {
    "doctor": "doctor train.compile=false train.device=cpu",
    "train": RUNS["run"],
    "finetune": "finetune classifier model.path=bert data.train=sources/reviews.tsv out=tuned "
    "train.steps=1",
    "plan": "plan gpt2-124m --gpu h100 --devices 8",
    "prepare": f"prepare {PREPARED[0]}",
    "preview": f"preview {PREPARED[0]}",
    "eval": f"eval llama {_STORY}",
    "cases": "cases lines cases.jsonl task.sizes=2 task.cases=1",
    "generate": "generate llama The --max-new-tokens 1",
    "chat": "chat run Night --template llama2 --max-new-tokens 1",
    "predict": "predict folds --data sources/reviews.tsv",
    "fill-mask": "fill-mask bert 'The [MASK].'",
    "embed": "embed bert Night",
    "export": "export sharded exported",
    "average": "average llama exported --out mean",
    "inspect": "inspect llama/model.safetensors",
    "convert": "convert llama copied",
    "tokenizer train": f"tokenizer train trained {_STORY}",
    "tokenizer extend": "tokenizer extend run extended --data sources/chats.jsonl --add 2 "
    "data.text_field=completion",
    "vocab build": f"vocab build built.txt {_STORY}",
    "vocab compare": "vocab compare built.txt sources/words.txt",
    "vocab adapt": "vocab adapt bert built.txt adapted --kind space",
    "vocab vectors": "vocab vectors bert vectors.txt",
    "vocab nearest": "vocab nearest bert gull",
}


def _signature(name: str, function: Any) -> Iterator[str]:
    """What is required stands in one line, so that requiring more changes that line."""
    parameters = inspect.signature(function).parameters.values()
    required = [x for x in parameters if x.default is x.empty and "VAR" not in x.kind.name]
    yield f"{name}({', '.join(x.name + '=' * (x.kind is x.KEYWORD_ONLY) for x in required)})"
    for place, x in enumerate(parameters):
        if x.kind is x.VAR_KEYWORD and x.name in KEYWORDS:
            yield from (f"{name}: {key}=" for key in all_keys(KEYWORDS[x.name]))
        elif "VAR" in x.kind.name:
            yield f"{name}: {'**' if x.kind is x.VAR_KEYWORD else '*'}..."
        elif x not in required:
            position = f", argument {place + 1}" * (x.kind is not x.KEYWORD_ONLY)
            yield f"{name}: {x.name}={getattr(x.default, '__name__', x.default)!r}{position}"


def _member(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (f"{name}[{key!r}]" for key in value)
    elif inspect.isfunction(value):
        yield from _signature(name, value)
    elif isinstance(value, type) and issubclass(value, Exception):
        yield f"{name} is a {value.__base__.__name__}, and exits with {value.exit_status}"
    elif isinstance(value, str | int | float | tuple | None):
        yield f"{name} = {value!r}"
    elif isinstance(value, type) and "tencentpretrain" in value.__module__:
        yield from _signature(name, value)
    else:
        yield name


def _python() -> Iterator[str]:
    for prefix, module in (("", pretrainer), ("compat.tencentpretrain.", tencentpretrain)):
        for name in module.__all__:
            value = getattr(module, name)
            theirs = not getattr(value, "__module__", "pretrainer").startswith("pretrainer")
            yield from [prefix + name] if theirs else _member(prefix + name, value)
    for name in OBJECTIVE.split():
        yield from _member(f"Objective.{name}", getattr(pretrainer.Objective, name))
    yield from (f"decoding: {key}={x.default!r}" for key, x in Decoding.model_fields.items())


def _commands(parser: argparse.ArgumentParser, name: str = "pretrainer") -> Iterator[str]:
    needed = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from _commands(inner, f"{name} {word}".removeprefix("pretrainer "))
            continue
        label = "/".join(action.option_strings) or f"<{action.dest}>"
        counted = label + (f" x{action.nargs}" if action.nargs else "")
        if action.required or not action.option_strings:
            needed.append(counted)
        elif action.default != argparse.SUPPRESS:
            yield f"{name}: {counted}, default {action.default!r}"
        yield from (f"{name}: {label} takes {choice}" for choice in action.choices or ())
    yield " ".join([name, *needed])


def _keys(section: Model, prefix: str, of: str = "") -> Iterator[str]:
    for key, owner, name in keys_of(section, prefix, set()):
        field = owner.model_fields[name]
        yield f"{of}{key}" + (
            " is required" if field.is_required() else f" = {field.default!r}"
        ) * (not field.default_factory)
        for kind in takes(field.annotation):
            if "`" in kind:
                yield from (f"{of}{key} takes {word}" for word in kind.split("`")[1::2])


def _config() -> Iterator[str]:
    yield from _keys(pretrainer.Config, "")
    for name, field in pretrainer.Config.model_fields.items():
        if field.default_factory:
            yield from _keys(field.default_factory, f"{name}.")
    for prefix, options in (("objective", objectives()), ("task", BENCHMARKS)):
        for name, section in options.items():
            yield f"{prefix} {name}"
            yield from _keys(section, "", f"{prefix} {name}: ")


def _names() -> Iterator[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    groups = {
        "extra": project["optional-dependencies"].keys() - {"dev", "benchmarks", "fuzz"},
        "recipe": [path.stem for path in RECIPES.glob("*.yaml")],
        "family": FAMILIES,
        "schedule": [x for x, at in SCHEDULES.places().items() if at.startswith("pretrainer.")],
        "template": TEMPLATES,
        "gpu": GPUS,
        "objective": [f"{alias} for {name}" for alias, name in ALIASES.items()],
        "exit status after Ctrl-C": [INTERRUPTED],
    }
    return (f"{kind} {name}" for kind, names in groups.items() for name in names)


def _tencentpretrain() -> Iterator[str]:
    yield from (f"script {name}" for name in SCRIPTS)
    for script in SCRIPTS.values():
        yield from (f"--{flag}" for flag in f"{script[1]} {script[2]}".split())


def _fields(value: Any, prefix: str = "", depth: int = 2) -> Iterator[str]:
    while isinstance(value, list) and value:
        value, prefix = value[0], prefix.removesuffix(".") + "[]."
    if prefix == "files." and isinstance(value, dict):  # by name
        value, prefix = next(iter(value.values())), "files.NAME."
    for key, inner in value.items() if isinstance(value, dict) and depth else ():
        yield prefix + key
        yield from _fields(inner, f"{prefix}{key}.", depth - 1)


def _json() -> Iterator[str]:
    newest = max(FROZEN.iterdir(), key=lambda path: list(map(int, path.name.split(".")[:3])))
    with tempfile.TemporaryDirectory() as temporary:
        cache = os.environ.get("PRETRAINER_CACHE", f"{temporary}/cache")
        folder = shutil.copytree(newest, f"{temporary}/samples")
        with chdir(folder), patch.dict(os.environ, PRETRAINER_CACHE=cache):
            results = {name: run(line) for name, line in CALLS.items()}
    return (f"{name}: {field}" for name, result in results.items() for field in _fields(result))


def surface() -> set[str]:
    parts = {
        "python": _python(),
        "command": _commands(build_parser()),
        "json": _json(),
        "key": _config(),
        "name": _names(),
        "tencentpretrain": _tencentpretrain(),
    }
    return {f"{part} {line}" for part, lines in parts.items() for line in lines}


def listed() -> set[str]:
    return set(LISTING.read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    now, before = surface(), listed()
    LISTING.write_text("\n".join(sorted(now | before)) + "\n", encoding="utf-8", newline="\n")
    print(f"Added {len(now - before)} lines to {LISTING}")
    if gone := sorted(before - now):
        raise SystemExit("\n".join(["These are listed and no longer hold:", *gone]))
