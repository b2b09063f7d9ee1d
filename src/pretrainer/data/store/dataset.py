"""Writes and reads the training or the validation part of a tokenized corpus."""

import hashlib
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from pretrainer.core.files import DamagedFile, value_digest
from pretrainer.data.store.indexes import record_cumsum, record_histogram
from pretrainer.data.store.token_shards import TokenStore, TokenWriter, memory_map
from pretrainer.tokenization.processor import Processor

PARTS = ("main", "held_out")  # the folders of a prepared corpus: training and validation
MARKS = "marks.bin"  # an int64 per record: its number of sentences or spans, or its label id
DIGESTS = "digests.bin"  # a uint64 per record: a digest of its content, equal for duplicates


class TokenSink(Protocol):
    """Takes tokenized texts, as `TokenWriter` does."""

    def append(self, ids: np.ndarray, sizes: np.ndarray, ends_document: np.ndarray) -> None: ...


class RecordSink(Protocol):
    """Takes tokenized records, as `DatasetWriter` does."""

    @property
    def texts(self) -> TokenSink: ...

    @property
    def pairs(self) -> TokenSink: ...

    def add_mark(self, value: int) -> None: ...

    def add_digest(self, digest: int) -> None: ...


class DatasetWriter:
    """Writes the folder that `TokenizedDataset` reads. `files` closes the open files."""

    def __init__(
        self, folder: Path, processor: Processor, files: ExitStack, pair_size: int = 0
    ) -> None:
        """`pair_size` bounds the values in `pairs`. The default is the target vocabulary's size."""
        pair_size = pair_size or processor.output_vocab_size
        self.texts = files.enter_context(TokenWriter(folder, processor.vocab_size))
        self.pairs = files.enter_context(TokenWriter(folder / "pairs", pair_size))
        self._marks = files.enter_context((folder / MARKS).open("wb"))
        self._digest = hashlib.sha256()
        self._count = 0
        self._digests = files.enter_context((folder / DIGESTS).open("wb"))

    def add_mark(self, value: int) -> None:
        """Store the next record's value in `TokenizedDataset.marks`."""
        raw = value.to_bytes(8, "little")
        self._marks.write(raw)
        self._digest.update(raw)
        self._count += 1

    def add_digest(self, digest: int) -> None:
        """Store the content digest of the next record."""
        self._digests.write(digest.to_bytes(8, "little"))

    def describe(self) -> dict[str, Any]:
        """Return this dataset's entry for the manifest."""
        marks = {"count": self._count, "fingerprint": self._digest.hexdigest()}
        return {"texts": self.texts.describe(), "pairs": self.pairs.describe(), "marks": marks}


def dataset_fingerprint(description: Mapping[str, Any], labels: Mapping[str, str]) -> str:
    parts = (description[part]["fingerprint"] for part in ("texts", "pairs", "marks"))
    return value_digest(*parts, list(labels))


class TokenizedDataset:
    """The memory-mapped records of a corpus, as token ids without special tokens.

    `texts` holds the documents, sentences or first columns, and `pairs` holds any second columns.
    `marks` has an integer per record: its number of sentences, or its label id. `labels` maps each
    label, in id order, to the file and line where it first occurs.
    """

    def __init__(
        self,
        folder: Path,
        description: Mapping[str, Any],
        name: str,
        labels: Mapping[str, str],
        chinese: bool,
    ) -> None:
        self.name, self.labels, self.chinese = name, labels, chinese
        self.folder, self._marks_fingerprint = folder, description["marks"]["fingerprint"]
        self.texts = TokenStore(folder, description["texts"])
        self.pairs = TokenStore(folder / "pairs", description["pairs"])
        count = description["marks"]["count"]
        self.marks = memory_map(folder / MARKS, "<i8", count) if count else np.empty(0, np.int64)
        self.tokens = self.texts.tokens + self.pairs.tokens
        self.bytes = self.texts.bytes + self.pairs.bytes
        self.fingerprint = dataset_fingerprint(description, labels)

    def __len__(self) -> int:
        return len(self.marks) or len(self.texts)

    def verify(self) -> None:
        """Raise `DamagedFile` unless the stored bytes have the manifest's fingerprints."""
        self.texts.verify()
        self.pairs.verify()
        if hashlib.sha256(self.marks.data).hexdigest() != self._marks_fingerprint:
            raise DamagedFile(f"{self.folder / MARKS} is damaged.")

    @property
    def digests(self) -> np.ndarray:
        path = self.folder / DIGESTS
        count = path.stat().st_size // 8
        return memory_map(path, "<u8", count) if count else np.empty(0, np.uint64)

    @cached_property
    def label_counts(self) -> np.ndarray:
        """The number of records with each label."""
        return record_histogram(self, _marks)

    @cached_property
    def documents(self) -> np.ndarray:
        """The index in `texts` of each record's first sentence or span, and then the total."""
        return record_cumsum(self, _marks)


def _marks(dataset: TokenizedDataset, rows: np.ndarray) -> np.ndarray:
    return dataset.marks[rows]
