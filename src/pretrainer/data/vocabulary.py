"""Training a tokenizer on an even sample of the corpora, cached by content."""

import heapq
import math
import random
from collections.abc import Iterator, Sequence

from pretrainer.core.console import Progress, byte_size, notice
from pretrainer.core.files import (
    DamagedFile,
    atomic_folder,
    cache_folder,
    locked,
    remove_partial,
    value_digest,
)
from pretrainer.data.locate import Located
from pretrainer.data.prepare import VERSION, empty_corpus
from pretrainer.data.reader import Reader
from pretrainer.tokenization.config import TokenizerConfig
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.tokenization.train import train_tokenizer

SAMPLE_BYTES = 2**25  # the trainers need some 100 bytes of memory per byte of distinct words
PASSAGE = 2**13  # characters
LARGEST_AUTO = 2**15


def auto_vocab_size(text_bytes: float) -> int:
    """Return the power of two nearest 3 * sqrt(bytes): 2,048 for 500 kB, 8,192 for 10 MB."""
    return min(LARGEST_AUTO, 2 ** max(9, round(math.log2(3 * math.sqrt(max(text_bytes, 1))))))


def _passages(reader: Reader) -> Iterator[list[str]]:
    """Cut long documents and gather short ones, so that sampling is by the amount of text."""
    passage: list[str] = []
    size = 0
    for text in reader:
        start = 0
        while start < len(text):
            stop = start + PASSAGE
            if stop < len(text) and (space := text.rfind(" ", stop - 64, stop)) > 0:
                stop = space
            passage.append(text[start:stop])
            size, start = size + len(passage[-1]), stop
            if size >= PASSAGE // 2:
                yield passage
                passage, size = [], 0
    yield passage


def _sample(corpora: Sequence[Located]) -> tuple[list[str], int]:
    """Read everything once, in bounded memory. Return a sample, and the bytes of all the text."""
    weights = [located.corpus.weight or located.size + 1 for located in corpora]
    texts, total = [], 0
    for located, weight in zip(corpora, weights, strict=True):
        reader, lots = Reader(located), random.Random(0)
        kept: list[tuple[float, int, list[str]]] = []
        room = SAMPLE_BYTES * weight / sum(weights)
        with Progress("Reading", located.size) as progress:
            for passage in _passages(reader):
                size = sum(len(text.encode()) for text in passage)
                heapq.heappush(kept, (lots.random(), size, passage))
                total, room = total + size, room - size
                while room < 0 and len(kept) > 1:
                    room += heapq.heappop(kept)[1]
                progress.update(reader.position)
        if not reader.records:
            raise empty_corpus(located, reader)
        texts += [text for _, _, passage in kept for text in passage]
    return texts, total


def learn_tokenizer(
    corpora: Sequence[Located],
    config: TokenizerConfig,
    roles: Sequence[str] = (),
    largest_auto: int = LARGEST_AUTO,
) -> Tokenizer:
    """Train the tokenizer that `config` describes, with a special token for each of `roles`."""
    cache = cache_folder("tokenizers")
    sources = [(located.digest, located.corpus.weight) for located in corpora]
    wanted = f"auto-{largest_auto}" if config.vocab_size == "auto" else config.vocab_size
    key = value_digest(VERSION, sources, config.kind, wanted, sorted({"eos", *roles}))
    busy = "Waiting for another process that is training this tokenizer."
    with locked(cache / f"{key}.lock", busy, wait=True):
        if (cache / key).exists():
            try:
                return Tokenizer.read(cache / key)
            except DamagedFile as damage:
                notice(f"{damage} Training it again.")
        remove_partial(cache, key)
        texts, total = _sample(corpora)
        size = wanted if isinstance(wanted, int) else min(auto_vocab_size(total), largest_auto)
        sampled = byte_size(sum(len(text.encode()) for text in texts))
        notice(f"Training a {config.kind} tokenizer of {size:,} tokens on {sampled} of text")
        tokenizer = train_tokenizer(texts, config.kind, size, sorted(roles))
        if tokenizer.size < size:
            notice(f"  The text is enough for only {tokenizer.size:,} tokens.")
        for located in corpora:
            located.require_unchanged()
        with atomic_folder(cache / key) as folder:
            tokenizer.save(folder)
        return tokenizer
