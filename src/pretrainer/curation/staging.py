"""The file that holds a shard's judged documents until the duplicates are known.

It is a series of Arrow IPC streams, one for each batch, since the input's fields may differ from
batch to batch.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from pretrainer.curation.document import Document
from pretrainer.curation.fields import FieldTypes, as_text, string_array, to_columns
from pretrainer.engine.task_files import input_file

_COUNTS_TYPE = pa.map_(pa.string(), pa.int64())
_FIELD_PREFIX = "field:"
_OPTIONS = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 1), use_threads=False)


class StagedBatch(NamedTuple):
    """Some documents, as columns."""

    own: pa.RecordBatch  # the attributes of `Document`, except `fields`
    fields: dict[str, pa.Array]


def _take_id(document: Document) -> str:
    """Return the document's id. An id among the input's fields is moved from there."""
    given = document.fields.get("id")
    if isinstance(given, str | int) and given != "":
        return as_text(document.fields.pop("id")) or ""
    if given is None or given == "":
        document.fields.pop("id", None)
    return document.id


def write_batch(sink: pa.NativeFile, documents: Sequence[Document], types: FieldTypes) -> None:
    """Append documents to a staged file, and note their fields in `types`."""
    own = {
        "text": string_array([x.text for x in documents]),
        "id": string_array([_take_id(x) for x in documents]),
        "source": string_array([x.source for x in documents]),
        "detected_language": pa.array([x.language for x in documents], pa.string()),
        "detected_language_score": pa.array([x.language_score for x in documents], pa.float32()),
        "quality_score": pa.array([x.quality_score for x in documents], pa.float32()),
        "masked": pa.array([sum((x.masked or {}).values()) for x in documents], pa.int64()),
        "masked_kinds": pa.array([x.masked or None for x in documents], _COUNTS_TYPE),
        "rule": pa.array([x.rule for x in documents], pa.string()),
        "detail": string_array([x.detail for x in documents]),
    }
    fields = to_columns([document.fields for document in documents])
    types.add_columns(fields)
    batch = pa.record_batch(own | {_FIELD_PREFIX + name: x for name, x in fields.items()})
    with pa.ipc.new_stream(sink, batch.schema, options=_OPTIONS) as writer:
        writer.write_batch(batch)


def read_batches(path: Path) -> Iterator[StagedBatch]:
    with input_file(path) as local, pa.OSFile(str(local)) as source:
        while source.tell() < source.size():
            for batch in pa.ipc.open_stream(source):
                names = [name for name in batch.schema.names if name.startswith(_FIELD_PREFIX)]
                fields = {name.removeprefix(_FIELD_PREFIX): batch[name] for name in names}
                yield StagedBatch(batch.drop_columns(names), fields)
