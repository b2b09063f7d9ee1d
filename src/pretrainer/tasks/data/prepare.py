"""Tokenizes a task's files once, and splits their items into training and validation data."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError
from pretrainer.core.files import file_digest, read_versioned, value_digest, write_versioned
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.limits import batched
from pretrainer.data.preprocess.assign_splits import drop_validation_copies
from pretrainer.data.preprocess.entries import MAX_LABELS
from pretrainer.data.preprocess.prepare import cached_corpus
from pretrainer.data.preprocess.summary import PreparedCorpus, empty_corpus_error
from pretrainer.data.store.dataset import DatasetWriter
from pretrainer.data.store.indexes import cached_array, cached_value, select_records
from pretrainer.data.store.token_shards import TokenWriter
from pretrainer.tasks.data.alignment import token_span, tokenize_words
from pretrainer.tasks.data.dataset import FACTS, INDEX, TaskDataset, assign_folds, link_groups
from pretrainer.tasks.data.item import Item
from pretrainer.tasks.data.parsers import task_reader
from pretrainer.tasks.data.qa import answers_file
from pretrainer.tasks.data.reader import TaskReader
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer

VERSION = 1
BATCH_ITEMS = 512
HELD_OUT_FOLDS, MAX_HELD_OUT = 10, 5000  # without `data.valid`, one fold is held out
MIN_LINKED_PAIRS = 8  # this many pairs that share texts stay together even in a small dataset
TokenLists = list[list[int]]


def _hash_to_int(value: Any) -> int:
    return int(value_digest(value)[:15], 16)


def _group_and_class(item: Item) -> tuple[int, int]:
    """Return the hashes by which an item is assigned to a fold."""
    facts = item.facts
    if "pair" in facts:
        return tuple(facts["pair"])
    group = _hash_to_int(facts.get("group") or facts.get("passage") or list(item.texts))
    has_no_class = "words" in facts or "group" in facts
    return group, 0 if has_no_class else _hash_to_int(facts.get("labels", ())[:1])


class _Split(NamedTuple):
    """Everything that decides which of a corpus's items are held out."""

    content: str  # a digest of the files, since different texts can have the same tokens
    folds: int | None
    fold: int
    trained_elsewhere: list[int]
    has_pairs: bool  # an item's two hashes are the ids of its query and its passage


def _split_of(corpus_files: CorpusFiles, layout: Layout) -> _Split:
    corpus = corpus_files.corpus
    trained_elsewhere = sorted(corpus_files.trained_elsewhere)
    has_pairs = layout == "relevant"
    return _Split(corpus_files.digest, corpus.folds, corpus.fold or 0, trained_elsewhere, has_pairs)


