"""Loads a config from a recipe, a YAML file, a run or a mapping, with `key=value` overrides."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pretrainer.checkpoint.store import read_run_json
from pretrainer.core.console import warn
from pretrainer.core.errors import UserError, suggest
from pretrainer.core.files import DamagedFile, user_path
from pretrainer.core.overrides import assign, from_mapping, parse_override, read_yaml
from pretrainer.core.storage import is_remote
from pretrainer.training.config import BUDGETS, Config, ConfigSource
from pretrainer.training.objects import restore_objects, store_objects

RECIPES = Path(__file__).parent / "recipes"
DATA_EXTENSIONS = (".txt", ".jsonl", ".csv", ".tsv", ".parquet", ".gz", ".zst")


def _out_was_edited(settings: dict[str, Any], run: Path) -> bool:
    """Return whether the user has edited `out` in the config.yaml that a run wrote."""
    try:
        return settings.get("out") not in (None, read_run_json(run)["config"]["out"])
    except (DamagedFile, KeyError, TypeError):
        return False


def _read_source(source: str) -> dict[str, Any]:
    recipes = {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}
    path = user_path(source)
    if source in recipes and not path.is_file():
        return read_yaml(recipes[source])
    if (path / "run.json").is_file():
        path /= "config.yaml"
    elif (path / "trainer_state.json").is_file():
        return {"model": {"path": source}, "train": {"take_over": True}}
    if not path.exists():
        raise UserError(
            f"{source} is neither a YAML file nor a recipe. {suggest(source, recipes)} "
            "Settings are written key=value, and `train OUT` resumes a run."
        )
    if path.is_dir() or path.suffix in DATA_EXTENSIONS:
        raise UserError(f"{source} is not a config. To train on it, write data.train={source}")
    settings = read_yaml(path)
    belongs_to_run = path.name == "config.yaml" and path.with_name("run.json").is_file()
    if belongs_to_run and not _out_was_edited(settings, path.parent):
        settings["out"] = str(path.parent)  # the run may have been moved or copied
    restore_objects(settings, path.parent)
    return settings


def is_override(source: object) -> bool:
    """Return whether a config argument is the first `key=value` override, and not a source."""
    if not isinstance(source, str) or not re.match(r"[\w.]+=", source):
        return False
    return not os.path.exists(source)


def read_settings(
    source: ConfigSource, overrides: Sequence[str], must_exist: bool = True
) -> dict[str, Any]:
    """Return the nested settings of `source` and `key=value` overrides, without any defaults."""
    settings: dict[str, Any] = {}
    if is_override(source):
        overrides = [str(source), *overrides]
    elif isinstance(source, str | os.PathLike):
        settings = _read_source(os.fspath(source))
    elif source is not None:
        if isinstance(source, Config):  # its defaults must not override a Trainer run's arguments
            source = source.model_dump(mode="json", exclude_unset=True)
        settings = store_objects(from_mapping(source), must_exist)
    changes = [parse_override(override) for override in overrides]
    for data_key in ("data.train", "data.valid"):
        if len({str(value) for key, value in changes if key == data_key}) > 1:
            warn(f"only the last {data_key} counts. For several, write '{data_key}=[a, b]'.")
    if any(key in (f"train.{name}" for name in BUDGETS) and value for key, value in changes):
        changes = [(f"train.{name}", None) for name in BUDGETS] + changes  # replace, do not add
    for key, value in changes:
        assign(settings, key, value)
    return settings


def load_config(
    source: ConfigSource = None, overrides: Sequence[str] = (), *, data: bool = True
) -> Config:
    """Build a config from `source` and `key=value` overrides. `data` requires `data.train`."""
    settings = read_settings(source, overrides, must_exist=data)
    config = Config.parse(settings)
    if config.out and not is_remote(config.out):
        restore_objects(settings, user_path(config.out))
    if config.train.take_over:
        # Only `train.take_over` needs this module, which is slow to import.
        from pretrainer.training.hf_trainer.training_arguments import merge_trainer_arguments

        config = Config.parse(merge_trainer_arguments(settings, config))
    if data and config.data.train is None:
        raise UserError(
            "data.train: this key is required. Name a corpus, as in data.train=books.txt"
        )
    return config
