"""A cache of folders that are built once, atomically, and shared by all runs with the same key."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pretrainer.core.cache_usage import use_entry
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
from pretrainer.data.store.checksums import verify_checksums, write_checksums

T = TypeVar("T")
# Cache folders that hold files, not folders.
SINGLE_FILE_CACHES = ("digests", "kernels", "machines")
CHECKSUM_FILE = ".seal"


def _write_folder_checksums(folder: Path) -> None:
    write_checksums(
        folder / CHECKSUM_FILE, [path for path in sorted(folder.rglob("*")) if path.is_file()]
    )


def _verify_and_read(
    folder: Path, read: Callable[[Path], T], check: Callable[[T], None] | None
) -> T:
    if not (folder / CHECKSUM_FILE).exists():
        result = read(folder)
        if check:
            check(result)
        _write_folder_checksums(folder)
        return result
    try:
        verify_checksums(folder / CHECKSUM_FILE)
    except DamagedFile:
        with suppress(DamagedFile, LookupError, TypeError, ValueError):
            read(folder)  # this raises an error for a newer version's folder, so that it is kept
        raise
    return read(folder)


def cached(
    kind: str,
    key: str,
    activity: str,
    build: Callable[[Path], None],
    read: Callable[[Path], T],
    check: Callable[[T], None] | None = None,
) -> T:
    """Return `read(folder)` for the cache entry `key`, building it first if missing or damaged.

    `activity` describes the build in messages, as in "preparing a.txt". Release 0.1 stored no
    checksums, so `check` verifies such an entry from its own fingerprints.
    """
    cache = cache_folder(kind)
    use_entry(cache / key, activity)
    with locked(
        cache / f"{key}.lock", f"Waiting for another process that is {activity}.", wait=True
    ):
        if (cache / key).exists():
            try:
                return _verify_and_read(cache / key, read, check)
            except DamagedFile as damage:
                notice(f"{damage} {activity[0].upper()}{activity[1:]} again.")
        remove_partial(cache, key)
        remove_abandoned(cache)
        for name in SINGLE_FILE_CACHES:
            remove_stale(cache.with_name(name))
        with atomic_folder(cache / key) as folder:
            build(folder)
            _write_folder_checksums(folder)
        return read(cache / key)
