"""Resolves a file, folder, glob, URL or dataset name to the files of one split."""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple, Protocol

from pretrainer.core import storage
from pretrainer.core.cache_usage import use_entry
from pretrainer.core.console import muted, notice
from pretrainer.core.errors import PretrainerError, UserError, first_line, missing_extra
from pretrainer.core.files import cache_folder, user_path, value_digest, write_text
from pretrainer.core.objects import is_reference
from pretrainer.core.retries import with_retries
from pretrainer.core.run_files import CORPUS_MANIFEST
from pretrainer.core.secrets import is_redacted
from pretrainer.data.config import Corpus, Format, Layout
from pretrainer.data.discovery import splits
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.discovery.curated import curate_advice, needs_curate
from pretrainer.data.discovery.download import display_name, download_file, download_url
from pretrainer.data.discovery.listing import (
    ListedFile,
    Listing,
    list_local,
    list_remote,
    local_matches,
)
from pretrainer.data.discovery.objects import locate_object
from pretrainer.data.io.formats import (
    ARCHIVE,
    CONLL_EXTENSIONS,
    FORMAT_BY_EXTENSION,
    File,
    extension_of,
    remote_signature,
    signature_of,
)
from pretrainer.data.schemas import schema_of

MEDIA_METADATA = re.compile(r"metadata\.(csv|tsv|jsonl|parquet)", re.I)
_METADATA_FILES = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|state)\.json", re.I)
_HUB_DATASET = re.compile(r"hf://(?:datasets/)?((?:[\w.-]+/)?[\w.-]+)(?::([^/]+))?/?")
_HTML_EXTENSIONS = (".html", ".htm", ".xhtml")
# For each requested split, the splits that can serve as it, in order of preference.
_PREFERRED = {"validation": ("validation", "test"), "test": ("test", "validation")}
_DOCUMENT_LAYOUTS = ("documents", "sentences")
# Documents on these stores are read where they lie. Other remote files are copied to the cache.
_OBJECT_STORES = ("s3://", "s3a://", "gs://", "gcs://", "az://")


class Selector(Protocol):
    """Chooses a corpus's files by other rules than those of `train`."""

    def walk(self, root: Path, folder: Path) -> list[str]:
        """List the files below a local folder, which is at or below the corpus's root."""

    def select(self, listing: Listing, corpus_files: CorpusFiles) -> list[ListedFile]:
        """Return the files to read, and record the others in `corpus_files`."""


class _Request(NamedTuple):
    """The arguments of `locate`."""

    corpus: Corpus
    key: str
    layout: Layout
    selector: Selector | None
    listing: Listing | None


def _format_by_name(name: str, corpus: Corpus) -> Format | None:
    file_format = FORMAT_BY_EXTENSION.get(extension_of(name))
    return None if file_format == "xlsx" and corpus.version == 1 else file_format


def _make_file(path: Path, name: str, corpus: Corpus, signature: tuple[object, ...] = ()) -> File:
    return File(path, name, _format_by_name(name, corpus), corpus.version, signature)


def _is_data(name: str, corpus: Corpus, layout: Layout) -> bool:
    """Return whether a file that was found in a folder, and not named by the user, is data."""
    if _METADATA_FILES.fullmatch(os.path.basename(name)):
        return False
    schema = schema_of(layout)
    if schema.is_media and (name.lower().endswith(schema.extensions) or ARCHIVE.search(name)):
        return True
    if layout == "tags" and name.lower().endswith(CONLL_EXTENSIONS):
        return True
    return corpus.format != "auto" or _format_by_name(name, corpus) is not None


def redundant_workbooks(entries: list[ListedFile], layout: Layout) -> set[ListedFile]:
    """Return the workbooks to ignore: those among text documents, or beside their own export."""
    workbooks = {x for x in entries if extension_of(x.path) == ".xlsx" and not x.matched}
    if not workbooks:
        return workbooks
    stems = {os.path.splitext(x.path)[0] for x in entries if x not in workbooks}
    has_prose = any(FORMAT_BY_EXTENSION.get(extension_of(x.path)) == "text" for x in entries)
    if has_prose and layout in _DOCUMENT_LAYOUTS:
        return workbooks
    return {entry for entry in workbooks if os.path.splitext(entry.path)[0] in stems}


