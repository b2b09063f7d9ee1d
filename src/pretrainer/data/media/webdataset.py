"""WebDataset's tar files, where neighbours whose names agree up to the first dot are a record."""

import json
import posixpath
import tarfile
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from pretrainer.core.errors import BadRecord, UserError, first_line
from pretrainer.data.config import Media
from pretrainer.data.io.decompress import Bytes
from pretrainer.data.io.limits import MAX_BYTES
from pretrainer.data.io.skip_counter import SkipCounter

_TEXTS = (".txt", ".text", ".caption", ".transcript", ".cls", ".label")


class _Header(tarfile.TarInfo):
    """Left alone, `tarfile` takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        closed, archive.after_zeros = getattr(archive, "after_zeros", False), False
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            archive.after_zeros = kind == "EOFHeaderError"
            if archive.after_zeros or (closed and kind == "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None


def _parts(member: tarfile.TarInfo) -> tuple[str, str]:
    """Return the name of its record, and of its field."""
    folder, name = posixpath.split(member.name)
    stem, _, field = name.partition(".")
    return posixpath.join(folder, stem), field.lower()


def _record(
    archive: Any, members: Iterable[tarfile.TarInfo], media: Media, wanted: str | None
) -> dict[str, Any]:
    record, described = dict[str, Any](), dict[str, Any]()
    for member in members:
        field, ending = _parts(member)[1], posixpath.splitext(member.name.lower())[1]
        is_medium = ending in media.extensions and wanted in (None, field)
        if not is_medium and ending not in (*_TEXTS, ".json"):
            continue
        key = (wanted or media.medium) if is_medium else field
        if key in record:
            problem = f"{member.name} is its second {media.medium if is_medium else key}"
            raise BadRecord("ambiguous", f"{problem}. Name one, as in data.media_field={field}")
        try:
            if member.size > MAX_BYTES:
                raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
            if member.issparse():  # whose holes would pass the limit on expansion
                raise ValueError("it is stored as a sparse file")
            data = archive.extractfile(member).read()
            if ending == ".json":
                described |= about if isinstance(about := json.loads(data), dict) else {}
            else:
                record[key] = data if is_medium else data.decode("utf-8-sig").strip()
        except (ValueError, RecursionError) as error:
            problem = f"{member.name} cannot be read: {first_line(error)}. Replace it"
            raise BadRecord("corrupt", problem) from None
    return described | record


def tar_records(
    source: Bytes, media: Media, field: str, tally: SkipCounter
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Nothing is unpacked onto the disk. `field` is `data.media_field`."""
    name, wanted = source.file.name, None if field in ("auto", media.medium) else field.lower()
    options: Any = {"mode": "r|", "tarinfo": _Header, "ignore_zeros": True}  # as `cat` joins them
    try:
        with source.open() as (stream, raw), tarfile.open(fileobj=stream, **options) as archive:
            files = (x for x in archive if x.isfile() and posixpath.basename(x.name)[:1] != ".")
            for stem, members in groupby(files, lambda member: _parts(member)[0]):
                try:
                    record = _record(archive, members, media, wanted)
                except BadRecord as fault:
                    tally.reject_for(fault, f"{name}, {stem}")
                    continue
                source.position = raw.tell()
                if record:
                    yield f"{name}, {stem}", {wanted or media.medium: None} | record
    except tarfile.TarError as error:
        raise UserError(
            f"Cannot read {name}: {first_line(error)}. If it is cut short, fetch it again."
        ) from None
