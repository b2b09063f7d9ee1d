"""The training or the held-out part of a prepared corpus, on disk."""

import hashlib
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core.files import DamagedFile, value_digest
from pretrainer.data.store.token_shards import TokenStore, TokenWriter, mapped
from pretrainer.tokenization.tokenizer import Tokenizer

MARKS = "marks.bin"  # an int64 for each record: its number of sentences, or its label's number
DIGESTS = "digests.bin"  # a uint64 for each record, which its copies share


class DatasetWriter:
    def __init__(
        self, folder: Path, tokenizer: Tokenizer, files: ExitStack, pair_size: int = 0
    ) -> None:
        """`pair_size` bounds the numbers in `pairs`, if they are not tokens of the target."""
        pair_size = pair_size or tokenizer.target.size
        self.texts = files.enter_context(TokenWriter(folder, tokenizer.size))
        self.pairs = files.enter_context(TokenWriter(folder / "pairs", pair_size))
        self._marks = files.enter_context((folder / MARKS).open("wb"))
        self._digest, self._count = hashlib.sha256(), 0
        self._digests = files.enter_context((folder / DIGESTS).open("wb"))

    def mark(self, value: int) -> None:
        raw = value.to_bytes(8, "little")
        self._marks.write(raw)
        self._digest.update(raw)
        self._count += 1

    def identify(self, digest: int) -> None:
        """Note the content digest of the record that is being written."""
        self._digests.write(digest.to_bytes(8, "little"))

    def describe(self) -> dict[str, Any]:
        marks = {"count": self._count, "fingerprint": self._digest.hexdigest()}
        return {"texts": self.texts.describe(), "pairs": self.pairs.describe(), "marks": marks}


class TokenizedDataset:
    """`texts` holds documents, sentences or first columns, and `pairs` any second columns.

    `labels` names each number in `marks`, with the place in the files where it first stands.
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
        self._folder, self._marks_fingerprint = folder, description["marks"]["fingerprint"]
        self.texts = TokenStore(folder, description["texts"])
        self.pairs = TokenStore(folder / "pairs", description["pairs"])
        count = description["marks"]["count"]
        self.marks = mapped(folder / MARKS, "<i8", count) if count else np.empty(0, np.int64)
        self.tokens = self.texts.tokens + self.pairs.tokens
        self.bytes = self.texts.bytes + self.pairs.bytes
        parts = (description[part]["fingerprint"] for part in ("texts", "pairs", "marks"))
        self.fingerprint = value_digest(*parts, list(labels))

    def __len__(self) -> int:
        return len(self.marks) or len(self.texts)

    def verify(self) -> None:
        """Raise `DamagedFile` unless the stored bytes have the manifest's fingerprints."""
        self.texts.verify()
        self.pairs.verify()
        if hashlib.sha256(self.marks.data).hexdigest() != self._marks_fingerprint:
            raise DamagedFile(f"{self._folder / MARKS} is damaged.")

    @property
    def digests(self) -> np.ndarray:
        path = self._folder / DIGESTS
        count = path.stat().st_size // 8
        return mapped(path, "<u8", count) if count else np.empty(0, np.uint64)

    @cached_property
    def uses(self) -> np.ndarray:
        """How often each of `labels` stands."""
        return np.bincount(self.marks)

    @cached_property
    def documents(self) -> np.ndarray:
        """Among sentences: the first of each document, and then their total."""
        return np.concatenate([[0], np.cumsum(self.marks)])
