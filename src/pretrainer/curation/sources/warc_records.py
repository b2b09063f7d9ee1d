"""Reads the records of a WARC file from any record on, and carries on after damage.

FastWARC stops at the first damaged record, and takes some files that are cut short for whole ones.
"""

import io
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

from zlib_ng import zlib_ng

from pretrainer.core.compression import zstd
from pretrainer.curation.sources.problems import MAX_PAGE_BYTES
from pretrainer.data.io import limits
from pretrainer.data.io.decompress import ByteSource, DamagedStream
from pretrainer.data.io.formats import File

BLOCK_BYTES = 2**16
# A gzip member or zstd frame up to this size has passed its checksum before any of it is used.
CHUNK_BYTES = 2**22
MAX_HEADER_BYTES = 2**18

_GZIP, _ZSTD, _ZSTD_DICTIONARY = b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\x5d\x2a\x4d\x18"
_FIRST_LINE = re.compile(rb"WARC/\d\.\d+\r?\n")
_RECORD_START = re.compile(rb"WARC/\d\.\d+\r?\n[\w-]+:")
_CORRUPT: tuple[Any, ...] = (zlib_ng.error, zstd.ZstdError)


class WarcRecord(NamedTuple):
    """One record, or a stretch of the file that is damaged."""

    place: str  # its byte offset in the file, as in a CDX index
    headers: dict[str, str]  # with names in lower case
    content: bytes | None  # None if it is over `MAX_PAGE_BYTES`
    damage: str | None = None


class _Damage(Exception):
    """The bytes at the current position are not what the format requires."""


_STREAM_ERRORS: tuple[Any, ...] = (_Damage, DamagedStream, *_CORRUPT)


def parse_headers(lines: bytes) -> dict[str, str]:
    """Parse WARC or HTTP header lines. The names are returned in lower case."""
    pairs = (line.partition(":") for line in lines.decode(errors="replace").split("\n"))
    return {name.lower(): value.strip() for name, colon, value in pairs if colon}


class _ChunkStream(io.RawIOBase):
    """A stream of (offset, bytes) chunks, which knows the offset of the latest one."""

    def __init__(self, chunks: Iterator[tuple[int, bytes]], offset: int) -> None:
        self._chunks, self._rest, self.offset = chunks, memoryview(b""), offset

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._rest:
            if (chunk := next(self._chunks, None)) is None:
                return 0
            self.offset, self._rest = chunk[0], memoryview(chunk[1])
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _read_record(stream: Any) -> WarcRecord:
    """Read a record whose first line has been read. Nothing after its content is touched."""
    lines = []
    size = 0
    while (line := stream.readline(MAX_HEADER_BYTES)).strip():
        lines.append(line)
        if (size := size + len(line)) > MAX_HEADER_BYTES:
            raise _Damage("the record's header does not end")
    headers = parse_headers(b"".join(lines))
    if not re.fullmatch(r"[0-9]{1,15}", headers.get("content-length", "")) or not line:
        raise _Damage("the record's header is cut short, or has no Content-Length")
    length = int(headers["content-length"])
    content = stream.read(length) if length <= MAX_PAGE_BYTES else None
    found = len(content or b"")
    while content is None and (block := stream.read(min(CHUNK_BYTES, length - found))):
        found += len(block)
    damage = f"the record ends after {found:,} of its {length:,} bytes" if found < length else None
    return WarcRecord("", headers, content, damage)


