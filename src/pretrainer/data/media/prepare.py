"""A catalogue's rows as records: their texts tokenized, their labels numbered, a slice held out."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core.console import byte_size, notice
from pretrainer.core.files import read_record, value_digest, write_record
from pretrainer.data.config import MEDIA, Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.skip_counter import VALIDATION_COPY
from pretrainer.data.media import features
from pretrainer.data.media.index import MediaIndex, media_index
from pretrainer.data.preprocess import validation_split_v1
from pretrainer.data.preprocess.entries import Entry
from pretrainer.data.preprocess.summary import PreparedCorpus, all_in_validation
from pretrainer.data.preprocess.tokenize import write_texts
from pretrainer.data.store.cache import cached
from pretrainer.data.store.dataset import DatasetWriter, TokenizedDataset
from pretrainer.data.store.token_shards import mapped
from pretrainer.media.config import STRIDE, AudioFeatureConfig, ImageProcessorConfig
from pretrainer.tokenization.tokenizer import Tokenizer

VERSION = 1
SIDES = ("main", "held_out")
TRAINED, HELD_OUT, LEFT_OUT = range(3)
ITEMS = "items.bin"  # an int64 for each record: its item in the catalogue


class MediaDataset(TokenizedDataset):
    """Beside any text or label, each record has an item. Its patches or frames count as tokens."""

    def __init__(
        self, folder: Path, manifest: Mapping[str, Any], name: str, catalogue: MediaIndex
    ) -> None:
        super().__init__(
            folder, manifest[folder.name], name, manifest["labels"], manifest["chinese"]
        )
        count = manifest[folder.name]["records"]
        self.items = mapped(folder / ITEMS, "<i8", count) if count else np.empty(0, np.int64)
        self.catalogue, self.class_names = catalogue, catalogue.classes
        self.derived: Any = None  # the codes or the frames of each item
        self.bytes += int(np.diff(catalogue.index[self.items, :2]).sum())
        self.fingerprint = value_digest(self.fingerprint, catalogue.fingerprint, count)
        if "items" in manifest[folder.name]:  # which they are
            self.fingerprint = value_digest(self.fingerprint, manifest[folder.name]["items"])

    def __len__(self) -> int:
        return len(self.items)


@dataclass(frozen=True)
class PreparedMedia(PreparedCorpus):
    def summary(self) -> dict[str, Any]:
        texts = self.main.texts.tokens + self.held_out.texts.tokens
        return super().summary() | {
            "tokens_per_character": texts / max(1, self.counts["characters"]),
            "unknown_rate": self.counts["unknown"] / max(1, texts),
        }

    def announce(self) -> None:
        facts = self.summary()
        notice(
            f"{facts['path']}: {facts['records']:,} records, {byte_size(facts['bytes'])}, "
            f"{facts['skipped']:,} skipped"
        )
        self.explain(facts, f"{len(self.held_out):,} records")


def _held_out_items(items: MediaIndex) -> np.ndarray:
    """Go by the content's hash: a twentieth, and less than that beyond 10,000."""
    digests = items.digests.view("<u8")
    held = digests < min(1 / 20, 5 / len(items) ** 0.5) * 2**64
    held[digests.argmin()] |= len(items) >= 5
    return held & (len(items) >= 5)


def item_sides(located: CorpusFiles, layout: Layout) -> np.ndarray:
    """Return whether each item of a corpus's catalogue is TRAINED, HELD_OUT or LEFT_OUT."""
    items = media_index(located, layout)
    sides, is_old = np.full(len(items), TRAINED), located.corpus.version == 1
    if located.split:
        held = validation_split_v1.held_out_items(len(items)) if is_old else _held_out_items(items)
        trained = np.array(list(located.trained), np.uint64)
        sides[held & ~np.isin(items.digests.view("<u8"), trained)] = HELD_OUT
    for other in () if is_old else located.validation:
        sides[np.isin(items.digests, media_index(other, layout).digests)] = LEFT_OUT
    if (sides == LEFT_OUT).all():
        raise all_in_validation(located)
    classes = set()
    for item, label, _ in items.rows() if MEDIA[layout].companion == "label" else ():
        if label not in classes and sides[item] != LEFT_OUT:  # a class's first is trained on
            classes.add(label)
            sides[item] = TRAINED
    return sides


