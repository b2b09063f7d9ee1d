"""Limits on the size of a record, and on how many records are held in memory at once."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from pretrainer.core.errors import UserError

MAX_CHARS = 2**27  # per line, document or JSON value
MAX_ITEM_CHARS = 2**22  # per task item or conversation, which is tokenized in one call
MAX_BYTES = 2**28  # per image, audio file or Parquet row
MAX_EXPANSION = 200  # the decompression ratio, checked once the output exceeds MAX_BYTES
BATCH_CHARS = 2**20
SAMPLE_CHARS = 2**22  # for the rows that are sampled to detect a table's structure
T = TypeVar("T")


def too_long(place: str, what: str, fix: str = "Split it") -> UserError:
    return UserError(f"{place}: the {what} has over {MAX_CHARS:,} characters. {fix}.")


def check_expansion(
    unpacked: int, packed: int, name: str, fix: str, always_allowed: int | None = None
) -> None:
    """Refuse a file that decompresses to more than `MAX_EXPANSION` times its size."""
    if unpacked > max(always_allowed or MAX_BYTES, MAX_EXPANSION * packed):
        raise UserError(
            f"{name} unpacks to over {MAX_EXPANSION} times its size. If it is meant to, {fix}."
        )


def batched(
    items: Iterable[T], max_items: int, size_of: Callable[[T], int], max_size: int = BATCH_CHARS
) -> Iterator[list[T]]:
    """Yield lists of `max_items` items, or of fewer once their total size reaches `max_size`."""
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= max_size or len(batch) == max_items:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
