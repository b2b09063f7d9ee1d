"""Keeps validation apart from training when the training records can no longer be changed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pretrainer.core.console import notice, pluralize
from pretrainer.core.errors import UserError
from pretrainer.core.files import value_digest
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.preprocess.summary import PreparedCorpus
from pretrainer.data.saved.base import TokenCorpus
from pretrainer.data.saved.digests import FlatDataset, is_among, text_digests, token_digests
from pretrainer.data.saved.ranges import select_records
from pretrainer.data.store.cache import cached
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.mapped_pages import limit_resident_pages
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer

BATCH_DIGESTS = 2**20


def _is_trained(
    dataset: TokenizedDataset, training: TokenizedDataset, tokenizer: Tokenizer
) -> np.ndarray:
    """Return which records of `dataset` are in `training` too."""
    is_flat = isinstance(training, FlatDataset)
    digests = token_digests(dataset) if is_flat else text_digests(dataset, tokenizer)
    distinct, trained = np.unique(digests), training.digests
    found = np.zeros(len(distinct), bool)
    for start in range(0, len(trained), BATCH_DIGESTS):
        batch = trained[start : start + BATCH_DIGESTS]
        found[np.searchsorted(distinct, batch[is_among(batch, distinct)])] = True
        limit_resident_pages()
    return is_among(digests, distinct[found])


def _without_trained(
    dataset: TokenizedDataset, trained: Sequence[TokenizedDataset], tokenizer: Tokenizer
) -> TokenizedDataset:
    """Return `dataset` without the records that are also in one of `trained`."""
    if not dataset.tokens or not trained:
        return dataset

    def build(folder: Path) -> None:
        is_trained = np.any([_is_trained(dataset, other, tokenizer) for other in trained], axis=0)
        np.save(folder / "kept.npy", np.flatnonzero(~is_trained))

    def read(folder: Path) -> np.ndarray:
        return np.load(folder / "kept.npy")

    key = value_digest("kept", dataset.fingerprint, [other.fingerprint for other in trained])
    kept = cached("overlaps", key, "comparing the corpora", build, read)
    if len(kept) == len(dataset):
        return dataset
    dropped = pluralize(len(dataset) - len(kept), "record")
    notice(f"Not validating on {dropped} of {dataset.name} that the training data has too.")
    return select_records(dataset, kept)


def share_digests(
    valid: Sequence[PreparedCorpus],
    train: Sequence[CorpusFiles],
    processor: Processor,
    layout: Layout,
) -> None:
    """Fill in the digests of validation data that has no text, so that `train` drops its copies."""
    if all(isinstance(files, TokenCorpus) for files in train):
        return
    for corpus in valid:
        if isinstance(corpus.corpus_files, TokenCorpus):
            digests = text_digests(corpus.main, processor.input_tokenizer)
            corpus.corpus_files.digest_cache[layout] = set(digests.tolist()), set()


def separate_validation(
    train: Sequence[PreparedCorpus], valid: Sequence[PreparedCorpus], processor: Processor
) -> tuple[list[PreparedCorpus], list[PreparedCorpus]]:
    """Remove from the validation data the records that a saved or flat corpus trains on.

    Text has been kept apart while it was tokenized, and so have the parts of one saved corpus.
    """

    def separate(dataset: TokenizedDataset, files: CorpusFiles) -> TokenizedDataset:
        others = [x for x in train if x.corpus_files is not files]
        if isinstance(files, TokenCorpus):
            others = [x for x in others if not files.is_apart_from(x.corpus_files)]
        else:
            others = [x for x in others if isinstance(x.corpus_files, TokenCorpus)]
        return _without_trained(dataset, [x.main for x in others], processor.input_tokenizer)

    if not any(isinstance(x.corpus_files, TokenCorpus) for x in (*train, *valid)):
        return list(train), list(valid)
    valid = [replace(x, main=separate(x.main, x.corpus_files)) for x in valid]
    for corpus in valid:
        if not corpus.main.tokens:
            raise UserError(
                f"data.valid: every record of {corpus.main.name} is in the training data too. "
                "Name other data, or save the corpus again with this data.valid."
            )
    return [replace(x, held_out=separate(x.held_out, x.corpus_files)) for x in train], valid
