"""Trains a tokenizer on a uniform sample of the corpora, and caches it by content."""

import heapq
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pretrainer.core.config import value_or
from pretrainer.core.console import Progress, byte_size, notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import cache_folder, value_digest
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.preprocess.assign_splits import open_reader
from pretrainer.data.preprocess.prepare import VERSION
from pretrainer.data.preprocess.sample_parts import sample_parts
from pretrainer.data.preprocess.segments.recipe import is_read_by_file
from pretrainer.data.preprocess.summary import empty_corpus_error
from pretrainer.data.schemas import schema_of
from pretrainer.data.store.cache import cached
from pretrainer.tokenization.config import TokenizerConfig, TokenizerKind
from pretrainer.tokenization.pipelines import Pipeline, without_prefix_space
from pretrainer.tokenization.tokenizer import Tokenizer, empty_tokenizer
from pretrainer.tokenization.train import train_tokenizer

BOTH_COLUMNS = (0, 1)  # the source and the target column
SAMPLE_BYTES = 2**25  # the trainers need about 100 bytes of memory per byte of distinct words
MAX_BYTES_READ_WHOLE = 2**28  # a larger corpus is only read at some places
PASSAGE_CHARS = 2**13
MAX_AUTO_VOCAB_SIZE = 2**15


def auto_vocab_size(text_bytes: float, generous: bool = False) -> int:
    """Return the power of two nearest 3 * sqrt(bytes): 2,048 for 500 kB, 8,192 for 10 MB.

    A `generous` vocabulary has at least a token for each 500 bytes: 16,384 for 10 MB.
    """
    size = max(3 * math.sqrt(max(text_bytes, 1)), text_bytes / 500 if generous else 0)
    return min(MAX_AUTO_VOCAB_SIZE, 2 ** max(9, round(math.log2(size))))


def _passages(texts: Iterable[str]) -> Iterator[list[str]]:
    """Yield passages of similar length, so that each character is equally likely to be sampled."""
    passage: list[str] = []
    size = 0
    for text in texts:
        start = 0
        while start < len(text):
            stop = start + PASSAGE_CHARS
            if stop < len(text) and (space := text.rfind(" ", stop - 64, stop)) > 0:
                stop = space
            passage.append(text[start:stop])
            size += len(passage[-1])
            start = stop
            if size >= PASSAGE_CHARS // 2:
                yield passage
                passage, size = [], 0
    yield passage


def _all_training_texts(
    corpus_files: CorpusFiles, layout: Layout, columns: Sequence[int]
) -> Iterator[str]:
    reader = open_reader(corpus_files, layout)
    records = schema_of(layout).load("training_records")(reader, corpus_files, layout)
    with Progress("Reading", corpus_files.size) as progress:
        for number, text in enumerate(reader.tokenizer_texts(records, columns)):
            yield text
            if number % 64 == 0:
                progress.update(reader.position)
    if not reader.num_records:
        raise empty_corpus_error(corpus_files, reader)


def _training_texts(
    corpus_files: CorpusFiles, layout: Layout, columns: Sequence[int]
) -> tuple[Iterable[str], float]:
    """Return some or all of a corpus's training texts, and their share of the whole."""
    if corpus_files.size > MAX_BYTES_READ_WHOLE and is_read_by_file(corpus_files, layout):
        texts, share = sample_parts(corpus_files, layout, columns)
        if texts:
            return texts, share
    return _all_training_texts(corpus_files, layout, columns), 1.0


def sample_text(
    corpora: Sequence[CorpusFiles],
    layout: Layout = "documents",
    columns: Sequence[int] = BOTH_COLUMNS,
) -> tuple[list[str], int]:
    """Return a random sample of the training text, and the total size of that text in bytes.

    The size of a large corpus is an estimate. Validation data is left out.
    """
    weights = [corpus_files.corpus.weight or corpus_files.size + 1 for corpus_files in corpora]
    texts = []
    total = 0.0
    for corpus_files, weight in zip(corpora, weights, strict=True):
        candidates, share = _training_texts(corpus_files, layout, columns)
        rng = random.Random(0)
        heap: list[tuple[float, int, list[str]]] = []
        budget = SAMPLE_BYTES * weight / sum(weights)
        for passage in _passages(candidates):
            size = sum(len(text.encode()) for text in passage)
            heapq.heappush(heap, (rng.random(), size, passage))
            total += size / share
            budget -= size
            while budget < 0 and len(heap) > 1:
                budget += heapq.heappop(heap)[1]
        texts += [text for _, _, passage in heap for text in passage]
    return texts, round(total)


def learn_tokenizer(
    corpora: Sequence[CorpusFiles],
    config: TokenizerConfig,
    roles: Sequence[str] = (),
    max_auto_size: int = MAX_AUTO_VOCAB_SIZE,
    layout: Layout = "documents",
    columns: Sequence[int] = BOTH_COLUMNS,
    pipeline: Pipeline | None = None,
    section: str | None = None,
    generous: bool = False,
) -> Tokenizer:
    """Train the tokenizer that `config` describes, with a special token for each of `roles`.

    `section` is the name of `config` in a run's config, if the tokenizer is for a run.
    """
    kind: TokenizerKind = "bpe" if config.kind == "auto" else config.kind
    lowercase = value_or(config.lowercase, True)
    if kind == "virtual":
        return empty_tokenizer()
    if layout == "tokens" or any(
        corpus_files.corpus.format == "examples" for corpus_files in corpora
    ):
        raise UserError(
            "tokenizer.path: the data is token ids. Name the tokenizer that made them, or a "
            "model.path that has it."
        )
    is_for_text_encoder = "cls" in roles and not schema_of(layout).is_media
    if kind == "bpe" and is_for_text_encoder and corpora[0].corpus.version > 1:
        pipeline = without_prefix_space(pipeline)
    rule = f"{'generous' if generous else 'auto'}-{max_auto_size}"
    requested_size = value_or(config.vocab_size, rule)

    def build(folder: Path) -> None:
        texts, total = sample_text(corpora, layout, columns)
        size = value_or(config.vocab_size, min(auto_vocab_size(total, generous), max_auto_size))
        if kind == "char" and config.vocab_size == "auto":
            size = MAX_AUTO_VOCAB_SIZE  # a character that is left out would become unknown
        sampled = byte_size(sum(len(text.encode()) for text in texts))
        notice(f"Training a {kind} tokenizer of {size:,} tokens on {sampled} of text")
        tokenizer = train_tokenizer(texts, kind, size, sorted(roles), lowercase, pipeline)
        if tokenizer.size < size:
            notice(f"  The text is enough for only {tokenizer.size:,} tokens.")
        for corpus_files in corpora:
            corpus_files.require_unchanged()
        tokenizer.save(folder)
        if section and sum(len(corpus_files.files) for corpus_files in corpora) > 1:
            notice(
                "  Other files give another tokenizer, and all are then tokenized again. To keep "
                f"this one, copy {cache_folder('tokenizers') / key} out of the cache, and set "
                f"{section}.path to the copy."
            )

    sources = [
        (x.digest, x.corpus.weight, x.corpus.fold, x.corpus.folds, x.holds_out, x.split_key())
        for x in corpora
    ]
    column_key = None if layout in ("documents", "sentences") else [layout, list(columns)]
    special = sorted({"eos", *roles})
    key = value_digest(
        VERSION, sources, kind, lowercase, requested_size, special, column_key, pipeline
    )
    return cached("tokenizers", key, "training this tokenizer", build, Tokenizer.read)
