"""Tokenizes a corpus once, into a cache that is keyed by its content."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pretrainer.core import storage
from pretrainer.core.cache_usage import use_entry
from pretrainer.core.errors import UserError
from pretrainer.core.files import (
    PARTIAL,
    cache_folder,
    file_digest,
    fsync,
    read_versioned,
    value_digest,
    write_versioned,
)
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.preprocess.one_pass import build_in_one_pass
from pretrainer.data.preprocess.segments.assemble import Checksums
from pretrainer.data.preprocess.segments.build import CorpusBuilder
from pretrainer.data.preprocess.segments.recipe import Recipe, is_read_by_file
from pretrainer.data.preprocess.segments.store import SegmentStore
from pretrainer.data.preprocess.summary import PreparedCorpus
from pretrainer.data.preprocess.workers import Workers
from pretrainer.data.readers.pretokenized import (
    PretokenizedDataset,
)
from pretrainer.data.schemas import schema_of
from pretrainer.data.store.cache import cached
from pretrainer.data.store.dataset import PARTS, TokenizedDataset
from pretrainer.engine import task_files
from pretrainer.tokenization.chat import Chat
from pretrainer.tokenization.processor import Processor

VERSION = 3
MANIFEST = "manifest.json"


class WrittenTokens(NamedTuple):
    """The result of `write_tokens`."""

    files_reused: int
    checksums: Checksums


def prepare_corpus(
    corpus_files: CorpusFiles,
    processor: Processor,
    layout: Layout = "documents",
    *,
    device: str = "auto",
    workers: Workers | None = None,
) -> PreparedCorpus:
    """Return a corpus as tokens, from the cache if it is there.

    `device` runs the image tokenizer, if there is one. The default `workers` are this machine's.
    """
    schema = schema_of(layout)
    if corpus_files.corpus.format == "examples" and not schema.accepts_pretokenized:
        raise UserError("data.format: examples serve only to pre-train on text. Remove this key.")
    if schema.prepare:
        return schema.load("prepare")(corpus_files, processor, layout, device)
    with Workers() as default_workers:
        return _prepare_text(corpus_files, processor, layout, workers or default_workers)


def cached_corpus(
    kind: str,
    key: str,
    corpus_files: CorpusFiles,
    build: Callable[[Path], int | None],
    read: Callable[[Path], PreparedCorpus],
) -> PreparedCorpus:
    """Return a corpus from the cache, or else from `build`, which may count its reused files."""
    files_reused = len(corpus_files.files)

    def build_and_count(folder: Path) -> None:
        nonlocal files_reused
        files_reused = build(folder) or 0

    activity = f"preparing {corpus_files.corpus.path}"
    prepared = cached(kind, key, activity, build_and_count, read, PreparedCorpus.verify)
    return replace(prepared, files_reused=files_reused)


def tokens_key(corpus_files: CorpusFiles, processor: Processor, layout: Layout) -> str:
    """Return a digest of everything that decides the tokens of a corpus of texts or chats."""
    fingerprints = list(processor.fingerprints)
    if schema_of(layout).is_chat:
        fingerprints.append(Chat(processor.input_tokenizer).fingerprint)
    # A run under data version 1 must find its tokens under the key that they were stored with.
    version = 2 if corpus_files.corpus.version == 1 else VERSION
    key = version, corpus_files.digest, fingerprints, layout, corpus_files.holds_out
    return value_digest(*key, *corpus_files.split_key())


def _builder(
    corpus_files: CorpusFiles,
    processor: Processor,
    layout: Layout,
    work: Path | None,
    workers: Workers,
) -> CorpusBuilder:
    """Return a builder that keeps its segments below `work`, or else in the cache."""
    recipe = Recipe(corpus_files.corpus, layout, processor, len(corpus_files.files) > 1)
    folder = (work or cache_folder("segments")) / recipe.key
    if work is None:
        use_entry(folder, f"preparing {corpus_files.corpus.path}")
    store, key = (
        SegmentStore(task_files.absolute(folder)),
        tokens_key(corpus_files, processor, layout),
    )
    return CorpusBuilder(corpus_files, recipe, store, key, workers)


def _prepare_text(
    corpus_files: CorpusFiles, processor: Processor, layout: Layout, workers: Workers
) -> PreparedCorpus:
    builder: CorpusBuilder | None = None

    def build(folder: Path) -> int:
        nonlocal builder
        if is_read_by_file(corpus_files, layout):
            builder = cleanup.enter_context(
                _builder(corpus_files, processor, layout, None, workers)
            )
            manifest, _ = builder.build(folder)
        else:
            manifest = build_in_one_pass(corpus_files, processor, layout, folder, workers)
        write_versioned(folder / MANIFEST, "tokens", VERSION, manifest)
        return builder.files_reused if builder else 0

    key = tokens_key(corpus_files, processor, layout)
    with ExitStack() as cleanup:
        prepared = cached_corpus(
            "tokens", key, corpus_files, build, partial(open_tokens, corpus_files)
        )
        if builder:
            builder.share_tokens(prepared.main.folder.parent.absolute())
    return prepared


def write_tokens(
    corpus_files: CorpusFiles,
    processor: Processor,
    layout: Layout,
    target: Path,
    work: Path,
    workers: Workers,
    keep_copy: bool = True,
) -> WrittenTokens:
    """Write a corpus of texts or chats into `target`, as `open_tokens` reads it.

    Both folders may be on an object store. `work` keeps the tokens of each file, so that a later
    call resumes or reuses them. Without `keep_copy`, it mostly refers to `target` for them.
    """
    target = task_files.absolute(target)
    if not is_read_by_file(corpus_files, layout):
        with tempfile.TemporaryDirectory(dir=cache_folder("segments"), prefix=PARTIAL) as name:
            folder = Path(name)
            use_entry(folder, f"preparing {corpus_files.corpus.path}")
            manifest = build_in_one_pass(corpus_files, processor, layout, folder, workers)
            checksums = {}
            for relative, file in storage.list_files(folder).items():
                checksums[relative] = file.stat().st_size, file_digest(file)
                with task_files.output_file(target / relative) as output:
                    shutil.move(file, output)
        return WrittenTokens(0, checksums | _write_manifest(target, manifest))
    with _builder(corpus_files, processor, layout, work, workers) as builder:
        if not storage.is_remote(target):
            target.mkdir(parents=True, exist_ok=True)
        manifest, checksums = builder.build(target)
        if not storage.is_remote(target):
            storage.in_parallel(fsync, target.rglob("*"))
        checksums |= _write_manifest(target, manifest)
        if not keep_copy:
            builder.share_tokens(target)
    return WrittenTokens(builder.files_reused, checksums)


def _write_manifest(target: Path, manifest: dict[str, Any]) -> Checksums:
    with task_files.output_file(target / MANIFEST) as output:
        write_versioned(output, "tokens", VERSION, manifest)
        return {MANIFEST: (output.stat().st_size, file_digest(output))}


def open_tokens(corpus_files: CorpusFiles, folder: Path) -> PreparedCorpus:
    """Memory-map the tokenized corpus in the local `folder`."""
    manifest = read_versioned(folder / MANIFEST, "tokens", VERSION)
    corpus = corpus_files.corpus
    dataset = PretokenizedDataset if corpus.format == "examples" else TokenizedDataset
    main, held_out = (
        dataset(folder / name, manifest[name], corpus.path, manifest["labels"], manifest["chinese"])
        for name in PARTS
    )
    return PreparedCorpus(corpus_files, main, held_out, manifest["counts"])
