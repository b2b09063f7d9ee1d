"""The first pass: reads each shard, judges its documents, and signs those that are still kept."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from pretrainer.core import storage
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.curation.config import CurateConfig
from pretrainer.curation.dedup.find import SignatureWriter
from pretrainer.curation.document import Document, Stage
from pretrainer.curation.fields import FieldTypes
from pretrainer.curation.shards import Shard
from pretrainer.curation.sources.reading import may_crash, read_documents
from pretrainer.curation.staging import write_batch
from pretrainer.curation.work_files import load_result, store_result
from pretrainer.data.io.limits import batched
from pretrainer.data.readers.base import content_digest
from pretrainer.engine.base import Engine
from pretrainer.engine.task_files import output_file

T = TypeVar("T")

BATCH_DOCUMENTS = 4096
BROKEN_RULES = ("broken_file", "broken_record")
SAMPLED_SHARDS = 64
MAX_SAMPLE_CHARS = 20_000  # of each sampled text
_OPTIONAL_COLUMNS = {
    "detected_language": "language",
    "detected_language_score": "language_score",
    "quality_score": "quality_score",
}


@dataclass(frozen=True)
class Scan:
    """What every task of the first pass is given."""

    keys: CurateConfig
    stages: Sequence[Stage]
    masking: Stage | None
    folder: Path  # for the results of these settings

    def staged(self, key: str) -> Path:
        return self.folder / f"{key}.arrows"

    def signatures(self, key: str) -> Path:
        return self.folder / f"{key}.signatures"

    def summary(self, key: str) -> Path:
        """Return the file that a task writes last, and that marks its shard as done."""
        return self.folder / f"{key}.json"


@dataclass
class ScannedShard:
    """What the driver needs to know about a shard after the first pass."""

    key: str
    read: int
    signed: int  # the number of documents that no stage has removed
    broken: int
    first_problem: str | None
    columns: list[str]  # the optional columns that have a value
    field_types: str


def _read_parts(shard: Shard, keys: CurateConfig) -> Iterator[Document]:
    whole = shard.corpus.replace(skip_records=0, max_records=None)
    for index, part in enumerate(shard.parts):
        if index in shard.crashing:
            name, what = part.file.name, f"part {part.index + 1} of it" if part.digest else "it"
            detail = f"the process that read {what} crashed or ran out of memory"
            yield Document("", name, name, rule="broken_file", detail=detail)
        else:
            yield from read_documents(part, whole, keys)


def describe_problem(place: str, detail: str | None) -> str:
    """Name a broken file or record with its cause, which may already begin with the file's name."""
    if detail and detail.startswith(place.rpartition(":")[0] or place):
        return detail
    return f"{place}: {detail}"


def _read_shard(shard: Shard, keys: CurateConfig) -> Iterator[Document]:
    corpus = shard.corpus
    stop = corpus.skip_records + corpus.max_records if corpus.max_records else None
    for document in islice(_read_parts(shard, keys), corpus.skip_records, stop):
        if corpus.on_error == "stop" and document.rule in BROKEN_RULES:
            problem = describe_problem(document.id, document.detail).rstrip(".")
            raise UserError(f"{problem}. To go on without it, remove data.on_error=stop.")
        yield document


def _judge(documents: Iterator[Document], stages: Sequence[Stage]) -> Iterator[list[Document]]:
    """Yield the documents in batches, after each stage has seen those that were still kept."""
    for batch in batched(documents, BATCH_DOCUMENTS, lambda document: len(document.text)):
        for stage in stages:
            if kept := [document for document in batch if document.rule is None]:
                stage(kept)
        yield batch


