"""A lock on a run in an object store, which has no file locks.

A lease is a file `.lease/N.json`, made by a conditional write, and the highest N is the valid one.
Its holder rewrites it every few seconds. A job that sees it unchanged for long enough takes N + 1,
so no two machines' clocks are compared. A holder that was only paused learns that it has lost the
lease before it next writes to the run.
"""

import errno
import json
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pretrainer.core import storage
from pretrainer.core.console import notice
from pretrainer.core.errors import Outage, UserError
from pretrainer.core.files import value_digest, write_text
from pretrainer.core.retries import http_status
from pretrainer.core.run_files import LEASE

RENEW_SECONDS = 3.0
EXPIRY_SECONDS = 30.0
_HEADER = {"format": "pretrainer-lease", "version": 1}


def _create(path: Any, content: bytes) -> None:
    """Write `path` unless it exists. The caller reads it back, to learn who wrote it."""
    try:
        path.fs.pipe_file(path.path, content, mode="create")
    except Exception as error:  # each store's client has its own exception classes
        if isinstance(error, FileExistsError) or http_status(error) in (409, 412):
            return
        unsupported = isinstance(error, TypeError | NotImplementedError)
        if not unsupported and getattr(error, "errno", None) != errno.ENOSYS:
            raise
        path.fs.pipe_file(path.path, content)  # no conditional write: the next check stops a rival


def holder_id(marker: Path) -> str:
    """Return an id for a lock that this machine holds. The file `marker` lies beside that lock."""
    if not marker.exists():
        write_text(marker, os.urandom(16).hex())
    # A cache may be copied with a machine's image, or shared without its locks.
    return value_digest(marker.read_text(), socket.gethostname(), str(marker), marker.stat().st_ino)


class Lease:
    """One job's lease on the run at the URL `run`."""

    def __init__(self, run: Any, holder_id: str) -> None:
        """`holder_id` names a local lock that the caller holds, so its earlier holders are dead."""
        self._run = run
        self._folder = run / LEASE
        self._holder_id = holder_id
        self._job = os.urandom(8).hex()
        self._number = 0
        self._renewals = 0
        self._write_lock = threading.Lock()

    def _path(self, number: int) -> Any:
        return self._folder / f"{number}.json"

    def _numbers(self) -> list[int]:
        names = (re.fullmatch(r"(\d+)\.json", name) for name in storage.list_names(self._folder))
        return sorted(int(name[1]) for name in names if name)

    def _newest(self) -> tuple[int, dict[str, Any]]:
        """Return the number of the valid lease, or 0 if there is none, and its content."""
        if not (numbers := self._numbers()):
            return 0, {"released": True}
        path = self._path(numbers[-1])
        try:
            content = json.loads(storage.retry_remote(path, lambda: path.fs.cat_file(path.path)))
        except (FileNotFoundError, ValueError):  # it is being deleted or rewritten
            content = {}
        return numbers[-1], content if isinstance(content, dict) else {}

    def _content(self, released: bool = False) -> bytes:
        self._renewals += 1
        state = {"job": self._job, "seat": self._holder_id, "renewals": self._renewals}
        return json.dumps(_HEADER | state | {"released": released}).encode()

    def _is_held(self) -> bool:
        number, content = self._newest()
        return number == self._number and content.get("job") == self._job

    def _in_use(self) -> UserError:
        return UserError(
            f"{self._run} is in use by another run. Wait for it, stop it, or name a new `out`."
        )

    def _wait_until_free(self) -> int:
        """Return the number of the last lease, once it is known that nobody renews it."""
        number, content = first = self._newest()
        if content.get("released") or content.get("seat") == self._holder_id:
            return number
        notice(
            f"Waiting up to {EXPIRY_SECONDS:g} s to see if the last job in {self._run} is alive."
        )
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline and not content.get("released"):
            time.sleep(RENEW_SECONDS / 3)
            number, content = self._newest()
            if (number, content) != first and not content.get("released"):
                raise self._in_use()
        return number

    def _acquire(self) -> None:
        self._number = self._wait_until_free() + 1
        path = self._path(self._number)
        storage.retry_remote(path, lambda: _create(path, self._content()))
        if not self._is_held():
            raise self._in_use()
        for number in self._numbers():
            if number < self._number:
                storage.remove_file(self._path(number))

    def _write(self, released: bool = False) -> None:
        path = self._path(self._number)
        storage.retry_remote(path, lambda: path.fs.pipe_file(path.path, self._content(released)))

    def _renew(self, ended: threading.Event) -> None:
        while not ended.wait(RENEW_SECONDS):
            with suppress(Outage, OSError), self._write_lock:  # a save reports a lasting fault
                if ended.is_set() or not self._is_held():
                    return
                self._write()

    def _release(self) -> None:
        """Release the lease. Any but the first keeps its file, as an earlier job may be paused."""
        with suppress(Outage, OSError), self._write_lock:  # on an error, it expires
            if not self._is_held():
                return
            if self._number == 1:
                storage.remove_file(self._path(1))
            else:
                self._write(released=True)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Acquire the lease, renew it in a thread, and release it at the end."""
        self._acquire()
        ended = threading.Event()
        threading.Thread(target=self._renew, args=(ended,), daemon=True).start()
        reachable = True
        try:
            yield
        except Outage:
            reachable = False  # another round of retries would only delay the exit
            raise
        finally:
            ended.set()
            if reachable:
                self._release()

    def require(self) -> None:
        """Raise if another job has taken the lease. Call this before writing to the run."""
        with self._write_lock:
            if not self._is_held():
                raise UserError(
                    f"Another job has taken over {self._run}, so this one stops without saving. "
                    "Give each job its own `out`."
                )
