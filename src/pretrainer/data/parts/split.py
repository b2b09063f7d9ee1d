"""Divides a file of documents into parts, at boundaries that depend on the file alone."""

from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path

from pydantic import ValidationError

from pretrainer.core import storage
from pretrainer.core.errors import UserError
from pretrainer.core.files import DamagedFile, read_versioned, value_digest, write_versioned
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.discovery.digests import content_digest
from pretrainer.data.io.decompress import ByteSource
from pretrainer.data.io.formats import File, ReadFailure
from pretrainer.data.parts.lines import survey_lines
from pretrainer.data.parts.parsed import survey_records
from pretrainer.data.parts.part import Extent, FilePart
from pretrainer.data.parts.spool import spool_path
from pretrainer.data.readers.documents import DocumentReader
from pretrainer.engine.task_files import output_file

__all__ = ["FilePart", "split_file"]

VERSION = 1  # of the memo, of the spool files, and of the rules that place the cuts
MEMO = "parts.json"


def _survey(file: File, corpus: Corpus, part_bytes: int, folder: Path) -> list[Extent]:
    """Settle what `auto` options detect, and find the parts. An empty list means the whole file."""
    # The survey reads past all that any reader might, and notes where a stricter one stops.
    reader = DocumentReader(CorpusFiles(corpus.replace(on_error="skip"), [file]))
    reader.record_filter.refuses_weights = False
    source = ByteSource(file)
    file_format, text = reader.detect_format(file, source)
    # Which records belong to these splits depends on the corpus's other records.
    if file_format == "examples" or (
        file_format != "text" and corpus.split in ("validation", "test")
    ):
        return []
    if text is None:
        from pretrainer.data.parts.rows import survey_rows

        extents = survey_rows(source, file_format, part_bytes)
    elif file_format in ("text", "jsonl") and text.encoding == "utf-8":
        extents = survey_lines(text, file_format, reader, part_bytes, folder)
    else:
        extents = survey_records(text, file_format, reader, part_bytes, folder)
    if len(extents) < 2:
        storage.remove_file(spool_path(folder, 0))
        return []
    return [extents[0].model_copy(update={"remarks": tuple(reader.skips.remarks)}), *extents[1:]]


def _stored_extents(folder: Path) -> list[Extent] | None:
    """Return the result of an earlier survey, unless that or one of its spool files is lost."""
    with suppress(DamagedFile, ValidationError, KeyError, TypeError):
        stored = read_versioned(folder / MEMO, "parts", VERSION)["parts"]
        extents = [Extent.model_validate(extent) for extent in stored]
        spools = {spool_path(folder, n).name for n, x in enumerate(extents) if x.is_spooled}
        if not spools or spools <= set(storage.list_names(folder)):
            return extents
    return None


def _part_digest(extent: Extent, file: File) -> str:
    refusals = [x._replace(message=x.message.replace(file.name, "", 1)) for x in extent.refusals]
    error = extent.error and extent.error.replace(file.name, "", 1)
    return value_digest(VERSION, extent.model_dump() | {"refusals": refusals, "error": error})


def split_file(file: File, corpus: Corpus, part_bytes: int, scratch: Path) -> list[FilePart]:
    """Divide a file into parts of about `part_bytes`. This runs as a task, once per large file.

    Reading the parts in order, up to the first error, gives exactly the records, line numbers and
    errors of the whole file. A file that is broken from its start is one part, whose reader raises
    the error. Only a `ReadFailure` is raised here.

    A format that cannot be read from the middle is unpacked into the shared folder `scratch`. The
    result is stored there too, so that a second call for an unchanged file returns at once.
    """
    options = corpus.reading() | {"on_error": None, "exclude": None}
    key = value_digest(VERSION, content_digest(file), file.name, options, corpus.split, part_bytes)
    folder = scratch / key
    if (extents := _stored_extents(folder)) is None:
        try:
            extents = _survey(file, corpus, part_bytes, folder)
        except ReadFailure:
            raise
        except (UserError, RecursionError):
            extents = []
        file.require_unchanged()
        with output_file(folder / MEMO) as memo:
            write_versioned(memo, "parts", VERSION, {"parts": [x.model_dump() for x in extents]})
    if not extents:
        return [FilePart(file, file.size)]
    ends = list(accumulate((extent.length for extent in extents), initial=0))
    sizes = [file.size * b // ends[-1] - file.size * a // ends[-1] for a, b in pairwise(ends)]
    return [
        FilePart(
            file,
            size,
            index,
            _part_digest(extent, file),
            extent,
            spool_path(folder, index) if extent.is_spooled else None,
        )
        for index, (extent, size) in enumerate(zip(extents, sizes, strict=True))
    ]
