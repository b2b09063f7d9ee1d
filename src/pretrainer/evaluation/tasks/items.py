"""Reading the items of a task from its usual files."""

import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice, starmap
from typing import Any, NamedTuple, TypeVar

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.data.lines import find_damage
from pretrainer.data.locate import Located
from pretrainer.data.objects import ObjectReader
from pretrainer.data.turns import Unusable, field

T = TypeVar("T")
LETTERS = string.ascii_uppercase


class Question(NamedTuple):
    passage: str
    question: str
    answers: list[str]  # any of which is right or, given `correct`, the choices
    correct: int | None = None


def _unnested(place: str, record: Any) -> Iterator[tuple[str, Any]]:
    """In SQuAD's layout, a record is an article, whose paragraphs hold the questions."""
    for key, unit in (("paragraphs", "paragraph"), ("qas", "question")):
        inner = record.get(key) if isinstance(record, dict) else None
        if isinstance(inner, list) and all(isinstance(x, dict) for x in inner):
            for number, part in enumerate(inner, 1):
                whole = {"context": record.get("context"), **part}
                yield from _unnested(f"{place}, {unit} {number}", whole)
            return
    yield place, record


def read_items(
    corpora: Sequence[Located], parse: Callable[[Mapping[str, Any]], Iterator[T]], most: int | None
) -> list[T]:
    def each() -> Iterator[T]:
        for located in corpora:
            reader = ObjectReader(located, "conversations")
            records = reader.wanted(reader.objects(("choices", "paragraphs")))
            for place, record in chain.from_iterable(starmap(_unnested, records)):
                try:
                    if not isinstance(record, dict):
                        raise Unusable("", f"expected an object, not {record!r:.40}. Correct it")
                    yield from parse(record)
                except Unusable as fault:
                    reader.tally.reject("unusable", place, fault.args[1])
            if count := reader.tally.skipped.total():
                notice(f"{located.corpus.path}: skipped {count:,} records.")

    if not (items := list(islice(each(), most))):
        raise UserError(f"{corpora[0].corpus.path} is empty. Name a file that holds the items.")
    return items


def text(value: Any, name: str) -> str:
    if (
        isinstance(value, bool)
        or not isinstance(value, str | int | float)
        or not str(value).strip()
    ):
        raise Unusable("", f"expected text in {name}, not {value!r:.40}. Correct it")
    if damage := find_damage(str(value)):
        raise Unusable("", f"{name} holds {damage[0]!a}, which is not a character. Remove it")
    return str(value)


def _passage(record: Mapping[str, Any]) -> str:
    found = field(record, ("context", "paragraph", "passage", "article"))
    return text(found, "the passage") if found else ""


def _choices(record: Mapping[str, Any]) -> tuple[list[Any], list[str]]:
    """Return the choices, and any labels that they have of their own."""
    given = field(record, ("choices", "options", "endings"))
    if isinstance(given, dict):  # in columns, as `datasets` has them, or by label
        columns = "text" in given
        given, labels = (
            (given["text"], given.get("label", ())) if columns else (given.values(), given)
        )
        return list(given or ()), list(map(str, labels))
    if isinstance(given, list) and all(isinstance(x, dict) for x in given):
        return [x.get("text") for x in given], [str(x["label"]) for x in given if "label" in x]
    if isinstance(given, list):
        return given, []
    lettered = {x: found for x in LETTERS if (found := field(record, (x,))) not in (None, "")}
    return list(lettered.values()), list(lettered)


def multiple_choice(record: Mapping[str, Any]) -> Iterator[Question]:
    asked = field(record, ("question", "question_stem", "query", "ctx", "prompt"))
    if isinstance(asked, dict):  # as AI2 nests them
        record, asked = {**record, **asked}, asked.get("stem")
    found, labels = _choices(record)
    if not 2 <= len(choices := [text(x, "a choice") for x in found]) <= len(LETTERS):
        raise Unusable("", "expected 2 to 26 choices, in `choices` or in A, B and so on. Add them")
    answer = field(record, ("answerKey", "answer", "label", "gold"))
    named = str(answer).strip().strip("()").upper()
    numbers = list(map(str, range(len(choices))))
    ways = [[x.upper() for x in labels], list(LETTERS[: len(choices)]), numbers]
    by_text = [n for n, choice in enumerate(choices) if choice == answer]
    places = [way.index(named) for way in ways if named in way][:1] + by_text
    if not places or (len(set(places)) > 1 and not labels):
        problem = "may mean two choices" if places else "is none of the choices"
        raise Unusable("", f"the answer {answer!r:.40} {problem}. Give its letter")
    yield Question(_passage(record), text(asked, "the question"), choices, places[0])


def open_questions(record: Mapping[str, Any]) -> Iterator[Question]:
    given = field(record, ("references", "correct_answers", "answers", "answer"))
    given = given.get("text") if isinstance(given, dict) else given
    answers = [
        x.get("text") if isinstance(x, dict) else x
        for x in (given if isinstance(given, list) else [given])
    ]
    asked = text(field(record, ("question", "examples", "query", "prompt")), "the question")
    if not answers:
        raise Unusable("", "the question has no answer. Add one")
    yield Question(_passage(record), asked, [text(x, "the answer") for x in answers])
