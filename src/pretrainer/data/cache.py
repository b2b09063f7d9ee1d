"""Folders that are built once, whole, and then shared by every run that asks for their key."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pretrainer.core.console import notice
from pretrainer.core.files import (
    DamagedFile,
    atomic_folder,
    cache_folder,
    locked,
    remove_abandoned,
    remove_partial,
)

T = TypeVar("T")


def cached(
    kind: str, key: str, doing: str, build: Callable[[Path], None], read: Callable[[Path], T]
) -> T:
    cache = cache_folder(kind)
    with locked(cache / f"{key}.lock", f"Waiting for another process that is {doing}.", wait=True):
        if (cache / key).exists():
            try:
                return read(cache / key)
            except DamagedFile as damage:
                notice(f"{damage} {doing[0].upper()}{doing[1:]} again.")
        remove_partial(cache, key)
        remove_abandoned(cache)
        with atomic_folder(cache / key) as folder:
            build(folder)
        return read(cache / key)