class WarcFile:
    """An open WARC file. Each record may be compressed alone, which is usual, or all together."""

    def __init__(self, file: File, raw: BinaryIO) -> None:
        self._file, self._raw = file, raw
        self._dictionary: zstd.ZstdDict | None = None
        self._member = 0  # the offset of the gzip member or zstd frame that is being decompressed
        self._is_inside_record = False
        start = raw.read(8)
        self.first_offset = 0
        if start.startswith(_ZSTD_DICTIONARY) and len(start) == 8:
            size = int.from_bytes(start[4:], "little")
            self._load_dictionary(raw.read(min(size, MAX_PAGE_BYTES)))
            self.first_offset, start = 8 + size, _ZSTD
        self._magic = next((x for x in (_GZIP, _ZSTD) if start.startswith(x)), None)
        # bzip2 and xz are not part of the standard, and are read from the start only.
        self.is_seekable = not start.startswith((b"BZh", b"\xfd7zXZ"))

    def _load_dictionary(self, content: bytes) -> None:
        with suppress(zstd.ZstdError, ValueError):  # then each record is reported as damaged
            if content.startswith(_ZSTD):
                content = zstd.ZstdDecompressor().decompress(content, MAX_PAGE_BYTES)
            self._dictionary = zstd.ZstdDict(content)

    def _decompressor(self) -> Any:
        if self._magic == _GZIP:
            return zlib_ng.decompressobj(31)
        return zstd.ZstdDecompressor(self._dictionary)

    def _starts_record(self, offset: int) -> bool:
        self._raw.seek(offset)
        if self._magic is None:
            return bool(_RECORD_START.match(self._raw.read(64)))
        with suppress(*_CORRUPT):
            packed = self._raw.read(2**12 if self._magic == _GZIP else 2**18)
            return bool(_RECORD_START.match(self._decompressor().decompress(packed, 64)))
        return False

    def next_record(self, offset: int, stop: int) -> int:
        """Return the offset of the first record from `offset` on, or `stop` if none is before."""
        marker = self._magic or b"WARC/"
        for start in range(offset, stop if self.is_seekable else 0, BLOCK_BYTES):
            self._raw.seek(start)
            block = self._raw.read(BLOCK_BYTES + len(marker) - 1)
            for match in re.finditer(re.escape(marker), block):
                if (found := start + match.start()) < stop and self._starts_record(found):
                    return found
        return stop

    def _chunks(self, start: int) -> Iterator[tuple[int, bytes]]:
        """Yield the decompressed bytes, each chunk with the offset of its member or frame."""
        self._raw.seek(start)
        packed, unpacked = b"", 0
        while packed or (packed := self._raw.read(BLOCK_BYTES)):
            if not (packed := packed.lstrip(b"\0")):  # padding
                continue
            self._member = self._raw.tell() - len(packed)
            decompressor, pieces, size = self._decompressor(), [], 0
            while not decompressor.eof:
                piece = decompressor.decompress(packed, CHUNK_BYTES)
                pieces.append(piece)
                size += len(piece)
                packed = getattr(decompressor, "unconsumed_tail", b"")
                is_hungry = not (decompressor.eof or packed or len(piece) == CHUNK_BYTES)
                is_cut = is_hungry and not (packed := self._raw.read(BLOCK_BYTES))
                if size >= CHUNK_BYTES or decompressor.eof or is_cut:
                    unpacked += size
                    limits.check_expansion(
                        unpacked, self._raw.tell() - start, self._file.name, "unpack it yourself"
                    )
                    yield self._member, b"".join(pieces)
                    pieces, size = [], 0
                if is_cut:
                    if unpacked and self._is_inside_record:
                        return  # the record says how much of it is missing
                    raise _Damage("the file ends in the middle of a compressed record")
            packed = decompressor.unused_data

    def _open(self, start: int) -> tuple[Any, _ChunkStream | None]:
        self._member = start
        if self.is_seekable and self._magic is None:
            self._raw.seek(start)
            return self._raw, None
        blocks = ((0, block) for block in ByteSource(self._file).blocks())
        chunks = _ChunkStream(self._chunks(start) if self.is_seekable else blocks, start)
        return io.BufferedReader(chunks, BLOCK_BYTES), chunks

    def _read_from(self, start: int, stop: int) -> Generator[WarcRecord, None, int]:
        """Yield records until the stream fails. Return the offset of the damage, or `stop`."""
        stream, chunks = self._open(start)
        places: Counter[int] = Counter()  # how many records began in the latest member
        offset = start
        pending = None  # a record is held back until it is seen to end where its length says
        is_lost = False

        def new_place() -> str:
            repeats = places[offset]
            places.clear()
            places[offset] = repeats + 1
            return f"{offset}+{repeats}" if repeats else str(offset)

        try:
            while True:
                self._is_inside_record = False
                blank_lines = 0
                while (line := stream.readline(MAX_HEADER_BYTES)).isspace():
                    blank_lines += 1
                previous, offset = offset, chunks.offset if chunks else stream.tell() - len(line)
                is_junk = bool(line) and not _FIRST_LINE.fullmatch(line.removeprefix(BOM_UTF8))
                if pending and is_junk and blank_lines < 2:
                    damage = "the record does not end where its Content-Length says"
                    yield pending._replace(damage=damage)
                    if chunks is None or offset != previous:  # it may have swallowed the next one
                        return previous
                    is_lost = True
                elif pending:
                    yield pending
                pending = None
                if not line or offset >= stop:
                    return stop
                if is_junk:
                    if not is_lost:
                        yield WarcRecord(new_place(), {}, b"", "no WARC record starts here")
                    if chunks is None:
                        return offset
                    is_lost = True
                    continue
                self._is_inside_record, is_lost = True, False
                pending = _read_record(stream)._replace(place=new_place())
                if pending.damage:
                    yield pending
                    return offset
        except _STREAM_ERRORS as error:
            if pending:
                yield pending
            if not self._is_inside_record:
                offset = self._member
            is_worded = isinstance(error, _Damage | DamagedStream)
            damage = str(error) if is_worded else "the compressed data is corrupt"
            if places[offset]:
                damage += ", so the records that were compressed together with it are lost"
            if offset < stop:
                yield WarcRecord(new_place(), {}, b"", damage)
            return offset

    def records(self, start: int, stop: int) -> Iterator[WarcRecord]:
        """Yield the records that start from byte `start` up to byte `stop`."""
        start = max(start, self.first_offset)
        while start < stop:
            damaged = yield from self._read_from(start, stop)
            start = self.next_record(damaged + 1, stop)
