"""How large a record may be, and how many are held at once."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from pretrainer.core.errors import UserError

MAX_CHARS = 2**27  # of a line, a document or a JSON value
MAX_ITEM_CHARS = 2**22  # of a task's item or a conversation, which is encoded whole
MAX_BYTES = 2**28  # of an image, a recording, or a row of Parquet
MAX_EXPANSION = 200  # of a compressed file, once it has given MAX_BYTES
BATCH_CHARS = 2**20
SAMPLE_CHARS = 2**22  # of the rows by which a table is judged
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


def batches(
    items: Iterable[T], most: int, measure: Callable[[T], int], room: int = BATCH_CHARS
) -> Iterator[list[T]]:
    """Yield lists of `most` items, or of fewer once their measures fill `room`."""
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        if (size := size + measure(item)) >= room or len(batch) == most:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
