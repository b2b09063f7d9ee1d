"""A folder that holds a task's train, dev and test files, and the name that a task goes by."""

import os
import re
from dataclasses import replace
from pathlib import Path

from pretrainer.core.console import notice
from pretrainer.core.files import user_path
from pretrainer.data.locate import File, Located

_SPLIT = re.compile(r"(?<![a-z])(train|dev|valid|validation|val|test)(?![a-z])")


def _split_of(name: Path) -> str | None:
    """Go by the file's name, or else by that of a folder that it lies in."""
    found = next(filter(None, (_SPLIT.search(part.lower()) for part in reversed(name.parts))), None)
    return found and (found[1] if found[1] in ("train", "test") else "valid")


def _plainest(files: dict[Path, File]) -> list[File]:
    """Beside train.tsv, a folder may have its raw forms or its ids."""
    exact = [
        x for name, x in files.items() if _SPLIT.fullmatch(str(name).lower().partition(".")[0])
    ]
    return exact or [x for name, x in files.items() if not name.stem.endswith("_answer")]


def part_of(located: Located, *wanted: str) -> Located | None:
    """Of a folder with several splits, return the files of the first of `wanted` that it has."""
    if not (folder := user_path(located.corpus.path)).is_dir():
        return None
    splits: dict[str | None, dict[Path, File]] = {}
    for file in located.files:
        name = Path(os.path.relpath(file.path, folder))
        splits.setdefault(_split_of(name), {})[name] = file
    if "train" not in splits or len(splits) < 2:
        return None
    for split in (x for x in wanted if x in splits):
        files = _plainest(splits[split])
        notice(f"{folder}: using {', '.join(file.name for file in files[:3])} as its {split} split")
        whole = {} if split == "train" else {"skip_records": 0, "max_records": None}
        return replace(located, files=files, corpus=located.corpus.replace(**whole))
    return None


def task_name(path: str) -> str:
    """Both reviews/dev.tsv and reviews_train.tsv belong to the task `reviews`."""
    place = Path(os.path.abspath(os.path.expanduser(path)))
    stem = place.name if place.is_dir() else place.name.partition(".")[0]
    return _SPLIT.sub("", stem).strip("_-. ") or place.parent.name