def without_excluded(entries: list[ListedFile], corpus_files: CorpusFiles) -> list[ListedFile]:
    """Apply `data.exclude`: .gitignore patterns, which may start with the corpus's path."""
    from pathspec import GitIgnoreSpec

    spec = GitIgnoreSpec.from_lines(x.removeprefix("./") for x in corpus_files.corpus.exclude)
    kept = []
    for entry in entries:
        root = entry.path.removesuffix(entry.relative)
        prefixes = [f"{root.rstrip('/')}/", f"{os.path.relpath(root or '.')}/"]
        prefixes = [
            x for x in prefixes if any(x in pattern for pattern in corpus_files.corpus.exclude)
        ]
        if any(spec.match_file(prefix + entry.relative) for prefix in ("", *prefixes)):
            corpus_files.excluded.append(entry.path)
        else:
            kept.append(entry)
    return kept


def _data_entries(
    listing: Listing, corpus_files: CorpusFiles, request: _Request
) -> list[ListedFile]:
    """Return the listed files that are data, and record the others in `corpus_files`."""
    corpus, layout = request.corpus, request.layout
    entries, ignored_files, curated = listing.entries, listing.ignored_files, listing.curated
    if ignored_files is None or curated is None:
        return entries
    if corpus.exclude:
        entries = without_excluded(entries, corpus_files)
    roles = {entry: curated.role(entry.relative) for entry in entries}
    entries = [entry for entry in entries if roles[entry] != "output"]
    kept = [
        x
        for x in entries
        if roles[x] != "foreign" and (x.matched or _is_data(x.path, corpus, layout))
    ]
    if corpus.version > 1:
        kept = [entry for entry in kept if entry.relative not in ignored_files]
    data_files = set(kept) - redundant_workbooks(kept, layout)
    ignored = [entry for entry in entries if entry not in data_files]
    corpus_files.ignored = [entry.path for entry in ignored]
    if layout in _DOCUMENT_LAYOUTS and corpus.version > 1:
        corpus_files.needs_curate = any(
            needs_curate(x.path) and not roles[x] and x.relative not in ignored_files
            for x in ignored
        )
    return [entry for entry in kept if entry in data_files]


def _find_splits(entries: list[ListedFile], corpus: Corpus, layout: Layout) -> splits.Splits:
    """Group the files by the split in their names. An empty result means that all are used."""
    if corpus.split in (None, "all"):
        return {}
    paths = [entry.relative for entry in entries]
    is_task = schema_of(layout).is_task
    if corpus.version == 1 and not (is_task and user_path(corpus.path).is_dir()):
        return {}  # version 1 recognized splits only in a task's local folder
    if is_task:
        by_split = splits.group_task_files(paths)
        if "train" in by_split:
            return by_split
    if corpus.version == 1:
        return {}
    return splits.group_by_split(paths)


def _paths_of_split(name: str, by_split: splits.Splits, layout: Layout) -> list[str]:
    """Return the paths of one split.

    Files with no split in their name are training data, except that a metadata table of images or
    audio serves every split.
    """
    marked, unmarked = by_split.get(name, []), by_split.get(None, [])
    schema = schema_of(layout)
    if schema.is_task and marked:
        return splits.main_task_files(marked)
    if schema.is_media and marked:
        if not any(path.lower().endswith(schema.extensions) for path in marked):
            return marked  # these are tables, which name the files of their split
        if name != "train":
            return marked + [x for x in unmarked if MEDIA_METADATA.fullmatch(os.path.basename(x))]
    return marked + unmarked if name == "train" else marked


def select_split(
    entries: list[ListedFile], corpus_files: CorpusFiles, layout: Layout, key: str
) -> list[ListedFile]:
    """Return the files of the requested split, and record the others in `corpus_files`."""
    corpus = corpus_files.corpus
    by_split = _find_splits(entries, corpus, layout)
    if len(by_split) < 2:
        return entries
    preferred = _PREFERRED.get(corpus.split or "", ("train",))
    name = next(
        (x for x in preferred if x in by_split or (x == "train" and None in by_split)), None
    )
    if name is None and corpus.split == "train":
        raise UserError(
            f"{key}: {corpus.path} has validation and test files, and none to train on. Name the "
            f"files, or take them all with '{key}=[{{path: {corpus.path}, split: all}}]'."
        )
    if name is None:
        return entries
    paths = set(_paths_of_split(name, by_split, layout))
    if len(paths) == len(entries):
        return entries
    by_relative = {entry.relative: entry.path for entry in entries}
    for other, split_paths in by_split.items():
        if rest := [by_relative[path] for path in split_paths if path not in paths]:
            if other in (None, name):
                corpus_files.ignored += rest
            else:
                corpus_files.other_splits[other or ""] = rest
    kept = [entry for entry in entries if entry.relative in paths]
    shown = ", ".join(entry.path for entry in kept[:3])
    if len(kept) > 3:
        shown += ", ..."
    notice(f"{corpus.path}: using {shown} as its {name} split")
    return kept


