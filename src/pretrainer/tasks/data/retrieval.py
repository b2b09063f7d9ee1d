"""Parses retrieval data: queries with relevant passages, hard negatives or relevance labels.

An item is a query and one relevant passage, followed by any negatives. A passage that is labelled
as not relevant makes an item with negatives only.
"""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pretrainer.core.errors import BadRecord, UserError
from pretrainer.data.io.columns import MIN_SAMPLE_ROWS, normalize_name
from pretrainer.data.io.record_filter import unused_field_error
from pretrainer.data.readers.base import Candidate, content_digest
from pretrainer.data.readers.tabular import normalize_label
from pretrainer.data.readers.unused_fields import NEGATIVES
from pretrainer.tasks.data.item import Item, require_text
from pretrainer.tasks.data.qa import flatten_questions
from pretrainer.tasks.data.reader import Record, TaskParser, TaskReader

NO_PASSAGE = 0  # in place of the id of an item's relevant passage, if it has none

_COLUMNS = {
    "text_field": "query question anchor queries questions query_text question_text text_a "
    "sentence1 question1 sent0 text1 premise q 問題 问题 質問",
    "pair_field": "positive positives pos positive_passages positive_passage positive_ctxs "
    "positive_context positive_document positive_text pos_text pos_doc positive_1 passage passages "
    "context contexts document documents doc docs paragraph passage_text document_text answer "
    "text_b sentence2 question2 sent1 text2 hypothesis response text content body 答案 回答",
    "label_field": "label labels relevance relevant is_relevant score scores",
    "id": "id query_id qid idx index",
    "short_answers": "answers",  # of SQuAD and DPR, which only say whether there is an answer
    "is_impossible": "is_impossible",
}
_MORE_POSITIVES = re.compile(r"pos(itive)?_?\d+")
_LABEL = re.compile(
    r"(?!(pos|neg)(itive|ative)?s?_)(\w+_)?(labels?|scores?|rel|relevan(t|ce|cy)|similarity|grade"
    r"|rating|judge?ment|match|selected|clicked|correct|duplicate|is_positive)"
)
_RELEVANT = {
    **dict.fromkeys(("true", "yes", "relevant", "positive"), True),
    **dict.fromkeys(("false", "no", "irrelevant", "not-relevant", "negative"), False),
}
_ID_NAME = re.compile(r"(\w+_|q|p|doc)?ids?")
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_SERIALIZED = re.compile(r"""\[\s*(['"{].*['"}]\s*)?\]|\{['"](title|text|docid)['"].*\}""", re.S)


def text_id(text: str) -> int:
    """Return a positive 63-bit id, which is the same for copies of a text."""
    return content_digest(text) >> 1 or 1


def _parse_cell(cell: str) -> Any:
    """Parse a list or an object that JSON, pandas or NumPy has written into a table's cell."""
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        if not _QUOTED.sub("", cell[1:-1]).replace(",", "").strip():  # NumPy writes no commas
            return [ast.literal_eval(entry) for entry in _QUOTED.findall(cell)]
        return ast.literal_eval(re.sub(r"\}\s*\n\s*\{", "}, {", cell))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        problem = f"cannot read the list {cell!r:.40}. Write it as JSON"
        raise BadRecord("not text", problem) from None


def _passage(value: Any) -> str:
    """Return a passage's text, which is "" if it is missing. A title goes before the text."""
    if isinstance(value, dict):
        key = next((x for x in ("text", "contents", "content", "passage") if x in value), None)
        if key is None:
            raise BadRecord("missing field", f"the passage {value!r:.40} has no `text`. Add it")
        title = require_text(value.get("title"), "a title", blank=True).strip()
        return f"{title} {_passage(value[key])}".strip()
    if value is None or value != value:  # pandas writes NaN for a missing value
        return ""
    if not isinstance(value, str):
        raise BadRecord("not text", f"expected a passage's text, not {value!r:.40}. Correct it")
    return require_text(value, "a passage", blank=True).strip()


