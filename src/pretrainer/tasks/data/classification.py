"""Parses task tables: one or two texts per row, with classes, a score or a target text."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pretrainer.core.errors import BadRecord
from pretrainer.data.io.columns import MIN_SAMPLE_ROWS, USUAL_COLUMNS
from pretrainer.data.readers.tabular import parse_number
from pretrainer.tasks.data import item
from pretrainer.tasks.data.item import Item
from pretrainer.tasks.data.reader import Record, TaskParser, TaskReader, guess_text_and_label

_LABELLED = USUAL_COLUMNS["labelled"]
_TEXT_COLUMNS = {
    "text_field": f"{_LABELLED['text_field']} #1_string sent0 query",
    "pair_field": f"{_LABELLED['pair_field']} #2_string sent1",
}
_ID_COLUMN = {"id": "id idx index"}
_CLASS_COLUMNS = {
    "label_field": f"{_LABELLED['label_field']} is_duplicate quality",
    **_TEXT_COLUMNS,
    **_ID_COLUMN,
}
_SCORE_COLUMNS = {
    "label_field": "label score similarity_score relatedness_score target y",
    **_TEXT_COLUMNS,
    **_ID_COLUMN,
}
_RETRIEVAL_COLUMNS = {
    "text_field": f"anchor query {_TEXT_COLUMNS['text_field']}",
    "pair_field": f"{_TEXT_COLUMNS['pair_field']} positive pos passage document answer text",
}
_NUMBERS = re.compile(r"-?\d+([.,] ?\d+)*")
_TOTAL = re.compile(r"((grand )?totals?|sum|average|mean|[合總总][計计]|平均):?", re.I)
_RELEVANT = {"0": "0", "1": "1", "false": "0", "true": "1"}


def _guess_columns(sample: list[list[str]]) -> list[str] | None:
    """Guess the column names of a table with no header, or return None.

    Text columns have spaces or non-ASCII characters. The label is the one other column whose values
    repeat.
    """
    num_columns = max(map(len, sample))
    columns = [[row[n].strip() for row in sample if n < len(row)] for n in range(num_columns)]

    def share(test: Callable[[str], Any], cells: list[str]) -> float:
        return sum(bool(test(cell)) for cell in cells) / len(sample)

    def repeats(cells: list[str]) -> bool:
        return len(sample) < 4 * MIN_SAMPLE_ROWS or 2 * len(set(cells)) <= len(cells)

    numeric = [n for n, x in enumerate(columns) if share(_NUMBERS.fullmatch, x) > 0.9]
    share_of_text = partial(
        share, lambda cell: " " in cell or (len(cell) > 4 and not cell.isascii())
    )
    texts = [n for n, x in enumerate(columns) if n not in numeric and share_of_text(x) > 0.5]
    others = [n for n in range(num_columns) if n not in texts]
    labels = others if len(others) == 1 else [n for n in others if repeats(columns[n])]
    labels = labels if len(labels) == 1 else [n for n in labels if n in numeric]
    if len(texts) not in (1, 2) or (others and len(labels) != 1):
        return None
    names = dict(zip(texts, ("text", "text_b"), strict=False)) | dict.fromkeys(labels, "label")
    return [names.get(n, f"other{n}") for n in range(num_columns)]


def _is_total(reader: TaskReader, text: str, score: float) -> bool:
    """Return whether a row is a spreadsheet's "Total" row, with the sum or mean of those above."""
    total, count = reader.file_state.get("scores", (0.0, 0))
    sums = (total, total / count) if count > 1 and _TOTAL.fullmatch(text) else ()
    if any(math.isclose(score, x, rel_tol=1e-3, abs_tol=0.005) for x in sums):
        return True
    reader.file_state["scores"] = total + score, count + 1
    return False


def _parse_row(
    parse_label: Callable[[TaskReader, Record], dict[str, Any]],
    reader: TaskReader,
    record: Record,
    place: str,
) -> Iterator[Item]:
    """Yield the item in a row. `parse_label` returns the facts about its label."""
    first, second = (
        item.require_text(record.get(x), "a text", blank=True).strip() for x in _TEXT_COLUMNS
    )
    # Cross-validation writes features for every row, so it keeps the empty ones.
    if not first and reader.answered and not reader.reading.folds:
        reader.skips.skip("empty", place)
        return
    facts = parse_label(reader, record) if reader.answered else {}
    if "score" in facts and _is_total(reader, first, facts["score"]):
        reader.skips.skip("a total of the scores", place)
        return
    if record.get("id") not in (None, ""):
        facts["id"] = item.require_text(record["id"], "the id")
    yield Item(place, [first, second] if second else [first], facts, facts.get("target"))