def _write(
    located: CorpusFiles, items: MediaIndex, tokenizer: Tokenizer, layout: Layout, folder: Path
) -> None:
    side_of, companion = item_sides(located, layout), MEDIA[layout].companion
    labels, copies = dict[str, str](), list[str]()
    sides: tuple[list[int], list[int]] = [], []

    def entries() -> Iterator[Entry]:
        numbers: dict[str, int] = {}
        for item, about, place in items.rows():
            if side_of[item] == LEFT_OUT:
                copies.append(place)
                continue
            mark, held_out = None, bool(side_of[item] == HELD_OUT)
            if companion == "label":
                labels.setdefault(about, place)
                mark = numbers.setdefault(about, len(numbers))
            sides[held_out].append(item)
            digest = int(items.digests[item]) % 2**64
            yield Entry(held_out, digest, [about] * (companion == "text"), mark=mark)

    with ExitStack() as files:
        writers = [DatasetWriter(folder / name, tokenizer, files) for name in SIDES]
        found = write_texts(entries(), tokenizer, writers, lambda: None)
    manifest: dict[str, Any] = {"labels": labels, "chinese": bool(found["chinese"])}
    manifest["counts"] = {key: found[key] for key in ("characters", "unknown")}
    if copies:
        manifest["counts"] |= {
            "records": items.counts["records"] - len(copies),
            "skipped": items.counts["skipped"] | {VALIDATION_COPY: len(copies)},
            "first_skipped": items.counts["first_skipped"] | {VALIDATION_COPY: copies[0]},
        }
    for name, writer, own in zip(SIDES, writers, sides, strict=True):
        np.array(own, "<i8").tofile(folder / name / ITEMS)
        manifest[name] = writer.describe() | {"records": len(own)}
        if located.corpus.version > 1:
            manifest[name]["items"] = value_digest(own)
    write_record(folder / "manifest.json", "media-records", VERSION, manifest)


def _open(located: CorpusFiles, items: MediaIndex, folder: Path) -> PreparedMedia:
    manifest = read_record(folder / "manifest.json", "media-records", VERSION)
    main, held_out = (MediaDataset(folder / x, manifest, located.corpus.path, items) for x in SIDES)
    return PreparedMedia(located, main, held_out, items.counts | manifest["counts"])


def prepare_media(
    located: CorpusFiles, tokenizer: Tokenizer, layout: Layout, device: str
) -> PreparedCorpus:
    items, companion, medium = (
        media_index(located, layout),
        MEDIA[layout].companion,
        tokenizer.medium,
    )
    key = ["media", VERSION, items.fingerprint, tokenizer.fingerprint, companion, located.split]
    if located.corpus.version > 1:
        others = [media_index(other, layout).fingerprint for other in located.validation]
        key += [others, sorted(located.trained)]
    prepared = cached(
        "tokens",
        value_digest(*key),
        f"preparing {located.corpus.path}",
        partial(_write, located, items, tokenizer, layout),
        partial(_open, located, items),
        PreparedCorpus.verify,
    )
    values = None
    if isinstance(medium, AudioFeatureConfig):
        values = features.frames(items, medium)
        lengths = -(-np.diff(values.ends) // STRIDE)
    else:
        assert isinstance(medium, ImageProcessorConfig)
        values = features.codes(items, tokenizer, medium, device) if tokenizer.codebook else None
        lengths = np.full(len(items), medium.patches.count)
    for records in (prepared.main, prepared.held_out):
        assert isinstance(records, MediaDataset)
        records.derived = values
        records.tokens += int(lengths[records.items].sum())
    return prepared
