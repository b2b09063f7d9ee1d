"""Ready-made examples: JSON Lines of token ids, which an objective takes as they stand."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pretrainer.core.errors import BadRecord, suggest
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.fields import not_a_record
from pretrainer.data.io.json import json_lines
from pretrainer.data.readers.documents import FileReader
from pretrainer.data.store.dataset import DatasetWriter, TokenizedDataset
from pretrainer.nn.config import IGNORE
from pretrainer.tokenization.tokenizer import Tokenizer

# `texts` holds the inputs. `pairs` holds the lengths of these and then their values, plus SHIFT.
FIELDS = ("segments", "labels", "backward_labels", "decoder_inputs")
SHIFT = -IGNORE
Row = dict[str, Any]


class PretokenizedDataset(TokenizedDataset):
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
        raise BadRecord("not token ids", f"expected a list of whole numbers in {name}. Correct it")
    for value in values:
        if not (0 <= value < size or (value == IGNORE and name.endswith("labels"))):
            raise BadRecord(
                "unknown id",
                f"{name} has {value}, outside 0 to {size - 1:,}. Use the tokenizer that made it",
            )
    return np.array(values, np.int64)


def _row(record: Any, size: int, target_size: int) -> Row:
    if not isinstance(record, dict):
        raise not_a_record(record)
    for name in record.keys() - {"inputs", "class", *FIELDS}:
        raise BadRecord(
            "unknown field", f"there is no field {name!r}. {suggest(name, FIELDS)[:-1]}"
        )
    sizes = {"inputs": size, "segments": 2}
    row: Row = {
        name: _array(record, name, sizes.get(name, target_size))
        for name in ("inputs", *(x for x in FIELDS if x in record))
    }
    for name in row.keys() - {"inputs", "decoder_inputs"}:
        side = "decoder_inputs" if name == "labels" and "decoder_inputs" in row else "inputs"
        if len(row[name]) != len(row[side]):
            raise BadRecord("unequal lengths", f"{name} and {side} differ in length. Correct them")
    if "class" in record and (type(record["class"]) is not int or record["class"] < 0):
        raise BadRecord("not a class", "expected a whole number in class. Correct it")
    return row | {name: record[name] for name in record.keys() & {"class"}}


class ReadyExample(NamedTuple):
    place: str
    row: Row

    @property
    def content(self) -> str:
        return str([self.row[x].tolist() for x in ("inputs", "decoder_inputs") if x in self.row])

    @property
    def size(self) -> int:
        return 4 * len(self.row["inputs"])  # about as many characters

    @property
    def label(self) -> str | None:
        return str(self.row["class"]) if "class" in self.row else None


class PretokenizedReader(FileReader):
    def __init__(self, located: CorpusFiles, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(located)
        self._sizes = (tokenizer.size, tokenizer.target.size) if tokenizer else (2**32, 2**32)

    def __iter__(self) -> Iterator[ReadyExample]:
        return self.wanted(self._read())

    def _read(self) -> Iterator[ReadyExample]:
        fields = None
        for source, _, text in self.opened():
            assert text is not None
            for number, record in json_lines(text, self.skips):
                place = f"{source.file.name}, line {number}"
                try:
                    row = _row(record, *self._sizes)
                    if ("class" in row) != ("class" in (fields := fields or set(row))):
                        raise BadRecord("no class", "only some records have a class. Give all one")
                except BadRecord as fault:
                    self.skips.reject_for(fault, place)
                else:
                    yield ReadyExample(place, row)


def write_examples(
    sides: Iterable[tuple[bool, int, ReadyExample]],
    tokenizer: Tokenizer,
    writers: list[DatasetWriter],
    labels: dict[str, str],
    advance: Callable[[], None],
) -> Counter[str]:
    """`labels` is filled with each class and the place where it first stands."""
    counts, numbers, closes = Counter[str](), dict[int, int](), np.ones(1, bool)
    for held_out, digest, (place, row) in sides:
        writer, inputs = writers[held_out], row["inputs"]
        writer.identify(digest)
        if "class" in row:
            labels.setdefault(str(row["class"]), place)
            writer.mark(numbers.setdefault(row["class"], len(numbers)))
        text, parts = tokenizer.decode(inputs.tolist()), [row.get(x, inputs[:0]) for x in FIELDS]
        packed = np.concatenate([list(map(len, parts)), np.concatenate(parts) + SHIFT])
        writer.texts.append(inputs, np.array([[len(inputs), len(text.encode())]]), closes)
        writer.pairs.append(packed, np.array([[len(packed), 0]]), closes)
        counts.update(characters=len(text), unknown=int((inputs == tokenizer.unknown_id).sum()))
        advance()
    return counts
