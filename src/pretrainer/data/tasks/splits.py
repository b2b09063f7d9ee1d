"""A folder that holds a task's train, dev and test files, and the name that a task goes by."""

import os
import re
from dataclasses import replace
from pathlib import Path

from pretrainer.core.console import notice
from pretrainer.data.locate import Located

_SPLIT = re.compile(r"(?<![a-z])(train|dev|valid|validation|val|test)(?![a-z])")


def _split_of(name: str) -> str | None:
    found = _SPLIT.search(os.path.basename(name).lower())
    return found and (found[1] if found[1] in ("train", "test") else "valid")


def part_of(located: Located, split: str) -> Located | None:
    """Return the `train` or `valid` files of a folder that has several splits."""
    splits = [_split_of(file.name) for file in located.files]
    if "train" not in splits or len(set(splits)) < 2 or not os.path.isdir(located.corpus.path):
        return None
    files = [
        file
        for file, own in zip(located.files, splits, strict=True)
        if own == split and not file.path.stem.endswith("_answer")
    ]
    if files:
        notice(f"data.{split}: using {', '.join(file.name for file in files[:3])}")
    whole = {"skip_records": 0, "max_records": None} if split == "valid" else {}
    return replace(located, files=files, corpus=located.corpus.replace(**whole)) if files else None


def task_name(path: str) -> str:
    """Both reviews/dev.tsv and reviews_train.tsv belong to the task `reviews`."""
    place = Path(os.path.abspath(os.path.expanduser(path)))
    stem = place.name if place.is_dir() else place.name.partition(".")[0]
    return _SPLIT.sub("", stem).strip("_-. ") or place.parent.name
