"""How each layout turns a corpus into entries of the token stores."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pretrainer.core.errors import UserError
from pretrainer.data.config import Layout
from pretrainer.data.preprocess.sentence_split import spaced, split_sentences
from pretrainer.tokenization.tokenizer import Tokenizer

MAX_LABELS = 100_000


class Entry(NamedTuple):
    """One record: a document, a document's sentences, or a row of a table."""

    held_out: bool
    digest: int
    texts: list[str]
    pair: str | None = None
    mark: int | None = None  # the number of sentences, or of the label


def entries(
    sides: Iterable[tuple[bool, int, Any]],
    layout: Layout,
    tokenizer: Tokenizer,
    labels: dict[str, str],
) -> Iterator[Entry]:
    """`labels` is filled with each label and the place where it first stands."""
    numbers: dict[str, int] = {}
    for held_out, digest, record in sides:
        if layout == "documents":
            yield Entry(held_out, digest, [record])
        elif layout == "sentences":
            sentences = [x if tokenizer.adds_space else spaced(x) for x in split_sentences(record)]
            yield Entry(held_out, digest, sentences, mark=len(sentences))
        elif layout == "pairs":
            yield Entry(held_out, digest, [record.text], record.pair)
        else:
            labels.setdefault(record.label, record.place)
            if (mark := numbers.setdefault(record.label, len(numbers))) >= MAX_LABELS:
                raise UserError(
                    f"{record.place}: there are over {MAX_LABELS:,} different labels. "
                    "Name the right column with data.label_field."
                )
            yield Entry(held_out, digest, [record.text], record.pair, mark)
