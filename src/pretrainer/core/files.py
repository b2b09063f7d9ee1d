"""Atomic writes, versioned JSON, checksums, locks and the cache folder."""

import errno
import glob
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

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.retries import with_retries
from pretrainer.core.run_files import is_leftover
from pretrainer.core.text_files import MAX_LEVELS, is_too_deep, read_text

PARTIAL = ".partial-"  # the prefix of files and folders that are being written or deleted
STALE_SECONDS = 24 * 3600
CACHE_FOLDERS = (
    *("datasets", "derived", "digests", "downloads", "kernels", "machines", "media", "models"),
    *("overlaps", "rehearsals", "runs", "splits", "tasks", "tokenizers", "tokens", "uploads"),
    *("cache-usage", "corpora", "indexes", "objects", "segments"),
)
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_GROUP_SHARED_MODE = stat.S_ISGID | stat.S_IWGRP


class DamagedFile(UserError):
    """A file that Pretrainer wrote is missing or corrupt."""


def user_path(name: str | os.PathLike[str]) -> Path:
    """Expand `~` as a shell does, leaving an unknown `~name` as it is."""
    return Path(os.path.expanduser(name))


def cache_root() -> Path:
    """Return the cache's location, without creating it."""
    if override := os.environ.get("PRETRAINER_CACHE"):
        return user_path(override)
    from platformdirs import user_cache_path

    return user_cache_path("pretrainer", appauthor=False, opinion=False)


def is_cache_folder(folder: str | Path) -> bool:
    """Return whether `folder` belongs to the cache, which may be inside a corpus folder."""
    parent, name = os.path.split(os.path.realpath(folder))
    return name in CACHE_FOLDERS and parent == os.path.realpath(cache_root())


def cache_folder(name: str) -> Path:
    """Create and return the subfolder `name` of $PRETRAINER_CACHE or of the user's cache folder.

    The cache holds copies of corpora, so only its owner may access the subfolder. If the cache root
    was shared with `chmod g+ws`, its group keeps access too.
    """
    assert name in CACHE_FOLDERS
    root = cache_root()
    with suppress(OSError):  # `writable_folder` reports the failure below
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = writable_folder(root / name, "Set PRETRAINER_CACHE to a folder that you can write to.")
    group_shared = root.stat().st_mode & _GROUP_SHARED_MODE == _GROUP_SHARED_MODE
    forbidden = stat.S_IRWXO if group_shared else stat.S_IRWXO | stat.S_IRWXG
    if (mode := folder.stat().st_mode) & forbidden:
        with suppress(OSError):  # it may be another user's, or on a disk without permissions
            folder.chmod(stat.S_IMODE(mode) & ~forbidden)
    return folder


def writable_folder(folder: Path, fix: str) -> Path:
    """Create `folder` and test that it is writable. If not, raise an error that ends with `fix`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, prefix=PARTIAL):
            return folder
    except OSError as error:
        reason = "it is a file" if error.errno == errno.EEXIST else error.strerror
        raise UserError(f"Cannot write to {folder}: {reason}. {fix}") from None


def require_unused(folder: Path) -> None:
    """Raise a `UserError` unless `folder` is new or empty, and can be written."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Name a new or empty folder.")
    container = folder if folder.exists() else folder.absolute().parent
    writable_folder(container, "Name a folder that you can write to.")


def fsync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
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


def _temporary_sibling(path: Path) -> Path:
    return path.with_name(temporary_name(path.name))


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


@contextmanager
def name_full_disk(path: Path) -> Iterator[None]:
    """Add `path` to a disk-full error, which otherwise names no file or a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_FULL_ERRNOS and (
            not error.filename or PARTIAL in str(error.filename)
        ):
            error.filename = str(path)
        raise


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path. On success, the file or folder there atomically replaces `path`."""
    path = path.resolve()
    temporary, old = _temporary_sibling(path), _temporary_sibling(path)
    try:
        with name_full_disk(path):
            yield temporary
            for written in [*temporary.rglob("*"), temporary]:
                fsync(written)
        if path.is_dir():
            path.rename(old)
        temporary.replace(path)
        fsync(path.parent)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        _delete(temporary)
        _delete(old)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a new temporary folder, which on success atomically replaces `path`."""
    with atomic(path) as temporary:
        temporary.mkdir(parents=True)
        yield temporary


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder whose contents end up in `path`, which must be new or empty.

    Unlike `atomic_folder`, this fills an existing folder instead of replacing it, because that
    folder may be a mount point or a shell's working directory.
    """
    if not path.exists():
        with atomic_folder(path) as temporary:
            yield temporary
        return
    staged = _temporary_sibling(path / "new")
    try:
        with atomic_folder(staged) as temporary:
            yield temporary
        # Move config.json last, since it makes the folder look like a complete model.
        for entry in sorted(staged.iterdir(), key=lambda entry: entry.name == "config.json"):
            entry.rename(path / entry.name)
    finally:
        _delete(staged)


