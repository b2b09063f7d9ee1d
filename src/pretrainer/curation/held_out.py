"""Removes copies of validation and test documents.

`train` does the same for the raw files. A curated corpus no longer has those splits beside it.
"""

import hashlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType

import numpy as np

from pretrainer.curation.document import Document, Stage
from pretrainer.data.readers.base import content_digest
from pretrainer.engine.task_files import read_bytes, write_bytes


@lru_cache(maxsize=1)
def _load_digests(path: Path) -> np.ndarray:
    return np.frombuffer(read_bytes(path), "<u8")


def _digests(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(content_digest, texts), "<u8")


class HeldOutCopies(Stage):
    """Removes the documents that equal a held-out one, apart from surrounding white space."""

    title = "Validation and test data"
    rules = MappingProxyType({"held_out_copy": "A validation or test document has the same text."})

    def __init__(self, held_out_texts: Iterable[str], work: Path) -> None:
        content = np.unique(_digests(held_out_texts)).tobytes()
        self.fingerprint = hashlib.sha256(content).hexdigest()
        self._path = work / f"held-out-{self.fingerprint[:32]}.bin"
        write_bytes(self._path, content)

    def __call__(self, documents: Sequence[Document]) -> None:
        known = _load_digests(self._path)
        digests = _digests(document.text for document in documents)
        is_copy = np.searchsorted(known, digests, "right") > np.searchsorted(known, digests)
        for index in np.flatnonzero(is_copy).tolist():
            documents[index].remove("held_out_copy")
