"""Reading a task's files, whatever their format, into items."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from pretrainer.core.errors import BadRecord, UserError
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles, File
from pretrainer.data.io.columns import field_name, is_header, named_columns, same_names
from pretrainer.data.io.decompress import Bytes
from pretrainer.data.io.fields import not_a_record
from pretrainer.data.io.text_stream import Text
from pretrainer.data.readers.chat_turns import require_encodable
from pretrainer.data.readers.named_fields import ObjectReader
from pretrainer.data.readers.record_filter import Selection
from pretrainer.data.readers.tabular import first_rows, trimmed
from pretrainer.data.readers.unused_fields import UnusedFields
from pretrainer.tasks.data.item import Item

Record = Mapping[str, Any]
_QUESTION = re.compile(r'(?<!\\)"question"\s*:')


@dataclass(frozen=True)
class Form:
    """How one layout's records look."""

    parse: Callable[["TaskReader", Record, str], Iterator[Item]]
    usual: dict[str, str] = field(default_factory=dict)  # for a flat table, each role's names
    needed: tuple[str, ...] = ("text_field", "label_field")
    lists: tuple[str, ...] = ()  # a JSON file with one of these is a record, and no wrapper
    unnest: Callable[[str, Any], Iterator[tuple[str, Any]]] | None = None
    # For a table without a header, a name for each of its columns.
    guess: Callable[[list[list[str]]], list[str] | None] | None = None
    lines: Callable[["TaskReader", Text], Iterator[tuple[str, Any]] | None] | None = None
    since_version_2: dict[str, str] = field(default_factory=dict)  # replaces some of `usual`


