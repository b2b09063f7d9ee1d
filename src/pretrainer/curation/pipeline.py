"""Runs a curation job from start to end. This is the place to start reading."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from pretrainer.core import storage
from pretrainer.core.console import byte_size, muted, notice, pluralize, warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import value_digest
from pretrainer.core.secrets import without_url_secrets
from pretrainer.core.version import __version__
from pretrainer.curation import summary
from pretrainer.curation.config import CurateConfig, CurationJob
from pretrainer.curation.dedup import find as dedup
from pretrainer.curation.document import Stage
from pretrainer.curation.filters import content_stages
from pretrainer.curation.filters.web_stages import build_web_stages
from pretrainer.curation.folder import SCAN_PREFIX, OutputFolder
from pretrainer.curation.held_out import HeldOutCopies
from pretrainer.curation.report import Step, render_report
from pretrainer.curation.scan import (
    Scan,
    ScannedShard,
    describe_problem,
    sample_texts,
    scan_shards,
)
from pretrainer.curation.shards import Shard, input_key, plan_shards
from pretrainer.curation.sources import reading
from pretrainer.curation.user_filters import Filter, build_user_filters
from pretrainer.curation.work_files import WORK_VERSION
from pretrainer.curation.write import Columns, Output, write_shards
from pretrainer.data.config import Corpus
from pretrainer.data.discovery import curated
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.parts.split import FilePart
from pretrainer.engine import task_files
from pretrainer.engine.base import Engine, open_engine

SHARE_FILES = "Put the input and `out` on storage that every node reaches under the same name."


def _find_inputs(job: CurationJob, folder: OutputFolder) -> list[CorpusFiles]:
    corpora = job.corpora()
    if any(corpus.weight is not None for corpus in corpora):
        warn("curate ignores weights. To mix by weight, curate each corpus into its own folder.")
    sources = []
    for corpus in corpora:
        is_on_web = corpus.path.startswith(("http://", "https://", "hf://", "builtin://"))
        if not is_on_web and folder.contains(storage.locate(corpus.path)):
            raise UserError(f"out: {folder.name} holds the input. Name another folder.")
        source = reading.find_sources(corpus, leave_out=folder.path)
        size = byte_size(sum(file.size for file in source.files))
        notice(f"{corpus.path}: {pluralize(len(source.files), 'file')}, {size}")
        sources.append(source)
    return sources


def _read_texts(keys: CurateConfig, out: Path, corpus: Corpus) -> Iterator[str]:
    """Yield the texts of a small corpus, such as validation data or examples of good text."""
    with muted(True):
        files = reading.find_sources(corpus, leave_out=out).files
    for file in files:
        for document in reading.read_documents(FilePart(file, file.size), corpus, keys):
            # A test file often lacks fields, and is only read to find its copies.
            if document.rule == "broken_file" and corpus.split != "test":
                raise UserError(describe_problem(document.id, document.detail))
            if document.rule is None:
                yield document.text


def _held_out_corpora(job: CurationJob, sources: Sequence[CorpusFiles]) -> list[Corpus]:
    """Return `data.valid`, and the validation and test splits that lie beside the input."""
    beside = [
        source.corpus.replace(split=split, skip_records=0, max_records=None)
        for source in sources
        for split in ("validation", "test")
        if split in source.other_splits and source.corpus.split == "train"
    ]
    return job.data.corpora("valid") + beside


def _build_stages(
    job: CurationJob,
    functions: Sequence[Filter],
    sources: Sequence[CorpusFiles],
    get_shards: Callable[[], Sequence[Shard]],
    folder: OutputFolder,
    engine: Engine,
) -> list[Stage]:
    """Return the stages that may remove a document, in the order in which they run."""
    keys, work = job.curate, folder.stage_work
    read_texts = partial(_read_texts, keys, folder.path)
    stages: list[Stage] = []
    if held_out := _held_out_corpora(job, sources):
        stages.append(HeldOutCopies(chain.from_iterable(map(read_texts, held_out)), work))
    stages += build_web_stages(keys, keys.preset == "web")
    decontamination = content_stages.build_decontamination(keys, work)
    built_in = [*stages, *filter(None, [decontamination])]
    taken = {*reading.RULES, *dedup.RULES, *chain.from_iterable(x.rules for x in built_in)}
    stages += build_user_filters([*keys.filters, *functions], taken)
    stages += filter(None, [decontamination])
    engine.require_shared([path for stage in stages for path in stage.shared_paths], SHARE_FILES)

    def sample(count: int) -> list[str]:
        return sample_texts(get_shards(), keys, stages, engine, count)

    if classifier := content_stages.build_classifier(keys, read_texts, sample, work):
        engine.require_shared(classifier.shared_paths, SHARE_FILES)
        stages.append(classifier)
    return stages


def _funnel(stages: Sequence[Stage], keys: CurateConfig) -> list[Step]:
    """Return the steps at which documents are removed, each with its rules."""
    rules_by_title = {"Reading": dict(reading.RULES)}
    for stage in stages:
        if stage.rules:
            rules_by_title.setdefault(stage.title, {}).update(stage.rules)
    if keys.deduplicate != "none":
        rules_by_title["Duplicates"] = dict(dedup.RULES)
    return [Step(title, rules) for title, rules in rules_by_title.items()]


def _require_readable(scanned: Sequence[ScannedShard], scan: Scan) -> None:
    if any(shard.read > shard.broken for shard in scanned):
        return
    task_files.remove_tree(scan.folder)
    if problem := next(filter(None, (shard.first_problem for shard in scanned)), None):
        raise UserError(f"Nothing in data.train can be read. {problem}")
    raise UserError("data.train: its files hold no documents. Check the files.")


def _curate(
    job: CurationJob,
    functions: Sequence[Filter],
    sources: Sequence[CorpusFiles],
    folder: OutputFolder,
    engine: Engine,
) -> dict[str, Any]:
    keys = job.curate
    ends = [file.path for source in sources for file in (source.files[0], source.files[-1])]
    engine.require_shared([folder.manifest, *ends], SHARE_FILES)
    scratch = folder.work / "parts"
    # Splitting reads the large files, which a job that is up to date need not do.
    get_shards = cache(partial(plan_shards, sources, scratch, engine))
    stages = _build_stages(job, functions, sources, get_shards, folder, engine)
    masking = content_stages.build_masking(keys, keys.preset == "web")
    fingerprints = [stage.fingerprint for stage in stages]
    versions = __version__, WORK_VERSION, dedup.VERSION
    scan_key = value_digest(versions, keys.model_dump(mode="json"), fingerprints)
    unread = summary.unread(sources)
    job_key = value_digest(scan_key, input_key(sources), unread)
    # A user's filter may depend on anything, so its result is never taken to be up to date.
    if not (keys.filters or functions) and (result := folder.finished_result(job_key)):
        notice(f"{folder.name} is up to date.")
        return result
    folder.require_replaceable([file.name for source in sources for file in source.files])

    scan = Scan(keys, stages, masking, folder.work / f"{SCAN_PREFIX}{scan_key}")
    scanned = scan_shards(scan, get_shards(), engine)
    _require_readable(scanned, scan)

    signatures = [scan.signatures(shard.key) for shard in scanned]
    counts = [shard.signed for shard in scanned]
    dedup_work, write_work = folder.work / f"dedup-{job_key}", folder.work / f"write-{job_key}"
    duplicates = dedup.find_duplicates(signatures, counts, keys, dedup_work, engine)

    folder.start_writing(write_work, [scratch, folder.stage_work, scan.folder, dedup_work])
    output = Output(folder.kept, folder.removed, Columns(scan, scanned), duplicates, write_work)
    tally = write_shards(output, scan, scanned, engine)

    steps = _funnel(stages, keys)
    result = summary.job_result(tally, steps, sources)
    settings = without_url_secrets(job.settings())
    folder.write_file_list(summary.file_list(tally, sources))
    page = render_report(tally, steps, unread, settings)
    task_files.write_bytes(folder.path / curated.REPORT, page.encode())
    if storage.is_folder(trained := folder.stage_work / curated.CLASSIFIER):
        folder.keep_classifier(trained)
    folder.finish(job_key, {"settings": settings, "result": result})
    summary.note_divided_files(tally, sources)
    return result


def curate(job: CurationJob, functions: Sequence[Filter] = ()) -> dict[str, Any]:
    """Curate `job.data.train` into `job.out`, or resume doing so, and return the counts."""
    folder = OutputFolder(job.out)
    sources = _find_inputs(job, folder)
    folder.require_ours()
    with open_engine(job.engine) as engine, folder.held():
        result = _curate(job, functions, sources, folder, engine)
        task_files.remove_tree(folder.work)
    report = f"{without_url_secrets(job.out).rstrip('/')}/{curated.REPORT}"
    summary.show_warnings(result, sources, report)
    return result | {"out": without_url_secrets(job.out), "report": report}
