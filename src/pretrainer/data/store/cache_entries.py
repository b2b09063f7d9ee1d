"""Finds the entries of the cache, and changes nothing.

The cache may be a folder that holds other things, such as a home folder with its own `models`. So a
file or folder counts as an entry only if something shows that Pretrainer wrote it.
"""

import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pretrainer.core import cache_usage
from pretrainer.core.errors import UserError
from pretrainer.core.files import CACHE_FOLDERS, parse_versioned
from pretrainer.data.store.cache import CHECKSUM_FILE

KEY = r"[0-9a-f]{32}"
MAX_INSPECTED_BYTES = 2**26
# What a killed writer leaves. The group is the name that it was writing.
_LEFTOVER = re.compile(rf"(?:\.partial-)+({KEY}(?:\.\w+)?)(?:-[0-9a-f]{{8}})+")
_SCRATCH = re.compile(r"\.partial-\w{8}")  # a `TemporaryDirectory`
_HAVE_SCRATCH = ("objects", "segments", "uploads")
# The manifests and files of the prepared corpora of release 0.1, which have no checksum file.
_CORPUS_FORMATS = {
    "tokens": ("tokens", "media-records"),
    "tasks": ("task",),
    "media": ("media",),
    "derived": ("derived",),
}
_UNLISTED_FILE = re.compile(
    r"manifest\.json|(facts|rows|files)\.jsonl"
    r"|((main|held_out)/(pairs/)?)?(tokens-\d+|index|marks|items|digests|ends|values)\.bin"
)


@dataclass
class Entry:
    """A file or folder that Pretrainer wrote into the cache."""

    path: Path
    target: str  # the name under which a process claims it; a leftover's differs from its own
    is_leftover: bool
    record: dict[str, Any]  # see `cache_usage.use_entry`; empty for older entries
    companions: list[Path] = field(default_factory=list)  # its lock and checksum files
    bytes: int = 0
    last_used: float = 0
    foreign_file: str | None = None  # a file in it that Pretrainer did not write

    @property
    def kind(self) -> str:
        return self.path.parent.name

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.target}"

    @property
    def lock(self) -> Path:
        return self.path.with_name(self.target).with_suffix(".lock")


def is_plain_folder(path: Path) -> bool:
    """Return whether `path` is a folder, and not a symbolic link or a Windows junction to one."""
    return path.is_dir() and path.resolve() == path.parent.resolve() / path.name


def _content(path: Path) -> bytes | None:
    """Return the bytes of a regular file, or None if it is anything else, or large."""
    with suppress(OSError):
        status = path.lstat()
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_INSPECTED_BYTES:
            return path.read_bytes()
    return None


def _json_object(path: Path) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(content := json.loads(_content(path) or b""), dict):
            return content
    return {}


def _format_of(path: Path) -> str | None:
    """Return the kind of a file that `write_versioned` wrote, or None for any other file."""
    tag = str(_json_object(path).get("format"))
    return tag.removeprefix("pretrainer-") if tag.startswith("pretrainer-") else None


def _has_results(run: Path) -> bool:
    return (run / "checkpoints").exists() or (run / "model").exists()


def _checksummed_names(path: Path) -> set[str]:
    """Return the files that a checksum file lists, or none if it is not one of ours."""
    listed = _json_object(path)
    is_ours = all(
        isinstance(value, list) and value and re.fullmatch(r"[0-9a-f]{64}", str(value[0]))
        for value in listed.values()
    )
    return set(listed) if is_ours else set()


def read_entry_record(path: Path) -> dict[str, Any]:
    """Read what `cache_usage.use_entry` wrote. It is empty if the file is missing or unreadable."""
    with suppress(UserError):
        return parse_versioned(_content(path) or b"", path, "cache-entry", cache_usage.VERSION)
    return {}


def read_run_record(path: Path) -> dict[str, Any]:
    """Read what `cache_usage.keep_for_run` wrote, in the same way."""
    with suppress(UserError):
        return parse_versioned(_content(path) or b"", path, "cache-run", cache_usage.VERSION)
    return {}