def _passages(reader: TaskReader, value: Any) -> list[str]:
    if reader.file_state.get("is_table") and _SERIALIZED.fullmatch(str(value).strip()):
        value = _parse_cell(value.strip())
    return list(map(_passage, value if isinstance(value, list) else [value]))


def _is_relevant(label: Any, name: str, place: str) -> bool:
    text = normalize_name(normalize_label(label) or "").replace("_", "-")
    if text in _RELEVANT:
        return _RELEVANT[text]
    if _NUMBER.fullmatch(text):
        if (number := float(text.replace(",", "."))) in (1, 0, -1):
            return number == 1
        # Skipping such rows would leave the 0s and 1s of another scale.
        why = f"holds {text:.20}, which does not say whether the passage is relevant"
        error = unused_field_error(place, name, why, "Change it to 1 (relevant) or 0")
        raise UserError(f"{error} Every passage then counts as relevant.")
    raise BadRecord("no label", f"the label {label!r:.40} is neither 0 nor 1. Correct it")


def _labels(record: Record, count: int, name: str, place: str) -> list[bool]:
    """Return whether each of the `count` passages of a record is relevant."""
    answers = record.get("short_answers")
    has_no_answer = isinstance(answers, dict) and answers.get("text") == []  # as in `datasets`
    if has_no_answer or str(record.get("is_impossible")).lower() in ("true", "1"):  # SQuAD 2
        return [False] * count
    labels = record.get("label_field", True)
    if isinstance(labels, str) and labels.lstrip().startswith("["):
        labels = labels.strip("[] ").replace(",", " ").split()
    labels = labels if isinstance(labels, list) else [labels] * count
    relevant = [_is_relevant(label, name, place) for label in labels]
    if len(relevant) != count:
        problem = f"{count} passage(s) have {len(labels)} labels. Give each passage one"
        raise BadRecord("no label", problem)
    return relevant


def _item(place: str, query: str, positive: str | None, negatives: Sequence[str]) -> Item:
    texts = [query, positive, *negatives] if positive else [query, *negatives]
    pair = [text_id(query), text_id(positive) if positive else NO_PASSAGE]
    # The texts are kept, because a prefix must be tokenized together with its text.
    return Item(place, texts, {"pair": pair, "texts": texts})


def _refuse_ids(reader: TaskReader, passages: Sequence[str], place: str) -> None:
    """Raise an error if a file begins with passages that are all numbers, as ids in a CSV are."""
    state = reader.file_state
    if reader.reading.pair_field != "auto" or state.get("has_words"):
        return
    if not all(passage.isdecimal() for passage in passages if passage):
        state["has_words"] = True
    elif any(passages):
        state["numbers"] = state.get("numbers", 0) + 1
        if state["numbers"] == MIN_SAMPLE_ROWS:
            raise UserError(
                f"{place}: the passages so far are all numbers, which look like ids. Replace them "
                "with their texts, or name their field with data.pair_field if they are the texts."
            )


def _parse_record(reader: TaskReader, record: Record, place: str) -> Iterator[Item]:
    query = require_text(record["text_field"], "the query", blank=True).strip()
    passages = _passages(reader, record["pair_field"])
    negatives: list[str] = []
    for role, value in record.items():
        if role.startswith("positive "):
            passages += filter(None, _passages(reader, value))
        elif role.startswith("negative "):
            negatives += filter(None, _passages(reader, value))
    if not reader.answered:  # `predict` scores all passages of a record, in one row
        item = _item(place, query, None, [*(passages or [""]), *negatives])
        if record.get("id") not in (None, ""):
            item.facts["id"] = require_text(record["id"], "the id")
        yield item
        return
    if not (query and (any(passages) or negatives)):
        reader.skips.skip("empty", place)
        return
    _refuse_ids(reader, passages, place)
    label_name = reader.file_state.get("label_name")
    if label_name and "label_field" not in record:
        raise BadRecord("missing field", f"the record has no field {label_name!r}. Add it")
    positives: list[str] = []
    labels = _labels(record, len(passages), label_name or "", place)
    for passage, is_relevant in zip(passages, labels, strict=True):
        if passage:
            (positives if is_relevant else negatives).append(passage)
    # The first item stores the negatives. The others find them there, by their query.
    for number, positive in enumerate([*dict.fromkeys(positives)] or [""]):
        yield _item(place, query, positive, [] if number else [*dict.fromkeys(negatives)])


