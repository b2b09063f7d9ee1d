"""Reading benchmark items from files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice, starmap
from typing import Any, NamedTuple, TypeVar

from pretrainer.core.console import notice
from pretrainer.core.errors import BadRecord, UserError
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.fields import not_a_record
from pretrainer.data.readers.chat_turns import get_field
from pretrainer.data.readers.named_fields import ObjectReader
from pretrainer.tasks.data.item import require_text
from pretrainer.tasks.data.qa import (
    flatten_questions,
    parse_answers,
    parse_choice_question,
    parse_passage,
)

T = TypeVar("T")


class Question(NamedTuple):
    passage: str
    question: str
    answers: list[str]  # the accepted answers or, if `correct` is set, the choices
    correct: int | None = None


def read_items(
    corpora: Sequence[CorpusFiles],
    parse: Callable[[Mapping[str, Any]], Iterator[T]],
    limit: int | None,
) -> list[T]:
    """Parse the corpora's records into at most `limit` items."""

    def parse_all() -> Iterator[T]:
        for corpus_files in corpora:
            reader = ObjectReader(corpus_files, "conversations")
            records = reader.take_range(reader.read_records(("choices", "paragraphs")))
            for place, record in chain.from_iterable(starmap(flatten_questions, records)):
                try:
                    if not isinstance(record, dict):
                        raise not_a_record(record)
                    yield from parse(record)
                except BadRecord as error:
                    reader.skips.reject("unusable", place, error.problem)
            if count := reader.skips.skipped.total():
                notice(f"{corpus_files.corpus.path}: skipped {count:,} records.")

    if not (items := list(islice(parse_all(), limit))):
        raise UserError(f"{corpora[0].corpus.path} is empty. Name a file that holds the items.")
    return items


def parse_multiple_choice(record: Mapping[str, Any]) -> Iterator[Question]:
    yield Question(parse_passage(record), *parse_choice_question(record))


def parse_open_question(record: Mapping[str, Any]) -> Iterator[Question]:
    question = require_text(
        get_field(record, ("question", "examples", "query", "prompt")), "the question"
    )
    yield Question(parse_passage(record), question, [answer for answer, _ in parse_answers(record)])
