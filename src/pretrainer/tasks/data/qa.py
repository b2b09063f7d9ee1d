"""Parses question answering data: extractive, multiple-choice and cloze."""

import re
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pretrainer.core.errors import BadRecord, UserError
from pretrainer.core.files import read_json, user_path
from pretrainer.data.config import Corpus
from pretrainer.data.io.formats import File
from pretrainer.data.readers.chat_turns import get_field
from pretrainer.data.readers.tabular import normalize_label
from pretrainer.tasks.data.item import Item, require_text
from pretrainer.tasks.data.reader import Record, TaskParser, TaskReader

LETTERS = string.ascii_uppercase
BLANK = re.compile(r"#idiom\d*#")


def flatten_questions(place: str, record: Any) -> Iterator[tuple[str, Any]]:
    """Flatten nested records into one (place, record) per question.

    SQuAD nests questions in paragraphs in articles. C3 has [sentences, questions, id].
    """
    match record:
        case [list(sentences), list(questions), *_]:
            passage = "\n".join(map(str, sentences))
            record = {"context": passage, "qas": questions}
    for key, unit in (("paragraphs", "paragraph"), ("qas", "question")):
        inner = record.get(key) if isinstance(record, dict) else None
        if isinstance(inner, list) and all(isinstance(x, dict) for x in inner):
            for number, part in enumerate(inner, 1):
                with_context = {"context": record.get("context"), **part}
                yield from flatten_questions(f"{place}, {unit} {number}", with_context)
            return
    yield place, record


def parse_passage(record: Record) -> str:
    """Return a record's passage, or "" if it has none."""
    passage = get_field(record, ("context", "paragraph", "passage", "article"))
    return require_text(passage, "the passage") if passage else ""


def _id_fact(record: Record) -> dict[str, Any]:
    value = get_field(record, ("id", "query_id", "qid"))
    return (
        {}
        if value in (None, "")
        else {"id": value if type(value) is int else require_text(value, "id")}
    )


def parse_answers(record: Record) -> list[tuple[str, Any]]:
    """Return (text, stated start offset or None) for each of a record's answers."""
    given = get_field(record, ("references", "correct_answers", "answers", "answer", "answer_text"))
    if isinstance(given, dict) and isinstance(texts := given.get("text"), list):  # as in `datasets`
        starts = given.get("answer_start") or [None] * len(texts)
        given = [
            {"text": x, "answer_start": start} for x, start in zip(texts, starts, strict=False)
        ]
    if given in (None, ""):
        given = []
    entries = given if isinstance(given, list) else [given]
    if not entries and record.get("is_impossible"):
        raise BadRecord(
            "no answer", "SQuAD 2's questions without an answer are not supported. Remove it"
        )
    if not entries:
        raise BadRecord("no answer", "the question has no answer. Add one")
    return [
        (require_text(x.get("text"), "the answer"), x.get("answer_start"))
        if isinstance(x, dict)
        else (require_text(x, "the answer"), get_field(record, ("answer_start",)))
        for x in entries
    ]


def _locate_answer(reader: TaskReader, passage: str, answer: str, stated_start: Any) -> int:
    """Return the answer's offset in the passage, taking the occurrence nearest the stated start."""
    start = int(stated_start) if re.fullmatch(r"\d{1,9}", str(stated_start)) else None
    if start is not None and passage.startswith(answer, start):
        return start
    if not (offsets := [match.start() for match in re.finditer(re.escape(answer), passage)]):
        problem = f"the answer {answer!r:.60} is not in its passage. Copy it from there"
        raise BadRecord("answer not in its passage", problem)
    if start is not None and not reader.file_state.get("moved"):
        reader.file_state["moved"] = True
        reader.skips.remark(
            f"Warning: {answer!r:.40} is not at its answer_start. Each such answer is taken where "
            "it stands nearest to that."
        )
    return min(offsets, key=lambda offset: abs(offset - (start or 0)))


def _parse_extractive(reader: TaskReader, record: Record, place: str) -> Iterator[Item]:
    question = require_text(
        get_field(record, ("question", "query"), reader.reading.text_field), "the question"
    )
    if not (passage := parse_passage(record)):
        raise BadRecord("missing field", "the question has no passage. Add it as `context`")
    facts = _id_fact(record) | {"passage": passage}
    if reader.answered:
        answers = parse_answers(record)
        answer, stated_start = answers[0]
        start = _locate_answer(reader, passage, answer, stated_start)
        facts |= {"answers": [x for x, _ in answers], "characters": [start, start + len(answer)]}
    yield Item(place, [question.strip(), passage], facts)


def _parse_choices(record: Record) -> tuple[list[Any], list[str]]:
    """Return the choices, and their labels if the record gives any."""
    given = get_field(record, ("choices", "choice", "options", "endings"))
    if isinstance(given, dict) and "text" in given:  # as in `datasets`
        return list(given["text"] or ()), list(map(str, given.get("label", ())))
    if isinstance(given, dict):  # {label: choice}
        return list(given.values()), list(map(str, given))
    if isinstance(given, list) and all(isinstance(x, dict) for x in given):
        return [x.get("text") for x in given], [str(x["label"]) for x in given if "label" in x]
    if isinstance(given, list):
        return given, []
    numbered = [get_field(record, (f"ending{n}",)) for n in range(len(LETTERS))]  # as in SWAG
    lettered = {x: value for x in LETTERS if (value := get_field(record, (x,))) not in (None, "")}
    return list(lettered.values()) or list(filter(None, numbered)), list(lettered)


