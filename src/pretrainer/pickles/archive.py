"""A zip archive's entries, read strictly.

Readers of zip files differ in what they forgive, so a file can show one pickle to a scanner and
another to PyTorch. This reader refuses whatever leaves room for two readings.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from pretrainer.pickles import limits
from pretrainer.pickles.byte_sources import Source
from pretrainer.pickles.limits import PastLimit, Unreadable, quoted
from pretrainer.pickles.values import Extent

MAGIC = b"PK\x03\x04"
_LOCAL = struct.Struct("<4s2xHH4xIIIHH")
_CENTRAL = struct.Struct("<4s4xHH4xIIIHHHH6xI")
_END = struct.Struct("<4s4xHHIIH")
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s20xQQQQ")
_SIZES_FOLLOW = 0x8
_USUAL_FLAGS = 0x6 | _SIZES_FOLLOW | 0x800  # and the level of compression, and UTF-8 names
_STORED, _DEFLATED = 0, 8
_IN_ZIP64 = 0xFFFFFFFF
_LONGEST_DIRECTORY = 2**27


@dataclass(slots=True)
class Entry:
    name: bytes
    flags: int
    method: int
    crc: int
    packed: int
    size: int
    header: int  # where its local header starts
    limit: int = 0  # where the next one does


def _malformed(what: str) -> Unreadable:
    return Unreadable(f"its zip archive is malformed: {what}")


def _directory(source: Source) -> tuple[int, int, int]:
    """Return the start and the size of the list of entries, and their number."""
    base = max(0, source.size - _END.size - 0xFFFF)
    tail = source.read(base, source.size - base)
    at = tail.rfind(b"PK\x05\x06")
    if at < 0 or at + _END.size > len(tail):
        raise Unreadable("it is cut short: its zip archive has no directory at its end")
    _, here, count, size, start, comment = _END.unpack_from(tail, at)
    if at + _END.size + comment != len(tail):
        raise _malformed("bytes follow its end, or are missing there")
    end = base + at
    if end >= _LOCATOR.size + _END64.size:
        wide = source.read(end - _LOCATOR.size - _END64.size, _END64.size + _LOCATOR.size)
        mark, place = _LOCATOR.unpack_from(wide, _END64.size)
        if mark == b"PK\x06\x07":
            end, short = end - len(wide), (here, count, size, start)
            mark, here, count, size, start = _END64.unpack_from(wide)
            pairs = zip(short, (here, count, size, start), strict=True)
            agree = all(a in (b, 0xFFFF, _IN_ZIP64) for a, b in pairs)
            if mark != b"PK\x06\x06" or place != end or not agree:
                raise _malformed("its two end records disagree")
    if start + size != end or here != count:
        raise _malformed("its directory is not where it says, as if bytes were added or lost")
    if count > limits.ZIP_ENTRIES or size > _LONGEST_DIRECTORY:
        raise PastLimit(f"its zip archive has over {limits.ZIP_ENTRIES:,} entries")
    return start, size, count


def _widened(numbers: list[int], extra: bytes) -> list[int]:
    """Replace each number that did not fit in 32 bits by the one in the zip64 field."""
    wide, at = b"", 0
    while at + 4 <= len(extra) and not wide:
        kind, length = struct.unpack_from("<HH", extra, at)
        wide, at = extra[at + 4 : at + 4 + length] * (kind == 1), at + 4 + length
    if len(wide) < 8 * numbers.count(_IN_ZIP64):
        raise _malformed("an entry lacks its 64-bit sizes")
    values = (int.from_bytes(wide[at : at + 8], "little") for at in range(0, len(wide), 8))
    return [next(values) if number == _IN_ZIP64 else number for number in numbers]


def _listed(data: bytes, count: int) -> Iterator[Entry]:
    at = 0
    for _ in range(count):
        if at + _CENTRAL.size > len(data) or data[at : at + 4] != b"PK\x01\x02":
            raise _malformed("its directory is damaged")
        _, flags, method, crc, packed, size, *lengths, _, header = _CENTRAL.unpack_from(data, at)
        at += _CENTRAL.size
        name, extra = data[at : at + lengths[0]], data[at + lengths[0] : at + sum(lengths[:2])]
        at += sum(lengths)
        size, packed, header = _widened([size, packed, header], extra)
        if flags & ~_USUAL_FLAGS:
            raise _malformed(f"{quoted(name)} is encrypted or has odd flags ({flags:#x})")
        if method != _DEFLATED and (method != _STORED or packed != size):
            raise _malformed(f"{quoted(name)} is neither stored as it is nor deflated")
        yield Entry(name, flags, method, crc, packed, size, header)
    if at != len(data):
        raise _malformed("its directory holds more or less than it counts")


class Archive:
    def __init__(self, source: Source) -> None:
        start, size, count = _directory(source)
        listed = sorted(_listed(source.read(start, size), count), key=lambda x: x.header)
        if not listed or listed[0].header:
            raise _malformed("bytes come before its first entry")
        seen = set()
        for entry, limit in zip(listed, [*(x.header for x in listed[1:]), start], strict=True):
            entry.limit = limit
            if entry.name.lower() in seen:  # PyTorch finds an entry whatever its case
                raise _malformed(f"it holds {quoted(entry.name)} twice")
            if entry.header + _LOCAL.size + len(entry.name) + entry.packed > limit:
                raise _malformed(f"{quoted(entry.name)} overlaps what follows it")
            seen.add(entry.name.lower())
        self.source, self.entries = source, {entry.name: entry for entry in listed}
        self.has_checksums = any(entry.crc for entry in listed)

    def _start(self, entry: Entry) -> int:
        """Return where an entry's bytes start, once its two headers are found to agree."""
        header = self.source.read(entry.header, _LOCAL.size + len(entry.name))
        mark, flags, method, *numbers, named, extra = _LOCAL.unpack_from(header)
        start = entry.header + len(header) + extra
        unstated = (_IN_ZIP64, 0) if flags & _SIZES_FOLLOW else (_IN_ZIP64,)
        pairs = zip(numbers, (entry.crc, entry.packed, entry.size), strict=True)
        if (
            (mark, flags, method, named) != (MAGIC, entry.flags, entry.method, len(entry.name))
            or header[_LOCAL.size :] != entry.name
            or any(local != central and local not in unstated for local, central in pairs)
        ):
            raise _malformed(f"the two headers of {quoted(entry.name)} differ")
        if start + entry.packed > entry.limit:
            raise _malformed(f"{quoted(entry.name)} overlaps what follows it")
        return start

    def extent(self, entry: Entry, located: bool = True) -> Extent:
        """Unless it is `located`, which takes a read, only its size may be used."""
        return Extent(
            quoted(entry.name),
            self.source,
            self._start(entry) if located else -1,
            entry.size,
            entry.crc if self.has_checksums else None,
            entry.packed if entry.method == _DEFLATED else None,
        )
