"""Add new entries to the listing of the public interface: python scripts/public_surface.py

The public interface is what the user docs show. Each line of the listing is one thing that a
program may rely on, so a compatible change only adds lines. This script never removes one.
"""

import argparse
import inspect
import os
import re
import shutil
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import pretrainer
from pretrainer.cli.main import INTERRUPTED
from pretrainer.cli.parser import build_parser
from pretrainer.compat import tencentpretrain
from pretrainer.compat.tencentpretrain.scripts import SCRIPTS
from pretrainer.core.config import all_keys
from pretrainer.curation.config import CurateConfig
from pretrainer.data.config import Reading
from pretrainer.evaluation.benchmarks.config import BENCHMARKS
from pretrainer.inference.config import GenerationOptions
from pretrainer.models.families import FAMILIES
from pretrainer.models.hf_wrapper.registry import CUSTOM
from pretrainer.objectives.config import ALIASES, OBJECTIVES
from pretrainer.optim.schedules import SCHEDULES
from pretrainer.tokenization.chat_templates import TEMPLATES
from pretrainer.training.load_config import RECIPES
from pretrainer.training.planning.gpu_specs import GPUS, Cluster

from config_reference import Model, accepted_values, objectives, walk_keys
from freeze_formats import FROZEN, PREPARED, RUNS, run

