"""Words with a tag each: in the rows of a table, or one to a line as CoNLL has them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

from pretrainer.core.errors import BadRecord, UserError
from pretrainer.data.discovery.corpus_files import CONLL_EXTENSIONS
from pretrainer.data.io.columns import field_name, same_names
from pretrainer.data.io.csv import first_lines
from pretrainer.data.io.text_stream import Text
from pretrainer.data.readers.tabular import SAMPLE_ROWS
from pretrainer.tasks.data import item
from pretrainer.tasks.data.classification import named
from pretrainer.tasks.data.item import Item
from pretrainer.tasks.data.reader import Form, Record, TaskReader

_USUAL = {
    "label_field": "label ner_tags tags labels ner",
    "text_field": "text_a tokens words text sentence",
    "id": "id idx index",
}
_TAG = re.compile(r"O$|[BIMES][-_]")
_WORDS = {*_USUAL["text_field"].split(), "token", "word"}
_TAGS = {*_USUAL["label_field"].split(), "tag"}
_SENTENCE = re.compile(r"\s*sent(ence)?[ _](id|#|number)\s*", re.I)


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
            raise BadRecord("wrong number of tags", problem)
        if not words:
            reader.skips.skip("empty", place)
            return
    if "tag_lines" in reader.notes:
        facts["lines"] = reader.notes["tag_lines"]
    yield Item(place, [" ".join(words)], facts)


def _cells(line: str) -> list[str]:
    cells = line.rstrip("\t ").split("\t") if "\t" in line else line.split(" ")
    return [cell.strip(" ") for cell in cells if cell.strip(" ")]


def _columns(names: Sequence[str], width: int) -> tuple[int, int]:
    plain = list(map(field_name, names))
    word, tag = (
        next((n for n, name in enumerate(plain) if name in known), usual)
        for known, usual in ((_WORDS, 0), (_TAGS, width - 1))
    )
    return word, tag


def _numbers_sentences(names: list[str]) -> bool:
    return any(map(_SENTENCE.fullmatch, names)) and bool(_WORDS & {*map(field_name, names)})


def _numbered(reader: TaskReader, text: Text) -> Iterator[tuple[str, Any]]:
    """A word in each row, beside the number of its sentence, which only its first row needs."""
    rows = reader.rows(text, reader.file.format or "text")
    for place, names in rows:
        if _numbers_sentences(names):
            break
        reader.skips.skip("above the header", place)
    else:
        raise UserError(f"{text.name}: cannot split its header. Set data.delimiter.")
    (word, tag), current = _columns(names, len(names)), ""
    column = next(n for n, name in enumerate(names) if _SENTENCE.fullmatch(name))

    def sentence(row: tuple[str, list[str]]) -> str:
        nonlocal current
        if len(row[1]) <= max(word, tag, column):
            raise UserError(
                f"{row[0]}: {len(row[1])} column(s) where {len(names)} are expected. Correct the "
                "row."
            )
        return (current := row[1][column].strip() or current)

    for _, group in groupby((x for x in rows if not same_names(x[1], names)), sentence):
        reader.notes["tag_lines"], cells = map(list, zip(*group, strict=True))
        yield (
            reader.notes["tag_lines"][0],
            {"tokens": [x[word].strip(" ") for x in cells], "tags": [x[tag] for x in cells]},
        )


def _sentences(reader: TaskReader, text: Text, width: int) -> Iterator[tuple[str, Any]]:
    """The word is in the first column and the tag in the last, unless the columns have names."""
    first = _cells(next(iter(text.lines()), ""))
    headed = _is_header(first)
    word, tag = _columns(reader.reading.columns or first * headed, width)
    rows: list[tuple[int, list[str]]] = []
    for number, line in chain(enumerate(text.lines(), 1), [(0, "")]):
        cells = _cells(line)
        remark = line.startswith("# ") and " = " in line and not rows
        if remark or line.startswith("-DOCSTART-") or (headed and same_names(cells, first)):
            continue
        if cells:
            rows.append((number, cells))
        elif odd := next(((n, x) for n, x in rows if len(x) != width), None):
            problem = f"{len(odd[1])} column(s) where {width} are expected. Give the word one tag"
            reader.skips.reject("wrong number of tags", f"{text.name}, line {odd[0]}", problem)
            rows = []
        elif rows:
            reader.notes["tag_lines"] = [f"{text.name}, line {n}" for n, _ in rows]
            columns = {"tokens": [x[word] for _, x in rows], "tags": [x[tag] for _, x in rows]}
            yield reader.notes["tag_lines"][0], columns
            rows = []


def _is_header(cells: list[str]) -> bool:
    names = set(map(field_name, cells))
    return bool(names & _WORDS and names & _TAGS)


def _conll(reader: TaskReader, text: Text) -> Iterator[tuple[str, Any]] | None:
    """Return nothing for a table, whose rows have several words, or for lines of plain text."""
    lines = [line for _, line in first_lines(text, SAMPLE_ROWS)]
    rows = [_cells(x) for x in lines if not x.startswith(("# ", "-DOCSTART-"))]
    split = [re.split(r"[\t,;]", line.replace('"', "")) for line in lines]
    at = next((n for n, cells in enumerate(split) if _numbers_sentences(cells)), None)
    if at is not None:
        spaced = [any(" " in x.strip() for x in cells[1:]) for cells in split[at + 1 :]]
        if 10 * sum(spaced) <= len(spaced):
            return _numbered(reader, text)
    if rows and len(rows[0]) < len(split[0]) and _is_header(split[0]):  # split by another mark
        return None
    if not rows or reader.file.format == "csv" or "text_a" in map(field_name, rows[0]):
        return None
    if 10 * sum(" " in "".join(cells) for cells in rows) > len(rows):
        return None
    width = Counter(map(len, rows)).most_common(1)[0][0]
    tagged = reader.answered or 2 * sum(bool(_TAG.match(cells[-1])) for cells in rows) > len(rows)
    columns = width > 1 and (tagged or "\t" in lines[0])
    if width > 2 and not reader.reading.columns and all(cells[0].isdecimal() for cells in rows):
        raise UserError(
            f"{text.name}: the first column has numbers, and not words. Name the columns in their "
            "order, as in 'data.columns=[number, word, tag]'."
        )
    by_name = not reader.answered and text.name.lower().endswith(CONLL_EXTENSIONS)
    return _sentences(reader, text, width) if columns or by_name else None


FORM = Form(
    _sentence,
    _USUAL,
    lists=("tokens", "words"),
    guess=lambda sample: ["text", "label"] if max(map(len, sample)) == 2 else None,
    lines=_conll,
)
