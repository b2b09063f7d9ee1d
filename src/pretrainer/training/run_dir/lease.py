"""One job's hold on a run that lies on an object store, which has no locks.

A lease is a file `.lease/N.json`, made by a conditional write, and the highest N counts. Its holder
rewrites it every few seconds. Whoever sees it stand still for long enough takes N + 1, so no two
machines' clocks are compared. A holder that was only paused finds that out before it next writes.
"""

import errno
import json
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pretrainer.core import storage
from pretrainer.core.console import notice
from pretrainer.core.errors import Outage, UserError
from pretrainer.core.retries import http_status
from pretrainer.core.run_files import LEASE

RENEW_SECONDS = 3.0
EXPIRY_SECONDS = 30.0
_RECORD = {"format": "pretrainer-lease", "version": 1}


def _create(path: Any, content: bytes) -> None:
    """Write `path` unless it exists. The caller reads it back, to learn whose it is."""
    try:
        path.fs.pipe_file(path.path, content, mode="create")
    except Exception as error:  # each store's client has its own kinds
        if isinstance(error, FileExistsError) or http_status(error) in (409, 412):
            return
        unsupported = isinstance(error, TypeError | NotImplementedError)
        if not unsupported and getattr(error, "errno", None) != errno.ENOSYS:
            raise
        path.fs.pipe_file(path.path, content)  # of two jobs, the next check then stops one


class Lease:
    def __init__(self, run: Any, seat: str) -> None:
        """`seat` names a local lock that the caller holds. An earlier job with it is thus dead."""
        self._run, self._folder, self._seat = run, run / LEASE, seat
        self._job, self._number, self._renewals = os.urandom(8).hex(), 0, 0
        self._writing = threading.Lock()

    def _path(self, number: int) -> Any:
        return self._folder / f"{number}.json"

    def _numbers(self) -> list[int]:
        names = (re.fullmatch(r"(\d+)\.json", name) for name in storage.names_in(self._folder))
        return sorted(int(name[1]) for name in names if name)

    def _newest(self) -> tuple[int, dict[str, Any]]:
        """Return the number of the lease that counts, or 0, and what it says."""
        if not (numbers := self._numbers()):
            return 0, {"released": True}
        path = self._path(numbers[-1])
        try:
            content = json.loads(storage.ask(path, lambda: path.fs.cat_file(path.path)))
        except (FileNotFoundError, ValueError):  # it is being deleted or rewritten
            content = {}
        return numbers[-1], content if isinstance(content, dict) else {}

    def _content(self, released: bool = False) -> bytes:
        self._renewals += 1
        state = {"job": self._job, "seat": self._seat, "renewals": self._renewals}
        return json.dumps(_RECORD | state | {"released": released}).encode()

    def _is_ours(self) -> bool:
        number, content = self._newest()
        return number == self._number and content.get("job") == self._job

    def _in_use(self) -> UserError:
        return UserError(
            f"{self._run} is in use by another run. Wait for it, stop it, or name a new `out`."
        )

    def _wait_until_free(self) -> int:
        """Return the number of the last lease, once it is known that nobody renews it."""
        number, content = first = self._newest()
        if content.get("released") or content.get("seat") == self._seat:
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

    def _take(self) -> None:
        self._number = self._wait_until_free() + 1
        path = self._path(self._number)
        storage.ask(path, lambda: _create(path, self._content()))
        if not self._is_ours():
            raise self._in_use()
        for number in self._numbers():
            if number < self._number:
                storage.remove_file(self._path(number))

    def _write(self, released: bool = False) -> None:
        path = self._path(self._number)
        storage.ask(path, lambda: path.fs.pipe_file(path.path, self._content(released)))

    def _renew(self, ended: threading.Event) -> None:
        while not ended.wait(RENEW_SECONDS):
            with suppress(Outage, OSError), self._writing:  # the next save reports a lasting fault
                if ended.is_set() or not self._is_ours():
                    return
                self._write()

    def _release(self) -> None:
        """A later lease keeps its number in use, since the job before it may only be paused."""
        with suppress(Outage, OSError), self._writing:  # it then expires
            if not self._is_ours():
                return
            if self._number == 1:
                storage.remove_file(self._path(1))
            else:
                self._write(released=True)

    @contextmanager
    def held(self) -> Iterator[None]:
        self._take()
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
        """Call before writing to the run."""
        with self._writing:
            if not self._is_ours():
                raise UserError(
                    f"Another job has taken over {self._run}, so this one stops without saving. "
                    "Give each job its own `out`."
                )
