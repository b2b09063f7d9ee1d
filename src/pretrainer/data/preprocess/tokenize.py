"""Tokenizes texts into token stores, in batches of bounded size and on all cores."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from pretrainer.data.io.limits import BATCH_CHARS
from pretrainer.data.preprocess.entries import Entry
from pretrainer.data.store.dataset import RecordSink, TokenSink
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import CHUNK_CHARS, Tokenizer
from pretrainer.tokenization.word_boundaries import CHINESE

BATCH_CHUNKS = 2**13
MAX_CHUNK_CHARS = 2**20


@dataclass
class _Batch:
    """Chunks of text to tokenize together, all for the same writer."""

    writer: TokenSink
    tokenizer: Tokenizer
    texts: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # in bytes
    ends_document: list[bool] = field(default_factory=list)  # whether each chunk ends its document
    characters: int = 0


def text_chunks(text: str, tokenizer: Tokenizer) -> Iterator[tuple[str, int]]:
    """Yield (chunk, spaces after it that the tokenizer restores).

    Cuts are placed so that the tokens do not change. A stretch with no safe cut is cut anyway,
    since tokenizing it whole could take gigabytes.
    """
    if len(text) <= CHUNK_CHARS:
        yield text, 0
        return
    for chunk, spaces in tokenizer.split_long_text(text):
        for start in range(0, len(chunk), MAX_CHUNK_CHARS):
            stop = start + MAX_CHUNK_CHARS
            yield chunk[start:stop], spaces if stop >= len(chunk) else 0


def _fill_batches(
    entries: Iterable[Entry], writers: Sequence[RecordSink], processor: Processor
) -> Iterator[_Batch]:
    """Sort texts into batches by their writer, and yield each batch when it is full."""
    open_batches = []
    if processor.tokenizer:  # otherwise the entries have no texts
        open_batches += [_Batch(writer.texts, processor.tokenizer) for writer in writers]
        open_batches += [_Batch(writer.pairs, processor.output_tokenizer) for writer in writers]
    for held_out, digest, texts, pair, mark in entries:
        writers[held_out].add_digest(digest)
        if mark is not None:
            writers[held_out].add_mark(mark)
        for number, text in enumerate(texts if pair is None else [*texts, pair]):
            is_pair = number == len(texts)
            slot = held_out + (len(writers) if is_pair else 0)  # the pairs' batches come last
            batch = open_batches[slot]
            for chunk, spaces in text_chunks(text, batch.tokenizer):
                if batch.characters >= BATCH_CHARS or len(batch.texts) >= BATCH_CHUNKS:
                    yield batch
                    batch = open_batches[slot] = _Batch(batch.writer, batch.tokenizer)
                batch.texts.append(chunk)
                batch.ends_document.append(False)
                batch.sizes.append(len(chunk.encode()) + spaces)
                batch.characters += len(chunk) + spaces
            batch.ends_document[-1] = True
    yield from (batch for batch in open_batches if batch.texts)


def _encode_batches(text_batches: Iterable[_Batch]) -> Iterator[tuple[_Batch, list[Any]]]:
    """Tokenize one batch in a thread, while the caller stores the last and reads the next."""
    with ThreadPoolExecutor(1) as pool:
        running: tuple[_Batch, Future[list[Any]]] | None = None
        for batch in text_batches:
            encoding = pool.submit(batch.tokenizer.encode_batch, batch.texts)
            finished, running = running, (batch, encoding)
            if finished:
                yield finished[0], finished[1].result()
        if running:
            yield running[0], running[1].result()


def has_chinese(texts: list[str]) -> bool:
    """Return whether any text has Chinese. NumPy rules out most batches before the regex."""
    units = np.frombuffer("".join(x for x in texts if not x.isascii()).encode("utf-16-le"), "<u2")
    high = units >= 0x2E80
    return bool((high[1:] & high[:-1]).any()) and any(map(CHINESE.search, texts))


def write_texts(
    entries: Iterable[Entry],
    processor: Processor,
    writers: Sequence[RecordSink],
    report_progress: Callable[[], None],
) -> Counter[str]:
    """Tokenize and store the entries. Return the counts `characters`, `unknown` and `chinese`."""
    counts: Counter[str] = Counter()
    for batch, encodings in _encode_batches(_fill_batches(entries, writers, processor)):
        rows = [encoding.ids for encoding in encodings]
        sizes = np.array([list(map(len, rows)), batch.sizes]).T
        ids = np.fromiter(chain.from_iterable(rows), np.uint32, sizes[:, 0].sum())
        batch.writer.append(ids, sizes, np.array(batch.ends_document))
        counts["characters"] += batch.characters
        if not counts["chinese"]:
            counts["chinese"] = has_chinese(batch.texts)
        if batch.tokenizer.unknown_id is not None:
            counts["unknown"] += int((ids == batch.tokenizer.unknown_id).sum())
        report_progress()
    return counts
