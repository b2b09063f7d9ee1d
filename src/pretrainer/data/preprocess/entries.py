"""Converts text records to entries, the form in which they are tokenized and stored."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pretrainer.core.errors import UserError
from pretrainer.data.config import Layout
from pretrainer.data.preprocess.sentence_split import split_sentences, with_leading_space
from pretrainer.tokenization.tokenizer import Tokenizer

MAX_LABELS = 100_000


class Entry(NamedTuple):
    """One record, ready to tokenize: a document, a document's sentences, or a row of a table."""

    held_out: bool
    digest: int
    texts: list[str]
    pair: str | None = None
    mark: int | None = None  # the number of sentences, or the label id


def too_many_labels(place: str) -> UserError:
    return UserError(
        f"{place}: there are over {MAX_LABELS:,} different labels. "
        "Name the right column with data.label_field."
    )


def to_entries(
    assigned: Iterable[tuple[bool, int, Any]],
    layout: Layout,
    tokenizer: Tokenizer,
    labels: dict[str, str],
) -> Iterator[Entry]:
    """Yield an entry for each record, and fill `labels` with where each label first occurs."""
    label_ids: dict[str, int] = {}
    for held_out, digest, record in assigned:
        if layout == "documents":
            yield Entry(held_out, digest, [record])
        elif layout == "sentences":
            sentences = [
                sentence if tokenizer.adds_space else with_leading_space(sentence)
                for sentence in split_sentences(record)
            ]
            yield Entry(held_out, digest, sentences, mark=len(sentences))
        elif layout == "pairs":
            yield Entry(held_out, digest, [record.text], record.pair)
        else:
            labels.setdefault(record.label, record.place)
            if (mark := label_ids.setdefault(record.label, len(label_ids))) >= MAX_LABELS:
                raise too_many_labels(record.place)
            yield Entry(held_out, digest, [record.text], record.pair, mark)
