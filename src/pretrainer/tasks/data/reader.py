"""Reads a task's files, in any format, as items."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from pretrainer.core.errors import BadRecord, UserError
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.columns import find_columns, is_header, normalize_name, repeats_header
from pretrainer.data.io.decompress import ByteSource
from pretrainer.data.io.fields import not_a_record
from pretrainer.data.io.formats import ARROW_FORMATS, File
from pretrainer.data.io.record_filter import RecordFilter
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.io.text_stream import TextSource
from pretrainer.data.readers.base import Candidate, content_digest
from pretrainer.data.readers.chat_turns import check_record_size
from pretrainer.data.readers.named_fields import ObjectReader
from pretrainer.data.readers.tabular import sample_rows, trim_row
from pretrainer.data.readers.unused_fields import UnusedFields
from pretrainer.tasks.data.item import Item

Record = Mapping[str, Any]
_QUESTION = re.compile(r'(?<!\\)"question"\s*:')


@dataclass(frozen=True)
class TaskParser:
    """Describes how the records of one task layout are parsed."""

    # Turns (reader, record, place) into items.
    parse: Callable[["TaskReader", Record, str], Iterator[Item]]
    # For a flat table, the usual column names of each role. `parse` then gets the values by role.
    usual_columns: dict[str, str] = field(default_factory=dict)
    required_roles: tuple[str, ...] = ("text_field", "label_field")
    # A JSON object with one of these fields is a record, and not a wrapper of records.
    list_fields: tuple[str, ...] = ()
    # Flattens a nested record into (place, record) pairs.
    unnest: Callable[[str, Any], Iterator[tuple[str, Any]]] | None = None
    # Names the columns of a table with no header, given some of its rows.
    guess_columns: Callable[[list[list[str]]], list[str] | None] | None = None
    # Reads a line-based format such as CoNLL, or returns None if the file is not in it.
    read_lines: Callable[["TaskReader", TextSource], Iterator[tuple[str, Any]] | None] | None = None
    # Overrides some of `usual_columns` from data version 2 on.
    columns_since_v2: dict[str, str] = field(default_factory=dict)


def guess_text_and_label(sample: list[list[str]]) -> list[str] | None:
    return ["text", "label"] if max(map(len, sample)) == 2 else None


class TaskReader(ObjectReader):
    """Yields an `Item` for each record, in file order. Labels are read only if `answered`."""

    example_columns = ("text", "label")  # for the message that asks for `data.columns`

    def __init__(
        self, corpus_files: CorpusFiles, layout: Layout, parser: TaskParser, answered: bool
    ) -> None:
        super().__init__(corpus_files, layout)
        self.parser, self.answered = parser, answered
        self.file: File = self.files[0]
        self.class_names: list[str] = []  # the names that the file gives its class ids
        self.file_state: dict[str, Any] = {}  # what the parser remembers about the current file
        # For each set of field names, the field that has each role.
        self._roles: dict[tuple[str, ...], dict[str, str]] = {}
        self._unused: dict[tuple[str, ...], UnusedFields] = {}
        if not answered:  # every record gets a prediction, whatever its split
            self.record_filter = RecordFilter(self.reading.replace(split=None), self.skips)

    def __iter__(self) -> Iterator[Item]:  # type: ignore[override]
        return self.take_range(self.read_files(self._read_items))

    def candidates(self) -> Iterator[Candidate[Any]]:
        return (Candidate(x, content_digest(*x.texts, x.target or ""), x.size) for x in self)

    def tokenizer_texts(self, records: Iterable[Any], columns: Sequence[int]) -> Iterable[str]:
        for item in records:
            texts = item.texts, [item.target or ""]
            for column in columns:
                yield from texts[column]

    @property
    def row_description(self) -> str:
        return "a label and a text" if self.parser.usual_columns else super().row_description

    @property
    def required_roles(self) -> list[str]:
        return [key for key in self.parser.required_roles if self.answered or key != "label_field"]

    def _read_items(self, file: File) -> Iterator[Item]:
        self.file = file
        self._roles = {}
        self.file_state = {}
        records = self.read_records(self.parser.list_fields, [file])
        if unnest := self.parser.unnest:
            records = chain.from_iterable(unnest(*entry) for entry in records)
        questions = 0
        for place, record in records:
            question_number = 0
            if isinstance(record, dict) and "question" in record:
                questions += 1
                question_number = questions
            try:
                if not isinstance(record, dict):
                    raise not_a_record(record)
                if len(record) > 1 and repeats_header(list(record.values()), list(record)):
                    self.skips.skip("repeated header", place)
                    continue
                values = self._by_role(record, place) if self.parser.usual_columns else record
                items = list(self.parser.parse(self, values, place))
                check_record_size(max((item.size for item in items), default=0))
                yield from items
            except BadRecord as error:
                self.skips.reject_for(error, self._question_place(place, question_number))

    def _by_role(self, record: Record, place: str) -> Record:
        """Return a record's values keyed by role, such as `text_field`."""
        if (names := tuple(record)) not in self._roles:
            first = next(iter(self._roles.values()), {})
            if missing := [
                first[key] for key in self.required_roles if first and first[key] not in record
            ]:
                raise BadRecord("missing field", f"the record has no field {missing[0]!r}. Add it")
            self._choose_columns(names, place)
        self._unused[names].check(record, place)
        return {role: record[name] for role, name in self._roles[names].items()}

    def _usual_columns(self, names: Sequence[str]) -> dict[str, str]:
        """Return the usual column names of each role, for a record with the fields `names`."""
        newer = self.parser.columns_since_v2 if self.reading.version > 1 else {}
        return self.parser.usual_columns | newer

    def _choose_columns(self, names: tuple[str, ...], place: str) -> None:
        """Decide which field has each role, for records with these field names."""
        remarks = SkipCounter() if self._roles else self.skips  # report only the first choice
        reading = self.reading
        if not self.answered and normalize_name(reading.label_field) not in map(
            normalize_name, names
        ):
            reading = reading.replace(label_field="auto")
        if len(names) == 1 and not self.answered:  # a single column is the text, whatever its name
            reading = reading.replace(text_field="auto")
        usual = self._usual_columns(names)
        positions = find_columns(names, usual, self.required_roles, reading, place, remarks)
        self._roles[names] = roles = {role: names[number] for role, number in positions.items()}
        pair_key = (
            "pair_field" if "pair_field" in self.parser.usual_columns.keys() - roles.keys() else ""
        )
        self._unused[names] = UnusedFields(self.reading, names, roles.values(), pair_key)
        self.class_names = []
        if self.file.format in ARROW_FORMATS:
            from pretrainer.data.io.parquet import read_class_names

            known = read_class_names(ByteSource(self.file), self.file.format)
            self.class_names = known.get(roles.get("label_field", ""), [])

    def _question_place(self, place: str, number: int) -> str:
        """Return the place of the file's question `number`, with its exact line.

        In nested JSON, `place` only has the line of the outermost record.
        """
        if not (self.skips.strict and self.parser.unnest and self.file.format == "json" and number):
            return place
        for line, text in enumerate(TextSource(ByteSource(self.file), self.reading).lines(), 1):
            number -= len(_QUESTION.findall(text))
            if number <= 0:
                return re.sub(r"(?<=, line )\d+", str(line), place)
        return place

    def _detect_delimiter(self, lines: list[tuple[int, str]], name: str, file_format: str) -> str:
        usual = "," if file_format == "csv" else "\t"
        if self._names_columns([lines[0][1].strip('"')]):
            return usual
        try:
            return super()._detect_delimiter(lines, name, file_format)
        except UserError:
            if len(self.required_roles) > 1:
                raise
            return usual

    def _names_columns(self, cells: list[str]) -> bool:
        """Return whether any cell is a usual column name, or one that the config gives."""
        usual = " ".join(self.parser.usual_columns.values()).split()
        given = [
            normalize_name(getattr(self.reading, key, "auto")) for key in self.parser.usual_columns
        ]
        return bool(({*usual, *given} - {"auto"}) & set(map(normalize_name, cells)))

    def _has_header(self, place: str, sample: list[list[str]]) -> bool:
        first, reading = sample[0], self.reading
        if reading.header != "auto":
            return reading.header
        if reading.columns:
            return list(map(normalize_name, first)) == list(map(normalize_name, reading.columns))
        if self._names_columns(first) and all(len(cell.split()) <= 3 for cell in first):
            return True
        return len(first) > 1 and is_header(sample, "labelled", reading, place)

    def _guess_names(self, place: str, sample: list[list[str]]) -> list[str]:
        """Name the columns of a table with no header, or raise an error that asks for the names."""
        num_columns = max(map(len, sample))
        if num_columns == len(self.required_roles) == 1:
            return ["text"]
        if not (names := self.parser.guess_columns and self.parser.guess_columns(sample)):
            others = (f"other{n}" for n in range(2, num_columns))
            example = ", ".join([*self.example_columns, *others])
            raise UserError(
                f"{place}: there is no header, and the columns do not speak for themselves. Add "
                f"one, or name them in their order, as in 'data.columns=[{example}]'."
            )
        self.skips.remark(f"no header, so read with 'data.columns=[{', '.join(names)}]'")
        return names

    def _read_table(self, text: TextSource, file_format: str) -> Iterator[tuple[str, Any]]:
        if records := self.parser.read_lines and self.parser.read_lines(self, text):
            yield from records
        elif not self.parser.usual_columns:
            yield from super()._read_table(text, file_format)
        else:
            yield from self._read_columns(text, file_format)

    def _read_columns(self, text: TextSource, file_format: str) -> Iterator[tuple[str, Any]]:
        """Yield (place, record) from a flat table, with or without a header."""
        rows = self.rows(text, file_format, keep_blank=not self.answered)
        start = sample_rows(rows)
        if not (filled := [(place, cells) for place, row in start if (cells := trim_row(row))]):
            return
        wide = [(place, cells) for place, cells in filled if len(cells) > 1]
        filled = wide if 2 * len(wide) > len(filled) else filled  # a title has only one cell
        place = filled[0][0]
        sample = [cells for _, cells in filled]
        header = sample[0] if self._has_header(place, sample) else None
        while header and (above := start.pop(0))[0] != place:
            if trim_row(above[1]):
                self.skips.skip("above the header", above[0])
        names = list(self.reading.columns or header or self._guess_names(place, sample))
        self._choose_columns(tuple(names), place)
        last = max(
            map(names.index, (self._roles[tuple(names)][key] for key in self.required_roles))
        )
        for place, cells in chain(start, rows):
            if (
                header
                and repeats_header(trim_row(cells), header)
                and (self.answered or len(names) > 1)
            ):
                self.skips.skip("repeated header", place)
            elif not trim_row(cells) and len(names) > 1:
                continue
            elif len(trim_row(cells)) > len(names) or 0 < len(cells) <= last:
                problem = f"{len(cells)} column(s) where {len(names)} are expected. Correct the row"
                self.skips.reject("wrong number of columns", place, problem)
            else:
                yield place, dict(zip(names, chain(cells, [""] * len(names)), strict=False))