def _held_out_mask(name: str, split: _Split, groups_and_classes: np.ndarray) -> np.ndarray:
    """Return a mask of the items in the fold `data.fold`, or else of about a tenth of them."""
    groups, classes = groups_and_classes.T
    count = split.folds or max(HELD_OUT_FOLDS, len(groups) // MAX_HELD_OUT)
    if split.has_pairs:
        linked = link_groups(groups, classes, max(MIN_LINKED_PAIRS, len(groups) // count))
        folds = assign_folds(linked, np.zeros_like(linked), count)
    else:
        folds = assign_folds(groups, classes, count)
    if split.folds and folds.max() + 1 < split.folds:
        raise UserError(
            f"data.folds: {name} has only {folds.max() + 1} records that differ. Lower it."
        )
    return (folds == split.fold) & folds.any() & ~np.isin(groups, split.trained_elsewhere)


def _held_out_rows(dataset: TaskDataset, split: _Split) -> Iterator[np.ndarray]:
    yield np.flatnonzero(_held_out_mask(dataset.name, split, dataset.groups_and_classes))


def _is_trained(dataset: TaskDataset, rows: np.ndarray, split: _Split) -> np.ndarray:
    held_out = _part_rows(dataset, split, held_out=True)
    first, end = np.searchsorted(held_out, [rows[0], rows[-1] + 1])
    return ~np.isin(rows, held_out[first:end])


def _part_rows(dataset: TaskDataset, split: _Split, held_out: bool) -> np.ndarray:
    if held_out:
        return cached_array(dataset, _held_out_rows, split)
    return select_records(dataset, _is_trained, split)


def _describe_part(dataset: TaskDataset, split: _Split, held_out: bool) -> dict[str, Any]:
    return dataset.describe_subset(_part_rows(dataset, split, held_out))


def _part(dataset: TaskDataset, split: _Split, held_out: bool) -> TaskDataset:
    """Return the training or the validation items of a dataset."""
    description = cached_value(dataset, _describe_part, split, held_out)
    return dataset.subset(_part_rows(dataset, split, held_out), description)


def _items(reader: TaskReader, corpus_files: CorpusFiles, layout: Layout) -> Iterator[Item]:
    return (candidate.record for candidate in drop_validation_copies(reader, corpus_files, layout))


def training_items(reader: TaskReader, corpus_files: CorpusFiles, layout: Layout) -> Iterator[Item]:
    """Yield the items that are not held out, for training a tokenizer."""
    items = _items(reader, corpus_files, layout)
    if not corpus_files.holds_out or corpus_files.corpus.version == 1:
        return items
    hashes = list(
        map(_group_and_class, _items(task_reader(corpus_files, layout), corpus_files, layout))
    )
    if not hashes:
        return items
    held_out = _held_out_mask(
        corpus_files.corpus.path, _split_of(corpus_files, layout), np.array(hashes)
    )
    return compress(items, ~held_out)


def _tokenize_items(
    items: Sequence[Item], tokenizer: Tokenizer, reader: TaskReader
) -> Iterator[tuple[Item, TokenLists]]:
    """Yield each item with its token ids, converting word and character positions to tokens."""
    encodings = iter(tokenizer.encode_batch([text for item in items for text in item.texts]))
    for item in items:
        token_lists = [next(encodings).ids for _ in item.texts]
        facts = item.facts
        if "words" in facts:
            token_lists[0], facts["starts"] = tokenize_words(tokenizer, facts["words"])
        if "characters" in facts:
            offsets = tokenizer.encode_with_offsets(facts["passage"])[1]
            facts["span"] = token_span(offsets, *facts.pop("characters"))
            if facts["span"] is None:
                problem = "the tokenizer drops all of the answer. Correct it"
                reader.skips.reject("answer not in its passage", item.place, problem)
                reader.num_records -= 1
                continue
        yield item, token_lists


class _Writer:
    """Writes items to a folder, and collects the statistics for its manifest."""

    def __init__(self, folder: Path, processor: Processor, files: ExitStack) -> None:
        self.tokenizer = processor.input_tokenizer
        self.output_tokenizer = processor.output_tokenizer
        self.main = DatasetWriter(folder / "main", processor, files)
        self.facts = files.enter_context((folder / FACTS).open("wb"))
        self.index = files.enter_context((folder / INDEX).open("wb"))
        self.digest = hashlib.sha256()
        self.counts = Counter[str]()
        self.labels: dict[str, str] = {}
        self.uses = Counter[str]()
        self.firsts: dict[str, str] = {}

    def _append(self, store: TokenWriter, texts: Sequence[str], token_lists: TokenLists) -> None:
        sizes = np.array(
            [[len(row), len(text.encode())] for row, text in zip(token_lists, texts, strict=True)]
        )
        ids = np.fromiter(chain.from_iterable(token_lists), np.int64)
        store.append(ids, sizes, np.ones(len(token_lists), bool))
        self.counts["characters"] += sum(map(len, texts))
        self.counts["unknown"] += int((ids == self.tokenizer.unknown_id).sum())

    def _record_labels(self, item: Item) -> None:
        """Count an item's labels, and note where each label and kind of item first occurs."""
        facts = item.facts
        labels = facts.get("labels", ())
        places = facts.pop("lines", [item.place] * len(labels))
        for label, place in zip(labels, places, strict=False):
            self.labels.setdefault(label, place)
        self.uses.update(labels)
        if len(self.labels) > MAX_LABELS:
            raise UserError(
                f"{item.place}: there are over {MAX_LABELS:,} different labels. "
                "Name the right column with data.label_field."
            )
        kinds = ["one text" if len(item.texts) == 1 else "two texts", *facts.keys() & {"score"}]
        kinds += [f"{len(facts.get('logits', ()))} logits", f"{facts.get('choices', 0)} choices"]
        for kind in kinds:
            self.firsts.setdefault(kind, item.place)

    def add(self, item: Item, token_lists: TokenLists) -> None:
        self._record_labels(item)
        self._append(self.main.texts, item.texts, token_lists)
        if item.target is not None:
            self._append(
                self.main.pairs, [item.target], [self.output_tokenizer.encode(item.target)]
            )
        self.main.add_mark(len(token_lists))
        facts = item.facts
        # The digest leaves out the place, since a file may be moved.
        self.digest.update(json.dumps(facts).encode())
        self.facts.write(json.dumps(facts | {"place": item.place}).encode() + b"\n")
        numbers = [self.facts.tell(), *_group_and_class(item)]
        self.index.write(np.array(numbers, "<i8").tobytes())


def _build(
    corpus_files: CorpusFiles, processor: Processor, layout: Layout, answered: bool, folder: Path
) -> None:
    reader = task_reader(corpus_files, layout, answered)
    with ExitStack() as files, Progress("Tokenizing", corpus_files.size) as progress:
        writer = _Writer(folder, processor, files)
        for batch in batched(
            _items(reader, corpus_files, layout), BATCH_ITEMS, lambda item: item.size
        ):
            for item, token_lists in _tokenize_items(batch, writer.tokenizer, reader):
                writer.add(item, token_lists)
            progress.update(reader.position)
    if not writer.main.texts.tokens:
        raise empty_corpus_error(corpus_files, reader)
    corpus_files.require_unchanged()
    manifest = {
        "main": writer.main.describe(),
        "facts": writer.digest.hexdigest(),
        "counts": {"records": reader.num_records, **writer.counts, **reader.skips.counts()},
        "answered": answered,
        "labels": writer.labels,
        "uses": list(writer.uses.values()),
        "class_names": reader.class_names,
        "firsts": writer.firsts,
    }
    write_versioned(folder / "manifest.json", "task", VERSION, manifest)


def _open(corpus_files: CorpusFiles, folder: Path) -> PreparedCorpus:
    manifest = read_versioned(folder / "manifest.json", "task", VERSION)
    dataset = TaskDataset(folder, manifest, corpus_files.corpus.path)
    return PreparedCorpus(corpus_files, dataset, dataset.subset(np.arange(0)), manifest["counts"])


def prepare_task(
    corpus_files: CorpusFiles, processor: Processor, layout: Layout, device: str
) -> PreparedCorpus:
    """Prepare a task's files. All folds share one cache entry, which is split after loading."""
    answer_files = []
    if layout == "blanks":
        answer_files = [answers_file(corpus_files.corpus, file) for file in corpus_files.files]
    sources: list[object] = [
        corpus_files.digest,
        bool(corpus_files.corpus.folds),
        [file.name for file in corpus_files.files],
        [path and file_digest(path) for path in answer_files],
    ]
    if corpus_files.corpus.version > 1:
        sources += [other.digest for other in corpus_files.validation]
    prepared = cached_corpus(
        "tasks",
        value_digest(VERSION, sources, *processor.fingerprints, layout),
        corpus_files,
        partial(_build, corpus_files, processor, layout, True),
        partial(_open, corpus_files),
    )
    dataset = prepared.main
    assert isinstance(dataset, TaskDataset)
    if not corpus_files.holds_out:
        return prepared
    split = _split_of(corpus_files, layout)
    main, rest = _part(dataset, split, held_out=False), _part(dataset, split, held_out=True)
    return PreparedCorpus(corpus_files, main, rest, prepared.counts, prepared.files_reused)


def prepare_inputs(
    corpus_files: CorpusFiles, processor: Processor, layout: Layout, folder: Path
) -> PreparedCorpus:
    """Tokenize inputs for prediction into an empty `folder`, without reading labels."""
    _build(corpus_files, processor, layout, False, folder)
    return _open(corpus_files, folder)
