"""The bytes of extents and tensors, in pieces, so that memory does not grow with their size."""

import mmap
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zlib_ng.zlib_ng import crc32  # several times as fast as that of most systems' zlib

from pretrainer.pickles.byte_sources import File, Memory
from pretrainer.pickles.limits import Unreadable
from pretrainer.pickles.values import Extent, Tensor

PIECE = 2**20  # it stays in the processor's cache from its read to its write


def _stored(extent: Extent, start: int, length: int) -> Iterator[bytes]:
    for at in range(start, start + length, PIECE):
        yield extent.source.read(extent.start + at, min(PIECE, start + length - at))


def _inflated(extent: Extent, packed: int) -> Iterator[bytes]:
    """Yield pieces of any length, and never more than the extent's size."""
    inflater, left = zlib.decompressobj(-zlib.MAX_WBITS), extent.size
    wrong = Unreadable(f"its entry {extent.label} does not unpack to its stated size")
    for data in _stored(extent, 0, packed):
        while True:
            try:
                piece = inflater.decompress(data, PIECE)
            except zlib.error:
                raise wrong from None
            data, left = inflater.unconsumed_tail, left - len(piece)
            if left < 0 or inflater.unused_data:
                raise wrong
            if not piece:
                break
            yield piece
    if left or not inflater.eof:
        raise wrong


def whole(extent: Extent) -> Iterator[bytes]:
    """Yield all of an extent. Its checksum is compared after the last piece."""
    crc, expected, packed = 0, extent.crc, extent.deflated
    for piece in _stored(extent, 0, extent.size) if packed is None else _inflated(extent, packed):
        if expected is not None:
            crc = crc32(piece, crc)
        yield piece
    if expected not in (None, crc):
        raise Unreadable(f"it is corrupt: its entry {extent.label} fails its checksum")
    extent.crc = None


def verify(extent: Extent) -> None:
    if extent.crc is not None or extent.deflated is not None:
        for _ in whole(extent):
            pass


def head(extent: Extent, length: int) -> bytes:
    if extent.deflated is None:
        return extent.source.read(extent.start, min(length, extent.size))
    return next(_inflated(extent, extent.deflated), b"")[:length]


class _Unpacked(File):
    """A deflated extent's bytes, in a file that lasts as long as this object."""

    def __init__(self, extent: Extent) -> None:
        self._folder = tempfile.TemporaryDirectory()
        path = Path(self._folder.name, "unpacked")
        with path.open("wb") as file:
            file.writelines(whole(extent))
        super().__init__(path)


def _prepare(extent: Extent) -> None:
    """Make an extent fit to be read in any order."""
    if extent.deflated is not None:
        extent.source, extent.start, extent.deflated = _Unpacked(extent), 0, None
    verify(extent)


@contextmanager
def _mapped(extent: Extent) -> Iterator[Any]:
    if isinstance(extent.source, Memory):
        yield extent.source.data
        return
    assert isinstance(extent.source, File)
    extent.source.read(extent.start, 1)  # which fails if the file has changed
    with extent.source.path.open("rb") as file:
        yield mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)  # unmapped with its last view


def _gathered(tensor: Tensor) -> Iterator[bytes]:
    import numpy as np

    size, start = tensor.dtype.size, tensor.extent.start + tensor.start
    strides = [size * x * (n > 1) for x, n in zip(tensor.strides, tensor.shape, strict=True)]
    with _mapped(tensor.extent) as buffer:
        view = np.ndarray(tensor.shape, f"u{size}" if size < 16 else "V16", buffer, start, strides)
        flags: Any = ["external_loop", "buffered"]
        pieces: Any = np.nditer(view, flags, order="C", buffersize=PIECE // size)
        yield from (piece.tobytes() for piece in pieces)


def _resolved(piece: bytes, tensor: Tensor) -> bytes:
    """Make each number little-endian, and flip the signs that the file leaves to a flag."""
    import numpy as np

    parts, size = tensor.dtype.parts, tensor.dtype.size
    octets = np.frombuffer(piece, np.uint8).reshape(-1, parts, size // parts)
    octets = (octets[..., ::-1] if tensor.big_endian else octets).copy()
    for part, flipped in enumerate((tensor.negated, tensor.negated != tensor.conjugated)[:parts]):
        octets[:, part, -1] ^= 0x80 * flipped
    return octets.tobytes()


def tensor_bytes(tensor: Tensor) -> Iterator[bytes]:
    """Yield a tensor's elements by rows, as safetensors holds them."""
    extent = tensor.extent
    if not tensor.size:
        return
    if tensor.contiguous and tensor.size == extent.size and extent.deflated is None:
        pieces = whole(extent)
    else:
        _prepare(extent)
        contiguous = tensor.contiguous
        pieces = _stored(extent, tensor.start, tensor.size) if contiguous else _gathered(tensor)
    plain = not (tensor.big_endian or tensor.conjugated or tensor.negated)
    yield from pieces if plain else (_resolved(piece, tensor) for piece in pieces)