def _from_listing(listing: Listing, request: _Request, fetch: Callable[[str], File]) -> CorpusFiles:
    """Select the corpus's files from a listing, and make a `File` of each with `fetch`."""
    corpus_files, layout = CorpusFiles(request.corpus, []), request.layout
    if request.selector:
        entries = request.selector.select(listing, corpus_files)
    else:
        entries = _data_entries(listing, corpus_files, request)
        entries = select_split(entries, corpus_files, layout, request.key)
    corpus_files.files = [fetch(entry.path) for entry in entries]
    if schema_of(layout).is_media:
        others = (path for paths in corpus_files.other_splits.values() for path in paths)
        corpus_files.held_out_paths = frozenset(map(os.path.realpath, others))
    return corpus_files


def is_hub_dataset(path: str) -> bool:
    return bool(_HUB_DATASET.fullmatch(path))


def require_present(corpus: Corpus, key: str) -> None:
    """Raise an error if a local corpus does not exist. Remote corpora are not checked."""
    if "://" not in corpus.path:
        local_matches(corpus.path, key)


def _locate_local(request: _Request) -> CorpusFiles:
    corpus, key = request.corpus, request.key
    # A task may run in another working folder. Media indexes store paths as the user wrote them.
    is_relative = not (schema_of(request.layout).is_media or user_path(corpus.path).is_absolute())
    base = os.getcwd() if is_relative else ""
    folder_path = cache(partial(Path, base))  # joining a name is faster than parsing a whole path

    def fetch(path: str) -> File:
        with suppress(OSError):
            if S_ISREG((status := os.stat(path)).st_mode):
                folder, name = os.path.split(path)
                return _make_file(folder_path(folder) / name, path, corpus, signature_of(status))
        raise UserError(f"{key}: {path} is not a regular file. Save the data to a file first.")

    walk = request.selector.walk if request.selector else None
    listing = request.listing or list_local(corpus.path, key, corpus.version, walk)
    return _from_listing(listing, request, fetch)


def _locate_url(corpus: Corpus) -> CorpusFiles:
    name = display_name(corpus.path)
    allow_page = (
        corpus.format == "text" or corpus.version == 1 or extension_of(name) in _HTML_EXTENSIONS
    )
    return CorpusFiles(corpus, [_make_file(download_url(corpus.path, allow_page), name, corpus)])


def _locate_on_store(request: _Request) -> CorpusFiles:
    import fsspec

    corpus = request.corpus
    filesystem, remote = fsspec.core.url_to_fs(corpus.path)
    stays_remote = (
        corpus.path.startswith(_OBJECT_STORES)
        and request.layout in _DOCUMENT_LAYOUTS
        and corpus.version > 1  # the cache keys of version 1 hold a hash of each file's bytes
    )

    def fetch(listing: Listing, path: str) -> File:
        url = filesystem.unstrip_protocol(path)
        if stays_remote:
            return _make_file(
                storage.locate(url), url, corpus, remote_signature(listing.details[path])
            )
        return _make_file(download_file(filesystem, path), display_name(url), corpus)

    def attempt() -> CorpusFiles:
        listing = request.listing or list_remote(filesystem, remote, corpus.version)
        return _from_listing(listing, request, partial(fetch, listing))

    return with_retries(corpus.path, attempt)


def _locate_hub_dataset(corpus: Corpus, name: str, subset: str | None) -> CorpusFiles:
    try:
        import datasets
    except ImportError:
        raise missing_extra(f"Reading {corpus.path}", "datasets") from None
    load = partial(datasets.load_dataset, name, subset, split=corpus.split or "train")
    paths = [Path(entry["filename"]) for entry in with_retries(corpus.path, load).cache_files]
    files = [File(path, f"{corpus.path} ({path.name})", "arrow", corpus.version) for path in paths]
    return CorpusFiles(corpus, files)