def _scan_shard(scan: Scan, shard: Shard) -> ScannedShard:
    key = shard.key()
    result = ScannedShard(key, 0, 0, 0, None, [], "")
    signatures = SignatureWriter(scan.keys, scan.signatures(key))
    types = FieldTypes()
    with output_file(scan.staged(key)) as local, pa.OSFile(str(local), "wb") as sink:
        for batch in _judge(_read_shard(shard, scan.keys), scan.stages):
            if scan.masking:
                scan.masking(batch)
            texts = [document.text for document in batch if document.rule is None]
            signatures.add(texts)
            broken = [document for document in batch if document.rule in BROKEN_RULES]
            if broken and not result.broken:
                result.first_problem = describe_problem(broken[0].id, broken[0].detail)
            result.read += len(batch)
            result.signed += len(texts)
            result.broken += len(broken)
            result.columns += [
                column
                for column, attribute in _OPTIONAL_COLUMNS.items()
                if column not in result.columns
                and any(getattr(document, attribute) is not None for document in batch)
            ]
            write_batch(sink, batch, types)
    signatures.commit()
    result.field_types = types.serialize()
    store_result(scan.summary(key), asdict(result))
    return result


def _crashes_reader(keys: CurateConfig, shard: Shard) -> bool:
    """Read a shard. The engine gives True instead if that kills the worker."""
    for _ in _read_parts(shard, keys):
        pass
    return False


def _mark_crashing_parts(shard: Shard, keys: CurateConfig, engine: Engine) -> Shard:
    """Read each of a shard's risky parts in a task of its own, to find those that crash."""
    risky = [index for index, part in enumerate(shard.parts) if may_crash(part.file)]
    singles = [Shard(shard.corpus, (shard.parts[index],)) for index in risky]
    read = partial(_crashes_reader, keys)
    crashes = engine.map(read, singles, "Looking for a file that crashes", on_crash=lambda _: True)
    crashing = [index for index, crashed in zip(risky, crashes, strict=True) if crashed]
    return replace(shard, crashing=frozenset(crashing))


def scan_shards(scan: Scan, shards: Sequence[Shard], engine: Engine) -> list[ScannedShard]:
    """Run the first pass on the shards that an earlier call has not finished."""
    keys = [shard.key() for shard in shards]
    stored = set(storage.list_names(scan.folder))
    done = [key for key in keys if scan.summary(key).name in stored]
    summaries = storage.in_parallel(load_result, map(scan.summary, done))
    results = {key: ScannedShard(**summary) for key, summary in zip(done, summaries, strict=True)}
    if done:
        notice(f"Resuming: {len(done):,} of {len(shards):,} shards have been read already.")
    pending = {key: shard for key, shard in zip(keys, shards, strict=True) if key not in results}
    tasks = list(pending.values())
    sizes = [shard.size for shard in tasks]
    is_risky = any(may_crash(part.file) for shard in tasks for part in shard.parts)
    function = partial(_scan_shard, scan)
    on_crash = (lambda _: None) if is_risky else None
    for result in engine.map(function, tasks, "Reading", sizes, on_crash=on_crash):
        if result:
            results[result.key] = result
    crashed = [shard for key, shard in pending.items() if key not in results]
    marked = [_mark_crashing_parts(shard, scan.keys, engine) for shard in crashed]
    for result in engine.map(function, marked, "Reading", isolated=True):
        results[result.key] = result
    return [results[key] for key in keys]


def _sample_shard(
    keys: CurateConfig, stages: Sequence[Stage], count: int, shard: Shard
) -> list[str]:
    """Return up to `count` kept texts, spread over the start of a shard."""
    batches = _judge(islice(_read_shard(shard, keys), 4 * count), stages)
    texts = [x.text[:MAX_SAMPLE_CHARS] for batch in batches for x in batch if x.rule is None]
    return _spread(texts, count)


def _spread(items: Sequence[T], count: int) -> list[T]:
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def sample_texts(
    shards: Sequence[Shard], keys: CurateConfig, stages: Sequence[Stage], engine: Engine, count: int
) -> list[str]:
    """Return up to `count` texts that pass `stages`, from all over the input, in a random order."""
    chosen = _spread(shards, SAMPLED_SHARDS)
    sample = partial(_sample_shard, keys, stages, -(-count // len(chosen)))
    is_risky = any(may_crash(part.file) for shard in chosen for part in shard.parts)
    on_crash = (lambda _: list[str]()) if is_risky else None
    texts = list(chain.from_iterable(engine.map(sample, chosen, "Sampling", on_crash=on_crash)))
    return sorted(texts, key=content_digest)[:count]
