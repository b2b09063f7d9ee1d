"""Decodes the image or audio of each row in parallel, and rejects the broken ones."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from pretrainer.core.errors import BadRecord
from pretrainer.core.processes import usable_cores
from pretrainer.data.io.limits import MAX_BYTES, batched
from pretrainer.data.media.reader import MediaReader, MediaRow

T = TypeVar("T")
BATCH_ROWS = 64


def _read_bytes(source: bytes | Path) -> bytes:
    try:
        if isinstance(source, Path) and not source.is_file():
            raise BadRecord("missing", f"there is no file {source}. Correct the path")
        if (len(source) if isinstance(source, bytes) else source.stat().st_size) > MAX_BYTES:
            raise BadRecord("too large", f"it is over {MAX_BYTES >> 20} MiB. Make it smaller")
        return source if isinstance(source, bytes) else source.read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise BadRecord("unreadable", f"it cannot be read: {reason}. Check the file") from None


def _size(row: MediaRow) -> int:
    try:
        return len(row.source) if isinstance(row.source, bytes) else row.source.stat().st_size
    except (OSError, ValueError):
        return 0


def _try_decode(decode: Callable[[bytes], T], max_seconds: float, row: MediaRow) -> T | BadRecord:
    """Decode a row. An error is returned and not raised, so the caller can report it in order."""
    try:
        if row.segment:
            from pretrainer.media.audio import extract_segment

            if part := extract_segment(row.source, *row.segment, max_seconds):
                return decode(part)
        return decode(_read_bytes(row.source))
    except BadRecord as error:
        return error


def decode_rows(
    reader: MediaReader,
    decode: Callable[[bytes], T],
    on_row: Callable[[MediaRow], None] | None = None,
) -> Iterator[tuple[MediaRow, T]]:
    """Yield (row, decoded value) in order. `on_row` sees every row, even a rejected one."""
    with ThreadPoolExecutor(min(16, usable_cores())) as pool:
        for batch in batched(reader, BATCH_ROWS, _size, MAX_BYTES):
            if on_row:
                for row in batch:
                    on_row(row)
            results = pool.map(partial(_try_decode, decode, reader.reading.max_seconds), batch)
            for row, result in zip(batch, results, strict=True):
                if isinstance(result, BadRecord):
                    place = (
                        row.place if row.name in ("", row.place) else f"{row.place} ({row.name})"
                    )
                    reader.skips.reject_for(result, place)
                else:
                    yield row, result
