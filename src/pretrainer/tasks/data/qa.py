"""Questions: with an answer inside their passage, with choices, or as blanks in a text."""

import re
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pretrainer.core.errors import BadRecord, UserError
from pretrainer.core.files import read_json, user_path
from pretrainer.data.discovery.corpus_files import CorpusFiles, File
from pretrainer.data.readers.chat_turns import field
from pretrainer.data.readers.tabular import spelt_label
from pretrainer.tasks.data.item import Item, text
from pretrainer.tasks.data.reader import Form, Record, TaskReader

LETTERS = string.ascii_uppercase
BLANK = re.compile(r"#idiom\d*#")


def unnested(place: str, record: Any) -> Iterator[tuple[str, Any]]:
    """SQuAD's articles have paragraphs with questions. C3 has [sentences, questions, id]."""
    match record:
        case [list(sentences), list(questions), *_]:
            passage = "\n".join(map(str, sentences))
            record = {"context": passage, "qas": questions}
    for key, unit in (("paragraphs", "paragraph"), ("qas", "question")):
        inner = record.get(key) if isinstance(record, dict) else None
        if isinstance(inner, list) and all(isinstance(x, dict) for x in inner):
            for number, part in enumerate(inner, 1):
                whole = {"context": record.get("context"), **part}
                yield from unnested(f"{place}, {unit} {number}", whole)
            return
    yield place, record


def passage_of(record: Record) -> str:
    found = field(record, ("context", "paragraph", "passage", "article"))
    return text(found, "the passage") if found else ""


def _identified(record: Record) -> dict[str, Any]:
    found = field(record, ("id", "query_id", "qid"))
    return {} if found in (None, "") else {"id": found if type(found) is int else text(found, "id")}


def answers_of(record: Record) -> list[tuple[str, Any]]:
    """Return each answer with the place that it is said to start at, if any."""
    given = field(record, ("references", "correct_answers", "answers", "answer", "answer_text"))
    if isinstance(given, dict) and isinstance(texts := given.get("text"), list):  # in columns
        starts = given.get("answer_start") or [None] * len(texts)
        given = [{"text": x, "answer_start": at} for x, at in zip(texts, starts, strict=False)]
    entries = [] if given in (None, "") else given if isinstance(given, list) else [given]
    if not entries and record.get("is_impossible"):
        raise BadRecord(
            "no answer", "SQuAD 2's questions without an answer are not supported. Remove it"
        )
    if not entries:
        raise BadRecord("no answer", "the question has no answer. Add one")
    return [
        (text(x.get("text"), "the answer"), x.get("answer_start"))
        if isinstance(x, dict)
        else (text(x, "the answer"), field(record, ("answer_start",)))
        for x in entries
    ]


def _found(reader: TaskReader, passage: str, answer: str, said: Any) -> int:
    start = int(said) if re.fullmatch(r"\d{1,9}", str(said)) else None
    if start is not None and passage.startswith(answer, start):
        return start
    if not (places := [match.start() for match in re.finditer(re.escape(answer), passage)]):
        problem = f"the answer {answer!r:.60} is not in its passage. Copy it from there"
        raise BadRecord("answer not in its passage", problem)
    if start is not None and not reader.notes.get("moved"):
        reader.notes["moved"] = True
        reader.skips.remark(
            f"Warning: {answer!r:.40} is not at its answer_start. Each such answer is taken where "
            "it stands nearest to that."
        )
    return min(places, key=lambda place: abs(place - (start or 0)))


def _extractive(reader: TaskReader, record: Record, place: str) -> Iterator[Item]:
    asked = text(field(record, ("question", "query"), reader.reading.text_field), "the question")
    if not (passage := passage_of(record)):
        raise BadRecord("missing field", "the question has no passage. Add it as `context`")
    facts = _identified(record) | {"passage": passage}
    if reader.answered:
        answers = answers_of(record)
        start, answer = _found(reader, passage, *answers[0]), answers[0][0]
        facts |= {"answers": [x for x, _ in answers], "characters": [start, start + len(answer)]}
    yield Item(place, [asked.strip(), passage], facts)


def _choices(record: Record) -> tuple[list[Any], list[str]]:
    """Return the choices, and any labels that they have of their own."""
    given = field(record, ("choices", "choice", "options", "endings"))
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
    numbered = [field(record, (f"ending{n}",)) for n in range(len(LETTERS))]  # as in SWAG
    lettered = {x: found for x in LETTERS if (found := field(record, (x,))) not in (None, "")}
    return list(lettered.values()) or list(filter(None, numbered)), list(lettered)


