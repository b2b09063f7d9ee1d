"""Detecting a file's format from its first bytes, never from its name."""

import bz2
import lzma
import pickletools
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from pretrainer.core.compression import zstd
from pretrainer.pickles import archive

HEAD_BYTES = 2**16
PICKLE_FORMATS = ("zip", "pickle", "npy")  # what `read_pickle` accepts
UNPACK_ADVICE = "Unpack it, and name what comes out."
PACKED_FORMATS = {
    "tar": "a tar archive, which may hold pickles",
    "7z": "a 7z archive, which may hold pickles",
    "compressed": "a compressed pickle or archive",
    "opaque": "a compressed file, which may hold pickles",
}
_MAGIC_BYTES = {
    archive.MAGIC: "zip",
    b"version https://git-lfs": "lfs",
    b"\x04\x22\x4d\x18": "opaque",  # lz4
    b"7z\xbc\xaf\x27\x1c": "7z",
    # GGUF and its forerunners, and the files in which macOS keeps attributes
    **dict.fromkeys((b"GGUF", b"lmgg", b"fmgg", b"tjgg", b"\0\x05\x16\x07"), "foreign"),
}
_COMPRESSED: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    **dict.fromkeys((b"x\x01", b"x^", b"x\x9c", b"x\xda"), zlib.decompressobj),
    b"\x28\xb5\x2f\xfd": zstd.ZstdDecompressor,
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ\x00": lambda: lzma.LZMADecompressor(memlimit=2**27),
}
_PROTOCOL = re.compile(rb"\x80[\x02-\x05]")
_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_LINE, _NAME = re.compile(rb"[^\n]*\n"), re.compile(rb"([^\s\0]+\n){2}")
_CALLS = ("REDUCE", "OBJ", "INST", "NEWOBJ", "NEWOBJ_EX")
_CONVINCING_OPCODES = 1_000  # this many valid opcodes in a row are taken to be a pickle


def _opcodes(head: bytes) -> Iterator[tuple[str, int]]:
    """Yield each opcode's name and end offset, accepting any argument that an unpickler might."""
    at = 0
    while at < len(head) and (opcode := _OPCODES.get(head[at])):
        if not at and (opcode.stack_before or opcode.name == "PERSID"):  # the P of a zip's PK
            return
        at += 1
        size = opcode.arg.n if opcode.arg else 0
        if size == pickletools.UP_TO_NEWLINE:
            line = (_NAME if opcode.name in ("GLOBAL", "INST") else _LINE).match(head, at)
            if not line or (opcode.name == "INST" and b"(" not in head[:at]):
                return
            size = line.end() - at
        elif size < 0:
            prefix = _LENGTH_BYTES[size]
            size = prefix + int.from_bytes(head[at : at + prefix], "little")
        at += size
        yield opcode.name, at


def _acts_as_pickle(head: bytes, size: int) -> bool:
    """Return whether `head` parses as a pickle, in a file of `size` bytes.

    Protocols 0 and 1 have no magic bytes, so this follows the opcodes. Ordinary text fails within a
    few of them.
    """
    seen = set()
    for count, (name, end) in enumerate(_opcodes(head), 1):
        seen.add(name)
        imports = seen & {"GLOBAL", "INST", "STACK_GLOBAL"}
        if count == _CONVINCING_OPCODES or (name in _CALLS and imports):
            return True
        if name == "STOP":
            return end == size and bool(seen & {"DICT", "LIST", "EMPTY_DICT", "EMPTY_LIST"})
    return False


def npy_pickle_offset(head: bytes) -> int | None:
    """Return where the pickle starts in a .npy file that holds one, or else None."""
    if not head.startswith(b"\x93NUMPY"):
        return None
    start = 10 if head[6:7] == b"\x01" else 12
    end = start + int.from_bytes(head[8:start], "little")
    objects = re.search(rb"O|object", head[start:end]) and _PROTOCOL.match(head, end)
    return end if objects or _acts_as_pickle(head[end:], -1) else None


def _decompress_head(head: bytes) -> bytes | None:
    """Return as much as `head` decompresses to, or None if it is not compressed data."""
    for magic, decompressor in _COMPRESSED.items():
        if head.startswith(magic):
            try:
                return decompressor().decompress(head, HEAD_BYTES)
            except (zlib.error, lzma.LZMAError, OSError):
                break
            except zstd.ZstdError:  # the window may only be too large for the default limit
                return b""
    return None


def sniff(head: bytes, size: int, decompress: bool = True) -> str:
    """Return a format in PICKLE_FORMATS or PACKED_FORMATS, or safetensors, lfs, foreign or other.

    `npy` and `compressed` are returned only if the file holds a pickle, or an archive that may hold
    one. `foreign` is a known format that is not read here, such as GGUF.
    """
    if _acts_as_pickle(head, size):  # first, since a crafted file can be valid in two formats
        return "pickle"
    for magic, file_format in _MAGIC_BYTES.items():
        if head.startswith(magic):
            return file_format
    if head[8:9] == b"{" and not any(head[4:8]):
        return "safetensors"
    if head[257:262] == b"ustar":
        return "tar"
    if _PROTOCOL.match(head):
        return "pickle"
    if npy_pickle_offset(head):
        return "npy"
    inner = _decompress_head(head) if decompress else None
    if inner == b"" and size > len(head):  # the first block ends beyond the head
        return "opaque"
    if inner and sniff(inner, -1, decompress=False) in (*PICKLE_FORMATS, "tar"):
        return "compressed"
    return "other"
