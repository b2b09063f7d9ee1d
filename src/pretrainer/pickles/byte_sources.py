"""Bytes by position, wherever they lie."""

import os
import stat
from pathlib import Path

from pretrainer.pickles.limits import Unreadable


class Source:
    size: int
    remote = False  # if so, each read is a request

    def read(self, start: int, length: int) -> bytes:
        """Return exactly these bytes. The length is checked before anything is allocated."""
        if start < 0 or length < 0 or start + length > self.size:
            raise cut_short(start + length, self.size)
        data = self._read(start, length) if length else b""
        if len(data) != length:
            raise Unreadable("it changed while it was read", "Wait until it is whole.")
        return data

    def upto(self, start: int, length: int) -> bytes:
        return self.read(start, min(length, self.size - start))

    def _read(self, start: int, length: int) -> bytes:
        raise NotImplementedError


def cut_short(needed: int, size: int) -> Unreadable:
    return Unreadable(f"it is cut short: it needs {needed:,} bytes where there are {size:,}")


class Memory(Source):
    def __init__(self, data: bytes) -> None:
        self.data, self.size = data, len(data)

    def _read(self, start: int, length: int) -> bytes:
        return self.data[start : start + length]


class File(Source):
    """It holds no descriptor, so a folder may have any number of files."""

    def __init__(self, path: Path) -> None:
        facts = os.stat(path)
        if not stat.S_ISREG(facts.st_mode):
            raise Unreadable("it is a pipe or a device", "Save its content as a file.")
        self.path, self.size = path, facts.st_size
        self._stamp = facts.st_ino, facts.st_size, facts.st_mtime_ns

    def _read(self, start: int, length: int) -> bytes:
        with self.path.open("rb") as file:
            facts = os.fstat(file.fileno())
            file.seek(start)
            same = self._stamp == (facts.st_ino, facts.st_size, facts.st_mtime_ns)
            return file.read(length) if same else b""