class TaskReader(ObjectReader):
    """Yields every item once, in file order. If not `answered`, labels are not read."""

    def __init__(self, located: CorpusFiles, layout: Layout, form: Form, answered: bool) -> None:
        super().__init__(located, layout)
        self.form, self.answered = form, answered
        self.file: File = self.files[0]
        self.class_names: list[str] = []  # those that the file gives to its numbered labels
        self.notes: dict[str, Any] = {}  # whatever its form keeps about the file at hand
        self._roles: dict[tuple[str, ...], dict[str, str]] = {}
        self._unused: dict[tuple[str, ...], UnusedFields] = {}
        if not answered:  # every record gets a prediction
            self.selection = Selection(self.reading.replace(split=None), self.skips)

    def __iter__(self) -> Iterator[Item]:  # type: ignore[override]
        return self.wanted(self.from_files(self._items))

    @property
    def row_holds(self) -> str:
        return "a label and a text" if self.form.usual else super().row_holds

    @property
    def needed(self) -> list[str]:
        return [key for key in self.form.needed if self.answered or key != "label_field"]

    def _items(self, file: File) -> Iterator[Item]:
        self.file, self._roles, self.notes = file, {}, {}
        records = self.objects(self.form.lists, [file])
        if unnest := self.form.unnest:
            records = chain.from_iterable(unnest(*entry) for entry in records)
        questions = 0
        for place, record in records:
            questions += (asks := isinstance(record, dict) and "question" in record)
            try:
                if not isinstance(record, dict):
                    raise not_a_record(record)
                if len(record) > 1 and same_names(list(record.values()), list(record)):
                    self.skips.skip("repeated header", place)
                    continue
                named = self._by_role(record, place) if self.form.usual else record
                items = list(self.form.parse(self, named, place))
                require_encodable(max((item.size for item in items), default=0))
                yield from items
            except BadRecord as fault:
                self.skips.reject_for(fault, self._exactly(place, questions * asks))

    def _by_role(self, record: Record, place: str) -> Record:
        if (names := tuple(record)) not in self._roles:
            first = next(iter(self._roles.values()), {})
            if lost := [first[key] for key in self.needed if first and first[key] not in record]:
                raise BadRecord("missing field", f"the record has no field {lost[0]!r}. Add it")
            self._choose(names, place)
        self._unused[names].check(record, place)
        return {role: record[name] for role, name in self._roles[names].items()}

    def _choose(self, names: tuple[str, ...], place: str) -> None:
        quiet = type(self.skips)() if self._roles else self.skips
        reading = self.reading
        if not self.answered and field_name(reading.label_field) not in map(field_name, names):
            reading = reading.replace(label_field="auto")
        if len(names) == 1 and not self.answered:  # whatever it was called in training
            reading = reading.replace(text_field="auto")
        usual = self.form.usual | (self.form.since_version_2 if reading.version > 1 else {})
        found = named_columns(names, usual, self.needed, reading, place, quiet)
        self._roles[names] = roles = {role: names[number] for role, number in found.items()}
        free_key = "pair_field" if "pair_field" in self.form.usual.keys() - roles.keys() else ""
        self._unused[names] = UnusedFields(self.reading, names, roles.values(), free_key)
        self.class_names = []
        if self.file.format in ("parquet", "arrow"):
            from pretrainer.data.io.parquet import class_names

            known = class_names(Bytes(self.file), self.file.format)
            self.class_names = known.get(roles.get("label_field", ""), [])

    def _exactly(self, place: str, number: int) -> str:
        """In nested JSON a place has the line of the outermost record. Find this question's."""
        if not (self.skips.strict and self.form.unnest and self.file.format == "json" and number):
            return place
        for line, text in enumerate(Text(Bytes(self.file), self.reading).lines(), 1):
            if (number := number - len(_QUESTION.findall(text))) <= 0:
                return re.sub(r"(?<=, line )\d+", str(line), place)
        return place

    def _delimiter(self, lines: list[tuple[int, str]], name: str, kind: str) -> str:
        usual = "," if kind == "csv" else "\t"
        if self._names_columns([lines[0][1].strip('"')]):
            return usual
        try:
            return super()._delimiter(lines, name, kind)
        except UserError:
            if len(self.needed) > 1:
                raise
            return usual

    def _names_columns(self, cells: list[str]) -> bool:
        usual = " ".join(self.form.usual.values()).split()
        given = [field_name(getattr(self.reading, key, "auto")) for key in self.form.usual]
        return bool({*usual, *given} - {"auto"} & set(map(field_name, cells)))

    def _has_header(self, place: str, sample: list[list[str]]) -> bool:
        first, reading = sample[0], self.reading
        if reading.header != "auto":
            return reading.header
        if reading.columns:
            return list(map(field_name, first)) == list(map(field_name, reading.columns))
        if self._names_columns(first) and all(len(cell.split()) <= 3 for cell in first):
            return True
        return len(first) > 1 and is_header(sample, "labelled", reading, place)

    def _unnamed(self, place: str, sample: list[list[str]]) -> list[str]:
        width = max(map(len, sample))
        if width == len(self.needed) == 1:
            return ["text"]
        if not (names := self.form.guess and self.form.guess(sample)):
            example = ", ".join(["text", "label", *(f"other{n}" for n in range(2, width))])
            raise UserError(
                f"{place}: there is no header, and the columns do not speak for themselves. Add "
                f"one, or name them in their order, as in 'data.columns=[{example}]'."
            )
        self.skips.remark(f"no header, so read with 'data.columns=[{', '.join(names)}]'")
        return names

    def _with_header(self, text: Text, kind: str) -> Iterator[tuple[str, Any]]:
        if own := self.form.lines and self.form.lines(self, text):
            yield from own
        elif not self.form.usual:
            yield from super()._with_header(text, kind)
        else:
            yield from self._table(text, kind)

    def _table(self, text: Text, kind: str) -> Iterator[tuple[str, Any]]:
        rows = self.rows(text, kind, gaps=not self.answered)
        start = first_rows(rows)
        if not (filled := [(place, cells) for place, row in start if (cells := trimmed(row))]):
            return
        wide = [(place, cells) for place, cells in filled if len(cells) > 1]
        filled = wide if 2 * len(wide) > len(filled) else filled  # a title is a lone cell
        place, sample = filled[0][0], [cells for _, cells in filled]
        header = sample[0] if self._has_header(place, sample) else None
        while header and (above := start.pop(0))[0] != place:
            if trimmed(above[1]):
                self.skips.skip("above the header", above[0])
        names = list(self.reading.columns or header or self._unnamed(place, sample))
        self._choose(tuple(names), place)
        last = max(map(names.index, (self._roles[tuple(names)][key] for key in self.needed)))
        for place, cells in chain(start, rows):
            if header and same_names(trimmed(cells), header) and (self.answered or len(names) > 1):
                self.skips.skip("repeated header", place)
            elif not trimmed(cells) and len(names) > 1:
                continue
            elif len(trimmed(cells)) > len(names) or 0 < len(cells) <= last:
                problem = f"{len(cells)} column(s) where {len(names)} are expected. Correct the row"
                self.skips.reject("wrong number of columns", place, problem)
            else:
                yield place, dict(zip(names, chain(cells, [""] * len(names)), strict=False))
