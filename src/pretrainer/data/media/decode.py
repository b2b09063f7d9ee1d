"""Opening the image or the recording of each row, and saying what is wrong with one."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from pretrainer.core.errors import BadRecord
from pretrainer.data.io.limits import MAX_BYTES, batches
from pretrainer.data.media.reader import MediaReader, Row
from pretrainer.parallel.launchers import usable_cores

T = TypeVar("T")
ROWS_AT_ONCE = 64


def _content(source: bytes | Path) -> bytes:
    try:
        if isinstance(source, Path) and not source.is_file():
            raise BadRecord("missing", f"there is no file {source}. Correct the path")
        if (len(source) if isinstance(source, bytes) else source.stat().st_size) > MAX_BYTES:
            raise BadRecord("too large", f"it is over {MAX_BYTES >> 20} MiB. Make it smaller")
        return source if isinstance(source, bytes) else source.read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise BadRecord("unreadable", f"it cannot be read: {reason}. Check the file") from None


def _size(row: Row) -> int:
    try:
        return len(row.source) if isinstance(row.source, bytes) else row.source.stat().st_size
    except (OSError, ValueError):
        return 0


def _tried(decode: Callable[[bytes], T], most_seconds: float, row: Row) -> T | BadRecord:
    try:
        if row.segment:
            from pretrainer.media.audio import segment

            if part := segment(row.source, *row.segment, most_seconds):
                return decode(part)
        return decode(_content(row.source))
    except BadRecord as fault:
        return fault


def decoded(
    reader: MediaReader, decode: Callable[[bytes], T], seen: Callable[[Row], None] | None = None
) -> Iterator[tuple[Row, T]]:
    """Decode on all cores, in order. `seen` gets every row, also one that is then left out."""
    with ThreadPoolExecutor(min(16, usable_cores())) as pool:
        for some in batches(reader, ROWS_AT_ONCE, _size, MAX_BYTES):
            for row in some if seen else ():
                seen(row)  # type: ignore[misc]
            results = pool.map(partial(_tried, decode, reader.reading.max_seconds), some)
            for row, result in zip(some, results, strict=True):
                if isinstance(result, BadRecord):
                    named = f" ({row.name})" * (row.name not in ("", row.place))
                    reader.skips.reject_for(result, row.place + named)
                else:
                    yield row, result
