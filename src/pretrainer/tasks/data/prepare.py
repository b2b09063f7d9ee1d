"""Tokenizing a task's files once, and dividing their items between training and validation."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError
from pretrainer.core.files import file_digest, read_record, value_digest, write_record
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.limits import batches
from pretrainer.data.preprocess.assign_splits import without_validation
from pretrainer.data.preprocess.entries import MAX_LABELS
from pretrainer.data.preprocess.summary import PreparedCorpus, empty_corpus
from pretrainer.data.store.cache import cached
from pretrainer.data.store.dataset import DatasetWriter
from pretrainer.data.store.token_shards import TokenWriter
from pretrainer.tasks.data.alignment import by_word, covering
from pretrainer.tasks.data.dataset import FACTS, INDEX, TaskDataset, deal_folds
from pretrainer.tasks.data.forms import task_reader
from pretrainer.tasks.data.item import Item
from pretrainer.tasks.data.qa import answers_file
from pretrainer.tasks.data.reader import TaskReader
from pretrainer.tokenization.tokenizer import Tokenizer

VERSION = 1
AT_ONCE = 512  # items
HELD_OUT_FOLDS, MAX_HELD_OUT = 10, 5000  # without data.valid, one fold validates
Rows = list[list[int]]


def _number(value: Any) -> int:
    return int(value_digest(value)[:15], 16)


def _group_and_class(item: Item) -> tuple[int, int]:
    facts = item.facts
    group = _number(facts.get("group") or facts.get("passage") or list(item.texts))
    unclassed = "words" in facts or "group" in facts
    return group, 0 if unclassed else _number(facts.get("labels", ())[:1])


def _held_out(located: CorpusFiles, groups_and_classes: np.ndarray) -> np.ndarray:
    """Mark the items of the fold `data.fold`, or else of about a tenth."""
    corpus, (groups, classes) = located.corpus, groups_and_classes.T
    count = corpus.folds or max(HELD_OUT_FOLDS, len(groups) // MAX_HELD_OUT)
    folds = deal_folds(groups, classes, count)
    if corpus.folds and folds.max() + 1 < corpus.folds:
        raise UserError(
            f"data.folds: {corpus.path} has only {folds.max() + 1} records that differ. Lower it."
        )
    return (folds == (corpus.fold or 0)) & folds.any() & ~np.isin(groups, list(located.trained))


def _items(reader: TaskReader, located: CorpusFiles, layout: Layout) -> Iterator[Item]:
    return (candidate.record for candidate in without_validation(reader, located, layout))


def training_items(reader: TaskReader, located: CorpusFiles, layout: Layout) -> Iterator[Item]:
    """Yield the items that will be trained on, for a tokenizer to learn from."""
    items = _items(reader, located, layout)
    if not located.split or located.corpus.version == 1:
        return items
    numbers = list(map(_group_and_class, _items(task_reader(located, layout), located, layout)))
    return compress(items, ~_held_out(located, np.array(numbers))) if numbers else items


def _encoded(
    items: Sequence[Item], tokenizer: Tokenizer, reader: TaskReader
) -> Iterator[tuple[Item, Rows]]:
    """Facts about characters or words gain those about tokens."""
    encodings = iter(tokenizer.encode_batch([text for item in items for text in item.texts]))
    for item in items:
        rows, facts = [next(encodings).ids for _ in item.texts], item.facts
        if "words" in facts:
            rows[0], facts["starts"] = by_word(tokenizer, facts["words"])
        if "characters" in facts:
            offsets = tokenizer.encode_with_offsets(facts["passage"])[1]
            facts["span"] = covering(offsets, *facts.pop("characters"))
            if facts["span"] is None:
                problem = "the tokenizer drops all of the answer. Correct it"
                reader.skips.reject("answer not in its passage", item.place, problem)
                reader.records -= 1
                continue
        yield item, rows


class _Writer:
    def __init__(self, folder: Path, tokenizer: Tokenizer, files: ExitStack) -> None:
        self.tokenizer, self.main = tokenizer, DatasetWriter(folder / "main", tokenizer, files)
        self.facts, self.index = (
            files.enter_context((folder / x).open("wb")) for x in (FACTS, INDEX)
        )
        self.digest, self.counts = hashlib.sha256(), Counter[str]()
        self.labels: dict[str, str] = {}
        self.uses = Counter[str]()
        self.firsts: dict[str, str] = {}

    def _append(self, store: TokenWriter, texts: Sequence[str], rows: Rows) -> None:
        sizes = np.array([[len(x), len(t.encode())] for x, t in zip(rows, texts, strict=True)])
        ids = np.fromiter(chain.from_iterable(rows), np.int64)
        store.append(ids, sizes, np.ones(len(rows), bool))
        self.counts["characters"] += sum(map(len, texts))
        self.counts["unknown"] += int((ids == self.tokenizer.unknown_id).sum())

    def _note(self, item: Item) -> None:
        facts, labels = item.facts, item.facts.get("labels", ())
        for label, place in zip(
            labels, facts.pop("lines", [item.place] * len(labels)), strict=False
        ):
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

    def add(self, item: Item, rows: Rows) -> None:
        self._note(item)
        self._append(self.main.texts, item.texts, rows)
        if item.target is not None:
            self._append(
                self.main.pairs, [item.target], [self.tokenizer.target.encode(item.target)]
            )
        self.main.mark(len(rows))
        facts = item.facts
        self.digest.update(json.dumps(facts).encode())  # no place, since a file may be moved
        self.facts.write(json.dumps(facts | {"place": item.place}).encode() + b"\n")
        numbers = [self.facts.tell(), *_group_and_class(item)]
        self.index.write(np.array(numbers, "<i8").tobytes())


def _build(
    located: CorpusFiles, tokenizer: Tokenizer, layout: Layout, answered: bool, folder: Path
) -> None:
    reader = task_reader(located, layout, answered)
    with ExitStack() as files, Progress("Tokenizing", located.size) as progress:
        writer = _Writer(folder, tokenizer, files)
        for some in batches(_items(reader, located, layout), AT_ONCE, lambda item: item.size):
            for item, rows in _encoded(some, tokenizer, reader):
                writer.add(item, rows)
            progress.update(reader.position)
    if not writer.main.texts.tokens:
        raise empty_corpus(located, reader)
    located.require_unchanged()
    content = {
        "main": writer.main.describe(),
        "facts": writer.digest.hexdigest(),
        "counts": {"records": reader.records, **writer.counts, **reader.skips.counts()},
        "answered": answered,
        "labels": writer.labels,
        "uses": list(writer.uses.values()),
        "class_names": reader.class_names,
        "firsts": writer.firsts,
    }
    write_record(folder / "manifest.json", "task", VERSION, content)


def _open(located: CorpusFiles, folder: Path) -> PreparedCorpus:
    manifest = read_record(folder / "manifest.json", "task", VERSION)
    records = TaskDataset(folder, manifest, located.corpus.path)
    return PreparedCorpus(located, records, records.part(np.arange(0)), manifest["counts"])


def prepare_task(located: CorpusFiles, tokenizer: Tokenizer, layout: Layout) -> PreparedCorpus:
    keys = [answers_file(located, file) for file in located.files] if layout == "blanks" else []
    sources = (
        located.digest,
        bool(located.corpus.folds),
        [file.name for file in located.files],
        [x and file_digest(x) for x in keys],
        *([other.digest for other in located.validation] if located.corpus.version > 1 else []),
    )
    whole = cached(
        "tasks",
        value_digest(VERSION, sources, tokenizer.fingerprint, tokenizer.target.fingerprint, layout),
        f"preparing {located.corpus.path}",
        partial(_build, located, tokenizer, layout, True),
        partial(_open, located),
        PreparedCorpus.verify,
    )
    records = whole.main
    assert isinstance(records, TaskDataset)
    if not located.split:
        return whole
    held_out = _held_out(located, records.groups_and_classes)
    main, rest = (records.part(np.flatnonzero(x)) for x in (~held_out, held_out))
    return PreparedCorpus(located, main, rest, whole.counts)


def prepare_inputs(
    located: CorpusFiles, tokenizer: Tokenizer, layout: Layout, folder: Path
) -> PreparedCorpus:
    """Read what is to be predicted, without any labels, into an empty `folder`."""
    _build(located, tokenizer, layout, False, folder)
    return _open(located, folder)
