"""Which files of a folder or a glob belong to its train, validation and test splits."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pretrainer.data.discovery.corpus_files import ARCHIVE, SUFFIXES, is_markup_or_code, suffix_of

_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "val", "valid", "validation", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(_NAMES)})(set|data|(?<=test)[ab])?(?![a-z])")
_SPLIT_V1 = re.compile(r"(?<![a-z])(train|dev|valid|validation|val|test)(?![a-z])")
_SHARD_NUMBERS = re.compile(r"[-_. ]*(of|part|shard)?[-_. ]*\d+")
Splits = dict[str | None, list[str]]  # the paths of each split; None has the unmarked ones


class _Mark(NamedTuple):
    """A split's name in a path, with what stands around it in that part of the path."""

    before: str
    split: str
    after: str  # without numbers and extensions
    on_folder: bool


def _mark_of(path: str) -> _Mark | None:
    """Take the outermost, since `train/a-test.txt` is a training file."""
    parts = path.lower().split("/")
    for depth, part in enumerate(parts):
        on_folder = depth < len(parts) - 1
        if (on_folder or not is_markup_or_code(path)) and (found := _SPLIT.search(part)):
            after = part[found.end() :] if on_folder else part[found.end() :].partition(".")[0]
            before = part[: found.start()]
            return _Mark(before, _NAMES[found[1]], _SHARD_NUMBERS.sub("", after), on_folder)
    return None


def splits_of(paths: Sequence[str]) -> Splits:
    """Sort relative paths by split.

    In `the-test-pilot.txt` the word is part of a title. So a name counts only if it is a file's
    whole name, or if a like name has another split.
    """
    marks = {path: _mark_of(path) for path in paths}
    found = {mark for mark in marks.values() if mark}
    all_marked = all(marks.values())
    training = {(x.before, x.after) for x in found if x.split == "train"}
    prefixes = {before for before, _ in training}
    splits: Splits = {}
    for path, mark in marks.items():
        split = None
        if mark:
            is_table = SUFFIXES.get(suffix_of(path), "text") != "text"
            loosely = is_table or all_marked or mark.on_folder
            has_twin = (mark.before, mark.after) in training
            has_twin = has_twin or (loosely and mark.before in prefixes)
            is_corpus = suffix_of(path) in SUFFIXES or bool(ARCHIVE.search(path))  # not test.jpg
            is_whole_name = is_corpus and not (mark.before or mark.after or mark.on_folder)
            if has_twin or is_whole_name or (is_table and (training or not mark.after)):
                split = mark.split
        splits.setdefault(split, []).append(path)
    return splits


def task_splits_of(paths: Sequence[str]) -> Splits:
    """Sort a task's files, where any split's name counts, and the innermost one."""
    splits: Splits = {}
    for path in paths:
        marks = (_SPLIT_V1.search(part) for part in reversed(path.lower().split("/")))
        found = next(filter(None, marks), None)
        splits.setdefault(found and _NAMES[found[1]], []).append(path)
    return splits


def plainest(paths: list[str]) -> list[str]:
    """Beside train.tsv, a task's folder may have its raw forms, its ids or its answers."""
    exact = [path for path in paths if _SPLIT_V1.fullmatch(path.lower().partition(".")[0])]
    return exact or [path for path in paths if not Path(path).stem.endswith("_answer")]


def task_name(path: str) -> str:
    """Both reviews/dev.tsv and reviews_train.tsv belong to the task `reviews`."""
    place = Path(os.path.abspath(os.path.expanduser(path)))
    stem = place.name if place.is_dir() else place.name.partition(".")[0]
    return _SPLIT_V1.sub("", stem).strip("_-. ") or place.parent.name
