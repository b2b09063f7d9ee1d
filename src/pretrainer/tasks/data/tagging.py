"""Parses token classification data: a sentence per row, or a word per line as in CoNLL."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

from pretrainer.core.errors import BadRecord, UserError
from pretrainer.data.io.columns import normalize_name, repeats_header
from pretrainer.data.io.csv import first_lines
from pretrainer.data.io.formats import CONLL_EXTENSIONS
from pretrainer.data.io.text_stream import TextSource
from pretrainer.data.readers.tabular import SAMPLE_ROWS
from pretrainer.tasks.data import item
from pretrainer.tasks.data.classification import label_name
from pretrainer.tasks.data.item import Item
from pretrainer.tasks.data.reader import Record, TaskParser, TaskReader, guess_text_and_label

_COLUMNS = {
    "label_field": "label ner_tags tags labels ner",
    "text_field": "text_a tokens words text sentence",
    "id": "id idx index",
}
_TAG = re.compile(r"O$|[BIMES][-_]")
_WORD_COLUMNS = {*_COLUMNS["text_field"].split(), "token", "word"}
_TAG_COLUMNS = {*_COLUMNS["label_field"].split(), "tag"}
_SENTENCE_COLUMN = re.compile(r"\s*sent(ence)?[ _](id|#|number)\s*", re.I)


def _parse_words(value: Any) -> list[str]:
    """Return a list of words, splitting only at ASCII spaces, since other spaces can be words."""
    words = (
        value
        if isinstance(value, list)
        else item.require_text(value, "the words", blank=True).split(" ")
    )
    return [
        item.require_text(x, "a word", blank=True) for x in words if x or isinstance(value, list)
    ]


def _parse_sentence(reader: TaskReader, record: Record, place: str) -> Iterator[Item]:
    words = _parse_words(record["text_field"])
    facts: dict[str, Any] = {"words": words}
    if reader.answered:
        facts["labels"] = [
            label_name(reader, tag) for tag in item.parse_list(record["label_field"])
        ]
        if len(facts["labels"]) != len(words):
            problem = f"{len(words)} words have {len(facts['labels'])} tags. Give each word one"
            raise BadRecord("wrong number of tags", problem)
        if not words:
            reader.skips.skip("empty", place)
            return
    if "tag_lines" in reader.file_state:
        facts["lines"] = reader.file_state["tag_lines"]
    yield Item(place, [" ".join(words)], facts)


def _split_line(line: str) -> list[str]:
    cells = line.rstrip("\t ").split("\t") if "\t" in line else line.split(" ")
    return [cell.strip(" ") for cell in cells if cell.strip(" ")]


def _word_and_tag_columns(names: Sequence[str], num_columns: int) -> tuple[int, int]:
    """Return the positions of the word and the tag: by name, or else the first and the last."""
    normalized = list(map(normalize_name, names))
    word = next((i for i, name in enumerate(normalized) if name in _WORD_COLUMNS), 0)
    tag = next((i for i, name in enumerate(normalized) if name in _TAG_COLUMNS), num_columns - 1)
    return word, tag


def _has_sentence_ids(names: list[str]) -> bool:
    return any(map(_SENTENCE_COLUMN.fullmatch, names)) and bool(
        _WORD_COLUMNS & {*map(normalize_name, names)}
    )


def _read_by_sentence_id(reader: TaskReader, text: TextSource) -> Iterator[tuple[str, Any]]:
    """Read a table with a word per row and a sentence id. A blank id repeats the one above."""
    rows = reader.rows(text, reader.file.format or "text")
    for place, names in rows:
        if _has_sentence_ids(names):
            break
        reader.skips.skip("above the header", place)
    else:
        raise UserError(f"{text.name}: cannot split its header. Set data.delimiter.")
    word, tag = _word_and_tag_columns(names, len(names))
    current = ""
    column = next(n for n, name in enumerate(names) if _SENTENCE_COLUMN.fullmatch(name))

    def sentence_id(row: tuple[str, list[str]]) -> str:
        nonlocal current
        if len(row[1]) <= max(word, tag, column):
            raise UserError(
                f"{row[0]}: {len(row[1])} column(s) where {len(names)} are expected. Correct the "
                "row."
            )
        current = row[1][column].strip() or current
        return current

    for _, group in groupby((x for x in rows if not repeats_header(x[1], names)), sentence_id):
        reader.file_state["tag_lines"], cells = map(list, zip(*group, strict=True))
        yield (
            reader.file_state["tag_lines"][0],
            {"tokens": [x[word].strip(" ") for x in cells], "tags": [x[tag] for x in cells]},
        )


def _read_conll(
    reader: TaskReader, text: TextSource, num_columns: int
) -> Iterator[tuple[str, Any]]:
    """Read a CoNLL file, which has a word per line and a blank line after each sentence."""
    first = _split_line(next(iter(text.lines()), ""))
    has_header = _is_header(first)
    word, tag = _word_and_tag_columns(
        reader.reading.columns or (first if has_header else []), num_columns
    )
    rows: list[tuple[int, list[str]]] = []
    for number, line in chain(enumerate(text.lines(), 1), [(0, "")]):
        cells = _split_line(line)
        is_comment = line.startswith("# ") and " = " in line and not rows
        if (
            is_comment
            or line.startswith("-DOCSTART-")
            or (has_header and repeats_header(cells, first))
        ):
            continue
        if cells:
            rows.append((number, cells))
        elif bad_row := next(((n, x) for n, x in rows if len(x) != num_columns), None):
            problem = (
                f"{len(bad_row[1])} column(s) where {num_columns} are expected. "
                "Give the word one tag"
            )
            reader.skips.reject("wrong number of tags", f"{text.name}, line {bad_row[0]}", problem)
            rows = []
        elif rows:
            reader.file_state["tag_lines"] = [f"{text.name}, line {n}" for n, _ in rows]
            columns = {"tokens": [x[word] for _, x in rows], "tags": [x[tag] for _, x in rows]}
            yield reader.file_state["tag_lines"][0], columns
            rows = []


def _is_header(cells: list[str]) -> bool:
    names = set(map(normalize_name, cells))
    return bool(names & _WORD_COLUMNS and names & _TAG_COLUMNS)


def _read_word_per_line(reader: TaskReader, text: TextSource) -> Iterator[tuple[str, Any]] | None:
    """Read a file that has a word per line. Return None if it has a sentence per line instead."""
    lines = [line for _, line in first_lines(text, SAMPLE_ROWS)]
    rows = [_split_line(x) for x in lines if not x.startswith(("# ", "-DOCSTART-"))]
    split = [re.split(r"[\t,;]", line.replace('"', "")) for line in lines]
    header = next((n for n, cells in enumerate(split) if _has_sentence_ids(cells)), None)
    if header is not None:
        has_spaces = [any(" " in x.strip() for x in cells[1:]) for cells in split[header + 1 :]]
        if 10 * sum(has_spaces) <= len(has_spaces):
            return _read_by_sentence_id(reader, text)
    # A header that only another delimiter splits belongs to an ordinary table.
    if rows and len(rows[0]) < len(split[0]) and _is_header(split[0]):
        return None
    if not rows or reader.file.format == "csv" or "text_a" in map(normalize_name, rows[0]):
        return None
    if 10 * sum(" " in "".join(cells) for cells in rows) > len(rows):
        return None
    num_columns = Counter(map(len, rows)).most_common(1)[0][0]
    tagged = reader.answered or 2 * sum(bool(_TAG.match(cells[-1])) for cells in rows) > len(rows)
    has_columns = num_columns > 1 and (tagged or "\t" in lines[0])
    if (
        num_columns > 2
        and not reader.reading.columns
        and all(cells[0].isdecimal() for cells in rows)
    ):
        raise UserError(
            f"{text.name}: the first column has numbers, and not words. Name the columns in their "
            "order, as in 'data.columns=[number, word, tag]'."
        )
    has_conll_extension = not reader.answered and text.name.lower().endswith(CONLL_EXTENSIONS)
    return _read_conll(reader, text, num_columns) if has_columns or has_conll_extension else None


PARSER = TaskParser(
    _parse_sentence,
    _COLUMNS,
    list_fields=("tokens", "words"),
    guess_columns=guess_text_and_label,
    read_lines=_read_word_per_line,
)