def _correct_choice(record: Record, choices: list[str], labels: list[str]) -> int:
    """Return the index of the correct choice, given by its label, letter, number or text."""
    answer = get_field(record, ("answerKey", "answer", "label", "gold"))
    by_text = [n for n, choice in enumerate(choices) if choice == answer]
    if by_text and "choice" in record:  # C3 always gives the answer's text
        return by_text[0]
    name = (normalize_label(answer) or "").strip("()").upper()
    numbers = list(map(str, range(len(choices))))
    namings = [[x.upper() for x in labels], list(LETTERS[: len(choices)]), numbers]
    matches = [naming.index(name) for naming in namings if name in naming][:1] + by_text
    if not matches or (len(set(matches)) > 1 and not labels):
        problem = "may mean two choices" if matches else "is none of the choices"
        raise BadRecord("no answer", f"the answer {answer!r:.40} {problem}. Give its letter")
    return matches[0]


def parse_choice_question(
    record: Record, answered: bool = True
) -> tuple[str, list[str], int | None]:
    """Return the question, its choices, and the index of the correct choice."""
    question = get_field(
        record, ("question", "question_stem", "query", "ctx", "prompt", "startphrase")
    )
    if isinstance(question, dict):  # as AI2 nests them
        record, question = {**record, **question}, question.get("stem")
    values, labels = _parse_choices(record)
    choices = [require_text(value, "a choice") for value in values]
    if not 2 <= len(choices) <= len(LETTERS):
        problem = "expected 2 to 26 choices, in `choices` or in A, B and so on. Add them"
        raise BadRecord("no choices", problem)
    correct = _correct_choice(record, choices, labels) if answered else None
    return require_text(question, "the question"), choices, correct


def _parse_multiple_choice(reader: TaskReader, record: Record, place: str) -> Iterator[Item]:
    question, choices, correct = parse_choice_question(record, reader.answered)
    facts = _id_fact(record) | {"choices": len(choices), "correct": correct}
    texts = [*choices, question]
    if passage := parse_passage(record):
        facts["group"] = passage[:80]
        texts.append(passage)
    yield Item(place, texts, facts)


def answers_file(corpus: Corpus, file: File) -> Path | None:
    """Return the cloze answers file: the entry's `answers`, or ChID's `NAME_answer.json`."""
    if corpus.answers:
        if not (path := user_path(corpus.answers)).is_file():
            raise UserError(f"answers: {path} does not exist. Check the path.")
        return path
    beside = file.path.with_name(f"{file.path.stem}_answer.json")
    return beside if beside.is_file() else None


def _answer_key(reader: TaskReader, record: Record) -> Record:
    """Return the mapping from each blank to its answer, from the record or the answers file."""
    if isinstance(record.get("answers"), dict):
        return record["answers"]
    if "key" not in reader.file_state:
        if (path := answers_file(reader.reading, reader.file)) is None:
            raise UserError(
                f"{reader.file.name} has no answers. Put them beside it, in "
                f"{reader.file.path.stem}_answer.json, or write '{{path: FILE, answers: FILE}}'."
            )
        reader.file_state["key"] = read_json(path)
    return reader.file_state["key"]


def _parse_cloze(reader: TaskReader, record: Record, place: str) -> Iterator[Item]:
    """Yield an item for each blank of a ChID record."""
    content, candidates = get_field(record, ("content",)), get_field(record, ("candidates",))
    if not isinstance(candidates, list) or len(candidates) < 2:
        raise BadRecord("no choices", "expected two `candidates` or more. Add them")
    choices = [require_text(x, "a candidate") for x in candidates]
    passages = [
        require_text(x, "content") for x in (content if isinstance(content, list) else [content])
    ]
    blanks = [
        (passage, number, blank)
        for passage in passages
        for number, blank in enumerate(BLANK.findall(passage))
    ]
    if not blanks:
        raise BadRecord("no blank", "the content has no blank such as #idiom000001#. Add one")
    for passage, number, blank in blanks:
        facts = {"id": blank, "choices": len(choices), "blank": number, "group": blanks[0][2]}
        if reader.answered:
            facts["correct"] = correct = _answer_key(reader, record).get(blank)
            if type(correct) is not int or not 0 <= correct < len(choices):
                problem = f"the answer of {blank} is {correct!r:.20}, and no candidate's number"
                raise BadRecord("no answer", f"{problem}. Correct it")
        yield Item(place, [*choices, *BLANK.split(passage)], facts)


PARSERS = {
    "spans": TaskParser(
        _parse_extractive, list_fields=("paragraphs", "qas", "answers"), unnest=flatten_questions
    ),
    "choices": TaskParser(
        _parse_multiple_choice, list_fields=("choices",), unnest=flatten_questions
    ),
    "blanks": TaskParser(_parse_cloze, list_fields=("content",)),
}
