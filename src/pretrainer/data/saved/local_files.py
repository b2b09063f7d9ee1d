"""Checks the files of a saved corpus, and downloads them if the corpus is on an object store.

A file is hashed once on each machine. After that, it is trusted while its size and times stay.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pretrainer.core import storage
from pretrainer.core.cache_usage import use_entry
from pretrainer.core.console import Progress, byte_size
from pretrainer.core.files import (
    DamagedFile,
    atomic,
    cache_folder,
    file_digest,
    locked,
    remove_partial,
    value_digest,
)
from pretrainer.core.secrets import without_url_secrets
from pretrainer.data.io.formats import stat_signature
from pretrainer.data.saved.manifest import Checksums

ALWAYS_HASHED = 2**20  # bytes


class FileChecker:
    """Compares the files of the corpus at `root` with their checksums, and remembers matches."""

    def __init__(self, root: Path) -> None:
        name = without_url_secrets(str(root if storage.is_remote(root) else root.resolve()))
        self.cache = cache_folder("corpora") / value_digest(name)
        use_entry(self.cache, f"reading {name}")
        (self.cache / "checked").mkdir(parents=True, exist_ok=True)

    def _marker(self, path: Path, sha256: str) -> Path:
        return self.cache / "checked" / value_digest(sha256, stat_signature(path))

    def remember(self, path: Path, sha256: str) -> None:
        self._marker(path, sha256).touch()

    def problem(self, path: Path, size: int, sha256: str) -> str | None:
        """Return what is wrong with a local file, or None if it has this size and checksum."""
        actual = storage.file_size(path)
        if actual is None:
            return "is missing"
        if actual != size:
            return f"has {actual:,} bytes instead of {size:,}"
        marker = self._marker(path, sha256)
        if size > ALWAYS_HASHED and marker.exists():
            return None
        if file_digest(path) != sha256:
            return "is damaged"
        marker.touch()
        return None


def for_each_file(title: str, sizes: dict[str, int], work: Callable[[str], None]) -> None:
    """Call `work` with the name of each file, from several threads, and show the progress."""
    done: list[int] = []

    def run(name: str) -> None:
        work(name)
        done.append(sizes[name])
        progress.update(sum(done), byte_size(sum(done)))

    with Progress(title, sum(sizes.values())) as progress:
        storage.in_parallel(run, sizes)


def _download(source: Any, target: Path, size: int, sha256: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_partial(target.parent, target.name)
    with atomic(target) as temporary:
        try:
            storage.retry_remote(source, partial(source.fs.get_file, source.path, str(temporary)))
        except FileNotFoundError:
            raise DamagedFile(f"{source} is missing.") from None
        if (actual := temporary.stat().st_size) != size:
            raise DamagedFile(f"{source} has {actual:,} bytes instead of {size:,}.")
        if file_digest(temporary) != sha256:
            raise DamagedFile(f"{source} is damaged.")


def local_shards(shards: Path, files: Checksums) -> Path:
    """Return a local folder in which `files` are whole: `shards` itself, or its copy in the cache.

    Raise `DamagedFile` for a file of `shards` that does not match its checksum. The ranks of one
    machine take turns, so only the first one hashes or downloads anything.
    """
    checker = FileChecker(shards)
    is_remote = storage.is_remote(shards)
    local = checker.cache / "files" if is_remote else shards

    def make_whole(name: str) -> None:
        size, sha256 = files[name]
        if problem := checker.problem(local / name, size, sha256):
            if not is_remote:
                raise DamagedFile(f"{shards / name} {problem}.")
            _download(shards / name, local / name, size, sha256)
            checker.remember(local / name, sha256)

    title = f"{'Fetching' if is_remote else 'Checking'} {shards.parent}"
    with locked(checker.cache / "lock", f"Waiting for another process. {title}.", wait=True):
        for_each_file(title, {name: size for name, (size, _) in files.items()}, make_whole)
    return local
