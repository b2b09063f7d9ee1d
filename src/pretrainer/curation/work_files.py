"""Stores the small results of tasks, so that an interrupted job does not run them again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pretrainer.core.files import read_versioned
from pretrainer.engine.task_files import write_versioned_file

# Part of every key under `.work`. Raise it when a task would write something else than before.
WORK_VERSION = 1


def store_result(path: Path, content: Mapping[str, Any]) -> None:
    write_versioned_file(path, "curation-task", WORK_VERSION, content)


def load_result(path: Path) -> dict[str, Any]:
    return read_versioned(path, "curation-task", WORK_VERSION)
