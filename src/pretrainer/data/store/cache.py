"""Folders that are built once, whole, and then shared by every run that asks for their key."""

from collections.abc import Callable
from contextlib import suppress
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
from pretrainer.data.store.checksums import verify_seal, write_seal

T = TypeVar("T")
OF_LONE_FILES = ("digests", "kernels", "machines")  # the cache's other folders
SEAL = ".seal"


def _seal(folder: Path) -> None:
    write_seal(folder / SEAL, [path for path in sorted(folder.rglob("*")) if path.is_file()])


def _verified(folder: Path, read: Callable[[Path], T], check: Callable[[T], None] | None) -> T:
    if not (folder / SEAL).exists():
        found = read(folder)
        if check:
            check(found)
        _seal(folder)
        return found
    try:
        verify_seal(folder / SEAL)
    except DamagedFile:
        with suppress(DamagedFile, LookupError, TypeError, ValueError):
            read(folder)  # which refuses what a newer version wrote, rather than replace it
        raise
    return read(folder)


def cached(
    kind: str,
    key: str,
    doing: str,
    build: Callable[[Path], None],
    read: Callable[[Path], T],
    check: Callable[[T], None] | None = None,
) -> T:
    """Return `read` of the folder for `key`. One that is missing or damaged is built first.

    Version 0.1 stored no checksums. `check` verifies such a folder from its own fingerprints.
    """
    cache = cache_folder(kind)
    with locked(cache / f"{key}.lock", f"Waiting for another process that is {doing}.", wait=True):
        if (cache / key).exists():
            try:
                return _verified(cache / key, read, check)
            except DamagedFile as damage:
                notice(f"{damage} {doing[0].upper()}{doing[1:]} again.")
        remove_partial(cache, key)
        remove_abandoned(cache)
        for name in OF_LONE_FILES:
            remove_stale(cache.with_name(name))
        with atomic_folder(cache / key) as folder:
            build(folder)
            _seal(folder)
        return read(cache / key)
