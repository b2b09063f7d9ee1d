"""A linear classifier on hashed words and word pairs, in the manner of fastText.

A text's logit is the mean of its features' weights. So its length does not matter, and neither do
its case, punctuation and layout, which `split_letters` drops.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from pretrainer.core import storage
from pretrainer.core.files import DamagedFile, read_versioned
from pretrainer.curation.filters.letters import batches_of_pieces, split_letters
from pretrainer.data.readers.base import content_digest
from pretrainer.engine import task_files

BUCKETS = 2**20
DIGESTED_CHARS = 1000
MANIFEST, WEIGHTS = "classifier.json", "classifier.safetensors"
FORMAT, VERSION = "quality-classifier", 1


def document_digest(text: str) -> int:
    """Return a digest of a document's start, since a sample may have no more of a long one."""
    return content_digest(text[:DIGESTED_CHARS])


def features(texts: Iterable[str]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (text number, buckets of its words and word pairs). A long text comes in parts."""
    for pieces in batches_of_pieces(texts, overlap=0):
        letters = split_letters([piece.text for piece in pieces])
        edges = letters.word_starts
        # Each word is followed by its pair with the next word. That of a text's last is left out.
        stops = np.stack([edges[1:], np.append(edges[2:], edges[-1:])[: len(edges) - 1]], axis=1)
        hashes = letters.hash_spans(np.repeat(edges[:-1], 2), stops.ravel())
        buckets = (hashes & (BUCKETS - 2)).astype(np.intp)
        buckets[1::2] += 1  # words have the even buckets, and pairs the odd ones
        for piece, first, end in zip(pieces, letters.bounds, letters.bounds[1:], strict=False):
            if end > first:
                yield piece.owner, buckets[2 * first : 2 * end - 1]


def bucket_columns(frequent: np.ndarray) -> np.ndarray:
    """Return each bucket's column. Rare words share column 0, and rare pairs column 1."""
    columns = np.arange(BUCKETS, dtype=np.int32) % 2
    columns[frequent] = np.arange(2, len(frequent) + 2)
    return columns


@dataclass(frozen=True)
class LinearClassifier:
    """The tensors of a classifier, and the facts about its training that are stored with it.

    - `buckets` lists the frequent buckets, which have a column of their own in `weights`.
    - `weights` has a row for each fold of the cross-validation, and a last row with their mean. The
      bias is part of every weight.
    - `sampled` has the digests of the input's documents that were trained on, and `folds` their
      folds. Such a document is scored by the row that has not seen it, so that being in the sample
      does not count against it.
    """

    tensors: dict[str, np.ndarray]
    training: dict[str, Any]

    @cached_property
    def _fold_of_digest(self) -> dict[int, int]:
        digests, folds = self.tensors["sampled"].tolist(), self.tensors["folds"].tolist()
        return dict(zip(digests, folds, strict=True))

    @cached_property
    def _columns(self) -> np.ndarray:
        return bucket_columns(self.tensors["buckets"])

    def scores(self, texts: Sequence[str]) -> list[float]:
        """Return a score from 0 to 1 for each text. A text without words gets 0."""
        columns, weights = self._columns, self.tensors["weights"]
        rows = [weights[self._fold_of_digest.get(document_digest(text), -1)] for text in texts]
        sums, counts = [0.0] * len(texts), [0] * len(texts)
        for number, buckets in features(texts):
            sums[number] += float(rows[number].take(columns.take(buckets)).sum(dtype=np.float64))
            counts[number] += len(buckets)
        return [
            (1 + math.tanh(total / count / 2)) / 2 if count else 0.0
            for total, count in zip(sums, counts, strict=True)
        ]

    @property
    def digest(self) -> str:
        content = b"".join(self.tensors[name].tobytes() for name in sorted(self.tensors))
        return hashlib.sha256(content).hexdigest()

    def save(self, folder: Path) -> None:
        task_files.write_bytes(folder / WEIGHTS, safetensors.numpy.save(self.tensors))
        manifest = {"tensors_sha256": self.digest, "training": self.training}
        task_files.write_versioned_file(folder / MANIFEST, FORMAT, VERSION, manifest)

    @classmethod
    def load(cls, folder: Path) -> Self:
        with storage.translate_errors(folder):
            manifest = read_versioned(folder / MANIFEST, FORMAT, VERSION)
        with suppress(FileNotFoundError, safetensors.SafetensorError):
            tensors = safetensors.numpy.load(task_files.read_bytes(folder / WEIGHTS))
            model = cls(tensors, manifest.get("training", {}))
            if model.digest == manifest.get("tensors_sha256"):
                return model
        raise DamagedFile(f"{folder / WEIGHTS} is missing or damaged. Copy or train it again.")
