"""Writes and reads signatures, which are all that deduplication knows of a document.

A shard's file is an array of `signature_dtype` with no header.
"""

import hashlib
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pretrainer.core import storage
from pretrainer.curation.dedup.config import DedupKeys
from pretrainer.curation.dedup.licence_header import without_licence_header
from pretrainer.curation.dedup.minhash import BINS, sketch
from pretrainer.curation.dedup.sections import damaged, read_into
from pretrainer.curation.dedup.words import normalized_pieces
from pretrainer.engine.task_files import output_file

VERSION = 2  # raise it with any change to a text's signature, or to the files of the steps
_BATCH_DOCUMENTS = 1024
_MAX_BUFFERED_BYTES = 2**25


def signature_dtype(keys: DedupKeys) -> np.dtype:
    digest = ("digest", "<u8", 2)
    return np.dtype([digest, ("sketch", "u1", BINS)] if keys.deduplicate == "near" else [digest])


def _digest(text: str) -> bytes:
    """Return 128 bits of a cryptographic hash, so that no page can be made to pass for another."""
    digest = hashlib.sha256()
    for piece in normalized_pieces(text):
        digest.update(piece.encode("utf-8", "surrogatepass"))
    return digest.digest()[:16]


class SignatureWriter:
    """Computes and stores the signatures of one shard's documents, inside that shard's task."""

    def __init__(self, keys: DedupKeys, target: Path) -> None:
        self._keys = keys
        self._target = target
        self._buffer = tempfile.SpooledTemporaryFile(_MAX_BUFFERED_BYTES)  # noqa: SIM115

    def add(self, texts: Sequence[str]) -> None:
        """Sign the next documents. This is fastest for at least 100 KB of text at a time."""
        for start in range(0, len(texts), _BATCH_DOCUMENTS):
            batch = texts[start : start + _BATCH_DOCUMENTS]
            signatures = np.empty(len(batch), signature_dtype(self._keys))
            signatures["digest"] = np.frombuffer(b"".join(map(_digest, batch)), ("<u8", 2))
            if self._keys.deduplicate == "near":
                signatures["sketch"] = sketch([without_licence_header(x) for x in batch])
            self._buffer.write(signatures.tobytes())

    def commit(self) -> None:
        with self._buffer, output_file(self._target) as local, local.open("wb") as file:
            self._buffer.seek(0)
            shutil.copyfileobj(self._buffer, file)


class Rows(NamedTuple):
    """The signatures from `start` to `stop` of a file that holds `total` of them."""

    path: Path
    start: int
    stop: int
    total: int


def read_signatures(parts: Sequence[Rows], keys: DedupKeys) -> np.ndarray:
    """Return the signatures of `parts` as one array."""
    offsets = np.cumsum([0, *(part.stop - part.start for part in parts)])
    signatures = np.empty(offsets[-1], signature_dtype(keys))

    def read(index: int) -> None:
        path, start, _, total = parts[index]
        if storage.file_size(path) != total * signatures.itemsize:
            raise damaged(path)
        read_into(
            signatures[offsets[index] : offsets[index + 1]], path, start * signatures.itemsize
        )

    storage.in_parallel(read, range(len(parts)))
    return signatures
