"""Tokenizes a corpus once, into a cache that is keyed by its content."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from pretrainer.core.console import Progress, quantity
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_versioned, value_digest, write_versioned
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.preprocess.assign_splits import AssignedRecord, assign_splits, open_reader
from pretrainer.data.preprocess.entries import to_entries
from pretrainer.data.preprocess.special_tokens import apply_special_tokens
from pretrainer.data.preprocess.summary import PreparedCorpus, empty_corpus_error
from pretrainer.data.preprocess.tokenize import write_texts
from pretrainer.data.preprocess.tokenize_chat import write_chat_records
from pretrainer.data.readers.base import FileReader
from pretrainer.data.readers.pretokenized import (
    PretokenizedDataset,
    PretokenizedReader,
    write_examples,
)
from pretrainer.data.schemas import schema_of
from pretrainer.data.store.cache import cached
from pretrainer.data.store.dataset import PARTS, DatasetWriter, TokenizedDataset
from pretrainer.tokenization.chat import Chat
from pretrainer.tokenization.processor import Processor

VERSION = 3
# Stores the records and returns counts. It is called with (assigned records, reader, processor,
# writers, labels to fill in, progress callback).
WriteRecords = Callable[..., Counter[str]]


def prepare_corpus(
    corpus_files: CorpusFiles,
    processor: Processor,
    layout: Layout = "documents",
    *,
    device: str = "auto",
) -> PreparedCorpus:
    """Return a corpus as tokens, from the cache if it is there.

    `device` runs the image tokenizer, if there is one.
    """
    schema = schema_of(layout)
    if corpus_files.corpus.format == "examples" and not schema.accepts_pretokenized:
        raise UserError("data.format: examples serve only to pre-train on text. Remove this key.")
    return schema.load("prepare")(corpus_files, processor, layout, device)


def prepare_text(
    corpus_files: CorpusFiles, processor: Processor, layout: Layout, device: str
) -> PreparedCorpus:
    """Prepare documents, table rows, or the pretokenized examples that stand in for them."""
    if corpus_files.corpus.format == "examples":
        return _prepare(corpus_files, processor, layout, write_examples)
    return _prepare(corpus_files, processor, layout, _write_text_records)


def prepare_chat(
    corpus_files: CorpusFiles, processor: Processor, layout: Layout, device: str
) -> PreparedCorpus:
    """Prepare records that have a loss mask: conversations, preferences or token ids."""
    template = [Chat(processor.input_tokenizer).fingerprint] if schema_of(layout).is_chat else []
    return _prepare(corpus_files, processor, layout, write_chat_records, template)


def _prepare(
    corpus_files: CorpusFiles,
    processor: Processor,
    layout: Layout,
    write: WriteRecords,
    extra_fingerprints: Sequence[str] = (),
) -> PreparedCorpus:
    fingerprints = [*processor.fingerprints, *extra_fingerprints]
    # A run under data version 1 must find its tokens under the key that they were stored with.
    version = 2 if corpus_files.corpus.version == 1 else VERSION
    key = version, corpus_files.digest, fingerprints, layout, corpus_files.holds_out
    return cached(
        "tokens",
        value_digest(*key, *corpus_files.split_key()),
        f"preparing {corpus_files.corpus.path}",
        partial(_build, corpus_files, processor, layout, write),
        partial(open_tokens, corpus_files),
        PreparedCorpus.verify,
    )


def _write_text_records(
    assigned: Iterable[AssignedRecord],
    reader: FileReader,
    processor: Processor,
    writers: list[DatasetWriter],
    labels: dict[str, str],
    report_progress: Callable[[], None],
) -> Counter[str]:
    entries = to_entries(assigned, reader.layout, processor.input_tokenizer, labels)
    checked, processor = apply_special_tokens(entries, reader.reading, processor)
    return write_texts(checked, processor, writers, report_progress)


def _build(
    corpus_files: CorpusFiles,
    processor: Processor,
    layout: Layout,
    write: WriteRecords,
    folder: Path,
) -> None:
    """Tokenize a corpus into `folder`, and write the manifest."""
    reader: FileReader
    if corpus_files.corpus.format == "examples":
        reader = PretokenizedReader(corpus_files, processor)
        pair_size = 2**32  # `pairs` holds lengths and labels, and not only token ids
    else:
        reader = open_reader(corpus_files, layout)
        pair_size = 0
    labels: dict[str, str] = {}
    with ExitStack() as files, Progress("Tokenizing", corpus_files.size) as progress:
        writers = [DatasetWriter(folder / name, processor, files, pair_size) for name in PARTS]
        main, held_out = writers

        def report_progress() -> None:
            progress.update(reader.position, f"{quantity(main.texts.tokens)} tokens")

        assigned = assign_splits(reader, corpus_files, layout)
        totals = write(assigned, reader, processor, writers, labels, report_progress)
    if not main.texts.tokens:
        raise empty_corpus_error(corpus_files, reader)
    corpus_files.require_unchanged()
    manifest = {
        "main": main.describe(),
        "held_out": held_out.describe(),
        "counts": {
            "records": reader.num_records,
            "characters": totals["characters"],
            "unknown": totals["unknown"],
            **reader.skips.counts(),
        },
        "labels": labels,
        "chinese": bool(totals["chinese"]),
    }
    write_versioned(folder / "manifest.json", "tokens", VERSION, manifest)


def open_tokens(corpus_files: CorpusFiles, folder: Path) -> PreparedCorpus:
    manifest = read_versioned(folder / "manifest.json", "tokens", VERSION)
    corpus = corpus_files.corpus
    dataset = PretokenizedDataset if corpus.format == "examples" else TokenizedDataset
    main, held_out = (
        dataset(folder / name, manifest[name], corpus.path, manifest["labels"], manifest["chinese"])
        for name in PARTS
    )
    return PreparedCorpus(corpus_files, main, held_out, manifest["counts"])
