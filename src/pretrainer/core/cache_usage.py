"""Records who uses each cache entry, so that pruning the cache can spare what is still needed.

The cache's folder `cache-usage` holds three kinds of files:

- `entry-*.json` says where an entry came from. Its modification time is the entry's last use.
- `process-*.txt` lists the entries that a process has claimed. The process is alive while it holds
  the lock of the same name. One list serves any number of entries, with one file descriptor.
- `run-*.json` lists the entries that an unfinished run needs in order to resume.
"""

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from pretrainer.core.files import cache_folder, has_locks, value_digest, write_versioned
from pretrainer.core.secrets import without_secrets

FOLDER = "cache-usage"
VERSION = 1


def entry_record(usage: Path, entry: str) -> Path:
    """Return the file that describes `entry`, which has the form KIND/NAME."""
    return usage / f"entry-{value_digest(entry)}.json"


def claims_lock(usage: Path) -> AbstractContextManager[Any]:
    """Return the lock under which entries are claimed, and under which pruning takes them away."""
    from filelock import FileLock

    return FileLock(usage / "claims.lock") if has_locks(usage) else nullcontext()


def is_locked(path: Path) -> bool:
    """Return whether a process holds the lock file `path`, without creating or changing it.

    Where the file system has no locks, a lock counts as held for as long as its file exists.
    """
    if path.is_symlink() or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


class _Claims:
    """This process's list of claimed entries in one cache. Create it under `claims_lock`."""

    def __init__(self, usage: Path) -> None:
        from filelock import FileLock

        self.usage = usage
        self.entries: set[str] = set()
        self.file = usage / f"process-{os.urandom(16).hex()}.txt"
        self._lock_file = self.file.with_suffix(".lock")
        self._lock = FileLock(self._lock_file, thread_local=False)
        if has_locks(usage):
            self._lock.acquire()
        else:
            self._lock_file.touch()

    def add(self, entry: str) -> None:
        with self.file.open("a", encoding="utf-8") as file:
            file.write(f"{entry}\n")
        self.entries.add(entry)

    def release(self) -> None:
        self._lock.release()
        for file in (self.file, self._lock_file):
            with suppress(OSError):
                file.unlink()


class _Process:
    """The claims of this process, and the number of commands that it is running."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.claims: _Claims | None = None
        self.commands = 0

    def release(self) -> None:
        with self.mutex:
            if self.claims:
                self.claims.release()
            self.claims = None

    def claim(self, usage: Path, entry: str) -> None:
        with self.mutex:
            if self.claims and (self.claims.usage != usage or not self.claims.file.exists()):
                self.release()  # the cache has been moved or deleted
            if self.claims is None or entry not in self.claims.entries:
                with claims_lock(usage):
                    self.claims = self.claims or _Claims(usage)
                    self.claims.add(entry)


# By process id, since a forked child must not release its parent's claims.
_processes: dict[int, _Process] = {}


def _this_process() -> _Process:
    return _processes.setdefault(os.getpid(), _Process())


atexit.register(lambda: _this_process().release())


def use_entry(path: Path, origin: str) -> None:
    """Claim the file or folder `path`, directly in a `cache_folder`, and record its use.

    Call this before looking for the entry or writing it. It is then safe from pruning until the
    command ends (see `releases_cache`), or else the process. `origin` says what makes the entry,
    as in "preparing a.txt".
    """
    entry = f"{path.parent.name}/{path.name}"
    usage = cache_folder(FOLDER).absolute()
    record = entry_record(usage, entry)
    with suppress(OSError):  # a full disk must not stop a command that only reads the cache
        _this_process().claim(usage, entry)
        if record.exists():
            os.utime(record)
        else:
            fields = {"entry": entry, "origin": without_secrets(origin), "directory": os.getcwd()}
            write_versioned(record, "cache-entry", VERSION, fields)


@contextmanager
def releases_cache() -> Iterator[None]:
    """Give up this process's claims when the outermost command ends. It also works as a decorator.

    Without this, a notebook would keep everything that it has ever used from being pruned.
    """
    process = _this_process()
    with process.mutex:
        process.commands += 1
    try:
        yield
    finally:
        with process.mutex:
            process.commands -= 1
            if not process.commands:
                if process.claims:  # a long run has used its entries until now
                    for entry in process.claims.entries:
                        with suppress(OSError):
                            os.utime(entry_record(process.claims.usage, entry))
                process.release()


def _run_record(out: str) -> Path:
    return cache_folder(FOLDER) / f"run-{value_digest(out)}.json"


def keep_for_run(out: str) -> None:
    """Keep the entries that this process has claimed until the run in `out` finishes.

    `out` is an absolute path or a URL.
    """
    process = _this_process()
    with process.mutex, suppress(OSError):
        if process.claims:
            fields = {"out": without_secrets(out), "entries": sorted(process.claims.entries)}
            write_versioned(_run_record(out), "cache-run", VERSION, fields)


def forget_run(out: str) -> None:
    """Undo `keep_for_run`, since the run has finished."""
    with suppress(OSError):
        _run_record(out).unlink()
