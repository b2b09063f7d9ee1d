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
    remove_stale,
)

T = TypeVar("T")
OF_LONE_FILES = ("digests", "kernels", "machines")  # the cache's other folders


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
        for name in OF_LONE_FILES:
            remove_stale(cache.with_name(name))
        with atomic_folder(cache / key) as folder:
            build(folder)
        return read(cache / key)
