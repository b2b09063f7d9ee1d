"""Stores the parts of a file that cannot be read from the middle, each in a zstd file."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Generic, TypeVar

from xxhash import xxh3_128

from pretrainer.core import storage
from pretrainer.core.compression import zstd
from pretrainer.core.errors import PretrainerError, UserError, first_line
from pretrainer.data.io import decompress
from pretrainer.data.io.formats import ReadFailure
from pretrainer.engine.task_files import input_file, output_file

T = TypeVar("T")
_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}


def spool_path(folder: Path, index: int) -> Path:
    return folder / f"part-{index:05}.zst"


class UntilError(Generic[T]):
    """Yields a file's items until its content proves unreadable, and then keeps the message."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items = items
        self.error: str | None = None

    def __iter__(self) -> Iterator[T]:
        try:
            yield from self._items
        except ReadFailure:
            raise
        except UserError as error:
            self.error = str(error)


def consume(chunks: Iterable[bytes], spool: Path | None) -> tuple[int, str]:
    """Return the length and the checksum of some bytes. Write them to `spool` if it is given."""
    length, checksum = 0, xxh3_128()
    with ExitStack() as stack:
        target = None
        if spool:
            local = stack.enter_context(output_file(spool))
            target = stack.enter_context(zstd.open(local, "wb", options=_OPTIONS))
        for chunk in chunks:
            length += len(chunk)
            checksum.update(chunk)
            if target:
                target.write(chunk)
    return length, checksum.hexdigest()


def read_spool(spool: Path, by_line: bool = False) -> Iterator[bytes]:
    """Yield a spool file's blocks or lines. A damaged one is deleted, so that it is made again."""
    try:
        with input_file(spool) as local, zstd.open(local) as stream:
            yield from stream if by_line else iter(lambda: stream.read(decompress.BLOCK_BYTES), b"")
    except (OSError, EOFError, zstd.ZstdError) as error:
        if not isinstance(error, OSError):
            with suppress(OSError):
                storage.remove_file(spool)
        # It is no `UserError`, since that would pass for a fault in the user's file.
        raise PretrainerError(
            f"Cannot read the temporary file {spool}: {first_line(error)}. "
            "Run the same command again."
        ) from None
