"""What a file is, by its first bytes and never by its name."""

import bz2
import lzma
import pickletools
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from pretrainer.pickles import archive

HEAD = 2**16
PICKLES = ("zip", "pickle", "npy")  # what `reader` takes
UNPACK = "Unpack it, and name what comes out."
PACKED = {
    "tar": "a tar archive, which may hold pickles",
    "7z": "a 7z archive, which may hold pickles",
    "compressed": "a compressed pickle or archive",
}
_MARKS = {
    archive.MAGIC: "zip",
    b"version https://git-lfs": "lfs",
    b"7z\xbc\xaf\x27\x1c": "7z",
    # GGUF and its forerunners, and the files in which macOS keeps attributes
    **dict.fromkeys((b"GGUF", b"lmgg", b"fmgg", b"tjgg", b"\0\x05\x16\x07"), "foreign"),
}
_COMPRESSED: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    **dict.fromkeys((b"x\x01", b"x^", b"x\x9c", b"x\xda"), zlib.decompressobj),
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ\x00": lambda: lzma.LZMADecompressor(memlimit=2**27),
}
_PROTOCOL = re.compile(rb"\x80[\x02-\x05]")
_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_COUNTED = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_LINE, _NAME = re.compile(rb"[^\n]*\n"), re.compile(rb"([^\s\0]+\n){2}")
_CALLS = ("REDUCE", "OBJ", "INST", "NEWOBJ", "NEWOBJ_EX")
_CONVINCING = 1_000  # opcodes in a row


def _opcodes(head: bytes) -> Iterator[tuple[str, int]]:
    """Yield each opcode's name and end, taking any argument that some loader might."""
    at = 0
    while at < len(head) and (opcode := _OPCODES.get(head[at])):
        if not at and (opcode.stack_before or opcode.name == "PERSID"):  # the P of a zip's PK
            return
        at, size = at + 1, opcode.arg.n if opcode.arg else 0
        if size == pickletools.UP_TO_NEWLINE:
            line = (_NAME if opcode.name in ("GLOBAL", "INST") else _LINE).match(head, at)
            if not line or (opcode.name == "INST" and b"(" not in head[:at]):
                return
            size = line.end() - at
        elif size < 0:
            size = _COUNTED[size] + int.from_bytes(head[at : at + _COUNTED[size]], "little")
        yield opcode.name, (at := at + size)


def _acts_as_pickle(head: bytes, size: int) -> bool:
    """Protocols 0 and 1 have no mark, so follow their opcodes. Prose fails within a few."""
    seen = set()
    for count, (name, end) in enumerate(_opcodes(head), 1):
        seen.add(name)
        imports = seen & {"GLOBAL", "INST", "STACK_GLOBAL"}
        if count == _CONVINCING or (name in _CALLS and imports):
            return True
        if name == "STOP":
            return end == size and bool(seen & {"DICT", "LIST", "EMPTY_DICT", "EMPTY_LIST"})
    return False


def npy_header(head: bytes) -> int | None:
    """Return the length of the header, if this is a .npy file that holds a pickle."""
    if not head.startswith(b"\x93NUMPY"):
        return None
    start = 10 if head[6:7] == b"\x01" else 12
    end = start + int.from_bytes(head[8:start], "little")
    objects = re.search(rb"O|object", head[start:end]) and _PROTOCOL.match(head, end)
    return end if objects or _acts_as_pickle(head[end:], -1) else None


def _unpacked(head: bytes) -> bytes:
    for mark, decompressor in _COMPRESSED.items():
        if head.startswith(mark):
            try:
                return decompressor().decompress(head, HEAD)
            except (zlib.error, lzma.LZMAError, OSError):
                break
    return b""


def sniff(head: bytes, size: int, deep: bool = True) -> str:
    """Return one of PICKLES or PACKED, or safetensors, lfs, foreign or other.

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
    if _PROTOCOL.match(head):
        return "pickle"
    if npy_header(head):
        return "npy"
    inner = _unpacked(head) if deep else b""
    return "compressed" if inner and sniff(inner, -1, False) in (*PICKLES, "tar") else "other"
