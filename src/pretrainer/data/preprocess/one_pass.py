"""Tokenizes a corpus in one pass, for the corpora that cannot be read file by file."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pretrainer.core.console import Progress, quantity
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.preprocess.assign_splits import AssignedRecord, assign_splits, open_reader
from pretrainer.data.preprocess.entries import to_entries
from pretrainer.data.preprocess.segments.recipe import MASKED_LAYOUTS
from pretrainer.data.preprocess.special_tokens import apply_special_tokens
from pretrainer.data.preprocess.summary import empty_corpus_error
from pretrainer.data.preprocess.tokenize import write_texts
from pretrainer.data.preprocess.tokenize_chat import write_chat_records
from pretrainer.data.preprocess.workers import Workers
from pretrainer.data.readers.base import FileReader
from pretrainer.data.readers.pretokenized import (
    PretokenizedReader,
    write_examples,
)
from pretrainer.data.store.dataset import PARTS, DatasetWriter
from pretrainer.tokenization.processor import Processor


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


def build_in_one_pass(
    corpus_files: CorpusFiles, processor: Processor, layout: Layout, folder: Path, workers: Workers
) -> dict[str, Any]:
    """Tokenize a corpus into `folder` in this process, and return the manifest."""
    if not corpus_files.corpus.max_records:
        workers.announce(corpus_files.size)
    reader: FileReader
    write: Callable[..., Counter[str]]
    if corpus_files.corpus.format == "examples":
        reader, write = PretokenizedReader(corpus_files, processor), write_examples
        pair_size = 2**32  # `pairs` holds lengths and labels, and not only token ids
    else:
        reader = open_reader(corpus_files, layout)
        write = write_chat_records if layout in MASKED_LAYOUTS else _write_text_records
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
    return {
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
