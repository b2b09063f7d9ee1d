"""A file's bytes, decompressed if they start like gzip, zstd, bzip2 or xz."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from pretrainer.core.errors import UserError, first_line
from pretrainer.data import limits
from pretrainer.data.locate import File

BLOCK = 2**20
_NOT_A_CORPUS = {
    b"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as text or CSV",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as text or CSV",
    b"%PDF-": "a PDF. Extract its text first",
    b"{\\rtf": "an RTF document. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


def _zstd(raw: BinaryIO) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstd,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}


class Bytes:
    """Reads a file from its start, as often as asked, and knows how far the last reader is."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.position = 0  # in the file on disk

    @contextmanager
    def open(self) -> Iterator[tuple[Any, BinaryIO]]:
        """Yield the decompressed stream and the raw one under it."""
        try:
            with self.file.path.open("rb") as raw:
                start = raw.peek(32)[:32]
                for magic, what in _NOT_A_CORPUS.items():
                    if start.startswith(magic):
                        raise UserError(f"{self.file.name} is {what}.")
                unpackers = [f for magic, f in _DECOMPRESSORS.items() if re.match(magic, start)]
                yield unpackers[0](raw) if unpackers else raw, raw
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(
                f"Cannot read {self.file.name}: {first_line(error)}. "
                "If it is cut short or damaged, fetch it again."
            ) from None

    def head(self, count: int) -> bytes:
        with self.open() as (stream, _):
            return stream.read(count)

    def blocks(self) -> Iterator[bytes]:
        given = 0
        with self.open() as (stream, raw):
            while block := stream.read(BLOCK):
                self.position, given = raw.tell(), given + len(block)
                if given > max(limits.MOST_BYTES, limits.MOST_EXPANSION * self.position):
                    raise UserError(
                        f"{self.file.name} unpacks to over {limits.MOST_EXPANSION} times its size. "
                        "If it is meant to, unpack it yourself."
                    )
                yield block
