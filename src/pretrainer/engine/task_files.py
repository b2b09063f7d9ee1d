"""Reads and writes the files of a task, on a shared disk or on an object store."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pretrainer.core import storage
from pretrainer.core.errors import UserError
from pretrainer.core.files import PARTIAL, atomic, temporary_name, write_versioned


def absolute(path: Path) -> Path:
    """Return `path` as a worker with another working folder must be given it."""
    return path if storage.is_remote(path) else path.absolute()


@contextmanager
def output_file(target: Path) -> Iterator[Path]:
    """Yield a local path to write to. On success, that file appears at `target` all at once."""
    if storage.is_remote(target):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, target.name)
            storage.upload(Path(folder, target.name), target)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic(target) as temporary:
            yield temporary


@contextmanager
def input_file(source: Any) -> Iterator[Path]:
    """Yield a local path with the content of `source`. A downloaded copy is deleted afterwards."""
    if not storage.is_remote(source):
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, source.name)
        storage.retry_remote(source, partial(source.fs.get_file, source.path, str(copy)))
        yield copy


def read_bytes(path: Path) -> bytes:
    return storage.retry_remote(path, path.read_bytes)


def write_bytes(path: Path, content: bytes) -> None:
    with output_file(path) as local:
        local.write_bytes(content)


def write_versioned_file(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    """Do what `write_versioned` does, on a disk or on an object store."""
    with output_file(path) as local:
        write_versioned(local, kind, version, content)


def require_writable(folder: Path, key: str) -> None:
    """Raise a `UserError` unless files can be written below `folder`, which need not exist."""
    try:
        if storage.is_remote(folder):
            probe = folder / temporary_name("probe")
            write_bytes(probe, b"")
            storage.remove_file(probe)
        else:
            existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
            tempfile.TemporaryFile(dir=existing, prefix=PARTIAL).close()
    except OSError as error:
        raise UserError(
            f"{key}: cannot write to {folder}: {error.strerror}. Check the name and your access."
        ) from None


def remove_tree(folder: Path) -> None:
    """Delete a folder of task files, if it exists."""
    if storage.is_remote(folder):
        storage.remove_remote(folder)
    else:
        shutil.rmtree(folder, ignore_errors=True)
