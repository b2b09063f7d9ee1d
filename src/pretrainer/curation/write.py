"""The second pass: marks the duplicates, and writes each shard to kept/ and removed/."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pretrainer.core import storage
from pretrainer.curation.dedup.find import RULES, Duplicates
from pretrainer.curation.fields import FieldTypes, convert_columns
from pretrainer.curation.scan import Scan, ScannedShard
from pretrainer.curation.staging import read_batches
from pretrainer.curation.tally import KEPT, Example, Tally, example_of
from pretrainer.curation.work_files import load_result, store_result
from pretrainer.engine.base import Engine
from pretrainer.engine.task_files import output_file

ROW_GROUP_BYTES = 2**23
_COLUMN_TYPES = {
    "detected_language": pa.string(),
    "detected_language_score": pa.float32(),
    "quality_score": pa.float32(),
    "masked": pa.int64(),
    "duplicate_group": pa.int64(),
}


class Columns:
    """The columns of the output files, which are the same for every shard."""

    def __init__(self, scan: Scan, shards: Sequence[ScannedShard]) -> None:
        used = {name for shard in shards for name in shard.columns}
        deduplicates = scan.keys.deduplicate != "none"
        used |= {"duplicate_group"} if deduplicates else set()
        used |= {"masked"} if scan.masking else set()
        first = dict.fromkeys(("text", "id", "source"), pa.string())
        last = {name: data_type for name, data_type in _COLUMN_TYPES.items() if name in used}
        kept_only = {"copies": pa.int64()} if deduplicates else {}
        removed_only = dict.fromkeys(("rule", "detail"), pa.string())
        types = FieldTypes()
        for serialized in dict.fromkeys(shard.field_types for shard in shards):
            types.add_serialized(serialized)
        self.field_types = types.final()
        # The name under which each field is stored. Many readers ignore the case of column names.
        self.field_names: dict[str, str] = {}
        own = {*first, *last, *kept_only, *removed_only}
        for name in self.field_types:
            stored = name
            if name.strip().lower() in own:
                stored = f"input_{name}"
                while stored in self.field_types or stored in self.field_names.values():
                    stored = f"input_{stored}"
            self.field_names[name] = stored
        fields = {self.field_names[name]: x for name, x in self.field_types.items()}
        self.kept = pa.schema(first | fields | last | kept_only)
        self.removed = pa.schema(first | removed_only | fields | last)


@dataclass(frozen=True)
class Output:
    """What every task of the second pass is given."""

    kept: Path
    removed: Path
    columns: Columns
    duplicates: Duplicates
    work: Path  # for the tallies of this output


class _Task(NamedTuple):
    name: str  # of its output files, without the extension
    staged: Path
    first_row: int  # among all documents that were read
    first_signed: int  # among those that were signed
    signed: int


class _ParquetWriter:
    """Writes batches to a Parquet file, which is created by the first row."""

    def __init__(self, path: Path, schema: pa.Schema, files: ExitStack) -> None:
        self._path, self._schema, self._files = path, schema, files
        self._writer: pq.ParquetWriter | None = None
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0

    def add(self, batch: pa.RecordBatch) -> None:
        if len(batch):
            self._pending.append(batch.select(self._schema.names))
            self._pending_bytes += self._pending[-1].nbytes
        if self._pending_bytes >= ROW_GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        if self._writer is None:
            self._writer = self._files.enter_context(_open_parquet(self._path, self._schema))
        self._writer.write_table(pa.Table.from_batches(self._pending, self._schema))
        self._pending, self._pending_bytes = [], 0


@contextmanager
def _open_parquet(path: Path, schema: pa.Schema) -> Iterator[pq.ParquetWriter]:
    others = [name for name in schema.names if name != "text"]
    with (
        output_file(path) as local,
        pq.ParquetWriter(
            local, schema, compression="zstd", use_dictionary=others, write_statistics=others
        ) as writer,
    ):
        yield writer


def _mark_duplicates(batch: pa.RecordBatch, first: int, entries: np.ndarray) -> pa.RecordBatch:
    """Give duplicates their rule and group. `first` numbers the batch's first signed document."""
    signed_rows = np.flatnonzero(batch["rule"].is_null())
    start, stop = np.searchsorted(entries["document"], [first, first + len(signed_rows)])
    entries = entries[start:stop]
    rows = signed_rows[entries["document"] - first]
    is_copy = entries["original"] != entries["document"]
    rules = np.full(len(batch), None)
    rules[rows[is_copy]] = np.where(entries["exact"][is_copy], "exact_duplicate", "near_duplicate")
    groups, copies = np.full(len(batch), -1), np.ones(len(batch), np.int64)
    groups[rows] = entries["original"]
    copies[rows[~is_copy]] = entries["copies"][~is_copy]
    rule = pc.coalesce(batch["rule"], pa.array(rules, pa.string()))
    batch = batch.set_column(batch.schema.get_field_index("rule"), "rule", rule)
    batch = batch.append_column("duplicate_group", pa.array(groups, mask=groups < 0))
    return batch.append_column("copies", pa.array(copies))


