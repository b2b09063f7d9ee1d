"""Reading the items of a task from its usual files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice, starmap
from typing import Any, NamedTuple, TypeVar

from pretrainer.core.console import notice
from pretrainer.core.errors import BadRecord, UserError
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.fields import not_a_record
from pretrainer.data.readers.chat_turns import field
from pretrainer.data.readers.named_fields import ObjectReader
from pretrainer.tasks.data.item import text
from pretrainer.tasks.data.qa import answers_of, passage_of, unnested, with_choices

T = TypeVar("T")


class Question(NamedTuple):
    passage: str
    question: str
    answers: list[str]  # any of which is right or, given `correct`, the choices
    correct: int | None = None


def read_items(
    corpora: Sequence[CorpusFiles],
    parse: Callable[[Mapping[str, Any]], Iterator[T]],
    most: int | None,
) -> list[T]:
    def each() -> Iterator[T]:
        for located in corpora:
            reader = ObjectReader(located, "conversations")
            records = reader.wanted(reader.objects(("choices", "paragraphs")))
            for place, record in chain.from_iterable(starmap(unnested, records)):
                try:
                    if not isinstance(record, dict):
                        raise not_a_record(record)
                    yield from parse(record)
                except BadRecord as fault:
                    reader.skips.reject("unusable", place, fault.problem)
            if count := reader.skips.skipped.total():
                notice(f"{located.corpus.path}: skipped {count:,} records.")

    if not (items := list(islice(each(), most))):
        raise UserError(f"{corpora[0].corpus.path} is empty. Name a file that holds the items.")
    return items


def multiple_choice(record: Mapping[str, Any]) -> Iterator[Question]:
    yield Question(passage_of(record), *with_choices(record))


def open_questions(record: Mapping[str, Any]) -> Iterator[Question]:
    asked = text(field(record, ("question", "examples", "query", "prompt")), "the question")
    yield Question(passage_of(record), asked, [answer for answer, _ in answers_of(record)])
