"""Reads WebDataset tar files, in which consecutive members with the same stem form a record."""

import json
import posixpath
import tarfile
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from pretrainer.core.errors import BadRecord, UserError, first_line
from pretrainer.data.io.decompress import ByteSource
from pretrainer.data.io.limits import MAX_BYTES
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.schemas import DataSchema

_TEXT_EXTENSIONS = (".txt", ".text", ".caption", ".transcript", ".cls", ".label")


class _StrictTarInfo(tarfile.TarInfo):
    """Raises an error for a damaged or missing header, which `tarfile` would take for the end."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        closed = getattr(archive, "after_zeros", False)  # zero blocks mark a proper end
        archive.after_zeros = False
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            error_name = type(error).__name__
            archive.after_zeros = error_name == "EOFHeaderError"
            if archive.after_zeros or (closed and error_name == "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None


def _split_name(member: tarfile.TarInfo) -> tuple[str, str]:
    """Split a member's name at its first dot, into the record's name and the field's name."""
    folder, name = posixpath.split(member.name)
    stem, _, field = name.partition(".")
    return posixpath.join(folder, stem), field.lower()


def _read_record(
    archive: Any, members: Iterable[tarfile.TarInfo], schema: DataSchema, media_field: str | None
) -> dict[str, Any]:
    """Read one record's members. The fields of a JSON member are merged into the record."""
    record: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    for member in members:
        field = _split_name(member)[1]
        extension = posixpath.splitext(member.name.lower())[1]
        is_media = extension in schema.extensions and media_field in (None, field)
        if not is_media and extension not in (*_TEXT_EXTENSIONS, ".json"):
            continue
        key = (media_field or schema.modality) if is_media else field
        if key in record:
            problem = f"{member.name} is its second {schema.modality if is_media else key}"
            raise BadRecord("ambiguous", f"{problem}. Name one, as in data.media_field={field}")
        try:
            if member.size > MAX_BYTES:
                raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
            if member.issparse():  # its holes would get around the limit on expansion
                raise ValueError("it is stored as a sparse file")
            data = archive.extractfile(member).read()
            if extension == ".json":
                parsed = json.loads(data)
                if isinstance(parsed, dict):
                    metadata |= parsed
            else:
                record[key] = data if is_media else data.decode("utf-8-sig").strip()
        except (ValueError, RecursionError) as error:
            problem = f"{member.name} cannot be read: {first_line(error)}. Replace it"
            raise BadRecord("corrupt", problem) from None
    return metadata | record


def tar_records(
    source: ByteSource, schema: DataSchema, field: str, skips: SkipCounter
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (place, record) without unpacking to disk. `field` is `data.media_field`."""
    name = source.file.name
    media_field = None if field in ("auto", schema.modality) else field.lower()
    # `ignore_zeros` reads on through archives that were joined with `cat`.
    options: Any = {"mode": "r|", "tarinfo": _StrictTarInfo, "ignore_zeros": True}
    try:
        with source.open() as (stream, raw), tarfile.open(fileobj=stream, **options) as archive:
            files = (x for x in archive if x.isfile() and posixpath.basename(x.name)[:1] != ".")
            for stem, members in groupby(files, lambda member: _split_name(member)[0]):
                try:
                    record = _read_record(archive, members, schema, media_field)
                except BadRecord as error:
                    skips.reject_for(error, f"{name}, {stem}")
                    continue
                source.position = raw.tell()
                if record:
                    yield f"{name}, {stem}", {media_field or schema.modality: None} | record
    except tarfile.TarError as error:
        raise UserError(
            f"Cannot read {name}: {first_line(error)}. If it is cut short, fetch it again."
        ) from None