ROOT = Path(__file__).parents[1]
LISTING = ROOT / "tests" / "release" / "surface.txt"
USER_DOCS = ("README.md", "docs/tutorial.md", "docs/guides/*.md", "docs/reference/*.md")
# The parts of Objective that docs/guides/custom-objective.md describes. The others are internal.
OBJECTIVE_MEMBERS = (
    "Options layout heads decoder special_tokens family dropout epochs mask labels source pieces "
    "example framed framed_pair source_to_target loss counts"
)
INSTANCE_ATTRIBUTES = (
    "self.options self.seq_len self.room self.tokenizer.sentinels "
    "records.texts records.pairs records.marks records.labels"
)
LAYOUTS = "documents sentences pairs labelled"
HEADS = "lm mlm bilm sp cls"
# The config class whose keys a `**name` parameter accepts.
KEYWORDS = {"reading": Reading, "decoding": GenerationOptions, "cluster": Cluster}
_STORY = "--data sources/story.txt"
# A sample call of each command whose JSON fields are listed. They run in the frozen samples.
CALLS = {
    "doctor": "doctor train.compile=false train.device=cpu",
    "train": RUNS["run"],
    "finetune": "finetune classifier model.path=bert data.train=sources/reviews.tsv out=tuned "
    "train.steps=1",
    "plan": "plan gpt2-124m --gpu h100 --devices 8",
    "prepare": f"prepare {PREPARED[0]}",
    "curate": "curate data.train=sources/story.txt out=cleaned",
    "cache": "cache",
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


@cache
def _documented_words() -> set[str]:
    """Return the words in the code spans and code blocks of the user docs."""
    pages = [page for pattern in USER_DOCS for page in ROOT.glob(pattern)]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    return {*re.findall(r"\w+", code), *re.findall(r"\w[\w-]*", code)}


@contextmanager
def _in_frozen_samples() -> Iterator[None]:
    """Work in a temporary copy of the newest release's frozen samples."""
    newest = max(FROZEN.iterdir(), key=lambda path: list(map(int, path.name.split(".")[:3])))
    with tempfile.TemporaryDirectory() as temporary:
        cache_folder = os.environ.get("PRETRAINER_CACHE", f"{temporary}/cache")
        folder = shutil.copytree(newest, f"{temporary}/samples")
        with chdir(folder), patch.dict(os.environ, PRETRAINER_CACHE=cache_folder):
            yield


def _signature(name: str, function: Any) -> Iterator[str]:
    """List a function's parameters. The required ones share a line, so adding one changes it."""
    parameters = inspect.signature(function).parameters.values()
    required = [x for x in parameters if x.default is x.empty and "VAR" not in x.kind.name]
    names = (f"{x.name}=" if x.kind is x.KEYWORD_ONLY else x.name for x in required)
    yield f"{name}({', '.join(names)})"
    for number, parameter in enumerate(parameters, 1):
        kind = parameter.kind
        if kind is parameter.VAR_KEYWORD and parameter.name in KEYWORDS:
            if name != "build_vocabulary":  # no page says that it accepts the keys for reading
                yield from (f"{name}: {key}=" for key in all_keys(KEYWORDS[parameter.name]))
        elif "VAR" in kind.name:
            yield f"{name}: {'**' if kind is parameter.VAR_KEYWORD else '*'}..."
        elif parameter not in required:
            default = getattr(parameter.default, "__name__", parameter.default)
            position = "" if kind is parameter.KEYWORD_ONLY else f", argument {number}"
            yield f"{name}: {parameter.name}={default!r}{position}"


def _member(name: str, value: Any) -> Iterator[str]:
    if inspect.isfunction(value):
        yield from _signature(name, value)
    elif isinstance(value, type) and issubclass(value, Exception):
        yield f"{name} is a {value.__base__.__name__}, and exits with {value.exit_status}"
    elif isinstance(value, str | int | float | tuple | None):
        yield f"{name} = {value!r}"
    else:
        yield name


def _python() -> Iterator[str]:
    for name in pretrainer.__all__:
        value = getattr(pretrainer, name)
        yield from _member(name, value)
        if isinstance(value, type) and name not in ("Config", "Objective"):
            for member in vars(value).keys() & _documented_words():
                if not member.startswith("_"):
                    yield from _member(f"{name}.{member}", getattr(value, member))
    yield from (
        f"decoding: {key}={x.default!r}" for key, x in GenerationOptions.model_fields.items()
    )


def _custom_objective() -> Iterator[str]:
    """List what docs/guides/custom-objective.md lets a subclass of `Objective` rely on."""
    for name in OBJECTIVE_MEMBERS.split():
        yield from _member(f"Objective.{name}", getattr(pretrainer.Objective, name))
    built_in = [OBJECTIVES[name] for name in objectives()]
    layouts = {objective.layout for objective in built_in}
    heads = {head for objective in built_in for head in objective.heads}
    yield from (f"Objective.layout takes {x}" for x in LAYOUTS.split() if x in layouts)
    yield from (f"Objective.heads takes {x}" for x in HEADS.split() if x in heads)
    # Instance attributes exist only in a running objective, so watch one being called.
    cls = OBJECTIVES["cls"]
    with (
        _in_frozen_samples(),
        patch.object(cls, "source", autospec=True, side_effect=cls.source) as source,
    ):
        run(f"preview {PREPARED[1]}")
        objective, records = source.call_args.args
        arguments = SimpleNamespace(self=objective, records=records)
        names = [name for name in INSTANCE_ATTRIBUTES.split() if _has_attribute(arguments, name)]
    yield from (f"Objective.source: {name}" for name in names)


def _has_attribute(value: object, dotted_name: str) -> bool:
    try:
        attrgetter(dotted_name)(value)
    except AttributeError:
        return False
    return True


def _tencentpretrain_objects() -> Iterator[str]:
    """List the `str2*` registries, and the calls that docs/guides/tencentpretrain.md shows."""
    for name in tencentpretrain.__all__:
        if name.startswith("str2"):
            yield from (f"{name}[{key!r}]" for key in getattr(tencentpretrain, name))
    tokenizer = tencentpretrain.str2tokenizer["bert"]
    dataset = tencentpretrain.str2dataset["mlm"]
    yield from _signature("str2tokenizer['bert']", tokenizer)
    yield from _signature("str2dataset['mlm']", dataset)
    yield from _signature("str2dataset['mlm'].build_and_save", dataset.build_and_save)
    yield from _signature("str2dataloader['mlm']", tencentpretrain.str2dataloader["mlm"])
    vocab = next(FROZEN.glob("*/sources/words.txt"))
    if hasattr(tokenizer(argparse.Namespace(vocab_path=vocab)), "vocab"):
        yield "str2tokenizer['bert'](args).vocab"


def _commands(parser: argparse.ArgumentParser, name: str = "pretrainer") -> Iterator[str]:
    """List a command and its subcommands. The required arguments share a line."""
    required = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, subparser in action.choices.items():
                yield from _commands(subparser, f"{name} {command}".removeprefix("pretrainer "))
            continue
        label = "/".join(action.option_strings) or f"<{action.dest}>"
        usage = f"{label} x{action.nargs}" if action.nargs else label
        if action.required or not action.option_strings:
            required.append(usage)
        elif action.default != argparse.SUPPRESS:
            yield f"{name}: {usage}, default {action.default!r}"
        yield from (f"{name}: {label} takes {choice}" for choice in action.choices or ())
    yield " ".join([name, *required])


def _keys(section: Model, prefix: str, label: str = "") -> Iterator[str]:
    """List a config section's keys, with their defaults and literal choices."""
    for key, owner, name in walk_keys(section, prefix, set()):
        field = owner.model_fields[name]
        if field.default_factory:
            yield f"{label}{key}"
        elif field.is_required():
            yield f"{label}{key} is required"
        else:
            yield f"{label}{key} = {field.default!r}"
        for values in accepted_values(field.annotation):
            yield from (f"{label}{key} takes {choice}" for choice in values.split("`")[1::2])


def _config() -> Iterator[str]:
    yield from _keys(pretrainer.Config, "")
    yield from (line for line in _keys(CurateConfig, "curate.") if "[]" not in line)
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
        "schedule": [
            x for x, at in SCHEDULES.import_paths().items() if at.startswith("pretrainer.")
        ],
        "template": TEMPLATES,
        "gpu": GPUS.keys() & _documented_words(),
        "objective": [f"{alias} for {name}" for alias, name in ALIASES.items()],
        "entry points": [f"pretrainer.{x.kind}s" for x in (OBJECTIVES, *CUSTOM.values())],
        "exit status after Ctrl-C": [INTERRUPTED],
    }
    return (f"{kind} {name}" for kind, names in groups.items() for name in names)


