"""Words with a tag each: in the rows of a table, or one to a line as CoNLL has them."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from pretrainer.data.columns import field_name
from pretrainer.data.lines import Text
from pretrainer.data.locate import CONLL_ENDINGS
from pretrainer.data.tables import SAMPLE_ROWS
from pretrainer.data.tasks import item
from pretrainer.data.tasks.item import Item
from pretrainer.data.tasks.reader import Form, Record, TaskReader
from pretrainer.data.tasks.sentences import named
from pretrainer.data.turns import Unusable

_USUAL = {
    "label_field": "label ner_tags tags labels ner",
    "text_field": "text_a tokens words text sentence",
    "id": "id idx index",
}
_TAG = re.compile(r"O$|[BIMES][-_]")
_HEADERS = {*_USUAL["text_field"].split(), "token", "word"}


def _words(value: Any) -> list[str]:
    """Only spaces divide, since a no-break or an ideographic space may be a word of its own."""
    words = (
        value if isinstance(value, list) else item.text(value, "the words", blank=True).split(" ")
    )
    return [item.text(x, "a word", blank=True) for x in words if x or isinstance(value, list)]


def _sentence(reader: TaskReader, record: Record, place: str) -> Iterator[Item]:
    words = _words(record["text_field"])
    facts: dict[str, Any] = {"words": words}
    if reader.answered:
        facts["labels"] = [named(reader, tag) for tag in item.listed(record["label_field"])]
        if len(facts["labels"]) != len(words):
            problem = f"{len(words)} words have {len(facts['labels'])} tags. Give each word one"
            raise Unusable("wrong number of tags", problem)
        if not words:
            reader.tally.skip("empty", place)
            return
    if "tag_lines" in reader.notes:
        facts["lines"] = reader.notes["tag_lines"]
    yield Item(place, [" ".join(words)], facts)


def _cells(line: str) -> list[str]:
    cells = line.rstrip("\t ").split("\t") if "\t" in line else line.split(" ")
    return [cell.strip(" ") for cell in cells if cell.strip(" ")]


def _sentences(reader: TaskReader, text: Text, width: int) -> Iterator[tuple[str, Any]]:
    """The word is in the first column and the tag in the last, unless `data.columns` says."""
    names = list(map(field_name, reader.reading.columns or ()))
    word, tag = (
        next((n for n, name in enumerate(names) if name in known), usual)
        for known, usual in ((_HEADERS, 0), (("tag", *_USUAL["label_field"].split()), width - 1))
    )
    rows: list[tuple[int, list[str]]] = []
    for number, line in chain(enumerate(text.lines(), 1), [(0, "")]):
        cells = _cells(line)
        remark = line.startswith("# ") and " = " in line and not rows
        if remark or line.startswith("-DOCSTART-") or (number == 1 and _is_header(cells)):
            continue
        if cells:
            rows.append((number, cells))
        elif odd := next(((n, x) for n, x in rows if len(x) != width), None):
            problem = f"{len(odd[1])} column(s) where {width} are expected. Give the word one tag"
            reader.tally.reject("wrong number of tags", f"{text.name}, line {odd[0]}", problem)
            rows = []
        elif rows:
            reader.notes["tag_lines"] = [f"{text.name}, line {n}" for n, _ in rows]
            columns = {"tokens": [x[word] for _, x in rows], "tags": [x[tag] for _, x in rows]}
            yield reader.notes["tag_lines"][0], columns
            rows = []


def _is_header(cells: list[str]) -> bool:
    names = set(map(field_name, cells))
    return bool(names & _HEADERS and names & {"tag", *_USUAL["label_field"].split()})


def _conll(reader: TaskReader, text: Text) -> Iterator[tuple[str, Any]] | None:
    """Return nothing for a table, whose rows have several words, or for lines of plain text."""
    lines = [x for x in islice(text.lines(), SAMPLE_ROWS) if x.strip()]
    rows = [_cells(x) for x in lines if not x.startswith(("# ", "-DOCSTART-"))]
    if not rows or reader.file.format == "csv" or "text_a" in map(field_name, rows[0]):
        return None
    if 10 * sum(" " in "".join(cells) for cells in rows) > len(rows):
        return None
    width = Counter(map(len, rows)).most_common(1)[0][0]
    tagged = reader.answered or 2 * sum(bool(_TAG.match(cells[-1])) for cells in rows) > len(rows)
    columns = width > 1 and (tagged or "\t" in lines[0])
    by_name = not reader.answered and text.name.lower().endswith(CONLL_ENDINGS)
    return _sentences(reader, text, width) if columns or by_name else None


FORM = Form(
    _sentence,
    _USUAL,
    lists=("tokens", "words"),
    guess=lambda sample: ["text", "label"] if max(map(len, sample)) == 2 else None,
    lines=_conll,
)
