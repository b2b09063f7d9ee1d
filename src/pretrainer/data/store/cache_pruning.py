"""Lists and prunes the cache, sparing whatever a running or a stopped job needs."""

import os
import re
import shutil
import time
from collections import defaultdict
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pretrainer.core import cache_usage
from pretrainer.core.console import warn
from pretrainer.core.files import STALE_SECONDS, cache_folder, cache_root, temporary_name
from pretrainer.core.storage import is_remote
from pretrainer.data.store.cache_entries import (
    KEY,
    Entry,
    find_entries,
    is_plain_folder,
    read_entry_record,
    read_run_record,
)

# A resume makes these again from the tokens, or does without them.
NOT_NEEDED_TO_RESUME = ("indexes", "machines", "segments")


@dataclass(frozen=True)
class Limits:
    """What to prune. An entry goes if it is too old, or else while the cache is too large."""

    max_age_seconds: float
    max_bytes: float
    everything: bool
    include_stopped: bool


def _files_named(usage: Path, pattern: str) -> list[Path]:
    if not usage.is_dir():
        return []
    return sorted(path for path in usage.iterdir() if re.fullmatch(pattern, path.name))


def _can_resume(out: str) -> bool:
    """Return whether a run still has checkpoints. An object store is not asked."""
    if is_remote(out):
        return True
    try:
        return any(Path(out, "checkpoints").iterdir())
    except OSError as error:
        return isinstance(error, PermissionError)  # another user's run


class _Users:
    """The running processes and the stopped runs that need entries, at this moment."""

    def __init__(self, usage: Path) -> None:
        self.claimed: set[str] = set()
        self.runs: dict[str, list[str]] = defaultdict(list)  # by entry
        self.outdated: list[Path] = []  # the records of processes and runs that are gone
        for lock in _files_named(usage, rf"process-{KEY}\.lock"):
            claims = lock.with_suffix(".txt")
            if cache_usage.is_locked(lock):
                with suppress(FileNotFoundError):  # the process has just ended
                    self.claimed.update(claims.read_text("utf-8", "replace").splitlines())
            else:
                self.outdated += [claims, lock]
        for path in _files_named(usage, rf"run-{KEY}\.json"):
            if not (record := read_run_record(path)):
                continue
            if _can_resume(record["out"]):
                for name in record["entries"]:
                    self.runs[name].append(record["out"])
            elif not self.claimed.intersection(record["entries"]):  # else it has yet to save
                self.outdated.append(path)

    def is_in_use(self, entry: Entry) -> bool:
        if entry.name in self.claimed:
            return True
        # Release 0.1 claims nothing, but holds a lock while it writes most kinds of entries.
        run_locks = entry.path.glob("*/.lock") if entry.kind == "runs" else ()
        if any(map(cache_usage.is_locked, (entry.lock, *run_locks))):
            return True
        writer_is_unknown = entry.is_leftover and not entry.record and not entry.lock.exists()
        return writer_is_unknown and time.time() - entry.last_used < STALE_SECONDS

    def describe(self, entry: Entry) -> dict[str, Any]:
        """Return an entry as `--json` prints it."""
        is_needed = not entry.is_leftover and entry.kind not in NOT_NEEDED_TO_RESUME
        last_used = datetime.fromtimestamp(entry.last_used, UTC)
        return {
            "kind": entry.kind,
            "path": str(entry.path),
            "origin": entry.record.get("origin"),
            "directory": entry.record.get("directory"),
            "partial": entry.is_leftover,
            "bytes": entry.bytes,
            "last_used": last_used.isoformat(timespec="seconds"),
            "in_use": self.is_in_use(entry),
            "stopped_runs": self.runs.get(entry.name, []) if is_needed else [],
            "foreign_file": entry.foreign_file,
        }


def _find_entries(root: Path) -> list[Entry]:
    entries, links = find_entries(root)
    for link in links:
        warn(f"{link} is a link, so its contents are neither listed nor pruned.")
    return entries


def list_entries() -> dict[str, Any]:
    """Describe the cache's entries, the most recently used first."""
    root = cache_root().absolute()
    entries = _find_entries(root)
    users = _Users(root / cache_usage.FOLDER)
    return {
        "path": str(root),
        "bytes": sum(entry.bytes for entry in entries),
        "entries": [users.describe(entry) for entry in reversed(entries)],
    }


def _unlink(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _withdraw(entry: Entry) -> Path:
    """Move an entry to a temporary name, so that no job can find half of it, and return that."""
    path = entry.path
    if not entry.is_leftover:
        with suppress(FileNotFoundError):
            path = path.rename(path.with_name(temporary_name(path.name)))
    for companion in entry.companions:
        _unlink(companion)
    return path


def _delete(path: Path) -> None:
    if is_plain_folder(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        _unlink(path)
    if os.path.lexists(path):
        warn(f"{path} could not be deleted. Check its permissions.")


def _remove_outdated_records(root: Path, users: _Users) -> None:
    usage = root / cache_usage.FOLDER
    for path in users.outdated:
        _unlink(path)
    for path in _files_named(usage, rf"entry-{KEY}\.json"):
        name = read_entry_record(path).get("entry")
        if not name or name in users.claimed or os.path.lexists(root / name):
            continue
        lock = (root / name).with_suffix(".lock")  # a build that failed leaves its lock
        if not cache_usage.is_locked(lock):
            if is_plain_folder(lock.parent) and re.fullmatch(KEY, lock.stem):
                _unlink(lock)
            _unlink(path)


def prune_entries(limits: Limits, dry_run: bool) -> dict[str, Any]:
    """Delete the entries beyond `limits`, least recently used first.

    Entries are chosen and renamed under the lock that jobs take to claim one. So a job either has
    its claim seen, or finds no entry and builds it. The slow deletion comes after that lock.
    """
    root = cache_root().absolute()
    usage = root / cache_usage.FOLDER
    entries = _find_entries(root)
    size = sum(entry.bytes for entry in entries)
    changes_cache = not dry_run and (bool(entries) or usage.is_dir())
    removed, kept, withdrawn = [], [], []
    if changes_cache:
        cache_folder(cache_usage.FOLDER)
    with cache_usage.claims_lock(usage) if changes_cache else nullcontext():
        users = _Users(usage)
        for entry in entries:
            is_too_old = time.time() - entry.last_used > limits.max_age_seconds
            if not (limits.everything or is_too_old or size > limits.max_bytes):
                continue
            described = users.describe(entry)
            awaits_resume = described["stopped_runs"] and not limits.include_stopped
            if described["in_use"] or entry.foreign_file or awaits_resume:
                kept.append(described)
                continue
            if changes_cache:
                try:
                    withdrawn.append(_withdraw(entry))
                except OSError as error:
                    warn(f"{entry.path} could not be deleted: {error.strerror}.")
                    kept.append(described)
                    continue
            removed.append(described)
            size -= entry.bytes
        if changes_cache:
            _remove_outdated_records(root, users)
    for path in withdrawn:
        _delete(path)
    return {
        "path": str(root),
        "dry_run": dry_run,
        "removed": removed,
        "kept": kept,
        "freed_bytes": sum(entry["bytes"] for entry in removed),
        "bytes": size,
    }
