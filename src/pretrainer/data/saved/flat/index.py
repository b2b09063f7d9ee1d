"""Builds the document index of a corpus of flat token files, split into training and validation.

Positions count the tokens of all the files, one file after another. Documents pass through in
batches, so memory does not grow with the corpus.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.data.saved.digests import is_among
from pretrainer.data.saved.flat.scan import PIECE, ScannedFile, Vocabulary
from pretrainer.data.store.mapped_pages import limit_resident_pages

BATCH_PIECES = 2**18
COLUMNS = {"starts": "<i8", "offsets": "<i8", "byte_offsets": "<i8", "digests": "<u8"}
# The rules for the validation slice are those for text, at four characters per token.
MAX_SHARE = 0.02
HALVE_SHARE_FROM = 2**22  # tokens; the share halves here, and again at each fourfold size
LONG_DOCUMENT_TOKENS = 2**13  # of a longer document, only the end is held out
MIN_TAIL_TOKENS = 2**11


class TokenStream:
    """The ids of several files, as one sequence."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays = arrays
        self._starts = list(accumulate(map(len, arrays), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = [np.empty(0, np.int64)]
        while start < stop:
            number = bisect_right(self._starts, start) - 1
            first = start - self._starts[number]
            parts.append(self._arrays[number][first : first + stop - start].astype(np.int64))
            start += len(parts[-1])
        return np.concatenate(parts)


def _all_pieces(files: Sequence[ScannedFile]) -> Iterator[np.ndarray]:
    """Yield the pieces of all files in batches, with their positions in the whole stream.

    llm.c cuts one stream into shards at any token. So a document continues in the next file if
    both files have separators, and neither has one where they meet.
    """
    position, is_open = 0, False
    for file in files:
        pieces, facts = file.pieces, file.facts
        is_shard = facts["is_stream"] and facts["separators"] > 0
        for first in range(0, len(pieces), BATCH_PIECES):
            batch = pieces[first : first + BATCH_PIECES].copy()
            if batch["start"][0] == 0:
                batch["continues"][0] = is_open and is_shard
            batch["start"] += position
            yield batch
            limit_resident_pages()
        end = pieces["start"][-1] + pieces["length"][-1] if len(pieces) else 0
        is_open = is_shard and end == facts["tokens"]
        position += facts["tokens"]


def _documents(files: Sequence[ScannedFile]) -> Iterator[np.ndarray]:
    """Yield whole documents in batches, by merging each piece with those that continue it."""
    last = np.empty(0, PIECE)
    for batch in _all_pieces(files):
        pieces = np.concatenate([last, batch])
        firsts = np.flatnonzero(~pieces["continues"])
        merged = pieces[firsts]
        for column in ("length", "bytes", "digest"):
            merged[column] = np.add.reduceat(pieces[column], firsts)
        yield merged[:-1]
        last = merged[-1:]
    yield last


def _held_out_tokens(documents: np.ndarray, corpus_tokens: int) -> np.ndarray:
    """Return how many tokens at the end of each document are held out, going by its digest."""
    share, threshold = MAX_SHARE, HALVE_SHARE_FROM
    while corpus_tokens >= threshold:
        share, threshold = share / 2, 4 * threshold
    lengths = documents["length"]
    tails = np.maximum(MIN_TAIL_TOKENS, (share * lengths).astype(np.int64))
    tails = np.where(lengths > LONG_DOCUMENT_TOKENS, tails, lengths)
    return np.where(documents["digest"] / 2**64 < share * lengths / tails, tails, 0)


def _held_out_of_small_corpus(documents: np.ndarray) -> np.ndarray:
    """Like `_held_out_tokens`, for a corpus of which digests may select nothing, or too much."""
    lengths, digests = documents["length"], documents["digest"]
    total = int(lengths.sum())
    held = _held_out_tokens(documents, total)
    if not total or 0 < 5 * held.sum() <= total:
        return held
    chosen = lengths * (digests == digests.min())
    return chosen if 5 * chosen.sum() <= total else chosen // 10


class _IndexWriter:
    """Appends documents to the files of `COLUMNS` in a new folder. `files` closes them."""

    def __init__(self, folder: Path, files: ExitStack) -> None:
        folder.mkdir()
        self._files = {x: files.enter_context((folder / f"{x}.bin").open("wb")) for x in COLUMNS}
        self._hashes = {name: hashlib.sha256() for name in COLUMNS}
        self.tokens = self.bytes = 0
        self._write("offsets", np.zeros(1))
        self._write("byte_offsets", np.zeros(1))

    def _write(self, column: str, values: np.ndarray) -> None:
        content = values.astype(COLUMNS[column]).tobytes()
        self._files[column].write(content)
        self._hashes[column].update(content)

    def append(self, documents: np.ndarray) -> None:
        documents = documents[documents["length"] > 0]
        self._write("starts", documents["start"])
        self._write("offsets", self.tokens + np.cumsum(documents["length"]))
        self._write("byte_offsets", self.bytes + np.cumsum(documents["bytes"]))
        self._write("digests", documents["digest"])
        self.tokens += int(documents["length"].sum())
        self.bytes += int(documents["bytes"].sum())

    def checksums(self) -> list[str]:
        return [self._hashes[column].hexdigest() for column in ("starts", "offsets")]


def _cut_tails(
    documents: np.ndarray, held: np.ndarray, stream: TokenStream, vocabulary: Vocabulary
) -> np.ndarray:
    """Remove the last `held` tokens from each of `documents`, and return them as documents."""
    tails = documents.copy()
    tails["start"] += documents["length"] - held
    tails["length"] = held
    tails["bytes"][held == 0] = 0
    for row in np.flatnonzero((held > 0) & (held < documents["length"])):
        start, stop = int(tails["start"][row]), int(tails["start"][row] + held[row])
        tails["bytes"][row] = vocabulary.count_bytes(stream.read(start, stop))
        documents["digest"][row] ^= np.uint64(1)  # only a whole duplicate counts as trained on
    documents["length"] -= held
    documents["bytes"] -= tails["bytes"]
    return tails


def write_index(
    folder: Path,
    files: Sequence[ScannedFile],
    stream: TokenStream,
    vocabulary: Vocabulary,
    holds_out: bool,
    excluded: np.ndarray,
) -> dict[str, Any]:
    """Write the index to `main` and `held_out` in `folder`. Return their checksums, and counts.

    Documents whose digest is among the sorted `excluded` are left out and counted as `copies`.
    """
    batches = _documents(files)
    is_small = len(stream) < HALVE_SHARE_FROM
    records = copies = 0
    with ExitStack() as stack:
        main, held_out = (_IndexWriter(folder / name, stack) for name in ("main", "held_out"))
        for batch in [np.concatenate(list(batches))] if is_small else batches:
            documents = batch[~is_among(batch["digest"], excluded)]
            records += len(documents)
            copies += len(batch) - len(documents)
            if holds_out:
                if is_small:
                    held = _held_out_of_small_corpus(documents)
                else:
                    held = _held_out_tokens(documents, len(stream))
                held_out.append(_cut_tails(documents, held, stream, vocabulary))
            main.append(documents)
    checksums = {"main": main.checksums(), "held_out": held_out.checksums()}
    return {"checksums": checksums, "records": records, "copies": copies}
