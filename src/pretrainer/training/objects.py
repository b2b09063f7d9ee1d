"""Stores the Python objects in a run's config, and keeps a copy of each in the run's folder.

The cache may be pruned at any time, and unlike a file, an object cannot be read again by the
command line. So `OUT/objects` has what the run's config.yaml refers to, as hard links if possible.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pretrainer.core.config import Section
from pretrainer.core.errors import UserError
from pretrainer.core.files import atomic_folder, cache_folder, remove_partial
from pretrainer.core.objects import (
    CACHE_FOLDER,
    entry_key,
    is_dataset_dict,
    is_reference,
    object_folder,
)
from pretrainer.core.overrides import from_mapping
from pretrainer.core.run_files import OBJECTS
from pretrainer.data.objects.corpora import store_data_section
from pretrainer.data.objects.store import link_files, restore_object

_TOKENIZERS = ("tokenizer", "target_tokenizer")
_OBJECT_KEYS = {"data": "train", "model": "path", **dict.fromkeys(_TOKENIZERS, "path")}


def _object_at(settings: Mapping[str, Any], section: str, key: str = "path") -> Any:
    """Return the value of a section's `key` if it is an object, and otherwise None."""
    values = settings.get(section)
    path = values.get(key) if isinstance(values, Mapping) else None
    return None if isinstance(path, str | os.PathLike | int | float | list) else path


def store_objects(settings: Mapping[str, Any], must_exist: bool = True) -> dict[str, Any]:
    """Return nested settings in which a reference stands for each dataset, model and tokenizer.

    `must_exist` is false where the data files may be absent.
    """
    for section, key in _OBJECT_KEYS.items():
        value = settings.get(section)
        if is_dataset_dict(value) or not isinstance(value, Mapping | Section | str | None):
            raise UserError(
                f"{section}: expected a mapping of settings, not a {type(value).__name__}. "
                f"Pass it as {section}.{key}."
            )
    stored = dict(settings)
    if isinstance(data := settings.get("data"), Mapping):
        stored["data"] = store_data_section(data, must_exist)
    for section in _TOKENIZERS:
        if (tokenizer := _object_at(settings, section)) is not None:
            from pretrainer.model_io.objects.tokenizer import store_tokenizer

            path = store_tokenizer(tokenizer, f"{section}.path")
            stored[section] = {**settings[section], "path": path}
    if (model := _object_at(settings, "model")) is not None:
        from pretrainer.model_io.objects.model import store_model

        path = store_model(model, _object_at(settings, "tokenizer"), "model.path")
        stored["model"] = {**settings["model"], "path": path}
    if (teacher := _object_at(settings, "objective", "teacher")) is not None:
        from pretrainer.model_io.objects.model import store_model

        # Without the student's tokenizer, so that the teacher's own can be compared with it.
        path = store_model(teacher, None, "objective.teacher")
        stored["objective"] = {**settings["objective"], "teacher": path}
    return stored


def store_grid(grid: Mapping[str, Sequence[Any]], config: object) -> dict[str, list[Any]]:
    """Return a grid in which a reference stands for each object. `config` is the user's config."""
    shared = from_mapping(config) if isinstance(config, Mapping) else {}
    tokenizer = {"path": _object_at(shared, "tokenizer")}

    def store(key: str, value: Any) -> Any:
        if key not in (
            "data.train",
            "data.valid",
            "model.path",
            "tokenizer.path",
            "objective.teacher",
        ):
            return value
        section, name = key.split(".")
        return store_objects({"tokenizer": tokenizer, section: {name: value}})[section][name]

    return {key: [store(key, value) for value in values] for key, values in grid.items()}


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _references(item)
    elif is_reference(value):
        yield value


def restore_objects(settings: Mapping[str, Any], run: Path) -> None:
    """Put the objects that `settings` refers to back into the cache, from a run's copies."""
    for reference in _references(settings):
        if (copy := run / OBJECTS / entry_key(reference)).is_dir():
            restore_object(reference, copy)


def keep_objects(settings: Mapping[str, Any], run: Path) -> None:
    """Copy the objects that `settings` refers to into a local run's locked folder."""
    cache = cache_folder(CACHE_FOLDER)
    for reference in _references(settings):
        key = entry_key(reference)
        if (cache / key).is_dir() and not (run / OBJECTS / key).exists():
            remove_partial(run / OBJECTS, key)
            with atomic_folder(run / OBJECTS / key) as copy:
                link_files(object_folder(reference), copy)
