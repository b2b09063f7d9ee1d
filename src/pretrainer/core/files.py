"""Atomic writes, versioned JSON, checksums, locks and the cache folder."""

import errno
import hashlib
import json
import os
import re
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.retries import retried
from pretrainer.core.run_files import is_leftover
from pretrainer.core.text_files import MAX_LEVELS, read_text, too_deep

PARTIAL = ".partial-"  # in the name of everything that is not yet, or no longer, whole
STALE_SECONDS = 24 * 3600
CACHE_FOLDERS = (
    *("datasets", "derived", "digests", "downloads", "kernels", "machines", "media", "models"),
    *("overlaps", "rehearsals", "runs", "splits", "tasks", "tokenizers", "tokens", "uploads"),
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_GROUP_FOLDER = stat.S_ISGID | stat.S_IWGRP


class DamagedFile(UserError):
    """Something that we stored no longer reads as it was written."""


def user_path(name: str | os.PathLike[str]) -> Path:
    """Expand `~` as a shell does, leaving an unknown `~name` as it is."""
    return Path(os.path.expanduser(name))


def _cache_root() -> Path:
    if named := os.environ.get("PRETRAINER_CACHE"):
        return user_path(named)
    if base := os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA"):
        return Path(base, "pretrainer")
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "pretrainer"


def is_cache_folder(folder: str | Path) -> bool:
    """Tell whether `folder` is one that `cache_folder` returns. The cache may lie in a corpus."""
    parent, name = os.path.split(os.path.realpath(folder))
    return name in CACHE_FOLDERS and parent == os.path.realpath(_cache_root())


def cache_folder(name: str) -> Path:
    """Return the folder `name` in $PRETRAINER_CACHE, or else in the user's cache folder.

    The cache holds copies of corpora, so only its owner may enter the folder. A root that was set
    up for a group, with `chmod g+ws`, lets that group in too.
    """
    assert name in CACHE_FOLDERS
    root = _cache_root()
    with suppress(OSError):  # which `writable_folder` then explains
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = writable_folder(root / name, "Set PRETRAINER_CACHE to a folder that you can write to.")
    for_a_group = root.stat().st_mode & _GROUP_FOLDER == _GROUP_FOLDER
    closed = stat.S_IRWXO if for_a_group else stat.S_IRWXO | stat.S_IRWXG
    if (mode := folder.stat().st_mode) & closed:
        with suppress(OSError):  # it may be another user's, or on a disk without modes
            folder.chmod(stat.S_IMODE(mode) & ~closed)
    return folder


def writable_folder(folder: Path, fix: str) -> Path:
    """Create `folder` and prove that it takes files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, prefix=PARTIAL):
            return folder
    except OSError as error:
        reason = "it is a file" if error.errno == errno.EEXIST else error.strerror
        raise UserError(f"Cannot write to {folder}: {reason}. {fix}") from None


def require_unused(folder: Path) -> None:
    """Refuse to replace anything: `folder` must be new or empty, in a place that takes files."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Name a new or empty folder.")
    home = folder if folder.exists() else folder.absolute().parent
    writable_folder(home, "Name a folder that you can write to.")


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems
            raise
    finally:
        os.close(descriptor)


def temporary_name(name: str) -> str:
    return f"{PARTIAL}{name}-{os.urandom(4).hex()}"


def _beside(path: Path) -> Path:
    return path.with_name(temporary_name(path.name))


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Say which disk is full: the error of a failed write names no file."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM and (not error.filename or PARTIAL in str(error.filename)):
            error.filename = str(path)
        raise


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name. The file or folder written there then becomes `path`, whole."""
    path = path.resolve()
    temporary, old = _beside(path), _beside(path)
    try:
        with writing(path):
            yield temporary
            for written in [*temporary.rglob("*"), temporary]:
                sync(written)
        if path.is_dir():
            path.rename(old)
        temporary.replace(path)
        sync(path.parent)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        _delete(temporary)
        _delete(old)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    with atomic(path) as temporary:
        temporary.mkdir(parents=True)
        yield temporary


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Like `atomic_folder`, but an empty folder is filled: it may be a mount or someone's `.`."""
    if not path.exists():
        with atomic_folder(path) as temporary:
            yield temporary
        return
    staged = _beside(path / "new")
    try:
        with atomic_folder(staged) as temporary:
            yield temporary
        for entry in sorted(staged.iterdir(), key=lambda entry: entry.name == "config.json"):
            entry.rename(path / entry.name)  # the file that makes it loadable comes last
    finally:
        _delete(staged)


