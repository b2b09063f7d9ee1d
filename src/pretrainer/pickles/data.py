"""Streaming the bytes of extents and tensors in chunks, so that memory use stays constant."""

import mmap
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zlib_ng.zlib_ng import crc32  # several times faster than most systems' zlib.crc32

from pretrainer.pickles.byte_sources import File, Memory
from pretrainer.pickles.limits import Unreadable
from pretrainer.pickles.values import Extent, TensorView

CHUNK_BYTES = 2**20  # small enough to stay in the CPU cache between the read and the write


def _read_stored(extent: Extent, start: int, length: int) -> Iterator[bytes]:
    for at in range(start, start + length, CHUNK_BYTES):
        yield extent.source.read(extent.start + at, min(CHUNK_BYTES, start + length - at))


def _inflate(extent: Extent, compressed_size: int) -> Iterator[bytes]:
    """Decompress an extent in chunks of any length, never yielding more than its stated size."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    remaining = extent.size
    size_error = Unreadable(f"its entry {extent.label} does not unpack to its stated size")
    for data in _read_stored(extent, 0, compressed_size):
        while True:
            try:
                chunk = inflater.decompress(data, CHUNK_BYTES)
            except zlib.error:
                raise size_error from None
            data = inflater.unconsumed_tail
            remaining -= len(chunk)
            if remaining < 0 or inflater.unused_data:
                raise size_error
            if not chunk:
                break
            yield chunk
    if remaining or not inflater.eof:
        raise size_error


def read_extent(extent: Extent) -> Iterator[bytes]:
    """Yield all of an extent's bytes. A wrong checksum raises only after the last chunk."""
    crc = 0
    expected = extent.crc
    if extent.deflated is None:
        chunks = _read_stored(extent, 0, extent.size)
    else:
        chunks = _inflate(extent, extent.deflated)
    for chunk in chunks:
        if expected is not None:
            crc = crc32(chunk, crc)
        yield chunk
    if expected not in (None, crc):
        raise Unreadable(f"it is corrupt: its entry {extent.label} fails its checksum")
    extent.crc = None


def verify(extent: Extent) -> None:
    """Read a whole extent to check its checksum and its decompressed size, if it has either."""
    if extent.crc is not None or extent.deflated is not None:
        for _ in read_extent(extent):
            pass


def read_head(extent: Extent, length: int) -> bytes:
    if extent.deflated is None:
        return extent.source.read(extent.start, min(length, extent.size))
    return next(_inflate(extent, extent.deflated), b"")[:length]


class _InflatedFile(File):
    """A temporary file with a compressed extent's bytes, which is deleted with this object."""

    def __init__(self, extent: Extent) -> None:
        self._folder = tempfile.TemporaryDirectory()
        path = Path(self._folder.name, "unpacked")
        with path.open("wb") as file:
            file.writelines(read_extent(extent))
        super().__init__(path)


def _make_seekable(extent: Extent) -> None:
    """Verify an extent, and decompress it if necessary, so that it can be read in any order."""
    if extent.deflated is not None:
        extent.source = _InflatedFile(extent)
        extent.start = 0
        extent.deflated = None
    verify(extent)


@contextmanager
def _memory_map(extent: Extent) -> Iterator[Any]:
    if isinstance(extent.source, Memory):
        yield extent.source.data
        return
    assert isinstance(extent.source, File)
    extent.source.read(extent.start, 1)  # raises if the file has changed
    with extent.source.path.open("rb") as file:
        yield mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)  # unmapped with its last view


def _gather_strided(tensor: TensorView) -> Iterator[bytes]:
    """Yield the elements of a non-contiguous tensor in row-major order."""
    import numpy as np

    size = tensor.dtype.size
    start = tensor.extent.start + tensor.start
    axes = zip(tensor.strides, tensor.shape, strict=True)
    strides = [size * stride if length > 1 else 0 for stride, length in axes]
    with _memory_map(tensor.extent) as buffer:
        view = np.ndarray(tensor.shape, f"u{size}" if size < 16 else "V16", buffer, start, strides)
        flags: Any = ["external_loop", "buffered"]
        chunks: Any = np.nditer(view, flags, order="C", buffersize=CHUNK_BYTES // size)
        yield from (chunk.tobytes() for chunk in chunks)


def _apply_flags(chunk: bytes, tensor: TensorView) -> bytes:
    """Convert a chunk to little-endian, and apply the tensor's lazy negation and conjugation."""
    import numpy as np

    parts, size = tensor.dtype.parts, tensor.dtype.size
    octets = np.frombuffer(chunk, np.uint8).reshape(-1, parts, size // parts)
    octets = (octets[..., ::-1] if tensor.big_endian else octets).copy()
    for part, flipped in enumerate((tensor.negated, tensor.negated != tensor.conjugated)[:parts]):
        if flipped:
            octets[:, part, -1] ^= 0x80  # the sign bit
    return octets.tobytes()


def tensor_bytes(tensor: TensorView) -> Iterator[bytes]:
    """Yield a tensor's bytes as safetensors stores them: row-major and little-endian."""
    extent = tensor.extent
    if not tensor.size:
        return
    if tensor.contiguous and tensor.size == extent.size and extent.deflated is None:
        chunks = read_extent(extent)
    else:
        _make_seekable(extent)
        if tensor.contiguous:
            chunks = _read_stored(extent, tensor.start, tensor.size)
        else:
            chunks = _gather_strided(tensor)
    if tensor.big_endian or tensor.conjugated or tensor.negated:
        chunks = (_apply_flags(chunk, tensor) for chunk in chunks)
    yield from chunks
