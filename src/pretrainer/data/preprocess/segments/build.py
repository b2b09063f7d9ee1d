"""Runs the stages that turn the files of a corpus into its training and validation datasets."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np

from pretrainer.core import storage
from pretrainer.core.errors import UserError
from pretrainer.core.files import DamagedFile, remove_partial, remove_stale
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.skip_counter import VALIDATION_COPY, SkipCounter
from pretrainer.data.parts.split import FilePart
from pretrainer.data.preprocess.assign_splits import (
    apply_rule,
    drop_validation_copies,
    find_hold_out_rule,
    open_reader,
    validation_digests,
)
from pretrainer.data.preprocess.entries import MAX_LABELS, to_entries, too_many_labels
from pretrainer.data.preprocess.segments.assemble import Checksums, assemble, share_tokens
from pretrainer.data.preprocess.segments.plan import group_by_size, make_segments
from pretrainer.data.preprocess.segments.recipe import MASKED_LAYOUTS, Recipe, segment_key
from pretrainer.data.preprocess.segments.select import (
    Selection,
    SelectTask,
    SplitRules,
    is_among,
    join_spans,
)
from pretrainer.data.preprocess.segments.store import STORES, Segment, SegmentStore, store_folder
from pretrainer.data.preprocess.special_tokens import apply_special_tokens
from pretrainer.data.preprocess.summary import empty_corpus_error
from pretrainer.data.preprocess.tokenize_chat import remark_on_greetings
from pretrainer.data.preprocess.workers import Workers
from pretrainer.data.readers.base import Candidate
from pretrainer.data.store.dataset import PARTS
from pretrainer.engine import task_files

MAX_REPAIRS = 3
MAX_CHECKED_FOLDERS = 16  # of the inputs, which every machine of a cluster must see
Segments = Sequence[tuple[FilePart, Segment]]


def _sorted_digests(digests: set[int]) -> np.ndarray:
    return np.sort(np.fromiter(digests, np.uint64, len(digests)))


class CorpusBuilder:
    """Builds one corpus from its segments. `name` sets its temporary files apart in `store`."""

    def __init__(
        self,
        corpus_files: CorpusFiles,
        recipe: Recipe,
        store: SegmentStore,
        name: str,
        workers: Workers,
    ) -> None:
        self._corpus_files, self._recipe, self._store = corpus_files, recipe, store
        self._workers = workers
        self._scratch = store.folder / "scratch" / name
        self._selections: list[Selection] = []
        self._tokenized: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # After any other failure, the same command resumes and needs the files that were split.
        if error_type is None or issubclass(error_type, UserError):
            task_files.remove_tree(self._scratch)

    @property
    def files_reused(self) -> int:
        return len(self._corpus_files.files) - len(self._tokenized)

    def build(self, target: Path) -> tuple[dict[str, Any], Checksums]:
        """Write the datasets into `target`. Return the manifest and the files' checksums."""
        files = self._corpus_files.files
        rules = self._read_start()
        self._require_shared(target)
        if not storage.is_remote(self._store.folder):
            for name in ("blocks", "packs"):
                remove_stale(self._store.folder / name)
        repairs = 0
        while True:
            segments, tokenized = make_segments(
                files, self._recipe, self._store, self._scratch, self._workers
            )
            self._tokenized |= tokenized
            try:
                return self._join(segments, rules, target)
            except DamagedFile:
                repairs += 1
                if repairs > MAX_REPAIRS or not self._forget_damaged(segments):
                    raise

    def share_tokens(self, corpus: Path) -> None:
        """Free most of the space that the segments take, once the corpus has its final place."""
        if storage.is_remote(corpus) == storage.is_remote(self._store.folder):
            share_tokens(self._selections, self._store, corpus, self._workers)

    def _read_start(self) -> SplitRules:
        """Read the first records, which decide the share to hold out and may show a mistake."""
        corpus_files, recipe = self._corpus_files, self._recipe
        reader = open_reader(corpus_files, recipe.layout)
        rule, candidates = find_hold_out_rule(reader, corpus_files, recipe.layout)
        assigned = apply_rule(candidates, rule, corpus_files.trained_elsewhere)
        if recipe.layout in MASKED_LAYOUTS or recipe.corpus.special_tokens != "auto":
            next(assigned, None)
        else:
            layout = "documents" if reader.yields_documents else recipe.layout
            entries = to_entries(assigned, layout, recipe.processor.input_tokenizer, {})
            apply_special_tokens(entries, recipe.corpus, recipe.processor)
        records, lines = validation_digests(corpus_files, recipe.layout)
        return SplitRules(
            rule,
            corpus_files.trained_elsewhere,
            _sorted_digests(records),
            _sorted_digests(records | lines),
        )

    def _require_shared(self, target: Path) -> None:
        if (cluster := self._workers.cluster) is None:
            return
        by_folder = {os.path.dirname(file.name): file.path for file in self._corpus_files.files}
        cluster.require_shared(
            list(by_folder.values())[:MAX_CHECKED_FOLDERS],
            "Put the data on a disk that all machines share, or on an object store.",
        )
        # A new name, since each machine may have a folder of its own at the same path.
        probe = self._scratch / f"probe-{os.urandom(8).hex()}"
        task_files.write_bytes(probe, b"")
        cluster.require_shared(
            [probe] if storage.is_remote(target) else [probe, target],
            "Set PRETRAINER_CACHE to a folder that all machines share, or use `pretrainer prepare "
            "--save` with a shared folder or an object store.",
        )

    def _forget_damaged(self, segments: Segments) -> bool:
        """Have the files of damaged blocks tokenized again. Return whether there were any."""
        sizes = Counter[str]()
        for span in chain.from_iterable(segment.spans for _, segment in segments):
            sizes[span.block] += span.size
        answers = self._workers.map(
            self._store.is_damaged, list(sizes), "Checking stored tokens", list(sizes.values())
        )
        damaged = {block for block, is_damaged in zip(sizes, answers, strict=True) if is_damaged}
        parts = [part for part, _ in segments]
        parts += [FilePart(file, file.size) for file in self._corpus_files.files]
        self._store.forget(map(segment_key, parts), damaged)
        return bool(damaged)

    def _number_labels(self, segments: Segments, rules: SplitRules) -> dict[str, int]:
        """Number the labels in the order of their first records, which are kept for training."""
        ids: dict[str, int] = {}
        read_records = lru_cache(maxsize=8)(self._store.read_records)
        for stretch in join_spans((part, segment.spans) for part, segment in segments):
            records = read_records(stretch.block)
            rows = np.arange(stretch.rows.start, stretch.rows.stop)
            rows = rows[~is_among(records.digests[rows], rules.validation_copies)]
            digests, sizes, marks = records.digests[rows], records.sizes[rows], records.marks[rows]
            for mark in marks[np.sort(np.unique(marks, return_index=True)[1])]:
                ids.setdefault(records.labels[mark], len(ids))
            if rule := rules.hold_out:
                is_new = np.array([label not in rule.classes for label in records.labels])
                for row in np.flatnonzero(is_new[marks] | rule.may_hold_out(digests, sizes)):
                    label = records.labels[marks[row]]
                    rule.decide(Candidate(None, int(digests[row]), int(sizes[row]), label))
        return ids

    def _select(self, segments: Segments, rules: SplitRules) -> list[Selection]:
        parts = [(part, segment.spans) for part, segment in segments]
        tasks, sizes = group_by_size(parts, [sum(x.size for x in spans) for _, spans in parts])
        select = SelectTask(self._recipe, self._store, rules, self._scratch)
        return list(chain(*self._workers.map(select, tasks, "Selecting records", sizes)))

    def _place_of_first_copy(self, part: FilePart) -> str:
        reader = self._recipe.open(part)
        for _ in drop_validation_copies(reader, self._corpus_files, self._recipe.layout):
            if VALIDATION_COPY in reader.skips.first_skipped:
                break
        return reader.skips.first_skipped[VALIDATION_COPY]

    def _join(
        self, segments: Segments, rules: SplitRules, target: Path
    ) -> tuple[dict[str, Any], Checksums]:
        whole = Segment()
        for part, segment in segments:
            whole.extend(segment, part.file.name)
        if whole.labels:
            rules = replace(rules, label_ids=self._number_labels(segments, rules))
            if len(rules.label_ids) > MAX_LABELS:
                raise too_many_labels(whole.labels[list(rules.label_ids)[MAX_LABELS]])
        self._selections = selections = self._select(segments, rules)
        counts = sum((selection.counts for selection in selections), Counter[str]())
        skips = SkipCounter(
            False, Counter(whole.skipped), whole.first_skipped, Counter(whole.remarks)
        )
        remark_on_greetings(skips, whole.greetings_dropped)
        if first_copy := next((x.first_copy for x in selections if x.first_copy), None):
            skips.skipped[VALIDATION_COPY] = counts["copies"]
            skips.first_skipped[VALIDATION_COPY] = self._place_of_first_copy(first_copy)
        if not any(selection.tokens["main/texts"] for selection in selections):
            reader = open_reader(self._corpus_files, self._recipe.layout)
            reader.skips, reader.num_records = skips, counts["records"]
            raise empty_corpus_error(self._corpus_files, reader)
        self._corpus_files.require_unchanged()

        dtypes = self._recipe.dtypes
        manifest, checksums = assemble(selections, self._store, dtypes, target, self._workers)
        if not storage.is_remote(target):  # a worker that was killed leaves its temporary file
            for folder in (store_folder(target / x, name) for x in PARTS for name in STORES):
                remove_partial(folder, "")
        totals = {name: counts[name] for name in ("records", "characters", "unknown")}
        manifest["counts"] = totals | skips.counts()
        manifest["labels"] = {label: whole.labels[label] for label in rules.label_ids}
        manifest["chinese"] = bool(counts["chinese"])
        return manifest, checksums