def label_name(reader: TaskReader, value: Any) -> str:
    """Return a label, converted from a class id to its name if the file lists class names."""
    label = item.require_label(value)
    names = reader.class_names
    if names and not (label.isdecimal() and int(label) < len(names)):
        raise BadRecord("no label", f"the label {label} is none of the file's classes. Correct it")
    return names[int(label)] if names else label


def _parse_logits(record: Record) -> dict[str, Any]:
    """Parse a teacher's logits for distillation, if the record has them."""
    if not (given := record.get("logits")):
        return {}
    numbers = item.parse_list(given, "," if str(given).startswith("[") else None)
    return {"logits": [parse_number(x, "logits") for x in numbers]}


def _parse_class(reader: TaskReader, record: Record) -> dict[str, Any]:
    return {"labels": [label_name(reader, record["label_field"])]} | _parse_logits(record)


def _parse_classes(reader: TaskReader, record: Record) -> dict[str, Any]:
    """Parse a multi-label cell: a list of labels, or a multi-hot vector of 0s and 1s."""
    cell = record["label_field"]
    is_spaced = isinstance(cell, str) and re.fullmatch(r"[\d.\s]+", cell.strip("[] "))
    labels = cell.strip("[] ").split() if is_spaced else item.parse_list(cell, ",")
    flags = [item.require_label(label).removesuffix(".") for label in labels]
    if {*flags} <= {"0", "1"} and len(flags) > len({*flags}):
        if len(flags) == 2:
            raise BadRecord("no label", "two marks cannot be told from two labels. List the labels")
        labels = [number for number, flag in enumerate(flags) if flag == "1"]
    return {"labels": list(dict.fromkeys(label_name(reader, label) for label in labels))}


def _parse_score(reader: TaskReader, record: Record) -> dict[str, Any]:
    if "label_field" not in record:
        return {}
    return {"score": parse_number(record["label_field"], "the label")}


def _parse_relevance(reader: TaskReader, record: Record) -> dict[str, Any]:
    """Parse a 0 or 1 relevance label, and group the row with the others for its question."""
    if (label := item.require_label(record["label_field"]).lower()) not in _RELEVANT:
        raise BadRecord("no label", f"the label {label!r:.40} is neither 0 nor 1. Correct it")
    question = (
        item.require_label(record["qid"]) if "qid" in record else record["text_field"].strip()
    )
    return {"labels": [_RELEVANT[label]], "group": question} | _parse_logits(record)


def _parse_target(reader: TaskReader, record: Record) -> dict[str, Any]:
    return {"target": item.require_text(record["label_field"], "the target").strip()}


_RANKING_COLUMNS = {
    "pair_field": f"{_TEXT_COLUMNS['pair_field']} answer passage",
    "qid": "qid question_id",
    "logits": "logits",
}
_REWRITE_COLUMNS = {
    "label_field": "label target tgt output targets completion response answer summary",
    "text_field": USUAL_COLUMNS["pairs"]["text_field"],
    "pair_field": "text_b",
    **_ID_COLUMN,
}
PARSERS = {
    "classes": TaskParser(
        partial(_parse_row, _parse_class),
        _CLASS_COLUMNS | {"logits": "logits"},
        guess_columns=_guess_columns,
    ),
    "class_sets": TaskParser(
        partial(_parse_row, _parse_classes), _CLASS_COLUMNS, guess_columns=_guess_columns
    ),
    "scores": TaskParser(
        partial(_parse_row, _parse_score), _SCORE_COLUMNS, guess_columns=_guess_columns
    ),
    "similar": TaskParser(
        partial(_parse_row, _parse_score),
        _SCORE_COLUMNS,
        ("text_field",),
        guess_columns=_guess_columns,
        columns_since_v2=_RETRIEVAL_COLUMNS,
    ),
    "rankings": TaskParser(
        partial(_parse_row, _parse_relevance),
        _CLASS_COLUMNS | _RANKING_COLUMNS,
        ("text_field", "pair_field", "label_field"),
    ),
    "rewrites": TaskParser(
        partial(_parse_row, _parse_target), _REWRITE_COLUMNS, guess_columns=guess_text_and_label
    ),
}
