"""The folder that holds the segments of one tokenizer and one set of reading options.

`blocks/` has a file of records and a file of tokens for each block. A file in `packs/` lists the
segments that one task made. It is written last, so a killed task leaves nothing that is used.
"""

import dataclasses
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_hexdigest

from pretrainer.core import storage
from pretrainer.core.files import DamagedFile, value_digest
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.preprocess.segments.arrays import (
    offsets_of,
    outside_ranges,
    read_arrays,
    splice,
    write_arrays,
)
from pretrainer.data.store.token_shards import read_tokens

STORES = ("texts", "pairs")  # the two token stores of a `TokenizedDataset`
GROUP_PREFIX = "group-"  # of a pack of several segments; any other pack is named by its segment
_FILE_NAME = "\0"  # stands for the file's name in a segment's messages, since it may be renamed


class Span(NamedTuple):
    """The records of a segment that are in one block."""

    block: str
    start: int
    stop: int
    size: int  # in characters, as a measure of the work


@dataclass
class Segment:
    """Where the tokens of a file or a part are, and what its reader skipped or remarked on."""

    spans: list[Span] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)
    first_skipped: dict[str, str] = field(default_factory=dict)
    remarks: dict[str, int] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)  # where each label first occurs
    greetings_dropped: int = 0

    def extend(self, later: Self, file_name: str = _FILE_NAME) -> None:
        """Append a later segment, and name its file in the messages."""
        self.spans += later.spans
        self.greetings_dropped += later.greetings_dropped
        for counts, more in ((self.skipped, later.skipped), (self.remarks, later.remarks)):
            for text, count in more.items():
                text = text.replace(_FILE_NAME, file_name)
                counts[text] = counts.get(text, 0) + count
        for places, new in ((self.first_skipped, later.first_skipped), (self.labels, later.labels)):
            for key, place in new.items():
                places.setdefault(key, place.replace(_FILE_NAME, file_name, 1))

    def set_messages(self, skips: SkipCounter, labels: Mapping[str, str], file_name: str) -> None:
        """Keep a reader's counts and the places of its labels, without the file's name."""

        def unnamed(text: str) -> str:
            if text.startswith(file_name):
                return _FILE_NAME + text.removeprefix(file_name)
            return text

        def unnamed_remark(text: str) -> str:
            return "".join(
                unnamed(x) if n else x for n, x in enumerate(re.split(r"(?<=\(first: )", text))
            )

        self.skipped = dict(skips.skipped)
        self.first_skipped = {reason: unnamed(x) for reason, x in skips.first_skipped.items()}
        self.remarks = {unnamed_remark(text): count for text, count in skips.remarks.items()}
        self.labels = {label: unnamed(place) for label, place in labels.items()}


@dataclass(eq=False)
class Records:
    """All that a block holds but its tokens. The first six arrays have a value for each record."""

    digests: np.ndarray
    sizes: np.ndarray  # the characters that decide how much of it is held out
    characters: np.ndarray  # the characters that were tokenized
    unknown: np.ndarray  # the number of unknown tokens
    chinese: np.ndarray
    line_counts: np.ndarray  # how many of `line_digests` are this record's
    line_digests: np.ndarray  # of long lines in documents, to find copies of validation data
    marks: np.ndarray  # empty, or each record's number of texts or its index in `labels`
    texts: np.ndarray  # the (tokens, bytes) of each text
    pairs: np.ndarray  # the same for the second texts, if the layout has them
    labels: list[str]

    @cached_property
    def first_texts(self) -> np.ndarray:
        """The index of each record's first text, and then the number of texts."""
        if len(self.marks) and not self.labels:
            return offsets_of(self.marks)
        return np.arange(len(self.digests) + 1)

    @cached_property
    def first_tokens(self) -> dict[str, np.ndarray]:
        """For each store, the index of each record's first token, and then the number of tokens."""
        starts = {name: np.zeros_like(self.first_texts) for name in STORES}
        for name in STORES:
            if len(sizes := getattr(self, name)):
                starts[name] = offsets_of(sizes[:, 0])[self.first_texts]
        return starts


def pack_name(keys: Collection[str]) -> str:
    return next(iter(keys)) if len(keys) == 1 else GROUP_PREFIX + value_digest(*keys)


def store_folder(dataset: Path, name: str) -> Path:
    """Return the folder of a dataset's `texts` or `pairs`."""
    return dataset if name == "texts" else dataset / name


