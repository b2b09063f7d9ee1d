"""Texts into token stores, in batches of bounded size on all cores."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from pretrainer.data.io.limits import BATCH_CHARS
from pretrainer.data.preprocess.entries import Entry
from pretrainer.data.store.dataset import DatasetWriter
from pretrainer.data.store.token_shards import TokenWriter
from pretrainer.tokenization.tokenizer import PIECE_CHARS, Tokenizer
from pretrainer.tokenization.word_boundaries import CHINESE

BATCH_PIECES = 2**13
LONGEST_PIECE = 2**20  # characters


@dataclass
class _Batch:
    """Pieces of documents on their way to one writer."""

    writer: TokenWriter
    tokenizer: Tokenizer
    texts: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # in bytes
    closes: list[bool] = field(default_factory=list)  # whether each ends its document
    characters: int = 0


def _pieces(text: str, tokenizer: Tokenizer) -> Iterator[tuple[str, int]]:
    """A stretch with no safe place to cut is cut all the same, or it could take gigabytes."""
    for piece, spaces in tokenizer.pieces(text):
        for start in range(0, len(piece), LONGEST_PIECE):
            stop = start + LONGEST_PIECE
            yield piece[start:stop], spaces * (stop >= len(piece))


def _batches(
    records: Iterable[Entry], writers: list[DatasetWriter], tokenizer: Tokenizer
) -> Iterator[_Batch]:
    filling = [_Batch(writer.texts, tokenizer) for writer in writers]
    filling += [_Batch(writer.pairs, tokenizer.target) for writer in writers]
    for held_out, digest, texts, pair, mark in records:
        writers[held_out].identify(digest)
        if mark is not None:
            writers[held_out].mark(mark)
        for number, text in enumerate(texts if pair is None else [*texts, pair]):
            lane = held_out + 2 * (number == len(texts))
            batch = filling[lane]
            long = len(text) > PIECE_CHARS
            for piece, spaces in _pieces(text, batch.tokenizer) if long else [(text, 0)]:
                if batch.characters >= BATCH_CHARS or len(batch.texts) >= BATCH_PIECES:
                    yield batch
                    batch = filling[lane] = _Batch(batch.writer, batch.tokenizer)
                batch.texts.append(piece)
                batch.closes.append(False)
                batch.sizes.append(len(piece.encode()) + spaces)
                batch.characters += len(piece) + spaces
            batch.closes[-1] = True
    yield from (batch for batch in filling if batch.texts)


def _encoded(batches: Iterable[_Batch]) -> Iterator[tuple[_Batch, list[Any]]]:
    """Encode one batch on all cores while this thread reads the next and stores the last."""
    with ThreadPoolExecutor(1) as pool:
        running: tuple[_Batch, Future[list[Any]]] | None = None
        for batch in batches:
            encoding = pool.submit(batch.tokenizer.encode_batch, batch.texts)
            finished, running = running, (batch, encoding)
            if finished:
                yield finished[0], finished[1].result()
        if running:
            yield running[0], running[1].result()


def _has_chinese(texts: list[str]) -> bool:
    """Most batches have no two characters from U+2E80 on, which NumPy finds far sooner."""
    units = np.frombuffer("".join(x for x in texts if not x.isascii()).encode("utf-16-le"), "<u2")
    high = units >= 0x2E80
    return bool((high[1:] & high[:-1]).any()) and any(map(CHINESE.search, texts))


def write_texts(
    records: Iterable[Entry],
    tokenizer: Tokenizer,
    writers: list[DatasetWriter],
    advance: Callable[[], None],
) -> Counter[str]:
    counts: Counter[str] = Counter()
    for batch, encodings in _encoded(_batches(records, writers, tokenizer)):
        rows = [encoding.ids for encoding in encodings]
        sizes = np.array([list(map(len, rows)), batch.sizes]).T
        ids = np.fromiter(chain.from_iterable(rows), np.uint32, sizes[:, 0].sum())
        batch.writer.append(ids, sizes, np.array(batch.closes))
        counts["characters"] += batch.characters
        if not counts["chinese"]:
            counts["chinese"] = _has_chinese(batch.texts)
        if batch.tokenizer.unknown_id is not None:
            counts["unknown"] += int((ids == batch.tokenizer.unknown_id).sum())
        advance()
    return counts
