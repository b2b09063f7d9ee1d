"""Reads and stores pretokenized examples (`data.format=examples`): JSON Lines of token ids."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pretrainer.core.errors import BadRecord, suggest
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.fields import not_a_record
from pretrainer.data.io.json import read_json_lines
from pretrainer.data.readers.base import Candidate, FileReader, content_digest
from pretrainer.data.store.dataset import DatasetWriter, TokenizedDataset
from pretrainer.nn.config import IGNORE
from pretrainer.tokenization.processor import Processor

# `texts` stores the inputs. `pairs` stores the lengths of these fields and then their values, to
# which SHIFT is added so that IGNORE is not negative.
FIELDS = ("segments", "labels", "backward_labels", "decoder_inputs")
SHIFT = -IGNORE
Row = dict[str, Any]


class PretokenizedDataset(TokenizedDataset):
    """Stored examples that an objective uses as they are."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.tokens = self.texts.tokens

    def example(self, index: int) -> Row:
        packed = self.pairs[index]
        parts = np.split(packed[len(FIELDS) :] - SHIFT, np.cumsum(packed[: len(FIELDS) - 1]))
        fields = {name: part for name, part in zip(FIELDS, parts, strict=True) if len(part)}
        return {"inputs": self.texts[index], **fields}


def _parse_ids(record: Row, name: str, vocab_size: int) -> np.ndarray:
    values = record.get(name)
    if not (isinstance(values, list) and values and all(type(x) is int for x in values)):
        raise BadRecord("not token ids", f"expected a list of whole numbers in {name}. Correct it")
    for value in values:
        if not (0 <= value < vocab_size or (value == IGNORE and name.endswith("labels"))):
            raise BadRecord(
                "unknown id",
                f"{name} has {value}, outside 0 to {vocab_size - 1:,}. "
                "Use the tokenizer that made it",
            )
    return np.array(values, np.int64)


def _parse_example(record: Any, vocab_size: int, target_vocab_size: int) -> Row:
    """Validate one record, and convert its lists to arrays."""
    if not isinstance(record, dict):
        raise not_a_record(record)
    for name in record.keys() - {"inputs", "class", *FIELDS}:
        raise BadRecord(
            "unknown field", f"there is no field {name!r}. {suggest(name, FIELDS)[:-1]}"
        )
    sizes = {"inputs": vocab_size, "segments": 2}
    row: Row = {
        name: _parse_ids(record, name, sizes.get(name, target_vocab_size))
        for name in ("inputs", *(x for x in FIELDS if x in record))
    }
    for name in row.keys() - {"inputs", "decoder_inputs"}:
        aligned_with = (
            "decoder_inputs" if name == "labels" and "decoder_inputs" in row else "inputs"
        )
        if len(row[name]) != len(row[aligned_with]):
            raise BadRecord(
                "unequal lengths", f"{name} and {aligned_with} differ in length. Correct them"
            )
    if "class" in record and (type(record["class"]) is not int or record["class"] < 0):
        raise BadRecord("not a class", "expected a whole number in class. Correct it")
    return row | {name: record[name] for name in record.keys() & {"class"}}


class PretokenizedExample(NamedTuple):
    """One validated line of a file of pretokenized examples."""

    place: str
    row: Row

    @property
    def content(self) -> str:
        return str([self.row[x].tolist() for x in ("inputs", "decoder_inputs") if x in self.row])

    @property
    def size(self) -> int:
        return 4 * len(self.row["inputs"])  # an estimate of the length in characters

    @property
    def label(self) -> str | None:
        """The example's class as a label, if it has one."""
        return str(self.row["class"]) if "class" in self.row else None


class PretokenizedReader(FileReader):
    """Yields a `PretokenizedExample` for each line, checking its ids against any `processor`."""

    def __init__(self, corpus_files: CorpusFiles, processor: Processor | None = None) -> None:
        super().__init__(corpus_files)
        self._vocab_sizes = 2**32, 2**32
        if processor:
            self._vocab_sizes = processor.vocab_size, processor.output_vocab_size

    def __iter__(self) -> Iterator[PretokenizedExample]:
        return self.take_range(self._read())

    def candidates(self) -> Iterator[Candidate[Any]]:
        return (Candidate(x, content_digest(x.content), x.size, x.label) for x in self)

    def _read(self) -> Iterator[PretokenizedExample]:
        fields = None
        for source, _, text in self.open_files():
            assert text is not None
            for number, record in read_json_lines(text, self.skips):
                place = f"{source.file.name}, line {number}"
                try:
                    row = _parse_example(record, *self._vocab_sizes)
                    fields = fields or set(row)
                    if ("class" in row) != ("class" in fields):
                        raise BadRecord("no class", "only some records have a class. Give all one")
                except BadRecord as error:
                    self.skips.reject_for(error, place)
                else:
                    yield PretokenizedExample(place, row)


def write_examples(
    assigned: Iterable[tuple[bool, int, PretokenizedExample]],
    reader: FileReader,
    processor: Processor,
    writers: list[DatasetWriter],
    labels: dict[str, str],
    report_progress: Callable[[], None],
) -> Counter[str]:
    """Store the examples, and return the counts of characters and unknown tokens.

    `labels` is filled with each class and the place where it first occurs.
    """
    tokenizer = processor.input_tokenizer
    counts = Counter[str]()
    label_ids: dict[int, int] = {}
    ends_document = np.ones(1, bool)
    for held_out, digest, (place, row) in assigned:
        writer = writers[held_out]
        inputs = row["inputs"]
        writer.add_digest(digest)
        if "class" in row:
            labels.setdefault(str(row["class"]), place)
            writer.add_mark(label_ids.setdefault(row["class"], len(label_ids)))
        text = tokenizer.decode(inputs.tolist())
        parts = [row.get(name, inputs[:0]) for name in FIELDS]
        packed = np.concatenate([list(map(len, parts)), np.concatenate(parts) + SHIFT])
        writer.texts.append(inputs, np.array([[len(inputs), len(text.encode())]]), ends_document)
        writer.pairs.append(packed, np.array([[len(packed), 0]]), ends_document)
        counts.update(characters=len(text), unknown=int((inputs == tokenizer.unknown_id).sum()))
        report_progress()
    return counts