def _tencentpretrain_scripts() -> Iterator[str]:
    """List all scripts and flags, since the guide promises that existing command lines work."""
    for name, script in SCRIPTS.items():
        yield f"script {name}"
        yield from (f"--{flag}" for flag in f"{script.required} {script.optional}".split())


def _fields(value: Any, prefix: str = "", depth: int = 2) -> Iterator[str]:
    """Yield the paths of a JSON result's documented fields, down to `depth` levels."""
    while isinstance(value, list) and value:
        value = value[0]
        prefix = prefix.removesuffix(".") + "[]."
    if not (isinstance(value, dict) and depth) or prefix == "languages.":  # its keys are data
        return
    if prefix == "files." and isinstance(next(iter(value.values())), dict):  # by file name
        value = next(iter(value.values()))
        prefix = "files.NAME."
    if isinstance(value, dict):
        for key in value.keys() & _documented_words():
            yield prefix + key
            yield from _fields(value[key], f"{prefix}{key}.", depth - 1)


def _json() -> Iterator[str]:
    with _in_frozen_samples():
        results = {name: run(line) for name, line in CALLS.items()}
    return (f"{name}: {field}" for name, result in results.items() for field in _fields(result))


def surface() -> set[str]:
    """Return the lines that describe the current code's public interface."""
    parts = {
        "python": [*_python(), *_custom_objective()],
        "command": _commands(build_parser()),
        "json": _json(),
        "key": _config(),
        "name": _names(),
        "tencentpretrain": [*_tencentpretrain_scripts(), *_tencentpretrain_objects()],
    }
    return {f"{part} {line}" for part, lines in parts.items() for line in lines}


def listed() -> set[str]:
    return set(LISTING.read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    now = surface()
    before = listed()
    LISTING.write_text("\n".join(sorted(now | before)) + "\n", encoding="utf-8", newline="\n")
    print(f"Added {len(now - before)} lines to {LISTING}")
    if gone := sorted(before - now):
        raise SystemExit("\n".join(["These are listed and no longer hold:", *gone]))
