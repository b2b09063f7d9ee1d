"""A corpus's images or recordings, each checked and stored once, for every model.

`items.bin` holds them end to end: small images as pixels, and all else as its file was. `index.bin`
has five int64 for each: start, stop, and then height, width and channels (negative if it is
encoded), or samples, rate and 0. `rows.jsonl` has [item, text or label, place] for each row,
and `digests.bin` eight bytes of each item's digest.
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
from pretrainer.core.files import DamagedFile, read_record, value_digest, write_record
from pretrainer.data.config import MEDIA, Layout, Reading
from pretrainer.data.discovery.corpus_files import CorpusFiles, file_stamps
from pretrainer.data.media.decode import decoded
from pretrainer.data.media.reader import MediaReader, Row
from pretrainer.data.store.cache import cached
from pretrainer.data.store.token_shards import mapped

if TYPE_CHECKING:
    from PIL.Image import Image

VERSION = 1
MAX_RAW = 128 * 128  # pixels
Item = tuple[bytes, tuple[int, int, int]]


def _decoder(medium: str, reading: Reading) -> Callable[[bytes], Item]:
    if medium == "audio":
        from pretrainer.media import audio

        def recording(data: bytes) -> Item:
            samples, rate = audio.decode(data, reading.max_seconds, reading.version)
            return data, (len(samples), rate, 0)

        return recording
    from pretrainer.media import images

    def picture(data: bytes) -> Item:
        image = images.decode(data, version=reading.version)
        scaled = reading.version > 1 and "scaled" in image.info
        raw, channels = scaled or image.width * image.height <= MAX_RAW, len(image.getbands())
        sides = image.height, image.width
        return (image.tobytes(), (*sides, channels)) if raw else (data, (*sides, -channels))

    return picture


def _stamp(path: str) -> list[Any]:
    try:
        return [path, *file_stamps(path)]
    except (OSError, ValueError):
        return [path]


def _write(located: CorpusFiles, layout: Layout, folder: Path) -> None:
    reader, content = MediaReader(located, layout), hashlib.sha256()
    known: dict[bytes, int] = {}
    with ExitStack() as stack:
        names = ("items.bin", "index.bin", "rows.jsonl", "files.jsonl")
        items, index, rows, files = (stack.enter_context((folder / x).open("wb")) for x in names)
        progress = stack.enter_context(
            Progress(f"Checking the {reader.medium} files", located.size)
        )

        def note(row: Row) -> None:
            if isinstance(row.source, Path):
                files.write(json.dumps(_stamp(os.path.abspath(row.source))).encode() + b"\n")

        count, decode = 0, _decoder(reader.medium, located.corpus)
        for count, (row, (data, form)) in enumerate(decoded(reader, decode, note), 1):
            if (key := hashlib.sha256(repr(form).encode() + data).digest()) not in known:
                known[key] = len(known)
                index.write(np.array([items.tell(), items.tell() + len(data), *form], "<i8").data)
                items.write(data)
            rows.write(json.dumps([known[key], row.about, row.place]).encode() + b"\n")
            content.update(key + json.dumps(row.about).encode())
            progress.update(reader.position, f"{count:,} rows")
        size = items.tell()
    (folder / "digests.bin").write_bytes(b"".join(key[:8] for key in known))
    if not count:
        skipped = ", ".join(f"{n} {why}" for why, n in reader.skips.skipped.items())
        raise UserError(
            f"{located.corpus.path} is empty: it has no {reader.medium} to use"
            f"{f' (skipped: {skipped})' if skipped else ''}. Name files that hold some."
        )
    located.require_unchanged()
    manifest = {"items": len(known), "bytes": size, "fingerprint": content.hexdigest()}
    manifest |= {"classes": reader.classes, "cwd": os.getcwd() if reader.used_cwd else None}
    counts = {"records": count, **reader.skips.counts()}
    write_record(folder / "manifest.json", "media", VERSION, manifest | {"counts": counts})


class MediaIndex:
    def __init__(self, folder: Path) -> None:
        manifest = read_record(folder / "manifest.json", "media", VERSION)
        self.folder, self.fingerprint = folder, manifest["fingerprint"]
        self.counts, self.classes = manifest["counts"], manifest["classes"]
        self._items = mapped(folder / "items.bin", "u1", manifest["bytes"])
        self.index = mapped(folder / "index.bin", "<i8", 5 * manifest["items"]).reshape(-1, 5)
        self.digests = mapped(folder / "digests.bin", "<i8", manifest["items"])
        if manifest["cwd"] not in (None, os.getcwd()):
            raise DamagedFile("The paths now start from another folder.")
        for stamp in self._lines("files.jsonl"):
            if _stamp(stamp[0]) != stamp:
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
        return self._lines("rows.jsonl")

    def data(self, item: int) -> bytes:
        return self._items[self.index[item, 0] : self.index[item, 1]].tobytes()

    def image(self, item: int, least: int | None = None) -> "Image":
        from pretrainer.media.images import Image, decode

        height, width, channels = self.index[item, 2:].tolist()
        if channels < 0:
            return decode(
                self.data(item), least, version=1
            )  # only that stores deep images as files
        return Image.frombytes("RGB" if channels == 3 else "L", (width, height), self.data(item))


def media_index(located: CorpusFiles, layout: Layout) -> MediaIndex:
    """Where a table lies matters too, since its paths start from there."""
    places = [os.path.abspath(file.path) for file in located.files]
    key = value_digest(VERSION, located.digest, places, sorted(located.left_out), MEDIA[layout][:2])
    doing = f"preparing {located.corpus.path}"
    return cached("media", key, doing, partial(_write, located, layout), MediaIndex)