def _is_ours(path: Path) -> bool:
    """Recognize an entry that has no usage record, by its name together with its content."""
    kind = path.parent.name
    if not re.fullmatch(rf"{KEY}(\.json|\.so)?", path.name):
        return False
    if path.suffix == ".json":
        return _format_of(path) is not None
    if path.suffix == ".so":  # a compiled kernel ends in its own checksum
        content = _content(path) or b""
        return kind == "kernels" and hashlib.sha256(content[:-32]).digest() == content[-32:]
    if kind == "digests":
        return bool(re.fullmatch(rb"[0-9a-f]{64}", _content(path) or b""))
    if kind == "rehearsals":
        return _content(path) == b""
    if kind == "runs":  # the working folder of a run whose checkpoints are on an object store
        runs = [manifest.parent for manifest in path.glob("*/run.json")]
        return any(_format_of(run / "run.json") and not _has_results(run) for run in runs)
    return (
        _content(path.with_suffix(".lock")) == b""
        or bool(_checksummed_names(path / CHECKSUM_FILE))
        or _format_of(path / "manifest.json") in _CORPUS_FORMATS.get(kind, ())
    )


def _files_below(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield each file in or at `path` with its status. A link counts as a file."""
    with suppress(OSError):  # a running job may be changing it
        if is_plain_folder(path):
            for child in path.iterdir():
                yield from _files_below(child)
        else:
            yield path, path.lstat()


def _measure(entry: Entry, usage: Path) -> None:
    """Fill in an entry's size and last use, and look for a file that someone else put there."""
    files = dict(_files_below(entry.path))
    # Hard links share their size, so that the total counts each file once.
    entry.bytes = sum(status.st_size // max(1, status.st_nlink) for status in files.values())
    if entry.record and not entry.is_leftover:
        entry.last_used = cache_usage.entry_record(usage, entry.name).stat().st_mtime
    else:
        entry.last_used = max(status.st_mtime for status in (entry.path.lstat(), *files.values()))
    if entry.is_leftover or not entry.path.is_dir():
        return
    names = {file.relative_to(entry.path).as_posix() for file in files} - {CHECKSUM_FILE}
    foreign: set[str] = set()
    if listed := _checksummed_names(entry.path / CHECKSUM_FILE):
        foreign = names - listed
    elif not entry.record and _format_of(entry.path / "manifest.json"):
        foreign = {name for name in names if not _UNLISTED_FILE.fullmatch(name)}
    entry.foreign_file = min((name for name in foreign if ".partial-" not in name), default=None)


def _entries_of(folder: Path, usage: Path) -> Iterator[Entry]:
    paths = sorted(path for path in folder.iterdir() if not path.is_symlink())
    # A download's checksum file has a name of its own.
    checksum_files = {
        name: path
        for path in paths
        if re.fullmatch(rf"{KEY}\.seal", path.name)
        for name in _checksummed_names(path)
    }
    for path in paths:
        leftover = _LEFTOVER.fullmatch(path.name)
        scratch = folder.name in _HAVE_SCRATCH and _SCRATCH.fullmatch(path.name)
        entry = Entry(path, leftover[1] if leftover else path.name, bool(leftover or scratch), {})
        entry.record = read_entry_record(cache_usage.entry_record(usage, entry.name))
        if not (entry.record or entry.is_leftover or path.name in checksum_files or _is_ours(path)):
            continue
        if not entry.is_leftover:
            if path.name in checksum_files:
                entry.companions.append(checksum_files[path.name])
            if _content(entry.lock) == b"":
                entry.companions.append(entry.lock)
        with suppress(FileNotFoundError):
            _measure(entry, usage)
            yield entry


def find_entries(root: Path) -> tuple[list[Entry], list[Path]]:
    """Return the cache's entries, least recently used first, and the links that hide others."""
    entries: list[Entry] = []
    links = []
    for kind in CACHE_FOLDERS:
        folder = root / kind
        if kind == cache_usage.FOLDER or not folder.is_dir():
            continue
        if is_plain_folder(folder):
            entries += _entries_of(folder, root / cache_usage.FOLDER)
        else:
            links.append(folder)
    return sorted(entries, key=lambda entry: entry.last_used), links
