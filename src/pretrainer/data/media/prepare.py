"""A catalogue's rows as records: their texts tokenized, their labels numbered, a slice held out."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core.console import byte_size, notice
from pretrainer.core.files import read_record, value_digest, write_record
from pretrainer.data.cache import cached
from pretrainer.data.config import MEDIA, Layout
from pretrainer.data.layouts import Entry
from pretrainer.data.locate import Located
from pretrainer.data.media import derived
from pretrainer.data.media.catalogue import Catalogue, catalogue
from pretrainer.data.prepared import Prepared
from pretrainer.data.records import Records, RecordsWriter
from pretrainer.data.shards import mapped
from pretrainer.data.tokenizing import write_texts
from pretrainer.media.config import STRIDE, Pictures, Sounds
from pretrainer.tokenization.tokenizer import Tokenizer

VERSION = 1
SIDES = ("main", "held_out")
ITEMS = "items.bin"  # an int64 for each record: its item in the catalogue


class MediaRecords(Records):
    """Beside any text or label, each record has an item. Its patches or frames count as tokens."""

    def __init__(
        self, folder: Path, manifest: Mapping[str, Any], name: str, catalogue: Catalogue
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

    def __len__(self) -> int:
        return len(self.items)


@dataclass(frozen=True)
class PreparedMedia(Prepared):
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


def warn_of_overlap(train: Sequence[Any], valid: Sequence[Any]) -> None:
    for held_out in valid:
        trained = np.concatenate([part.catalogue.digests for part in train])
        if count := np.isin(own := held_out.catalogue.digests, trained).sum():
            notice(f"Warning: {count:,} of {len(own):,} in {held_out.name} are trained on as well.")


def _held_out_items(count: int) -> np.ndarray:
    """Evenly spaced: a twentieth, and less than that beyond 10,000."""
    held = np.zeros(count, bool)
    wanted = max(count >= 5, int(min(count / 20, 5 * count**0.5)))
    held[(2 * np.arange(wanted) + 1) * count // max(1, 2 * wanted)] = True
    return held


def _write(
    items: Catalogue, tokenizer: Tokenizer, companion: str | None, split: bool, folder: Path
) -> None:
    held, labels = _held_out_items(len(items)) & split, dict[str, str]()
    sides: tuple[list[int], list[int]] = [], []

    def entries() -> Iterator[Entry]:
        numbers: dict[str, int] = {}
        for item, about, place in items.rows():
            mark = None
            if companion == "label":
                if about not in numbers:  # a class keeps its first row to train on
                    held[item], labels[about] = False, place
                mark = numbers.setdefault(about, len(numbers))
            sides[bool(held[item])].append(item)
            yield Entry(bool(held[item]), [about] * (companion == "text"), mark=mark)

    with ExitStack() as files:
        writers = [RecordsWriter(folder / name, tokenizer, files) for name in SIDES]
        found = write_texts(entries(), tokenizer, writers, lambda: None)
    manifest: dict[str, Any] = {"labels": labels, "chinese": bool(found["chinese"])}
    manifest["counts"] = {key: found[key] for key in ("characters", "unknown")}
    for name, writer, own in zip(SIDES, writers, sides, strict=True):
        np.array(own, "<i8").tofile(folder / name / ITEMS)
        manifest[name] = writer.describe() | {"records": len(own)}
    write_record(folder / "manifest.json", "media-records", VERSION, manifest)


def _open(located: Located, items: Catalogue, folder: Path) -> PreparedMedia:
    manifest = read_record(folder / "manifest.json", "media-records", VERSION)
    main, held_out = (MediaRecords(folder / x, manifest, located.corpus.path, items) for x in SIDES)
    return PreparedMedia(located, main, held_out, items.counts | manifest["counts"])


def prepare_media(
    located: Located, tokenizer: Tokenizer, layout: Layout, split: bool, device: str
) -> Prepared:
    items, companion, medium = catalogue(located, layout), MEDIA[layout].companion, tokenizer.medium
    prepared = cached(
        "tokens",
        value_digest("media", VERSION, items.fingerprint, tokenizer.fingerprint, companion, split),
        f"preparing {located.corpus.path}",
        partial(_write, items, tokenizer, companion, split),
        partial(_open, located, items),
    )
    values = None
    if isinstance(medium, Sounds):
        values = derived.frames(items, medium)
        lengths = -(-np.diff(values.ends) // STRIDE)
    else:
        assert isinstance(medium, Pictures)
        values = derived.codes(items, tokenizer, medium, device) if tokenizer.codebook else None
        lengths = np.full(len(items), medium.patches.count)
    for records in (prepared.main, prepared.held_out):
        assert isinstance(records, MediaRecords)
        records.derived = values
        records.tokens += int(lengths[records.items].sum())
    return prepared
