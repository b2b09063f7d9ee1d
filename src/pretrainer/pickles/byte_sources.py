"""Bounds-checked random access to bytes, whether they are in memory, in a file or remote."""

import os
import stat
from pathlib import Path

from pretrainer.pickles.limits import Unreadable


class Source:
    """A sequence of `size` bytes that can be read at any offset."""

    size: int
    remote = False  # if so, each read is a request

    def read(self, start: int, length: int) -> bytes:
        """Return exactly `length` bytes. The range is checked before anything is allocated."""
        if start < 0 or length < 0 or start + length > self.size:
            raise truncated_error(start + length, self.size)
        data = self._read(start, length) if length else b""
        if len(data) != length:
            raise Unreadable("it changed while it was read", "Wait until it is whole.")
        return data

    def read_up_to(self, start: int, length: int) -> bytes:
        return self.read(start, min(length, self.size - start))

    def _read(self, start: int, length: int) -> bytes:
        raise NotImplementedError


def truncated_error(needed: int, size: int) -> Unreadable:
    return Unreadable(f"it is cut short: it needs {needed:,} bytes where there are {size:,}")


class Memory(Source):
    def __init__(self, data: bytes) -> None:
        self.data, self.size = data, len(data)

    def _read(self, start: int, length: int) -> bytes:
        return self.data[start : start + length]


class File(Source):
    """A regular file, whose reads fail if it has changed since this object was made.

    It is reopened for each read, so a folder of any size stays within the limit on open files.
    """

    def __init__(self, path: Path) -> None:
        info = os.stat(path)
        if not stat.S_ISREG(info.st_mode):
            raise Unreadable("it is a pipe or a device", "Save its content as a file.")
        self.path = path
        self.size = info.st_size
        self._identity = info.st_ino, info.st_size, info.st_mtime_ns

    def _read(self, start: int, length: int) -> bytes:
        with self.path.open("rb") as file:
            info = os.fstat(file.fileno())
            file.seek(start)
            unchanged = self._identity == (info.st_ino, info.st_size, info.st_mtime_ns)
            return file.read(length) if unchanged else b""
