"""Stores the files of a Python object in the cache, under a digest of their content."""

import re
import shutil
import tempfile
from collections.abc import Callable, Container
from pathlib import Path
from types import TracebackType
from typing import Self

from pretrainer.core.cache_usage import use_entry
from pretrainer.core.files import (
    PARTIAL,
    cache_folder,
    file_digest,
    link_or_copy,
    name_full_disk,
    value_digest,
    write_versioned,
)
from pretrainer.core.objects import CACHE_FOLDER, MANIFEST, SCHEME, VERSION, entry_key
from pretrainer.core.storage import list_files
from pretrainer.data.store.cache import CHECKSUM_FILE, cached
from pretrainer.data.store.checksums import verify_checksums


class ObjectWriter:
    """Collects an object's files, and then stores them as one cache entry.

    Write small files into `folder`. Declare large ones with `defer`, so that they are written only
    if the cache lacks the entry, and by only one of the ranks that share a cache.
    """

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(dir=cache_folder(CACHE_FOLDER), prefix=PARTIAL)
        self.folder = Path(self._scratch.name).absolute()
        use_entry(self.folder, "storing a Python object")
        self._deferred: list[tuple[str, Callable[[Path], None]]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._scratch.cleanup()
        if error:
            with name_full_disk(self.folder.parent):
                raise error

    def defer(self, digest: str, write: Callable[[Path], None]) -> None:
        """Add the files that `write(folder)` makes, whose content `digest` stands for."""
        self._deferred.append((digest, write))

    def digest(self, ignored: Container[str] = ()) -> str:
        """Return a digest of the files that have been added so far."""
        files = list_files(self.folder)
        written = {name: file_digest(path) for name, path in files.items() if name not in ignored}
        return value_digest(VERSION, written, [digest for digest, _ in self._deferred])

    def store(self, name: str, identity: str | None = None) -> str:
        """Store the entry unless the cache has it, and return its reference.

        `identity` is a digest of only what makes this the same object. The rest may change when a
        run resumes.
        """
        digest = f"{identity[:16]}-{self.digest()[:8]}" if identity else self.digest()[:16]
        name = re.sub(r"[^\w.-]+", "_", name)
        reference = f"{SCHEME}{digest}/{name}"

        def build(folder: Path) -> None:
            shutil.copymode(folder.parent, folder)  # a run's copy is then as private as the cache
            for path in self.folder.iterdir():
                path.rename(folder / path.name)
            for _, write in self._deferred:
                write(folder)
            write_versioned(folder / MANIFEST, "object", VERSION, {})

        cached(CACHE_FOLDER, entry_key(reference), f"storing {reference}", build, Path)
        return reference


def link_files(source: Path, target: Path) -> None:
    """Fill `target` with hard links to the files of `source`, or with copies on another disk."""
    shutil.copymode(source, target)  # `copytree` does this only after the files are readable
    shutil.copytree(source, target, copy_function=link_or_copy, dirs_exist_ok=True)


def restore_object(reference: str, copy: Path) -> None:
    """Put an object back into the cache from a copy of its folder, if it is missing or damaged."""

    def build(folder: Path) -> None:
        verify_checksums(copy / CHECKSUM_FILE)
        link_files(copy, folder)
        (folder / CHECKSUM_FILE).unlink()

    cached(CACHE_FOLDER, entry_key(reference), f"storing {reference}", build, Path)
