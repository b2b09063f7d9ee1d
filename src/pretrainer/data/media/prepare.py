"""Prepares a media corpus: tokenizes its texts, numbers its labels and holds out a slice."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core.console import byte_size, notice
from pretrainer.core.files import read_versioned, value_digest, write_versioned
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.skip_counter import VALIDATION_COPY
from pretrainer.data.media import features
from pretrainer.data.media.index import MediaIndex, media_index
from pretrainer.data.media.reader import MediaReader
from pretrainer.data.preprocess import validation_split_v1
from pretrainer.data.preprocess.entries import Entry
from pretrainer.data.preprocess.prepare import cached_corpus
from pretrainer.data.preprocess.summary import PreparedCorpus, all_in_validation_error
from pretrainer.data.preprocess.tokenize import write_texts
from pretrainer.data.schemas import schema_of
from pretrainer.data.store.dataset import PARTS, DatasetWriter, TokenizedDataset
from pretrainer.data.store.indexes import record_sum
from pretrainer.data.store.token_shards import memory_map
from pretrainer.media.config import STRIDE
from pretrainer.tokenization.processor import Processor

VERSION = 1
TRAINED, HELD_OUT, LEFT_OUT = range(3)
ITEMS = "items.bin"  # an int64 per record: the number of its item in the media index


class MediaDataset(TokenizedDataset):
    """Records that each have a media item, and an optional text or label.

    An item's image patches or audio frames are counted in `tokens`.
    """

    def __init__(
        self, folder: Path, manifest: Mapping[str, Any], name: str, index: MediaIndex
    ) -> None:
        super().__init__(
            folder, manifest[folder.name], name, manifest["labels"], manifest["chinese"]
        )
        count = manifest[folder.name]["records"]
        self.items = memory_map(folder / ITEMS, "<i8", count) if count else np.empty(0, np.int64)
        self.media_index = index
        self.class_names = index.classes
        self.features: Any = None  # the `FeatureCache` of VQ tokens or audio frames, if any
        self.fingerprint = value_digest(self.fingerprint, index.fingerprint, count)
        if "items" in manifest[folder.name]:  # a digest of the item numbers, since data version 2
            self.fingerprint = value_digest(self.fingerprint, manifest[folder.name]["items"])

    def __len__(self) -> int:
        return len(self.items)


def _item_bytes(dataset: MediaDataset, rows: np.ndarray) -> np.ndarray:
    return np.diff(dataset.media_index.index[dataset.items[rows], :2])


def _audio_tokens(dataset: MediaDataset, rows: np.ndarray, audio_config: object) -> np.ndarray:
    """Count each record's audio tokens. `audio_config` identifies the features in the cache key."""
    ends, items = dataset.features.ends, dataset.items[rows]
    return -(-(ends[items + 1] - ends[items]) // STRIDE)


@dataclass(frozen=True)
class PreparedMedia(PreparedCorpus):
    """A prepared media corpus, whose summary counts records and not tokens."""

    def summary(self) -> dict[str, Any]:
        texts = self.main.texts.tokens + self.held_out.texts.tokens
        return super().summary() | {
            "tokens_per_character": texts / max(1, self.counts["characters"]),
            "unknown_rate": self.counts["unknown"] / max(1, texts),
        }

    def print_summary(self) -> None:
        summary = self.summary()
        notice(
            f"{summary['path']}: {summary['records']:,} records, {byte_size(summary['bytes'])}, "
            f"{summary['skipped']:,} skipped"
        )
        self._print_details(summary, f"{len(self.held_out):,} records")


def _held_out_items(index: MediaIndex) -> np.ndarray:
    """Return a mask of the items to hold out, chosen by hash: 5%, or less beyond 10,000 items."""
    if len(index) < 5:
        return np.zeros(len(index), bool)
    digests = index.digests.view("<u8")
    held = digests < min(1 / 20, 5 / len(index) ** 0.5) * 2**64
    held[digests.argmin()] = True
    return held


def _validation_indexes(corpus_files: CorpusFiles, layout: Layout) -> list[MediaIndex]:
    """Open the indexes whose items must not be trained on. Data version 1 does not check this."""
    if corpus_files.corpus.version == 1:
        return []
    return [media_index(other, layout) for other in corpus_files.validation]


def _assign_items(
    corpus_files: CorpusFiles, layout: Layout, index: MediaIndex, validation: Sequence[MediaIndex]
) -> np.ndarray:
    splits = np.full(len(index), TRAINED)
    if corpus_files.holds_out:
        if corpus_files.corpus.version == 1:
            held = validation_split_v1.held_out_items(len(index))
        else:
            held = _held_out_items(index)
        trained = np.array(list(corpus_files.trained_elsewhere), np.uint64)
        splits[held & ~np.isin(index.digests.view("<u8"), trained)] = HELD_OUT
    for other in validation:
        splits[np.isin(index.digests, other.digests)] = LEFT_OUT
    if (splits == LEFT_OUT).all():
        raise all_in_validation_error(corpus_files)
    if schema_of(layout).companion == "label":
        classes = set()
        for item, label, _ in index.rows():
            if label not in classes and splits[item] != LEFT_OUT:  # train on each class's first
                classes.add(label)
                splits[item] = TRAINED
    return splits


def item_splits(
    corpus_files: CorpusFiles, layout: Layout, index: MediaIndex | None = None
) -> np.ndarray:
    """Return TRAINED, HELD_OUT or LEFT_OUT for each item. Pass `index` if it is already open.

    An item is left out if it is also in the validation data.
    """
    if index is None:
        index = media_index(corpus_files, layout)
    return _assign_items(corpus_files, layout, index, _validation_indexes(corpus_files, layout))


def training_annotations(
    reader: MediaReader, corpus_files: CorpusFiles, layout: Layout
) -> Iterator[str]:
    """Yield the text or the label of each row that is trained on."""
    # If nothing is held out, no media file needs to be opened.
    if not (corpus_files.holds_out or corpus_files.validation):
        return (row.annotation for row in reader)
    index = media_index(corpus_files, layout)
    splits = item_splits(corpus_files, layout, index)
    reader.num_records = len(splits)
    return (annotation for item, annotation, _ in index.rows() if splits[item] == TRAINED)


def _write(
    corpus_files: CorpusFiles,
    index: MediaIndex,
    validation: Sequence[MediaIndex],
    processor: Processor,
    layout: Layout,
    folder: Path,
) -> None:
    """Write the training and the validation records to `folder`."""
    splits = _assign_items(corpus_files, layout, index, validation)
    companion = schema_of(layout).companion
    labels: dict[str, str] = {}
    copies: list[str] = []  # the places of the rows that are also in the validation data
    item_numbers: tuple[list[int], list[int]] = [], []

    def entries() -> Iterator[Entry]:
        label_ids: dict[str, int] = {}
        for item, annotation, place in index.rows():
            if splits[item] == LEFT_OUT:
                copies.append(place)
                continue
            held_out = bool(splits[item] == HELD_OUT)
            mark = None
            if companion == "label":
                labels.setdefault(annotation, place)
                mark = label_ids.setdefault(annotation, len(label_ids))
            item_numbers[held_out].append(item)
            digest = int(index.digests[item]) % 2**64
            yield Entry(held_out, digest, [annotation] if companion == "text" else [], mark=mark)

    with ExitStack() as files:
        writers = [DatasetWriter(folder / name, processor, files) for name in PARTS]
        totals = write_texts(entries(), processor, writers, lambda: None)
    manifest: dict[str, Any] = {"labels": labels, "chinese": bool(totals["chinese"])}
    manifest["counts"] = {key: totals[key] for key in ("characters", "unknown")}
    if copies:
        manifest["counts"] |= {
            "records": index.counts["records"] - len(copies),
            "skipped": index.counts["skipped"] | {VALIDATION_COPY: len(copies)},
            "first_skipped": index.counts["first_skipped"] | {VALIDATION_COPY: copies[0]},
        }
    for name, writer, part_items in zip(PARTS, writers, item_numbers, strict=True):
        np.array(part_items, "<i8").tofile(folder / name / ITEMS)
        manifest[name] = writer.describe() | {"records": len(part_items)}
        if corpus_files.corpus.version > 1:
            manifest[name]["items"] = value_digest(part_items)
    write_versioned(folder / "manifest.json", "media-records", VERSION, manifest)


def _open(corpus_files: CorpusFiles, index: MediaIndex, folder: Path) -> PreparedMedia:
    manifest = read_versioned(folder / "manifest.json", "media-records", VERSION)
    main, held_out = (
        MediaDataset(folder / x, manifest, corpus_files.corpus.path, index) for x in PARTS
    )
    return PreparedMedia(corpus_files, main, held_out, index.counts | manifest["counts"])


def prepare_media(
    corpus_files: CorpusFiles, processor: Processor, layout: Layout, device: str
) -> PreparedCorpus:
    """Prepare a corpus of images or audio, and attach its VQ tokens or audio frames."""
    index = media_index(corpus_files, layout)
    validation = _validation_indexes(corpus_files, layout)
    companion = schema_of(layout).companion
    key = ["media", VERSION, index.fingerprint, processor.fingerprints[0]]
    key += [companion, corpus_files.holds_out]
    if corpus_files.corpus.version > 1:
        key += [[other.fingerprint for other in validation], sorted(corpus_files.trained_elsewhere)]
    prepared = cached_corpus(
        "tokens",
        value_digest(*key),
        corpus_files,
        partial(_write, corpus_files, index, validation, processor, layout),
        partial(_open, corpus_files, index),
    )
    cache = None
    if processor.audio_config:
        cache = features.audio_features(index, processor.audio_config)
    elif processor.image_tokenizer:
        cache = features.vq_tokens(index, processor, device)
    for dataset in (prepared.main, prepared.held_out):
        assert isinstance(dataset, MediaDataset)
        dataset.features = cache
        dataset.bytes += record_sum(dataset, _item_bytes)
        if processor.audio_config:
            config = processor.audio_config.model_dump()
            dataset.tokens += record_sum(dataset, _audio_tokens, config)
        else:
            dataset.tokens += len(dataset) * processor.patches.count
    return prepared
