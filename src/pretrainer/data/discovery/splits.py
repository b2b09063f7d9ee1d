"""Assigns the files of a folder or a glob to the train, validation and test splits by name."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pretrainer.data.io.formats import ARCHIVE, FORMAT_BY_EXTENSION, extension_of, is_markup_or_code
from pretrainer.data.io.record_filter import SPLIT_NAMES

_SPLIT_BY_NAME = {name: split for split, names in SPLIT_NAMES.items() for name in names}
_SPLIT_BY_NAME |= {"holdout": "test", "heldout": "test"}
_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_BY_NAME)})(set|data|(?<=test)[ab])?(?![a-z])")
_SPLIT_V1 = re.compile(r"(?<![a-z])(train|dev|valid|validation|val|test)(?![a-z])")
_SHARD_NUMBERS = re.compile(r"[-_. ]*(of|part|shard)?[-_. ]*\d+")
Splits = dict[str | None, list[str]]  # the paths of each split; None means no split in the name


class _SplitMark(NamedTuple):
    """A split's name in a path, with the text around it in the same path component."""

    before: str
    split: str
    after: str  # without numbers and extensions
    on_folder: bool


def _find_mark(path: str) -> _SplitMark | None:
    """Find the outermost split name in a path, since `train/a-test.txt` is a training file."""
    if not _SPLIT.search(path.lower()):
        return None
    parts = path.lower().split("/")
    for depth, part in enumerate(parts):
        on_folder = depth < len(parts) - 1
        if (on_folder or not is_markup_or_code(path)) and (match := _SPLIT.search(part)):
            after = part[match.end() :] if on_folder else part[match.end() :].partition(".")[0]
            before = part[: match.start()]
            return _SplitMark(
                before, _SPLIT_BY_NAME[match[1]], _SHARD_NUMBERS.sub("", after), on_folder
            )
    return None


def group_by_split(paths: Sequence[str]) -> Splits:
    """Group relative paths by split.

    In `the-test-pilot.txt`, "test" is part of a title. So a split's name counts only if it is the
    file's whole name, or if a similar name exists for the train split.
    """
    marks = {path: _find_mark(path) for path in paths}
    distinct_marks = {mark for mark in marks.values() if mark}
    all_marked = all(marks.values())
    training = {(x.before, x.after) for x in distinct_marks if x.split == "train"}
    prefixes = {before for before, _ in training}
    splits: Splits = {}
    for path, mark in marks.items():
        split = None
        if mark:
            is_table = FORMAT_BY_EXTENSION.get(extension_of(path), "text") != "text"
            prefix_is_enough = is_table or all_marked or mark.on_folder
            has_twin = (mark.before, mark.after) in training
            has_twin = has_twin or (prefix_is_enough and mark.before in prefixes)
            # A file like test.jpg is one record, and not a split.
            is_corpus = extension_of(path) in FORMAT_BY_EXTENSION or bool(ARCHIVE.search(path))
            is_whole_name = is_corpus and not (mark.before or mark.after or mark.on_folder)
            if has_twin or is_whole_name or (is_table and (training or not mark.after)):
                split = mark.split
        splits.setdefault(split, []).append(path)
    return splits


def group_task_files(paths: Sequence[str]) -> Splits:
    """Group a task's files by split. Any split name in a path counts, and the innermost wins."""
    splits: Splits = {}
    for path in paths:
        matches = (_SPLIT_V1.search(part) for part in reversed(path.lower().split("/")))
        match = next(filter(None, matches), None)
        splits.setdefault(match and _SPLIT_BY_NAME[match[1]], []).append(path)
    return splits


def main_task_files(paths: list[str]) -> list[str]:
    """Pick files like `train.tsv` over the raw data, ids or answers that may lie beside them."""
    exact = [path for path in paths if _SPLIT_V1.fullmatch(path.lower().partition(".")[0])]
    return exact or [path for path in paths if not Path(path).stem.endswith("_answer")]


def task_name(path: str) -> str:
    """Name a task after its path: `reviews/dev.tsv` and `reviews_train.tsv` give `reviews`."""
    absolute = Path(os.path.abspath(os.path.expanduser(path)))
    stem = absolute.name if absolute.is_dir() else absolute.name.partition(".")[0]
    return _SPLIT_V1.sub("", stem).strip("_-. ") or absolute.parent.name
