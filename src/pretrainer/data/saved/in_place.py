"""Tokenizes straight into a saved corpus, for a cluster whose machines share no cache."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core import storage
from pretrainer.core.files import read_versioned
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.preprocess import prepare
from pretrainer.data.preprocess.summary import PreparedCorpus
from pretrainer.data.preprocess.workers import Workers
from pretrainer.data.saved.flat.formats import map_ids
from pretrainer.data.saved.save import CorpusWriter
from pretrainer.data.store.dataset import DIGESTS, PARTS, TokenizedDataset, dataset_fingerprint
from pretrainer.tokenization.processor import Processor


class _RemoteDataset(TokenizedDataset):
    """The sizes and digests of a dataset whose tokens stay on an object store."""

    def __init__(
        self, folder: Path, description: Mapping[str, Any], labels: dict[str, str]
    ) -> None:
        self.folder, self.fingerprint = folder, dataset_fingerprint(description, labels)
        self.tokens = description["texts"]["tokens"] + description["pairs"]["tokens"]
        self.bytes = description["texts"]["bytes"] + description["pairs"]["bytes"]

    @cached_property
    def digests(self) -> np.ndarray:
        copy = storage.download(self.folder, {DIGESTS: self.folder / DIGESTS})
        return map_ids(copy / DIGESTS, "<u8", 0)


def _open(corpus_files: CorpusFiles, folder: Path) -> PreparedCorpus:
    if not storage.is_remote(folder):
        return prepare.open_tokens(corpus_files, folder)
    manifest = read_versioned(folder / prepare.MANIFEST, "tokens", prepare.VERSION)
    main, held_out = (_RemoteDataset(folder / x, manifest[x], manifest["labels"]) for x in PARTS)
    return PreparedCorpus(corpus_files, main, held_out, manifest["counts"])


def work_folder(root: Path) -> Path:
    """Return where the workers keep what a later save reuses.

    It is beside the corpus if possible, so that the corpus's bytes do not depend on the engine.
    """
    root = root if storage.is_remote(root) else root.resolve()
    return root / ".work" if root.parent == root else root.parent / f".{root.name}.work"


def tokenize_in_place(
    writer: CorpusWriter,
    corpus_files: CorpusFiles,
    processor: Processor,
    layout: Layout,
    workers: Workers,
) -> PreparedCorpus:
    """Add a corpus's tokens to `writer`, unless the earlier corpus there has them already."""
    folder = prepare.tokens_key(corpus_files, processor, layout)
    target, files_reused = writer.shards / folder, len(corpus_files.files)
    if not writer.keep(folder):
        files_reused, checksums = prepare.write_tokens(
            corpus_files,
            processor,
            layout,
            target,
            work_folder(writer.root),
            workers,
            keep_copy=False,
        )
        writer.files |= {f"{folder}/{name}": checksum for name, checksum in checksums.items()}
    return replace(_open(corpus_files, target), files_reused=files_reused)
