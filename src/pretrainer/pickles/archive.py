"""A strict reader of zip archives.

Zip readers differ in what they tolerate, so a crafted file can show one pickle to a scanner and
another to PyTorch. This reader rejects anything that could be read in two ways.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from pretrainer.pickles import limits
from pretrainer.pickles.byte_sources import Source
from pretrainer.pickles.limits import LimitExceeded, Unreadable, quoted
from pretrainer.pickles.values import Extent

MAGIC = b"PK\x03\x04"
_LOCAL = struct.Struct("<4s2xHH4xIIIHH")
_CENTRAL = struct.Struct("<4s4xHH4xIIIHHHH6xI")
_END = struct.Struct("<4s4xHHIIH")
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s20xQQQQ")
_SIZES_FOLLOW = 0x8
_ALLOWED_FLAGS = 0x6 | _SIZES_FOLLOW | 0x800  # 0x6: compression level; 0x800: UTF-8 names
_STORED, _DEFLATED = 0, 8
_IN_ZIP64 = 0xFFFFFFFF
_MAX_DIRECTORY_BYTES = 2**27


@dataclass(slots=True)
class Entry:
    """One entry of the central directory."""

    name: bytes
    flags: int
    method: int
    crc: int
    packed_size: int
    size: int
    offset: int  # where the entry's local header starts
    limit: int = 0  # where the next entry, or the directory, starts


def _malformed(what: str) -> Unreadable:
    return Unreadable(f"its zip archive is malformed: {what}")


def _find_directory(source: Source) -> tuple[int, int, int]:
    """Return the central directory's offset, its size and its number of entries."""
    base = max(0, source.size - _END.size - 0xFFFF)
    tail = source.read(base, source.size - base)
    at = tail.rfind(b"PK\x05\x06")
    if at < 0 or at + _END.size > len(tail):
        raise Unreadable("it is cut short: its zip archive has no directory at its end")
    _, on_this_disk, count, size, start, comment = _END.unpack_from(tail, at)
    if at + _END.size + comment != len(tail):
        raise _malformed("bytes follow its end, or are missing there")
    end = base + at
    if end >= _LOCATOR.size + _END64.size:
        zip64 = source.read(end - _LOCATOR.size - _END64.size, _END64.size + _LOCATOR.size)
        signature, end64_offset = _LOCATOR.unpack_from(zip64, _END64.size)
        if signature == b"PK\x06\x07":
            end -= len(zip64)
            short = (on_this_disk, count, size, start)
            signature, on_this_disk, count, size, start = _END64.unpack_from(zip64)
            pairs = zip(short, (on_this_disk, count, size, start), strict=True)
            agree = all(a in (b, 0xFFFF, _IN_ZIP64) for a, b in pairs)
            if signature != b"PK\x06\x06" or end64_offset != end or not agree:
                raise _malformed("its two end records disagree")
    if start + size != end or on_this_disk != count:
        raise _malformed("its directory is not where it says, as if bytes were added or lost")
    if count > limits.MAX_ZIP_ENTRIES or size > _MAX_DIRECTORY_BYTES:
        raise LimitExceeded(f"its zip archive has over {limits.MAX_ZIP_ENTRIES:,} entries")
    return start, size, count


def _apply_zip64(numbers: list[int], extra: bytes) -> list[int]:
    """Replace each number that did not fit in 32 bits by the one in the zip64 field."""
    zip64, at = b"", 0
    while at + 4 <= len(extra) and not zip64:
        field_id, length = struct.unpack_from("<HH", extra, at)
        if field_id == 1:
            zip64 = extra[at + 4 : at + 4 + length]
        at += 4 + length
    if len(zip64) < 8 * numbers.count(_IN_ZIP64):
        raise _malformed("an entry lacks its 64-bit sizes")
    values = (int.from_bytes(zip64[at : at + 8], "little") for at in range(0, len(zip64), 8))
    return [next(values) if number == _IN_ZIP64 else number for number in numbers]


def _read_entries(data: bytes, count: int) -> Iterator[Entry]:
    at = 0
    for _ in range(count):
        if at + _CENTRAL.size > len(data) or data[at : at + 4] != b"PK\x01\x02":
            raise _malformed("its directory is damaged")
        _, flags, method, crc, packed_size, size, *lengths, _, offset = _CENTRAL.unpack_from(
            data, at
        )
        at += _CENTRAL.size
        name, extra = data[at : at + lengths[0]], data[at + lengths[0] : at + sum(lengths[:2])]
        at += sum(lengths)
        size, packed_size, offset = _apply_zip64([size, packed_size, offset], extra)
        if flags & ~_ALLOWED_FLAGS:
            raise _malformed(f"{quoted(name)} is encrypted or has odd flags ({flags:#x})")
        if method != _DEFLATED and (method != _STORED or packed_size != size):
            raise _malformed(f"{quoted(name)} is neither stored as it is nor deflated")
        yield Entry(name, flags, method, crc, packed_size, size, offset)
    if at != len(data):
        raise _malformed("its directory holds more or less than it counts")


class Archive:
    """A zip archive whose entries are known to have unique names and not to overlap."""

    def __init__(self, source: Source) -> None:
        start, size, count = _find_directory(source)
        entries = sorted(_read_entries(source.read(start, size), count), key=lambda e: e.offset)
        if not entries or entries[0].offset:
            raise _malformed("bytes come before its first entry")
        seen = set()
        next_offsets = [*(entry.offset for entry in entries[1:]), start]
        for entry, limit in zip(entries, next_offsets, strict=True):
            entry.limit = limit
            if entry.name.lower() in seen:  # PyTorch finds an entry whatever its case
                raise _malformed(f"it holds {quoted(entry.name)} twice")
            if entry.offset + _LOCAL.size + len(entry.name) + entry.packed_size > limit:
                raise _malformed(f"{quoted(entry.name)} overlaps what follows it")
            seen.add(entry.name.lower())
        self.source = source
        self.entries = {entry.name: entry for entry in entries}
        self.has_checksums = any(entry.crc for entry in entries)

    def _data_offset(self, entry: Entry) -> int:
        """Return where an entry's data starts, after checking that its two headers agree."""
        header = self.source.read(entry.offset, _LOCAL.size + len(entry.name))
        signature, flags, method, *numbers, name_length, extra = _LOCAL.unpack_from(header)
        start = entry.offset + len(header) + extra
        unstated = (_IN_ZIP64, 0) if flags & _SIZES_FOLLOW else (_IN_ZIP64,)
        pairs = zip(numbers, (entry.crc, entry.packed_size, entry.size), strict=True)
        if (
            (signature, flags, method, name_length)
            != (MAGIC, entry.flags, entry.method, len(entry.name))
            or header[_LOCAL.size :] != entry.name
            or any(local != central and local not in unstated for local, central in pairs)
        ):
            raise _malformed(f"the two headers of {quoted(entry.name)} differ")
        if start + entry.packed_size > entry.limit:
            raise _malformed(f"{quoted(entry.name)} overlaps what follows it")
        return start

    def extent(self, entry: Entry, locate: bool = True) -> Extent:
        """Return an entry's extent. `locate=False` saves a read, but leaves its start unknown."""
        return Extent(
            quoted(entry.name),
            self.source,
            self._data_offset(entry) if locate else -1,
            entry.size,
            entry.crc if self.has_checksums else None,
            entry.packed_size if entry.method == _DEFLATED else None,
        )