def remove_folder(folder: Path) -> None:
    """Delete a folder so that a kill never leaves half of it under its own name."""
    _delete(folder.rename(_beside(folder)))


def remove_partial(folder: Path, name: str) -> None:
    """Delete what killed writers of `name` left. The caller must hold the lock that they held."""
    for path in folder.glob(f"{PARTIAL}{name}*"):
        _delete(path)


def remove_leftovers(folder: Path) -> None:
    """Delete what a killed run left in one of its folders, and none of the user's files."""
    for path in folder.glob(f"{PARTIAL}*"):
        if is_leftover(path.name):
            _delete(path)


def remove_abandoned(cache: Path) -> None:
    """Delete what killed writers left of every entry whose lock, `KEY.lock`, nobody holds."""
    for path in cache.glob(f"{PARTIAL}*"):
        if key := re.fullmatch(rf"{PARTIAL}(.+)-[0-9a-f]{{8}}", path.name):
            with suppress(UserError, OSError), locked(cache / f"{key[1]}.lock", "", wait=False):
                _delete(path)


def remove_stale(folder: Path) -> None:
    """Where writers hold no lock, only its age shows that a file was left by a killed one."""
    for path in folder.glob(f"{PARTIAL}*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > STALE_SECONDS:
                path.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
        if isinstance(content, dict) and too_deep(content):
            raise RecursionError
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Correct it.") from None
    except RecursionError:
        raise UserError(f"{path} is nested over {MAX_LEVELS} levels deep. Check it.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Restore it.")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write a file of another tool's format, in a folder that is not yet under its own name."""
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_record(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    record = {"format": f"pretrainer-{kind}", "version": version, **content}
    write_text(path, json.dumps(record, indent=2, allow_nan=False) + "\n")


def read_record(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read what `write_record` wrote, refusing a version from the future."""
    try:
        content = retried(path, path.read_bytes) if "://" in str(path) else path.read_bytes()
        return parse_record(content, path, kind, version)
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedFile(f"{path} is missing.") from None


def parse_record(content: bytes, path: object, kind: str, version: int) -> dict[str, Any]:
    try:
        record = json.loads(content)
    except ValueError:
        raise DamagedFile(f"{path} is not valid JSON.") from None
    if not isinstance(record, dict) or record.pop("format", None) != f"pretrainer-{kind}":
        raise DamagedFile(f"{path} is not a Pretrainer {kind} file.")
    if not isinstance(found := record.pop("version", None), int):
        raise DamagedFile(f"{path} has no format version.")
    if found > version:
        raise UserError(
            f"{path} has format version {found}, and this Pretrainer reads up to {version}. "
            "Upgrade Pretrainer."
        )
    return record


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_digest(*values: object) -> str:
    """Return a short name for JSON-like values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def has_locks(folder: Path) -> bool:
    """Lustre, for one, may be mounted without them."""
    if sys.platform != "win32":
        import fcntl

        try:
            with tempfile.TemporaryFile(dir=folder, prefix=PARTIAL) as probe:
                fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOTSUP)
    return True


@contextmanager
def locked(path: Path, busy: str, *, wait: bool) -> Iterator[None]:
    """Hold a lock that the system frees when we die. If taken, say `busy` and wait or fail."""
    from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

    from pretrainer.core.console import notice

    lock: BaseFileLock = FileLock(path)
    if not has_locks(path.parent):
        lock = SoftFileLock(path)
        busy += f" On this disk a lock outlives its process: if that was killed, delete {path}"
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise UserError(busy) from None
        notice(busy)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def new_file(name: str | os.PathLike[str], key: str, suffix: str = "") -> Path:
    """Refuse to replace anything: the file must be new, in a folder that exists."""
    path, kind = user_path(name), f"{suffix} file".strip()
    if path.exists() or not path.parent.is_dir() or suffix not in ("", path.suffix):
        raise UserError(f"{key}: cannot write {path}. Name a new {kind} in a folder that exists.")
    return path