def _flatten(place: str, record: Any) -> Iterator[tuple[str, Any]]:
    """Flatten SQuAD's nested questions, and MS MARCO's object of passages and labels."""
    match record:
        case {"passages": {"passage_text": list(texts), "is_selected": list(labels)}}:
            yield place, record | {"passages": texts, "label": labels}
        case _:
            yield from flatten_questions(place, record)


def _guess_columns(sample: list[list[str]]) -> list[str] | None:
    """Name a query, a passage and negatives, or a last column of labels.

    Return None if a column looks like ids or categories.
    """
    names = ["query", "positive", *(f"negative_{n}" for n in range(1, max(map(len, sample)) - 1))]
    columns = [[row[n].strip() for row in sample if n < len(row)] for n in range(len(names))]
    last = [cell for cell in columns[-1] if cell]
    if len(names) > 2 and all(_NUMBER.fullmatch(x) or x.lower() in _RELEVANT for x in last):
        names[-1] = "label"
    for name, cells in zip(names, columns, strict=True):
        words = [cell for cell in cells if cell.isascii() and " " not in cell]
        has_digits = sum(any(map(str.isdigit, cell)) for cell in words) > len(cells) / 2
        if name != "label" and (has_digits or (name != "query" and len(words) == len(cells))):
            return None
        is_category = len(cells) >= MIN_SAMPLE_ROWS and 4 * len(set(cells) - {""}) <= len(cells)
        if name.startswith("negative") and is_category and max(map(len, cells)) <= 40:
            return None
    return names


class RetrievalReader(TaskReader):
    """A task reader whose records may have any number of columns of passages."""

    example_columns = ("query", "positive")

    @property
    def row_description(self) -> str:
        return "a query and a passage"

    def candidates(self) -> Iterator[Candidate[Any]]:
        """Yield the items. Two are copies if they have the same pair, whatever their negatives."""
        return (Candidate(x, content_digest(*x.texts[:2]), x.size) for x in self)

    def _read_table(self, text: Any, file_format: str) -> Iterator[tuple[str, Any]]:
        self.file_state["is_table"] = True
        return super()._read_table(text, file_format)

    def _usual_columns(self, names: Sequence[str]) -> dict[str, str]:
        usual = dict(_COLUMNS)
        normalized = list(map(normalize_name, names))
        # These two names mean a passage only where nothing else does.
        if not set(normalized).intersection(usual["pair_field"].split()):
            usual["pair_field"] += " a answers" if "q" in normalized else " answers"
        for name in normalized:
            if NEGATIVES.fullmatch(name):
                usual[f"negative {name}"] = name
            elif _MORE_POSITIVES.fullmatch(name):
                usual["pair_field"] += f" {name}"
                usual[f"positive {name}"] = name
            elif _LABEL.fullmatch(name):
                usual["label_field"] += f" {name}"
        return usual

    def _choose_columns(self, names: tuple[str, ...], place: str) -> None:
        if len(names) == 1:
            raise UserError(
                f"{place}: a record needs a query and a passage. Add the other column, or get each "
                "text's vector from `pretrainer embed`."
            )
        super()._choose_columns(names, place)
        roles = self._roles[names]
        for key in self.required_roles:
            name = normalize_name(roles[key])
            is_unfit = _ID_NAME.fullmatch(name) or _LABEL.fullmatch(name)
            if is_unfit and getattr(self.reading, key) == "auto":
                raise UserError(
                    f"{place}: the field {roles[key]!r} does not seem to hold text. Give each "
                    f"record the texts of its query and passage, or set data.{key}={name}."
                )
        if "label_field" in roles:
            self.file_state["label_name"] = roles["label_field"]


PARSER = TaskParser(
    _parse_record,
    _COLUMNS,
    required_roles=("text_field", "pair_field"),
    list_fields=("paragraphs", "qas", "query", "question", "anchor"),
    unnest=_flatten,
    guess_columns=_guess_columns,
)