def remove_folder(folder: Path) -> None:
    """Delete a folder, renaming it first so that a crash cannot leave part of it under its name."""
    _delete(folder.rename(_temporary_sibling(folder)))


def remove_partial(folder: Path, name: str) -> None:
    """Delete temporary files left by killed writers of `name`. The caller must hold their lock."""
    for path in folder.glob(f"{PARTIAL}{glob.escape(name)}*"):
        _delete(path)


def remove_leftovers(folder: Path) -> None:
    """Delete the temporary files that a killed run left in `folder`, sparing the user's files."""
    for path in folder.glob(f"{PARTIAL}*"):
        if is_leftover(path.name):
            _delete(path)


def remove_abandoned(cache: Path) -> None:
    """Delete the temporary files of every cache entry whose lock, `KEY.lock`, is not held."""
    for path in cache.glob(f"{PARTIAL}*"):
        if key := re.fullmatch(rf"{PARTIAL}(.+)-[0-9a-f]{{8}}", path.name):
            with suppress(UserError, OSError), locked(cache / f"{key[1]}.lock", "", wait=False):
                _delete(path)


def remove_stale(folder: Path) -> None:
    """Delete temporary files older than `STALE_SECONDS`.

    This is for folders whose writers hold no lock, where only its age shows that a file was
    abandoned.
    """
    for path in folder.glob(f"{PARTIAL}*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > STALE_SECONDS:
                path.unlink()


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 text file atomically."""
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds a JSON object, or raise a `UserError` that says what is wrong."""
    try:
        content = json.loads(read_text(path))
        if isinstance(content, dict) and is_too_deep(content):
            raise RecursionError
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Correct it.") from None
    except RecursionError:
        raise UserError(f"{path} is nested over {MAX_LEVELS} levels deep. Check it.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Restore it.")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write plain JSON, such as a `transformers` config, without a format name or version.

    The write is not atomic, so use it inside a temporary folder.
    """
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_versioned(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    """Write JSON atomically, tagged with the format name `pretrainer-<kind>` and a version."""
    tagged = {"format": f"pretrainer-{kind}", "version": version, **content}
    write_text(path, json.dumps(tagged, indent=2, allow_nan=False) + "\n")


def read_versioned(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read a file written by `write_versioned`. Reject a format version newer than `version`."""
    try:
        content = with_retries(path, path.read_bytes) if "://" in str(path) else path.read_bytes()
        return parse_versioned(content, path, kind, version)
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedFile(f"{path} is missing.") from None


def parse_versioned(content: bytes, path: object, kind: str, version: int) -> dict[str, Any]:
    """Parse versioned JSON, and check and remove its tags. `path` is only for error messages."""
    try:
        fields = json.loads(content)
    except ValueError:
        raise DamagedFile(f"{path} is not valid JSON.") from None
    if not isinstance(fields, dict) or fields.pop("format", None) != f"pretrainer-{kind}":
        raise DamagedFile(f"{path} is not a Pretrainer {kind} file.")
    stored_version = fields.pop("version", None)
    if not isinstance(stored_version, int):
        raise DamagedFile(f"{path} has no format version.")
    if stored_version > version:
        raise UserError(
            f"{path} has format version {stored_version}, and this Pretrainer reads up to "
            f"{version}. Upgrade Pretrainer."
        )
    return fields


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_digest(*values: object) -> str:
    """Return a 32-character hash of JSON-serializable values, for use as a cache key."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def has_locks(folder: Path) -> bool:
    """Return whether the folder's file system supports `flock`, which some Lustre mounts do not."""
    if sys.platform != "win32":
        import fcntl

        try:
            with tempfile.TemporaryFile(dir=folder, prefix=PARTIAL) as probe:
                fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOTSUP)
    return True


def has_hard_links(folder: Path) -> bool:
    """Return whether the folder's file system supports hard links, unlike exFAT or most mounts."""
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=PARTIAL) as probe:
            Path(probe, "file").touch()
            os.link(Path(probe, "file"), Path(probe, "link"))
    except OSError:
        return False
    return True


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Make `target` a hard link to `source`, or a copy where that is not possible."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


@contextmanager
def locked(path: Path, busy: str, *, wait: bool) -> Iterator[None]:
    """Hold a file lock, which the operating system releases if this process dies.

    If another process holds the lock, log the message `busy` and wait, or without `wait` raise it
    as a `UserError`.
    """
    from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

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


def require_new_file(name: str | os.PathLike[str], key: str, suffix: str = "") -> Path:
    """Return the path of an output file, after checking that it is new and its folder exists.

    `key` names the option in the error message. `suffix` is the required file extension, if any.
    """
    path = user_path(name)
    if path.exists() or not path.parent.is_dir() or suffix not in ("", path.suffix):
        noun = f"{suffix} file".strip()
        raise UserError(f"{key}: cannot write {path}. Name a new {noun} in a folder that exists.")
    return path


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    """Write each content to its relative path in `folder`, creating folders as needed."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
