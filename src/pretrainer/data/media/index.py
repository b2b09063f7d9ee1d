"""The cached index of a corpus's images or audio files, which all models share.

An item is one distinct image or audio clip, validated and stored once. `items.bin` holds the items
end to end: small images as pixels, and everything else as the original file. `index.bin` has five
int64 per item: start, stop, and then height, width and channels (negative if the image is still
encoded), or samples, sample rate and 0. `rows.jsonl` has [item, text or label, place] for each row,
and `digests.bin` has eight bytes of each item's digest.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError
from pretrainer.core.files import DamagedFile, read_versioned, value_digest, write_versioned
from pretrainer.data.config import Layout, Reading
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.formats import stat_signature
from pretrainer.data.media.decode import decode_rows
from pretrainer.data.media.reader import MediaReader, MediaRow
from pretrainer.data.schemas import schema_of
from pretrainer.data.store.cache import cached
from pretrainer.data.store.token_shards import memory_map

if TYPE_CHECKING:
    from PIL.Image import Image

VERSION = 1
MAX_RAW_PIXELS = 128 * 128  # larger images are stored encoded
# The bytes to store, and the last three values for `index.bin`.
StoredItem = tuple[bytes, tuple[int, int, int]]


def _make_decoder(modality: str, reading: Reading) -> Callable[[bytes], StoredItem]:
    """Return a function that validates a file's bytes and converts them to the stored form."""
    if modality == "audio":
        from pretrainer.media import audio

        def decode_audio(data: bytes) -> StoredItem:
            samples, rate = audio.decode(data, reading.max_seconds, reading.version)
            return data, (len(samples), rate, 0)

        return decode_audio
    from pretrainer.media import images

    def decode_image(data: bytes) -> StoredItem:
        image = images.decode(data, version=reading.version)
        scaled = reading.version > 1 and "scaled" in image.info
        raw = scaled or image.width * image.height <= MAX_RAW_PIXELS
        channels = len(image.getbands())
        shape = image.height, image.width
        return (image.tobytes(), (*shape, channels)) if raw else (data, (*shape, -channels))

    return decode_image


def _file_signature(path: str) -> list[Any]:
    try:
        return [path, *stat_signature(path)]
    except (OSError, ValueError):
        return [path]


def _write(corpus_files: CorpusFiles, layout: Layout, folder: Path) -> None:
    """Decode every row of a corpus, and write the index to `folder`."""
    reader = MediaReader(corpus_files, layout)
    content = hashlib.sha256()
    item_numbers: dict[bytes, int] = {}
    with ExitStack() as stack:
        names = ("items.bin", "index.bin", "rows.jsonl", "files.jsonl")
        items, index, rows, files = (
            stack.enter_context((folder / name).open("wb")) for name in names
        )
        progress = stack.enter_context(
            Progress(f"Checking the {reader.modality} files", corpus_files.size)
        )

        def record_file(row: MediaRow) -> None:
            if isinstance(row.source, Path):
                files.write(
                    json.dumps(_file_signature(os.path.abspath(row.source))).encode() + b"\n"
                )

        count = 0
        decode = _make_decoder(reader.modality, corpus_files.corpus)
        for count, (row, (data, shape)) in enumerate(decode_rows(reader, decode, record_file), 1):
            if (key := hashlib.sha256(repr(shape).encode() + data).digest()) not in item_numbers:
                item_numbers[key] = len(item_numbers)
                index.write(np.array([items.tell(), items.tell() + len(data), *shape], "<i8").data)
                items.write(data)
            rows.write(json.dumps([item_numbers[key], row.annotation, row.place]).encode() + b"\n")
            content.update(key + json.dumps(row.annotation).encode())
            progress.update(reader.position, f"{count:,} rows")
        size = items.tell()
    (folder / "digests.bin").write_bytes(b"".join(key[:8] for key in item_numbers))
    if not count:
        skipped = ", ".join(f"{n} {reason}" for reason, n in reader.skips.skipped.items())
        raise UserError(
            f"{corpus_files.corpus.path} is empty: it has no {reader.modality} to use"
            f"{f' (skipped: {skipped})' if skipped else ''}. Name files that hold some."
        )
    corpus_files.require_unchanged()
    manifest = {"items": len(item_numbers), "bytes": size, "fingerprint": content.hexdigest()}
    manifest |= {"classes": reader.classes, "cwd": os.getcwd() if reader.used_cwd else None}
    counts = {"records": count, **reader.skips.counts()}
    write_versioned(folder / "manifest.json", "media", VERSION, manifest | {"counts": counts})


class MediaIndex:
    """The stored items of a corpus. It raises `DamagedFile` if a source file has changed."""

    def __init__(self, folder: Path) -> None:
        manifest = read_versioned(folder / "manifest.json", "media", VERSION)
        self.folder, self.fingerprint = folder, manifest["fingerprint"]
        self.counts, self.classes = manifest["counts"], manifest["classes"]
        self._items = memory_map(folder / "items.bin", "u1", manifest["bytes"])
        self.index = memory_map(folder / "index.bin", "<i8", 5 * manifest["items"]).reshape(-1, 5)
        self.digests = memory_map(folder / "digests.bin", "<i8", manifest["items"])
        if manifest["cwd"] not in (None, os.getcwd()):
            raise DamagedFile("The paths now start from another folder.")
        for stamp in self._lines("files.jsonl"):
            if _file_signature(stamp[0]) != stamp:
                raise DamagedFile(f"{stamp[0]} has changed.")

    def __len__(self) -> int:
        return len(self.index)

    def _lines(self, name: str) -> Iterator[Any]:
        try:
            with (self.folder / name).open("rb") as file:
                yield from map(json.loads, file)
        except (FileNotFoundError, ValueError):
            raise DamagedFile(f"{self.folder / name} is missing or damaged.") from None

    def rows(self) -> Iterator[tuple[int, str, str]]:
        """Yield (item, text or label, place) for each row."""
        return self._lines("rows.jsonl")

    def data(self, item: int) -> bytes:
        return self._items[self.index[item, 0] : self.index[item, 1]].tobytes()

    def image(self, item: int, min_size: int | None = None) -> "Image":
        """Return an item as a PIL image. With `min_size`, a JPEG may be decoded smaller."""
        from pretrainer.media.images import Image, decode

        height, width, channels = self.index[item, 2:].tolist()
        if channels < 0:
            # Only data version 1 stores images of over 8 bits encoded, so decode by its rules.
            return decode(self.data(item), min_size, version=1)
        return Image.frombytes("RGB" if channels == 3 else "L", (width, height), self.data(item))


def media_index(corpus_files: CorpusFiles, layout: Layout) -> MediaIndex:
    """Return the index of a corpus, building it if it is not cached.

    The cache key includes the files' locations, because the paths in a table are relative to it.
    """
    paths = [os.path.abspath(file.path) for file in corpus_files.files]
    schema = schema_of(layout)
    contents = schema.modality, schema.companion
    key = value_digest(
        VERSION, corpus_files.digest, paths, sorted(corpus_files.held_out_paths), contents
    )
    activity = f"preparing {corpus_files.corpus.path}"
    return cached("media", key, activity, partial(_write, corpus_files, layout), MediaIndex)