@dataclass(frozen=True)
class SegmentStore:
    """Reads and writes segments, on a disk or an object store. Any file may be deleted any time."""

    folder: Path

    def write_pack(self, segments: Mapping[str, Segment]) -> None:
        fields = {
            key: {name: value for name, value in vars(segment).items() if value}
            for key, segment in segments.items()
        }
        write_arrays(self.folder / "packs" / pack_name(segments), {}, fields)

    def _read_pack(self, name: str, keys: Collection[str]) -> dict[str, Segment]:
        """Return those segments of a pack that are among `keys`."""
        try:
            _, fields = read_arrays(self.folder / "packs" / name)
        except DamagedFile:
            return {}
        return {
            key: Segment(**values | {"spans": [Span(*x) for x in values.get("spans", ())]})
            for key, values in fields.items()
            if key in keys
        }

    def _read_packs(self, keys: Iterable[str]) -> dict[str, dict[str, Segment]]:
        wanted = set(keys)
        names = storage.list_names(self.folder / "packs")
        names = [name for name in names if name in wanted or name.startswith(GROUP_PREFIX)]
        packs = storage.in_parallel(partial(self._read_pack, keys=wanted), names)
        return dict(zip(names, packs, strict=True))

    def find(self, keys: Iterable[str]) -> dict[str, Segment]:
        """Return the stored segments among `keys`."""
        return {key: x for pack in self._read_packs(keys).values() for key, x in pack.items()}

    def forget(self, keys: Iterable[str], blocks: Collection[str]) -> None:
        """Delete the packs in which one of the segments `keys` needs one of `blocks`."""
        for name, pack in self._read_packs(keys).items():
            if any(span.block in blocks for segment in pack.values() for span in segment.spans):
                storage.remove_file(self.folder / "packs" / name)

    def _path(self, block: str, kind: str) -> Path:
        return self.folder / "blocks" / f"{block}.{kind}"

    def write_block(self, block: str, records: Records, tokens: Mapping[str, np.ndarray]) -> None:
        arrays = {x.name: getattr(records, x.name) for x in dataclasses.fields(records)}
        labels = arrays.pop("labels")
        write_arrays(self._path(block, "records"), arrays, labels)
        write_arrays(self._path(block, "tokens"), tokens)

    def read_records(self, block: str) -> Records:
        arrays, labels = read_arrays(self._path(block, "records"))
        return Records(**arrays, labels=labels)

    def read_tokens(self, block: str) -> dict[str, np.ndarray]:
        """Return a block's tokens by store, including those that it has left to a corpus."""
        arrays, fields = read_arrays(self._path(block, "tokens"))
        if fields is None:
            return arrays
        dataset = self.folder
        for step in fields["dataset"]:
            dataset = dataset.parent if step == os.pardir else dataset / step
        tokens = {}
        for name in STORES:
            rest, folder = arrays[name], store_folder(dataset, name)
            read = partial(read_tokens, folder, rest.dtype, fields["shard_tokens"])
            tokens[name] = splice(arrays[f"{name}/ranges"], rest, read)
            if xxh3_64_hexdigest(tokens[name].data) != fields["checksums"][name]:
                raise DamagedFile(f"The tokens in {folder} are damaged.")
        return tokens

    def is_damaged(self, block: str) -> bool:
        with suppress(DamagedFile):
            self.read_records(block)
            self.read_tokens(block)
            return False
        return True

    def refer_to(
        self, block: str, dataset: Path, shard_tokens: int, ranges: Mapping[str, np.ndarray]
    ) -> None:
        """Replace the tokens of a block that `dataset` also holds with references to it.

        `ranges` has rows of (position in the block, count, start in the dataset) for each store.
        """
        tokens = self.read_tokens(block)
        arrays = {f"{name}/ranges": ranges[name] for name in STORES}
        arrays |= {name: x[outside_ranges(ranges[name], len(x))] for name, x in tokens.items()}
        fields: dict[str, Any] = {
            "dataset": os.path.relpath(str(dataset), str(self.folder)).split(os.sep),
            "shard_tokens": shard_tokens,
            "checksums": {name: xxh3_64_hexdigest(x.data) for name, x in tokens.items()},
        }
        write_arrays(self._path(block, "tokens"), arrays, fields)
