"""Reads a file's bytes, and decompresses gzip, zstd, bzip2 and xz, which it detects by content."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from pretrainer.core.compression import zstd
from pretrainer.core.errors import NotData, UserError, first_line
from pretrainer.data.io import limits
from pretrainer.data.io.formats import File

BLOCK_BYTES = 2**20
COMPRESSED_BLOCK_BYTES = 2**16
MAX_ZSTD_WINDOW_LOG = 31  # as in `zstd --long=31`; only the filled part takes memory
_NOT_A_CORPUS = {
    b"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as text or CSV",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as text, CSV or .xlsx",
    b"%PDF-": "a PDF. Extract its text first",
    b"{\\rtf": "an RTF document. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


class DamagedStream(UserError):
    """A compressed file is cut short or corrupt. What comes before the damage can be read."""


class _FixedBlockReader:
    """Reads in blocks of a fixed size, so the file position does not depend on Python's version."""

    def __init__(self, raw: BinaryIO) -> None:
        self._raw, self._block = raw, io.BytesIO()

    def read(self, count: int) -> bytes:
        if not (data := self._block.read(count)):
            self._block = io.BytesIO(self._raw.read(COMPRESSED_BLOCK_BYTES))
            data = self._block.read(count)
        return data


class MultiStreamReader:
    """Decompresses concatenated streams, up to the end of the file.

    Python's own readers silently treat a damaged later stream as the end of the file.
    """

    def __init__(self, raw: BinaryIO, new_decompressor: Callable[[], Any]) -> None:
        self._raw, self._new_decompressor = raw, new_decompressor
        self._decompressor = new_decompressor()
        self.stream_start = raw.tell()  # the file offset of the stream that is being read

    def read1(self, count: int) -> bytes:
        while True:
            # zlib's decompressor hands back the input that it has not used. The others keep it.
            packed = getattr(self._decompressor, "unconsumed_tail", b"")
            if self._decompressor.eof:
                packed = self._decompressor.unused_data.lstrip(b"\0")  # padding
                while not packed:
                    if not (block := self._raw.read(COMPRESSED_BLOCK_BYTES)):
                        return b""
                    packed = block.lstrip(b"\0")
                self._decompressor = self._new_decompressor()
                self.stream_start = self._raw.tell() - len(packed)
            elif getattr(self._decompressor, "needs_input", not packed):
                packed = self._raw.read(COMPRESSED_BLOCK_BYTES)
                if not packed:
                    raise EOFError("it ends in the middle of a compressed stream")
            if data := self._decompressor.decompress(packed, count):
                return data


def _zstd_decompressor() -> Any:
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={window: MAX_ZSTD_WINDOW_LOG})


def _open_compressed(raw: Any, start: bytes, version: int) -> Any:
    """Return a reader of the decompressed bytes, or None if the file is not compressed."""
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(_FixedBlockReader(raw))  # type: ignore[call-overload]
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", start):
        return MultiStreamReader(raw, _zstd_decompressor)
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", start):
        return bz2.open(raw) if version == 1 else MultiStreamReader(raw, bz2.BZ2Decompressor)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.open(raw) if version == 1 else MultiStreamReader(raw, lzma.LZMADecompressor)
    return None


class ExpansionGuard(io.RawIOBase):
    """Raises an error once a compressed file has expanded to too many times its size."""

    def __init__(self, stream: Any, raw: BinaryIO, name: str) -> None:
        self._stream, self._raw, self._name = stream, raw, name
        self._start, self._bytes_read = raw.tell(), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read1(min(len(buffer), BLOCK_BYTES))
        self._bytes_read += len(data)
        packed = self._raw.tell() - self._start
        limits.check_expansion(self._bytes_read, packed, self._name, "unpack it yourself")
        buffer[: len(data)] = data
        return len(data)


class ByteSource:
    """The decompressed bytes of a file. They can be read any number of times."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.position = 0  # how far the latest read has got, in bytes on disk
        self.open_raw = file.opener()

    @contextmanager
    def open(self) -> Iterator[tuple[Any, BinaryIO]]:
        """Yield the decompressed stream and the raw file under it."""
        try:
            with self.open_raw() as raw:
                start = raw.peek(32)[:32]
                for magic, description in _NOT_A_CORPUS.items():
                    if start.startswith(magic):
                        raise NotData(f"{self.file.name} is {description}.")
                if stream := _open_compressed(raw, start, self.file.version):
                    yield io.BufferedReader(ExpansionGuard(stream, raw, self.file.name)), raw
                else:
                    yield raw, raw
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if isinstance(error, OSError) and error.errno:  # gzip's and bzip2's errors have none
                raise self.file.read_failure(error) from None
            raise DamagedStream(
                f"Cannot read {self.file.name}: {first_line(error)}. "
                "If it is cut short or damaged, fetch it again."
            ) from None

    def head(self, count: int) -> bytes:
        with self.open() as (stream, _):
            return stream.read(count)

    def is_compressed(self) -> bool:
        with self.open() as (stream, raw):
            return stream is not raw

    def blocks(self) -> Iterator[bytes]:
        """Yield blocks of `BLOCK_BYTES`. An error is raised after all the bytes that precede it."""
        with self.open() as (stream, raw):
            pieces: list[bytes] = []
            missing = BLOCK_BYTES
            failure = None
            try:
                while piece := stream.read1(missing):
                    pieces.append(piece)
                    missing -= len(piece)
                    if not missing:
                        self.position = raw.tell()
                        yield b"".join(pieces)
                        pieces, missing = [], BLOCK_BYTES
            except Exception as error:
                failure = error
            if pieces:
                self.position = raw.tell()
                yield b"".join(pieces)
            if failure:
                raise failure

    def intact_blocks(self) -> Iterator[bytes]:
        """Yield the blocks up to any damage, for detection. Reading the file reports the damage."""
        with suppress(DamagedStream):
            yield from self.blocks()
