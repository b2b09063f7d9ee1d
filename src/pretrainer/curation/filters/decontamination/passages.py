"""Reads every text of an evaluation file, whatever its format and its fields are."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from pretrainer.core.errors import UserError
from pretrainer.data.config import Format
from pretrainer.data.io.columns import normalize_name
from pretrainer.data.io.csv import (
    Header,
    declared_delimiter,
    first_lines,
    read_valid_rows,
    split_row,
    uses_quotes,
)
from pretrainer.data.io.formats import FORMATS, File
from pretrainer.data.io.text_stream import TextSource
from pretrainer.data.readers.tabular import SAMPLE_ROWS, TableReader

MAX_ANSWERS = 6  # the texts after a short question that it is joined with
MAX_QUESTION_CHARS = 100

_METADATA = re.compile(r"(.*_)?(ids?|idx|url|licen[cs]e|role)|from")
_QUESTION = re.compile(r"(.*_)?(question\d?|stem|query|prompt|instruction|problem|goal)")
# On their own, the short values of these fields are names and phrases that any text may hold.
_PHRASE = re.compile(
    r"(.*_)?(answer|choice|option|ending|distractor|candidate|alias|aliase|label|title|subject"
    r"|category|topic)s?(_?\w)?|[a-e]"
)
_TAG = re.compile(r"O|[BIMES][-_].+")
_ENDS_SENTENCE = re.compile(r"[.?!。？！][\"'”’」)]*\s*\Z")
# A JSON object with one of these fields is an item, and not a wrapper of items.
_ITEM_FIELDS = ("context", "passage", "article", "story", "question", "prompt", "text")


class Passage(NamedTuple):
    """A text of an evaluation item."""

    text: str
    places: list[str]  # its location, or that of each of its lines
    may_match_whole: bool = True  # whether it can match if it is shorter than an n-gram
    is_question: bool = False
    answers: tuple[str, ...] = ()  # the texts that may complete it


class _Value(NamedTuple):
    text: str
    path: str  # such as `paragraphs[2].context`
    names: tuple[str, ...]  # the last two field names of that path, normalized


def _strings(record: Any) -> Iterator[_Value]:
    """Yield the strings of a nested record in order."""
    pending: list[tuple[Any, str, tuple[str, ...]]] = [(record, "", ("", ""))]
    while pending:
        value, path, names = pending.pop()
        if isinstance(value, list) and names[-1] in ("tokens", "words"):
            value = " ".join(value) if all(isinstance(x, str) for x in value) else value
        if isinstance(value, str):
            if value.strip() and not _METADATA.fullmatch(names[-1]):
                yield _Value(value, path, names)
        elif isinstance(value, dict):
            for key, item in reversed(value.items()):
                pending.append((item, f"{path}.{key}", (names[-1], normalize_name(key))))
        elif isinstance(value, list | tuple):
            pending += [(value[i], f"{path}[{i}]", names) for i in reversed(range(len(value)))]


def _record_passages(place: str, values: list[_Value]) -> Iterator[Passage]:
    for index, (text, path, (outer, name)) in enumerate(values):
        name = outer if name in ("text", "value") else name
        is_question = bool(_QUESTION.fullmatch(name))
        is_url_or_path = " " not in text and "/" in text and text.isascii()
        answers: tuple[str, ...] = ()
        if len(text) <= MAX_QUESTION_CHARS and (is_question or text.rstrip()[-1] in "?？"):
            following = values[index + 1 : index + 1 + 2 * MAX_ANSWERS]
            answers = tuple(x.text for x in following if len(x.text) > 1)[:MAX_ANSWERS]
        if not is_url_or_path:
            where = f"{place} ({path.removeprefix('.')[-80:]})" if path else place
            yield Passage(text, [where], not _PHRASE.fullmatch(name), is_question, answers)


def _is_conll(text: TextSource) -> bool:
    rows = [line.split() for _, line in first_lines(text, SAMPLE_ROWS)]
    tagged = sum(1 < len(row) <= 4 and bool(_TAG.fullmatch(row[-1])) for row in rows)
    return 2 * tagged > len(rows)


def _paragraphs(text: TextSource) -> list[list[tuple[str, str]]]:
    """Return the (place, line) pairs of each run of lines between blank ones."""
    lines = ((f"{text.name}, line {n}", line) for n, line in enumerate(text.lines(), 1))
    runs = groupby(lines, lambda entry: bool(entry[1].strip()))
    return [list(run) for is_filled, run in runs if is_filled]


def _text_passages(text: TextSource) -> Iterator[Passage]:
    """Yield each paragraph, and each of its lines that is an item of its own."""
    paragraphs = _paragraphs(text)
    if _is_conll(text):
        for rows in paragraphs:
            yield Passage(" ".join(line.split()[0] for _, line in rows), [rows[0][0]])
        return
    # A list of items may have a stray blank line.
    is_list = len(paragraphs) == 1 or sum(map(len, paragraphs)) > 20 * len(paragraphs)
    for rows in paragraphs:
        starts_sentence = True
        for place, line in rows:
            ends_sentence = bool(_ENDS_SENTENCE.search(line[-20:]))
            if "\t" in line.strip() or is_list or (starts_sentence and ends_sentence):
                cells = [_Value(cell, "", ("", "")) for cell in line.split("\t") if cell.strip()]
                yield from _record_passages(place, cells)
            starts_sentence = ends_sentence
        yield Passage("\n".join(line for _, line in rows), [place for place, _ in rows])


class PassageReader(TableReader):
    """Reads all texts of a file. It needs no roles of columns, so it takes any table."""

    def passages(self, file: File) -> Iterator[Passage]:
        for source, file_format, text in self.open_files([file]):
            if text is None or FORMATS[file_format].has_records:
                records = self.values(source, file_format, text, "", _ITEM_FIELDS)
                for number, (place, record) in enumerate(records, 1):
                    if file_format == "json":  # a whole list may stand on one line
                        place = f"{place}, record {number}"
                    yield from _record_passages(place, list(_strings(record)))
            elif file_format == "text":
                yield from _text_passages(text)
            else:
                yield from self._table_passages(text, file_format)

    def _table_passages(self, text: TextSource, file_format: Format) -> Iterator[Passage]:
        """Yield the cells of every row. The first wide row may be a header, or an item too."""
        header = Header(self._delimiter(text, file_format), [], 0)
        reading = self.reading
        if reading.quoting == "auto" and file_format == "csv":
            reading = reading.replace(quoting=True)
        elif reading.quoting == "auto":
            reading = reading.replace(quoting=_has_quoted_cells(text, header.delimiter))
        names = list(reading.columns or ())
        for number, cells in read_valid_rows(text, header, reading, self.skips):
            record = [
                _Value(cell, "", ("", normalize_name(names[i]) if i < len(names) else ""))
                for i, cell in enumerate(cells)
                if cell.strip()
            ]
            record = [value for value in record if not _METADATA.fullmatch(value.names[-1])]
            yield from _record_passages(f"{text.name}, line {number}", record)
            if not names and len(record) > 1:
                is_header = all(len(cell.split()) <= 3 and len(cell) < 30 for cell in cells)
                names = cells if is_header else [""]

    def _delimiter(self, text: TextSource, file_format: Format) -> str:
        """Return the delimiter that gives most rows the same width. One column needs none."""
        lines = first_lines(text, SAMPLE_ROWS)
        if given := text.delimiter or declared_delimiter(lines):
            return given
        if self.reading.delimiter != "auto":
            return self.reading.delimiter
        if file_format == "tsv":
            return "\t"

        def regular_rows(delimiter: str) -> int:
            widths = [len(split_row(line, delimiter)) for _, line in lines]
            return max((widths.count(width) for width in set(widths) - {1}), default=0)

        best = max("\t;,|", key=regular_rows)
        has_columns = any(len(split_row(line, best)) > 1 for _, line in lines[:1])
        return best if has_columns or 2 * regular_rows(best) > len(lines) else "\t"


def _has_quoted_cells(text: TextSource, delimiter: str) -> bool:
    widths = frozenset(len(line.split(delimiter)) for _, line in first_lines(text, 1))
    try:
        return uses_quotes(text, Header(delimiter, [], 0, widths=widths))
    except UserError:  # it is ambiguous, but quotes are not matched anyway
        return False
