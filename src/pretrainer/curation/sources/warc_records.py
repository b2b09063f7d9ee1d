"""Reads the records of a WARC file from any record on, and carries on after damage.

`data.io` decompresses, and FastWARC parses the headers. Its `ArchiveIterator` is not used,
because it takes some cut gzip files for whole ones, gives wrong offsets in some compressed files,
and either stops at damage or passes over it without saying so.
"""

import bz2
import io
import lzma
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

from zlib_ng import zlib_ng

from pretrainer.core.compression import zstd
from pretrainer.curation.sources.problems import MAX_PAGE_BYTES, require
from pretrainer.data.io.decompress import ExpansionGuard, MultiStreamReader

BLOCK_BYTES = 2**16
MAX_HEADER_LINES = 1000

_ZSTD, _ZSTD_DICTIONARY = b"\x28\xb5\x2f\xfd", b"\x5d\x2a\x4d\x18"
_FIRST_LINE = re.compile(rb"(?:\xef\xbb\xbf)?WARC/\d\.\d+\r?\n")
_LENGTH = re.compile(r"[0-9]{1,15}")
_RECORD_START = re.compile(rb"WARC/\d\.\d+\r?\n[\w-]+:")
_ERRORS: tuple[Any, ...] = (OSError, EOFError, zlib_ng.error, zstd.ZstdError, lzma.LZMAError)
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b\x08": lambda: zlib_ng.decompressobj(31),
    _ZSTD: zstd.ZstdDecompressor,
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ": lzma.LZMADecompressor,
}


class WarcRecord(NamedTuple):
    """One record, or a stretch of the file that is damaged."""

    offset: int  # as in a CDX index, so records that are compressed together share it
    headers: dict[str, str]  # with names in lower case
    content: bytes | None = b""  # None if it is over `MAX_PAGE_BYTES`
    damage: str | None = None


def read_header(stream: Any, has_status_line: bool) -> tuple[int | None, dict[str, str]]:
    """Return the status and the fields of a WARC or HTTP header, or neither if it is too long."""
    # FastWARC is given the header alone, since it would read ahead in the stream.
    lines = [*islice(iter(lambda: stream.readline(BLOCK_BYTES).rstrip(), b""), MAX_HEADER_LINES)]
    header = require("fastwarc.warc", "Reading WARC files").HeaderMap()
    if len(lines) < MAX_HEADER_LINES:
        with suppress(OSError):  # the header has over 32 KiB
            header.parse(io.BytesIO(b"\r\n".join([*lines, b"\r\n"])), has_status_line)
            return header.status_code, {name.lower(): value for name, value in header.items()}
    return None, {}


def _read_content(stream: Any, offset: int, headers: dict[str, str]) -> WarcRecord:
    if not _LENGTH.fullmatch(headers.get("content-length", "")):
        return WarcRecord(offset, headers, damage="the record's header is cut short or invalid")
    length = int(headers["content-length"])
    content = stream.read(length) if length <= MAX_PAGE_BYTES else None
    found = len(content or b"")
    while content is None and (block := stream.read(min(BLOCK_BYTES, length - found))):
        found += len(block)
    damage = f"the record ends after {found:,} of its {length:,} bytes" if found < length else None
    return WarcRecord(offset, headers, content, damage)


class WarcFile:
    """An open WARC file. Each record may be compressed alone, which is usual, or all together."""

    def __init__(self, raw: BinaryIO, name: str) -> None:
        self._raw, self._name = raw, name
        start = raw.read(8)
        self._magic = next((x for x in _DECOMPRESSORS if start.startswith(x)), b"")
        self._decompressor = _DECOMPRESSORS.get(self._magic)
        if start.startswith(_ZSTD_DICTIONARY):
            self._magic, self._decompressor = _ZSTD, zstd.ZstdDecompressor
            content = raw.read(min(int.from_bytes(start[4:], "little"), MAX_PAGE_BYTES))
            with suppress(zstd.ZstdError, ValueError):  # then each record is reported as damaged
                if content.startswith(_ZSTD):
                    content = zstd.ZstdDecompressor().decompress(content, MAX_PAGE_BYTES)
                dictionary = zstd.ZstdDict(content)
                self._decompressor = lambda: zstd.ZstdDecompressor(dictionary)

    def _starts_record(self, offset: int) -> bool:
        self._raw.seek(offset)
        start = self._raw.read(2**18 if self._magic == _ZSTD else 2**12)
        try:
            start = self._decompressor().decompress(start, 64) if self._decompressor else start
        except _ERRORS:
            return False
        return bool(_RECORD_START.match(start))

    def next_record(self, offset: int, stop: int) -> int:
        """Return the offset of the first record from `offset` on, or `stop` if none is before."""
        marker = self._magic or b"WARC/"
        for start in range(offset, stop, BLOCK_BYTES):
            self._raw.seek(start)
            block = self._raw.read(BLOCK_BYTES + len(marker) - 1)
            for match in re.finditer(re.escape(marker), block):
                if (found := start + match.start()) < stop and self._starts_record(found):
                    return found
        return stop

    def _read_from(self, start: int, stop: int) -> Generator[WarcRecord, None, int]:
        """Yield records for as long as possible. Return the offset of the damage, or `stop`."""
        stream: Any = self._raw
        stream.seek(start)
        members = MultiStreamReader(stream, self._decompressor) if self._decompressor else None
        if members:
            stream = io.BufferedReader(ExpansionGuard(members, stream, self._name), BLOCK_BYTES)
        record: WarcRecord | None = None  # held back until it is seen to end where its length says
        is_inside_record = is_after_damage = False
        try:
            while True:
                blank_lines = 0
                while (line := stream.readline(BLOCK_BYTES)).isspace():
                    blank_lines += 1
                offset = members.stream_start if members else stream.tell() - len(line)
                is_start = _FIRST_LINE.fullmatch(line)
                if record:
                    if line and not is_start and blank_lines < 2 and not record.damage:
                        damage = "the record does not end where its Content-Length says"
                        record = record._replace(damage=damage)
                    yield record
                    if record.damage and offset != record.offset:
                        return record.offset  # it may have swallowed the next records
                    is_after_damage, record = bool(record.damage), None
                if not line or offset >= stop:
                    return stop
                if is_start:
                    record, is_inside_record = WarcRecord(offset, {}), True
                    record = WarcRecord(offset, read_header(stream, has_status_line=False)[1])
                    record = _read_content(stream, offset, record.headers)
                    is_inside_record = False
                elif not is_after_damage:
                    record = WarcRecord(offset, {}, damage="no WARC record starts here")
        except _ERRORS as error:
            if getattr(error, "errno", None):  # the disk or the store has failed
                raise
            state = "cut short" if isinstance(error, EOFError) else "corrupt"
            damage = f"the data is {state}, which also costs any records compressed with this one"
            offset = members.stream_start if members else stream.tell()
            # A member's checksum is only checked once the record in it has been read.
            if record and (is_inside_record or record.damage or record.offset == offset):
                yield record._replace(damage=damage)
                return record.offset
            if record:
                yield record
            if offset < stop:
                yield WarcRecord(offset, {}, damage=damage)
            return offset

    def records(self, start: int, stop: int) -> Iterator[WarcRecord]:
        """Yield the records that start from byte `start` up to byte `stop`."""
        while start < stop:
            damaged = yield from self._read_from(start, stop)
            start = self.next_record(damaged + 1, stop)