def _write_shard(output: Output, task: _Task) -> Tally:
    columns, tally = output.columns, Tally()
    entries = output.duplicates.between(task.first_signed, task.first_signed + task.signed)
    row, signed = task.first_row, task.first_signed
    with ExitStack() as files:
        kept = _ParquetWriter(output.kept / f"{task.name}.parquet", columns.kept, files)
        removed = _ParquetWriter(output.removed / f"{task.name}.parquet", columns.removed, files)
        for own, fields in read_batches(task.staged):
            batch = _mark_duplicates(own, signed, entries)
            tally.add_batch(batch, row)
            row, signed = row + len(batch), signed + own["rule"].null_count
            is_kept = batch["rule"].is_null()
            arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
            converted = convert_columns(fields, columns.field_types, len(batch))
            batch = pa.record_batch(
                arrays | {columns.field_names[name]: x for name, x in converted.items()}
            )
            kept.add(batch.filter(is_kept))
            removed.add(batch.filter(pc.invert(is_kept)))
        kept.flush()
        removed.flush()
    store_result(output.work / f"{task.name}.json", vars(tally))
    return tally


def _plan_tasks(scan: Scan, shards: Sequence[ScannedShard]) -> list[_Task]:
    digits = max(5, len(str(len(shards))))
    first_rows = accumulate((shard.read for shard in shards), initial=0)
    first_signed = accumulate((shard.signed for shard in shards), initial=0)
    return [
        _Task(f"{index:0{digits}}", scan.staged(shard.key), row, signed, shard.signed)
        for index, (shard, row, signed) in enumerate(
            zip(shards, first_rows, first_signed, strict=False)
        )
    ]


def _read_originals(request: tuple[_Task, list[int]]) -> dict[int, Example]:
    """Return the kept documents of some groups of duplicates. Each has its group's number."""
    task, groups = request
    first, originals = task.first_signed, {}
    for own, _ in read_batches(task.staged):
        rows = np.flatnonzero(own["rule"].is_null())
        for group in groups:
            if first <= group < first + len(rows):
                originals[group] = example_of(own, rows[group - first])
        first += len(rows)
    return originals


def _add_originals(tally: Tally, tasks: Sequence[_Task], engine: Engine) -> None:
    """Give each example of a duplicate the document that was kept in its place."""
    examples = [example for rule in RULES for example in tally.examples.get(rule, [])]
    groups: dict[_Task, list[int]] = {}
    for example in examples:
        task = next(x for x in tasks if example["group"] < x.first_signed + x.signed)
        groups.setdefault(task, []).append(example["group"])
    originals: dict[int, Example] = {}
    for found in engine.map(_read_originals, list(groups.items()), "Finding examples"):
        originals |= found
    for example in examples:
        example["original"] = originals[example["group"]]


def write_shards(
    output: Output, scan: Scan, shards: Sequence[ScannedShard], engine: Engine
) -> Tally:
    """Write the shards that are still missing, and return the tally of all."""
    tasks = _plan_tasks(scan, shards)
    stored = set(storage.list_names(output.work))
    pending = [task for task in tasks if f"{task.name}.json" not in stored]
    written = engine.map(partial(_write_shard, output), pending, "Writing")
    total = Tally()
    for task in tasks:
        if f"{task.name}.json" in stored:
            tally = Tally.from_json(load_result(output.work / f"{task.name}.json"))
        else:
            tally = next(written)
        total.add(tally)
    next(written, None)  # this ends the progress bar
    # An empty file keeps the columns known, and a pattern like `removed/*.parquet` working.
    for folder, schema, has_rows in (
        (output.kept, output.columns.kept, total.documents[KEPT] > 0),
        (output.removed, output.columns.removed, total.documents.total() > total.documents[KEPT]),
    ):
        if not has_rows:
            with _open_parquet(folder / f"{tasks[0].name}.parquet", schema):
                pass
    _add_originals(total, tasks, engine)
    return total
