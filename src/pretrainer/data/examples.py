"""Ready-made examples: JSON Lines of token ids, which an objective takes as they stand."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pretrainer.core.errors import Unusable, suggest
from pretrainer.data.fields import not_a_record
from pretrainer.data.formats.jsons import json_lines
from pretrainer.data.layouts import held_out_rows
from pretrainer.data.reader import FileReader
from pretrainer.data.records import Records, RecordsWriter
from pretrainer.nn.config import IGNORE
from pretrainer.tokenization.tokenizer import Tokenizer

# `texts` holds the inputs. `pairs` holds the lengths of these and then their values, plus SHIFT.
FIELDS = ("segments", "labels", "backward_labels", "decoder_inputs")
SHIFT = -IGNORE
Row = dict[str, Any]


class ExampleRecords(Records):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.tokens = self.texts.tokens

    def example(self, index: int) -> Row:
        packed = self.pairs[index]
        parts = np.split(packed[len(FIELDS) :] - SHIFT, np.cumsum(packed[: len(FIELDS) - 1]))
        found = {name: part for name, part in zip(FIELDS, parts, strict=True) if len(part)}
        return {"inputs": self.texts[index], **found}


def _array(record: Row, name: str, size: int) -> np.ndarray:
    values = record.get(name)
    if not (isinstance(values, list) and values and all(type(x) is int for x in values)):
        raise Unusable("not token ids", f"expected a list of whole numbers in {name}. Correct it")
    for value in values:
        if not (0 <= value < size or (value == IGNORE and name.endswith("labels"))):
            raise Unusable(
                "unknown id",
                f"{name} has {value}, outside 0 to {size - 1:,}. Use the tokenizer that made it",
            )
    return np.array(values, np.int64)


def _row(record: Any, tokenizer: Tokenizer) -> Row:
    if not isinstance(record, dict):
        raise not_a_record(record)
    for name in record.keys() - {"inputs", "class", *FIELDS}:
        raise Unusable("unknown field", f"there is no field {name!r}. {suggest(name, FIELDS)[:-1]}")
    sizes = {"inputs": tokenizer.size, "segments": 2}
    row: Row = {
        name: _array(record, name, sizes.get(name, tokenizer.target.size))
        for name in ("inputs", *(x for x in FIELDS if x in record))
    }
    for name in row.keys() - {"inputs", "decoder_inputs"}:
        side = "decoder_inputs" if name == "labels" and "decoder_inputs" in row else "inputs"
        if len(row[name]) != len(row[side]):
            raise Unusable("unequal lengths", f"{name} and {side} differ in length. Correct them")
    if "class" in record and (type(record["class"]) is not int or record["class"] < 0):
        raise Unusable("not a class", "expected a whole number in class. Correct it")
    return row | {name: record[name] for name in record.keys() & {"class"}}


class ExampleReader(FileReader):
    def rows(self, tokenizer: Tokenizer) -> Iterator[tuple[str, Row]]:
        fields = None
        for source, _, text in self.opened():
            assert text is not None
            for number, record in json_lines(text, self.tally):
                place = f"{source.file.name}, line {number}"
                try:
                    row = _row(record, tokenizer)
                    if ("class" in row) != ("class" in (fields := fields or set(row))):
                        raise Unusable("no class", "only some records have a class. Give all one")
                except Unusable as fault:
                    self.tally.reject_for(fault, place)
                else:
                    yield place, row


def write_examples(
    reader: ExampleReader,
    tokenizer: Tokenizer,
    writers: list[RecordsWriter],
    split: bool,
    labels: dict[str, str],
    advance: Callable[[], None],
) -> Counter[str]:
    """`labels` is filled with each class and the place where it first stands."""
    counts, numbers, closes = Counter[str](), dict[int, int](), np.ones(1, bool)
    rows = reader.wanted(reader.rows(tokenizer))
    for held_out, (place, row) in held_out_rows(rows, split, lambda x: 4 * len(x[1]["inputs"])):
        if "class" in row and row["class"] not in numbers:  # its first row is trained on
            held_out, labels[str(row["class"])] = False, place
        writer, inputs = writers[held_out], row["inputs"]
        if "class" in row:
            writer.mark(numbers.setdefault(row["class"], len(numbers)))
        text, parts = tokenizer.decode(inputs.tolist()), [row.get(x, inputs[:0]) for x in FIELDS]
        packed = np.concatenate([list(map(len, parts)), np.concatenate(parts) + SHIFT])
        writer.texts.append(inputs, np.array([[len(inputs), len(text.encode())]]), closes)
        writer.pairs.append(packed, np.array([[len(packed), 0]]), closes)
        counts.update(characters=len(text), unknown=int((inputs == tokenizer.unknown_id).sum()))
        advance()
    return counts
