"""How each layout turns a corpus into entries of the token stores."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from pretrainer.core.errors import UserError
from pretrainer.data.config import MEDIA, PARTLY_SCORED, TASK_LAYOUTS, Layout
from pretrainer.data.conversations import ConversationReader
from pretrainer.data.holdout import hold_out, is_due
from pretrainer.data.locate import Located
from pretrainer.data.media.reader import MediaReader
from pretrainer.data.reader import Reader
from pretrainer.data.sentences import spaced, split_sentences
from pretrainer.data.tables import TableReader
from pretrainer.data.tasks.forms import task_reader
from pretrainer.tokenization.tokenizer import Tokenizer

MOST_LABELS = 100_000
T = TypeVar("T")


class Entry(NamedTuple):
    """One record: a document, a document's sentences, or a row of a table."""

    held_out: bool
    texts: list[str]
    pair: str | None = None
    mark: int | None = None  # the number of sentences, or of the label


def open_reader(located: Located, layout: Layout) -> Reader | TableReader:
    if layout in MEDIA:
        return MediaReader(located, layout)
    if layout in TASK_LAYOUTS:
        return task_reader(located, layout)
    if layout in PARTLY_SCORED:
        return ConversationReader(located, layout)
    return TableReader(located, layout) if layout in ("pairs", "labelled") else Reader(located)


def _documents(reader: Reader, split: bool) -> Iterator[tuple[bool, str]]:
    for parts in hold_out(reader) if split else ((text, "") for text in reader):
        yield from ((bool(side), text) for side, text in enumerate(parts) if text)


def held_out_rows(
    records: Iterable[T], split: bool, measure: Callable[[T], int]
) -> Iterator[tuple[bool, T]]:
    """Hold out whole rows, evenly spread; of a tiny table, its last."""
    seen = held = count = 0
    previous = None
    for record in records:
        if previous:
            yield previous
        size = measure(record)
        seen, count = seen + size, count + 1
        previous = split and is_due(seen, held, size), record
        held += size * previous[0]
    if previous:
        yield previous[0] or (split and not held and count >= 5), previous[1]


def entries(
    reader: Reader | TableReader,
    layout: Layout,
    tokenizer: Tokenizer,
    split: bool,
    labels: dict[str, str],
) -> Iterator[Entry]:
    """`labels` is filled with each label and the place where it first stands."""
    if isinstance(reader, Reader):
        for held_out, text in _documents(reader, split):
            if layout == "documents":
                yield Entry(held_out, [text])
            else:
                sentences = [
                    x if tokenizer.adds_space else spaced(x) for x in split_sentences(text)
                ]
                yield Entry(held_out, sentences, mark=len(sentences))
        return
    numbers: dict[str, int] = {}
    for held_out, record in held_out_rows(reader, split, lambda x: len(x.text) + len(x.pair)):
        mark = None
        if layout == "labelled":
            if record.label not in numbers:  # a class keeps its first row to train on
                held_out, labels[record.label] = False, record.place
            mark = numbers.setdefault(record.label, len(numbers))
            if mark >= MOST_LABELS:
                raise UserError(
                    f"{record.place}: there are over {MOST_LABELS:,} different labels. "
                    "Name the right column with data.label_field."
                )
        yield Entry(held_out, [record.text], record.pair, mark)
