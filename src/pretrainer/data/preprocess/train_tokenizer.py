"""Training a tokenizer on an even sample of the corpora, cached by content."""

import heapq
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pretrainer.core.config import value_or
from pretrainer.core.console import Progress, byte_size, notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import value_digest
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.media.index import media_index
from pretrainer.data.media.prepare import TRAINED, item_sides
from pretrainer.data.media.reader import MediaReader
from pretrainer.data.preprocess.assign_splits import divided, open_reader
from pretrainer.data.preprocess.prepare import VERSION
from pretrainer.data.preprocess.summary import empty_corpus
from pretrainer.data.readers.chat import ConversationReader
from pretrainer.data.readers.documents import DocumentReader
from pretrainer.data.readers.tabular import TableReader
from pretrainer.data.store.cache import cached
from pretrainer.tasks.data.prepare import training_items
from pretrainer.tasks.data.reader import TaskReader
from pretrainer.tokenization.config import Kind, TokenizerConfig
from pretrainer.tokenization.pipelines import Pipeline
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.tokenization.train import train_tokenizer
from pretrainer.tokenization.vocab_files import virtual

BOTH_SIDES = (0, 1)  # the texts of a table's row
SAMPLE_BYTES = 2**25  # the trainers need some 100 bytes of memory per byte of distinct words
PASSAGE = 2**13  # characters
LARGEST_AUTO = 2**15


def auto_vocab_size(text_bytes: float) -> int:
    """Return the power of two nearest 3 * sqrt(bytes): 2,048 for 500 kB, 8,192 for 10 MB."""
    return min(LARGEST_AUTO, 2 ** max(9, round(math.log2(3 * math.sqrt(max(text_bytes, 1))))))


def _passages(texts: Iterable[str]) -> Iterator[list[str]]:
    """Cut long documents and gather short ones, so that sampling is by the amount of text."""
    passage: list[str] = []
    size = 0
    for text in texts:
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


def _texts(
    reader: DocumentReader | TableReader, located: CorpusFiles, layout: Layout, sides: Sequence[int]
) -> Iterable[str]:
    """Yield the texts that the model will be trained on, and none that it is scored on."""
    if isinstance(reader, TaskReader):
        both = ((x.texts, [x.target or ""]) for x in training_items(reader, located, layout))
        return (text for texts in both for side in sides for text in texts[side])
    if isinstance(reader, MediaReader):
        if not (located.split or located.validation):  # no file need be opened
            return (row.about for row in reader)
        side_of, rows = item_sides(located, layout), media_index(located, layout).rows()
        reader.records = len(side_of)
        return (about for item, about, _ in rows if side_of[item] == TRAINED)
    records = (x for held_out, _, x in divided(reader, located, layout) if not held_out)
    if isinstance(reader, ConversationReader):
        return (dialogue.content for dialogue in records)
    return (
        records
        if isinstance(reader, DocumentReader)
        else (row[n] for row in records for n in sides)
    )


def sample_text(
    corpora: Sequence[CorpusFiles], layout: Layout = "documents", sides: Sequence[int] = BOTH_SIDES
) -> tuple[list[str], int]:
    """Read everything once, in bounded memory. Return a sample, and the bytes of all the text."""
    weights = [located.corpus.weight or located.size + 1 for located in corpora]
    texts, total = [], 0
    for located, weight in zip(corpora, weights, strict=True):
        reader, lots = open_reader(located, layout), random.Random(0)
        read = _texts(reader, located, layout, sides)
        kept: list[tuple[float, int, list[str]]] = []
        room = SAMPLE_BYTES * weight / sum(weights)
        with Progress("Reading", located.size) as progress:
            for passage in _passages(read):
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
    corpora: Sequence[CorpusFiles],
    config: TokenizerConfig,
    roles: Sequence[str] = (),
    largest_auto: int = LARGEST_AUTO,
    layout: Layout = "documents",
    sides: Sequence[int] = BOTH_SIDES,
    pipeline: Pipeline | None = None,
) -> Tokenizer:
    """Train the tokenizer that `config` describes, with a special token for each of `roles`."""
    kind: Kind = "bpe" if config.kind == "auto" else config.kind
    lowercase = value_or(config.lowercase, True)
    if kind == "virtual":
        return virtual()
    if layout == "tokens" or any(located.corpus.format == "examples" for located in corpora):
        raise UserError(
            "tokenizer.path: the data is token ids. Name the tokenizer that made them, or a "
            "model.path that has it."
        )
    wanted = f"auto-{largest_auto}" if config.vocab_size == "auto" else config.vocab_size

    def build(folder: Path) -> None:
        texts, total = sample_text(corpora, layout, sides)
        size = wanted if isinstance(wanted, int) else min(auto_vocab_size(total), largest_auto)
        if kind == "char" and config.vocab_size == "auto":
            size = LARGEST_AUTO  # a character that is left out is lost
        sampled = byte_size(sum(len(text.encode()) for text in texts))
        notice(f"Training a {kind} tokenizer of {size:,} tokens on {sampled} of text")
        tokenizer = train_tokenizer(texts, kind, size, sorted(roles), lowercase, pipeline)
        if tokenizer.size < size:
            notice(f"  The text is enough for only {tokenizer.size:,} tokens.")
        for located in corpora:
            located.require_unchanged()
        tokenizer.save(folder)

    sources = [
        (x.digest, x.corpus.weight, x.corpus.fold, x.corpus.folds, x.split, x.division_key())
        for x in corpora
    ]
    columns = None if layout in ("documents", "sentences") else [layout, list(sides)]
    special = sorted({"eos", *roles})
    key = value_digest(VERSION, sources, kind, lowercase, wanted, special, columns, pipeline)
    return cached("tokenizers", key, "training this tokenizer", build, Tokenizer.read)