def _python_docs(corpus: Corpus) -> CorpusFiles:
    """Return Python's built-in help topics, a corpus of about 500 kB that needs no download."""
    from pydoc_data.topics import topics

    text = "".join(json.dumps({"text": topics[name]}) + "\n" for name in sorted(topics))
    path = cache_folder("downloads") / value_digest(text)
    use_entry(path, f"writing {corpus.path}")
    if not path.exists() or path.read_bytes() != text.encode():
        write_text(path, text)
    return CorpusFiles(corpus, [File(path, corpus.path, "jsonl", corpus.version)])


def _locate_remote(request: _Request) -> CorpusFiles:
    corpus, key = request.corpus, request.key
    if is_redacted(corpus.path):
        raise UserError(
            f"{key}: a run does not store the credentials of {corpus.path}. Give the whole URL "
            f"again, as in '{key}=URL'."
        )
    try:
        if dataset := _HUB_DATASET.fullmatch(corpus.path):
            return _locate_hub_dataset(corpus, dataset[1], dataset[2])
        if corpus.path.startswith(("http://", "https://")):
            return _locate_url(corpus)
        return _locate_on_store(request)
    except PretrainerError:
        raise
    except Exception as error:  # every file system and HTTP client has its own exception types
        if isinstance(error, ImportError) and corpus.path.startswith("s3"):
            raise missing_extra(f"Reading {corpus.path}", "s3") from None
        reason = "not found" if isinstance(error, FileNotFoundError) else first_line(error)
        raise UserError(
            f"{key}: cannot fetch {corpus.path}: {reason}. Check the name and your access."
        ) from None


def locate(
    corpus: Corpus,
    key: str,
    layout: Layout = "documents",
    selector: Selector | None = None,
    listing: Listing | None = None,
) -> CorpusFiles:
    """Find the files of a corpus, in a fixed order. Download those that cannot be read remotely.

    If files are named after splits, only those of `corpus.split` are returned. `key` is the config
    key, for error messages. A caller that has already listed the path passes that `listing`.
    """
    if corpus.path == "builtin://python-docs":
        return _python_docs(corpus)
    if is_reference(corpus.path):
        return locate_object(corpus, key)
    find = _locate_remote if "://" in corpus.path else _locate_local
    corpus_files = find(_Request(corpus, key, layout, selector, listing))
    if corpus_files.files:
        return corpus_files
    if corpus_files.excluded:
        raise UserError(f"data.exclude leaves no data file of {corpus.path}. Narrow it.")
    if saved := [x for x in corpus_files.ignored if os.path.basename(x) == CORPUS_MANIFEST]:
        raise UserError(
            f"{key}: {corpus.path} holds no text, but the saved corpus {os.path.dirname(saved[0])}."
            " Only data.train, data.valid and `eval` take that, each named by its own folder."
        )
    advice = f"{curate_advice(corpus.path)} " if corpus_files.needs_curate else ""
    extensions = [*schema_of(layout).extensions, *FORMAT_BY_EXTENSION]
    raise UserError(
        f"{key}: {corpus.path} holds no data files ({', '.join(extensions)}). "
        f"{advice}For other extensions, set data.format or name the files with a glob."
    )


def with_split(corpora: Sequence[Corpus], split: str) -> list[Corpus]:
    """Return the corpora with `split` selected. A Hub dataset keeps the split that it has."""
    return [x if _HUB_DATASET.fullmatch(x.path) else x.replace(split=split) for x in corpora]


def find_test_split(corpus_files: CorpusFiles, layout: Layout) -> CorpusFiles | None:
    """Return a text corpus's test split, so that duplicates of its records are not trained on."""
    schema = schema_of(layout)
    if "test" not in corpus_files.other_splits or schema.is_media or schema.is_task:
        return None
    keys = {"split": "test", "skip_records": 0, "max_records": None, "on_error": "skip"}
    with muted(True):
        return locate(corpus_files.corpus.replace(**keys), "data.train", layout)


def find_validation_split(corpus_files: CorpusFiles, layout: Layout) -> CorpusFiles | None:
    """Return the validation split of a corpus whose train split is in use, if it has one."""
    if corpus_files.corpus.split != "train" or corpus_files.corpus.folds:
        return None
    validation = corpus_files.corpus.replace(split="validation", skip_records=0, max_records=None)
    if "validation" in corpus_files.other_splits:
        return locate(validation, "data.train", layout)
    if not (dataset := _HUB_DATASET.fullmatch(validation.path)):
        return None
    try:
        return _locate_hub_dataset(validation.replace(weight=None), dataset[1], dataset[2])
    except ValueError:  # it has no such split
        return None
