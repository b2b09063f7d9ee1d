"""Tables of one text or two in a row, with a class, several classes, a score or a text to write."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pretrainer.core.errors import BadRecord
from pretrainer.data.io.columns import MIN_TO_JUDGE, USUAL
from pretrainer.tasks.data import item
from pretrainer.tasks.data.item import Item
from pretrainer.tasks.data.reader import Form, Record, TaskReader

_LABELLED = USUAL["labelled"]
_TEXTS = {
    "text_field": f"{_LABELLED['text_field']} #1_string sent0 query",
    "pair_field": f"{_LABELLED['pair_field']} #2_string sent1",
}
_ID = {"id": "id idx index"}
_CLASSES = {"label_field": f"{_LABELLED['label_field']} is_duplicate quality", **_TEXTS, **_ID}
_SCORES = {
    "label_field": "label score similarity_score relatedness_score target y",
    **_TEXTS,
    **_ID,
}
_RETRIEVAL = {
    "text_field": f"anchor query {_TEXTS['text_field']}",
    "pair_field": f"{_TEXTS['pair_field']} positive pos passage document answer text",
}
_NUMBERS = re.compile(r"-?\d+([.,] ?\d+)*")
_TOTAL = re.compile(r"((grand )?totals?|sum|average|mean|[合總总][計计]|平均):?", re.I)
_RELEVANT = {"0": "0", "1": "1", "false": "0", "true": "1"}


def _guess(sample: list[list[str]]) -> list[str] | None:
    """Texts have spaces or are not ASCII. The label is the one other column that repeats."""
    width = max(map(len, sample))
    columns = [[row[n].strip() for row in sample if n < len(row)] for n in range(width)]

    def share(test: Callable[[str], Any], cells: list[str]) -> float:
        return sum(bool(test(cell)) for cell in cells) / len(sample)

    def repeats(cells: list[str]) -> bool:
        return len(sample) < 4 * MIN_TO_JUDGE or 2 * len(set(cells)) <= len(cells)

    numeric = [n for n, x in enumerate(columns) if share(_NUMBERS.fullmatch, x) > 0.9]
    wordy = partial(share, lambda cell: " " in cell or (len(cell) > 4 and not cell.isascii()))
    texts = [n for n, x in enumerate(columns) if n not in numeric and wordy(x) > 0.5]
    others = [n for n in range(width) if n not in texts]
    labels = others if len(others) == 1 else [n for n in others if repeats(columns[n])]
    labels = labels if len(labels) == 1 else [n for n in labels if n in numeric]
    if len(texts) not in (1, 2) or (others and len(labels) != 1):
        return None
    names = dict(zip(texts, ("text", "text_b"), strict=False)) | dict.fromkeys(labels, "label")
    return [names.get(n, f"other{n}") for n in range(width)]


def _is_total(reader: TaskReader, text: str, score: float) -> bool:
    """Such a row says so, and has the sum or the mean of those above it."""
    total, count = reader.notes.get("scores", (0.0, 0))
    sums = (total, total / count) if count > 1 and _TOTAL.fullmatch(text) else ()
    if any(math.isclose(score, x, rel_tol=1e-3, abs_tol=0.005) for x in sums):
        return True
    reader.notes["scores"] = total + score, count + 1
    return False


def _row(
    answer: Callable[[TaskReader, Record], dict[str, Any]],
    reader: TaskReader,
    record: Record,
    place: str,
) -> Iterator[Item]:
    first, second = (item.text(record.get(x), "a text", blank=True).strip() for x in _TEXTS)
    if not first and reader.answered and not reader.reading.folds:  # whose features need each row
        reader.skips.skip("empty", place)
        return
    facts = answer(reader, record) if reader.answered else {}
    if "score" in facts and _is_total(reader, first, facts["score"]):
        reader.skips.skip("a total of the scores", place)
        return
    if record.get("id") not in (None, ""):
        facts["id"] = item.text(record["id"], "the id")
    yield Item(place, [first, second][: 1 + bool(second)], facts, facts.get("target"))


def named(reader: TaskReader, value: Any) -> str:
    """Return a label, by its name if the file has one for its number."""
    spelt, names = item.label(value), reader.class_names
    if names and not (spelt.isdecimal() and int(spelt) < len(names)):
        raise BadRecord("no label", f"the label {spelt} is none of the file's classes. Correct it")
    return names[int(spelt)] if names else spelt


def _logits(record: Record) -> dict[str, Any]:
    if not (given := record.get("logits")):
        return {}
    numbers = item.listed(given, "," if str(given).startswith("[") else None)
    return {"logits": [item.number(x, "logits") for x in numbers]}


def _class(reader: TaskReader, record: Record) -> dict[str, Any]:
    return {"labels": [named(reader, record["label_field"])]} | _logits(record)


def _classes(reader: TaskReader, record: Record) -> dict[str, Any]:
    """A cell lists the labels, or has a 0 or a 1 for each class."""
    cell = record["label_field"]
    spaced = isinstance(cell, str) and re.fullmatch(r"[\d.\s]+", cell.strip("[] "))
    labels = cell.strip("[] ").split() if spaced else item.listed(cell, ",")
    marks = [item.label(label).removesuffix(".") for label in labels]
    if {*marks} <= {"0", "1"} and len(marks) > len({*marks}):
        if len(marks) == 2:
            raise BadRecord("no label", "two marks cannot be told from two labels. List the labels")
        labels = [number for number, mark in enumerate(marks) if mark == "1"]
    return {"labels": list(dict.fromkeys(named(reader, label) for label in labels))}


def _score(reader: TaskReader, record: Record) -> dict[str, Any]:
    given = "label_field" in record
    return {"score": item.number(record["label_field"], "the label")} if given else {}


def _relevance(reader: TaskReader, record: Record) -> dict[str, Any]:
    if (label := item.label(record["label_field"]).lower()) not in _RELEVANT:
        raise BadRecord("no label", f"the label {label!r:.40} is neither 0 nor 1. Correct it")
    question = item.label(record["qid"]) if "qid" in record else record["text_field"].strip()
    return {"labels": [_RELEVANT[label]], "group": question} | _logits(record)


def _target(reader: TaskReader, record: Record) -> dict[str, Any]:
    return {"target": item.text(record["label_field"], "the target").strip()}


_ANSWERS = {
    "pair_field": f"{_TEXTS['pair_field']} answer passage",
    "qid": "qid question_id",
    "logits": "logits",
}
_REWRITES = {
    "label_field": "label target tgt output targets completion response answer summary",
    "text_field": USUAL["pairs"]["text_field"],
    "pair_field": "text_b",
    **_ID,
}
FORMS = {
    "classes": Form(partial(_row, _class), _CLASSES | {"logits": "logits"}, guess=_guess),
    "class_sets": Form(partial(_row, _classes), _CLASSES, guess=_guess),
    "scores": Form(partial(_row, _score), _SCORES, guess=_guess),
    "similar": Form(
        partial(_row, _score), _SCORES, ("text_field",), guess=_guess, since_version_2=_RETRIEVAL
    ),
    "rankings": Form(
        partial(_row, _relevance), _CLASSES | _ANSWERS, ("text_field", "pair_field", "label_field")
    ),
    "rewrites": Form(
        partial(_row, _target),
        _REWRITES,
        guess=lambda sample: ["text", "label"] if max(map(len, sample)) == 2 else None,
    ),
}
