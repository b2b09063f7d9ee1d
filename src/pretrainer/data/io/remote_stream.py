"""Reads a file on an object store as a seekable stream, without a copy on the disk."""

import io
from collections.abc import Callable
from typing import Any

BLOCK_BYTES = 2**23  # per request
CACHED_BLOCKS = 10  # so that reading a small file twice, or several columns at once, is cheap


class BlockStream(io.RawIOBase):
    """A stream of `size` bytes. `read_block(n)` returns its nth block of `BLOCK_BYTES`."""

    def __init__(self, read_block: Callable[[int], bytes], size: int) -> None:
        self._read_block, self._size = read_block, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if origin + offset < 0:
            raise OSError("a position lies before the start of the file")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        number, offset = divmod(self._position, BLOCK_BYTES)
        data = memoryview(self._read_block(number))[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
