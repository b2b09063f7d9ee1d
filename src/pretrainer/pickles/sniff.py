"""What a file is, by its first bytes and never by its name."""

import bz2
import lzma
import re
import zlib
from collections.abc import Callable
from typing import Any

from pretrainer.pickles import archive
from pretrainer.pickles.cursor import Cursor
from pretrainer.pickles.limits import Unreadable
from pretrainer.pickles.machine import Ledger, Machine
from pretrainer.pickles.sources import Memory

HEAD = 2**16
PICKLES = ("zip", "pickle", "npy")  # what `reader` takes
_MARKS = {
    archive.MAGIC: "zip",
    b"version https://git-lfs": "lfs",
    b"7z\xbc\xaf\x27\x1c": "7z",
    b"GGUF": "ggml",
    **dict.fromkeys((b"lmgg", b"fmgg", b"tjgg"), "ggml"),
}
_COMPRESSED: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    **dict.fromkeys((b"x\x01", b"x^", b"x\x9c", b"x\xda"), zlib.decompressobj),
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ\x00": lambda: lzma.LZMADecompressor(memlimit=2**27),
}
_OBJECT_FIELD = re.compile(rb"'\|?O\d?'")


def npy_header(head: bytes) -> int | None:
    """Return the length of the header, if this is a .npy file that holds a pickle."""
    if not head.startswith(b"\x93NUMPY"):
        return None
    start = 10 if head[6:7] == b"\x01" else 12
    end = start + int.from_bytes(head[8:start], "little")
    return end if _OBJECT_FIELD.search(head[:end]) else None


def _acts_as_pickle(head: bytes, size: int) -> bool:
    """Protocols 0 and 1 have no mark, so try them. Prose fails within a few bytes."""
    ledger, cursor = Ledger(), Cursor(Memory(head))
    machine = Machine(cursor, ledger)
    try:
        machine.run()
    except Unreadable:
        return ledger.calls > 0 or len(machine.memo) > 8
    return ledger.calls > 0 or (cursor.position == size and bool(machine.memo))


def _unpacked(head: bytes) -> bytes:
    for mark, decompressor in _COMPRESSED.items():
        if head.startswith(mark):
            try:
                return decompressor().decompress(head, HEAD)
            except (zlib.error, lzma.LZMAError, OSError):
                break
    return b""


def sniff(head: bytes, size: int, deep: bool = True) -> str:
    """Return zip, pickle, npy, safetensors, lfs, tar, 7z, ggml, compressed or other.

    `npy` and `compressed` are said only of those that hold a pickle, or an archive that may.
    """
    if _acts_as_pickle(head, size):  # first, since a file can be made to be two things
        return "pickle"
    for mark, kind in _MARKS.items():
        if head.startswith(mark):
            return kind
    if head[8:9] == b"{" and not any(head[4:8]):
        return "safetensors"
    if head[257:262] == b"ustar":
        return "tar"
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return "pickle"
    if npy_header(head):
        return "npy"
    inner = _unpacked(head) if deep else b""
    return (
        "compressed" if inner and sniff(inner, len(inner), False) in (*PICKLES, "tar") else "other"
    )