def _correct(record: Record, choices: list[str], labels: list[str]) -> int:
    answer = field(record, ("answerKey", "answer", "label", "gold"))
    by_text = [n for n, choice in enumerate(choices) if choice == answer]
    if by_text and "choice" in record:  # C3 always spells its answer out
        return by_text[0]
    named = (spelt_label(answer) or "").strip("()").upper()
    numbers = list(map(str, range(len(choices))))
    ways = [[x.upper() for x in labels], list(LETTERS[: len(choices)]), numbers]
    places = [way.index(named) for way in ways if named in way][:1] + by_text
    if not places or (len(set(places)) > 1 and not labels):
        problem = "may mean two choices" if places else "is none of the choices"
        raise BadRecord("no answer", f"the answer {answer!r:.40} {problem}. Give its letter")
    return places[0]


def with_choices(record: Record, answered: bool = True) -> tuple[str, list[str], int | None]:
    """Return the question, its choices and the number of the right one."""
    asked = field(record, ("question", "question_stem", "query", "ctx", "prompt", "startphrase"))
    if isinstance(asked, dict):  # as AI2 nests them
        record, asked = {**record, **asked}, asked.get("stem")
    found, labels = _choices(record)
    if not 2 <= len(choices := [text(x, "a choice") for x in found]) <= len(LETTERS):
        problem = "expected 2 to 26 choices, in `choices` or in A, B and so on. Add them"
        raise BadRecord("no choices", problem)
    correct = _correct(record, choices, labels) if answered else None
    return text(asked, "the question"), choices, correct


def _multiple_choice(reader: TaskReader, record: Record, place: str) -> Iterator[Item]:
    asked, choices, correct = with_choices(record, reader.answered)
    facts = _identified(record) | {"choices": len(choices), "correct": correct}
    if passage := passage_of(record):
        facts["group"] = passage[:80]
    yield Item(place, [*choices, asked, *[passage] * bool(passage)], facts)


def answers_file(located: CorpusFiles | TaskReader, file: File) -> Path | None:
    """ChID keeps the answers of NAME.json apart, in NAME_answer.json."""
    corpus = located.corpus if isinstance(located, CorpusFiles) else located.reading
    if corpus.answers:
        if not (path := user_path(corpus.answers)).is_file():
            raise UserError(f"answers: {path} does not exist. Check the path.")
        return path
    beside = file.path.with_name(f"{file.path.stem}_answer.json")
    return beside if beside.is_file() else None


def _key(reader: TaskReader, record: Record) -> Record:
    if isinstance(record.get("answers"), dict):
        return record["answers"]
    if "key" not in reader.notes:
        if (path := answers_file(reader, reader.file)) is None:
            raise UserError(
                f"{reader.file.name} has no answers. Put them beside it, in "
                f"{reader.file.path.stem}_answer.json, or write '{{path: FILE, answers: FILE}}'."
            )
        reader.notes["key"] = read_json(path)
    return reader.notes["key"]


def _blanks(reader: TaskReader, record: Record, place: str) -> Iterator[Item]:
    content, candidates = field(record, ("content",)), field(record, ("candidates",))
    if not isinstance(candidates, list) or len(candidates) < 2:
        raise BadRecord("no choices", "expected two `candidates` or more. Add them")
    choices = [text(x, "a candidate") for x in candidates]
    passages = [text(x, "content") for x in (content if isinstance(content, list) else [content])]
    if not (blanks := [(x, *blank) for x in passages for blank in enumerate(BLANK.findall(x))]):
        raise BadRecord("no blank", "the content has no blank such as #idiom000001#. Add one")
    for passage, number, blank in blanks:
        facts = {"id": blank, "choices": len(choices), "blank": number, "group": blanks[0][2]}
        if reader.answered:
            facts["correct"] = correct = _key(reader, record).get(blank)
            if type(correct) is not int or not 0 <= correct < len(choices):
                problem = f"the answer of {blank} is {correct!r:.20}, and no candidate's number"
                raise BadRecord("no answer", f"{problem}. Correct it")
        yield Item(place, [*choices, *BLANK.split(passage)], facts)


FORMS = {
    "spans": Form(_extractive, lists=("paragraphs", "qas", "answers"), unnest=unnested),
    "choices": Form(_multiple_choice, lists=("choices",), unnest=unnested),
    "blanks": Form(_blanks, lists=("content",)),
}
