"""From a file, folder, glob, URL or dataset name to the local files of one split."""

import json
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from pretrainer.core.console import muted, notice
from pretrainer.core.errors import PretrainerError, UserError, first_line, missing_extra
from pretrainer.core.files import cache_folder, user_path, value_digest, write_text
from pretrainer.core.retries import retried
from pretrainer.core.secrets import is_redacted
from pretrainer.data.config import MEDIA, TASK_LAYOUTS, Corpus, Format, Layout
from pretrainer.data.discovery import splits
from pretrainer.data.discovery.corpus_files import (
    ARCHIVE,
    CONLL_EXTENSIONS,
    SUFFIXES,
    CorpusFiles,
    File,
    suffix_of,
)
from pretrainer.data.discovery.download import display_name, download_file, download_url
from pretrainer.data.discovery.listing import Entry, Listing, list_local, list_remote, local_matches

MEDIA_LISTING = re.compile(r"metadata\.(csv|tsv|jsonl|parquet)", re.I)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|state)\.json", re.I)
_DATASET = re.compile(r"hf://(?:datasets/)?((?:[\w.-]+/)?[\w.-]+)(?::([^/]+))?/?")
_PAGES = (".html", ".htm", ".xhtml")
# The splits that may stand in for the one that is asked for, the best first.
_PREFERRED = {"validation": ("validation", "test"), "test": ("test", "validation")}


def _format_by_name(name: str, corpus: Corpus) -> Format | None:
    found = SUFFIXES.get(suffix_of(name))
    return None if found == "xlsx" and corpus.version == 1 else found


def _file(path: Path, name: str, corpus: Corpus) -> File:
    return File(path, name, _format_by_name(name, corpus), corpus.version)


def _is_data(name: str, corpus: Corpus, layout: Layout) -> bool:
    """Say whether a file found in a folder, and not named by the user, is part of the corpus."""
    if _ABOUT_THE_DATA.fullmatch(os.path.basename(name)):
        return False
    if layout in MEDIA and (
        name.lower().endswith(MEDIA[layout].extensions) or ARCHIVE.search(name)
    ):
        return True
    if layout == "tags" and name.lower().endswith(CONLL_EXTENSIONS):
        return True
    return corpus.format != "auto" or _format_by_name(name, corpus) is not None


def _spare_workbooks(entries: list[Entry], layout: Layout) -> set[Entry]:
    """Return the workbooks that lie among documents, or beside their own export."""
    workbooks = {x for x in entries if suffix_of(x.path) == ".xlsx" and not x.matched}
    stems = {os.path.splitext(x.path)[0] for x in entries if workbooks and x not in workbooks}
    has_prose = any(SUFFIXES.get(suffix_of(x.path)) == "text" for x in entries if workbooks)
    if has_prose and layout in ("documents", "sentences"):
        return workbooks
    return {entry for entry in workbooks if os.path.splitext(entry.path)[0] in stems}


def _without_excluded(entries: list[Entry], located: CorpusFiles) -> list[Entry]:
    """A pattern is as in .gitignore. It may also start with the corpus's own path."""
    from pathspec import GitIgnoreSpec

    spec = GitIgnoreSpec.from_lines(x.removeprefix("./") for x in located.corpus.exclude)
    kept = []
    for entry in entries:
        root = entry.path.removesuffix(entry.relative)
        starts = ["", *(f"{x}/" for x in (root.rstrip("/"), os.path.relpath(root or ".")))]
        by_path = (x for x in starts[1:] if any(x in y for y in located.corpus.exclude))
        if any(spec.match_file(start + entry.relative) for start in ("", *by_path)):
            located.excluded.append(entry.path)
        else:
            kept.append(entry)
    return kept


def _data_entries(listing: Listing, located: CorpusFiles, layout: Layout) -> list[Entry]:
    corpus, leftovers = located.corpus, listing.leftovers
    if leftovers is None:
        return listing.entries
    entries = _without_excluded(listing.entries, located) if corpus.exclude else listing.entries
    kept = [x for x in entries if x.matched or _is_data(x.path, corpus, layout)]
    if corpus.version > 1:
        kept = [entry for entry in kept if entry.relative not in leftovers]
    wanted = set(kept) - _spare_workbooks(kept, layout)
    located.ignored = [entry.path for entry in entries if entry not in wanted]
    return [entry for entry in kept if entry in wanted]


def _splits(entries: list[Entry], corpus: Corpus, layout: Layout) -> splits.Splits:
    paths, is_task = [entry.relative for entry in entries], layout in TASK_LAYOUTS
    if corpus.split in (None, "all"):
        return {}
    if corpus.version == 1:  # it divided only a task's local folder
        if not (is_task and user_path(corpus.path).is_dir()):
            return {}
        return found if "train" in (found := splits.task_splits_of(paths)) else {}
    if is_task and "train" in (found := splits.task_splits_of(paths)):
        return found
    return splits.splits_of(paths)


def _paths_of(name: str, found: splits.Splits, layout: Layout) -> list[str]:
    """Unmarked files are for training, but a list of images or recordings serves every split."""
    marked, unmarked = found.get(name, []), found.get(None, [])
    if layout in TASK_LAYOUTS and marked:
        return splits.plainest(marked)
    if layout in MEDIA and marked:
        if not any(path.lower().endswith(MEDIA[layout].extensions) for path in marked):
            return marked  # these are tables, which name the files of their split
        if name != "train":
            return marked + [x for x in unmarked if MEDIA_LISTING.fullmatch(os.path.basename(x))]
    return marked + unmarked if name == "train" else marked


def _of_split(entries: list[Entry], located: CorpusFiles, layout: Layout, key: str) -> list[Entry]:
    corpus = located.corpus
    if len(found := _splits(entries, corpus, layout)) < 2:
        return entries
    wanted = _PREFERRED.get(corpus.split or "", ("train",))
    name = next((x for x in wanted if x in found or (x == "train" and None in found)), None)
    if name is None and corpus.split == "train":
        raise UserError(
            f"{key}: {corpus.path} has validation and test files, and none to train on. Name the "
            f"files, or take them all with '{key}=[{{path: {corpus.path}, split: all}}]'."
        )
    if name is None or len(paths := set(_paths_of(name, found, layout))) == len(entries):
        return entries
    by_relative = {entry.relative: entry.path for entry in entries}
    for other, own in found.items():
        if rest := [by_relative[path] for path in own if path not in paths]:
            if other in (None, name):
                located.ignored += rest
            else:
                located.other_splits[other or ""] = rest
    kept = [entry for entry in entries if entry.relative in paths]
    shown = ", ".join(entry.path for entry in kept[:3]) + ", ..." * (len(kept) > 3)
    notice(f"{corpus.path}: using {shown} as its {name} split")
    return kept


def _listed(
    listing: Listing, corpus: Corpus, key: str, layout: Layout, fetch: Callable[[str], File]
) -> CorpusFiles:
    located = CorpusFiles(corpus, [])
    entries = _of_split(_data_entries(listing, located, layout), located, layout, key)
    located.files = [fetch(entry.path) for entry in entries]
    if layout in MEDIA:
        others = (path for paths in located.other_splits.values() for path in paths)
        located.left_out = frozenset(map(os.path.realpath, others))
    return located


def require_present(corpus: Corpus, key: str) -> None:
    if "://" not in corpus.path:
        local_matches(corpus.path, key)


def _local(corpus: Corpus, key: str, layout: Layout) -> CorpusFiles:
    def fetch(path: str) -> File:
        if not os.path.isfile(path):
            raise UserError(f"{key}: {path} is not a regular file. Save the data to a file first.")
        return _file(Path(path), path, corpus)

    return _listed(list_local(corpus.path, key, corpus.version), corpus, key, layout, fetch)


def _on_the_web(corpus: Corpus) -> CorpusFiles:
    name = display_name(corpus.path)
    allow_page = corpus.format == "text" or corpus.version == 1 or suffix_of(name) in _PAGES
    return CorpusFiles(corpus, [_file(download_url(corpus.path, allow_page), name, corpus)])


def _on_a_store(corpus: Corpus, key: str, layout: Layout) -> CorpusFiles:
    import fsspec

    system, remote = fsspec.core.url_to_fs(corpus.path)

    def fetch(path: str) -> File:
        name = display_name(system.unstrip_protocol(path))
        return _file(download_file(system, path), name, corpus)

    def attempt() -> CorpusFiles:
        return _listed(list_remote(system, remote, corpus.version), corpus, key, layout, fetch)

    return retried(corpus.path, attempt)


def _dataset(corpus: Corpus, name: str, subset: str | None) -> CorpusFiles:
    try:
        import datasets
    except ImportError:
        raise missing_extra(f"Reading {corpus.path}", "datasets") from None
    load = partial(datasets.load_dataset, name, subset, split=corpus.split or "train")
    paths = [Path(entry["filename"]) for entry in retried(corpus.path, load).cache_files]
    files = [File(path, f"{corpus.path} ({path.name})", "arrow", corpus.version) for path in paths]
    return CorpusFiles(corpus, files)


def _python_docs(corpus: Corpus) -> CorpusFiles:
    """The help topics that come with Python: a corpus of about 500 kB that needs no download."""
    from pydoc_data.topics import topics

    text = "".join(json.dumps({"text": topics[name]}) + "\n" for name in sorted(topics))
    path = cache_folder("downloads") / value_digest(text)
    if not path.exists() or path.read_bytes() != text.encode():
        write_text(path, text)
    return CorpusFiles(corpus, [File(path, corpus.path, "jsonl", corpus.version)])


def _remote(corpus: Corpus, key: str, layout: Layout) -> CorpusFiles:
    if is_redacted(corpus.path):
        raise UserError(
            f"{key}: a run does not store the credentials of {corpus.path}. Give the whole URL "
            f"again, as in '{key}=URL'."
        )
    try:
        if dataset := _DATASET.fullmatch(corpus.path):
            return _dataset(corpus, dataset[1], dataset[2])
        if corpus.path.startswith(("http://", "https://")):
            return _on_the_web(corpus)
        return _on_a_store(corpus, key, layout)
    except PretrainerError:
        raise
    except Exception as error:  # every file system and HTTP client has its own kinds
        if isinstance(error, ImportError) and corpus.path.startswith("s3"):
            raise missing_extra(f"Reading {corpus.path}", "s3") from None
        reason = "not found" if isinstance(error, FileNotFoundError) else first_line(error)
        raise UserError(
            f"{key}: cannot fetch {corpus.path}: {reason}. Check the name and your access."
        ) from None


def locate(corpus: Corpus, key: str, layout: Layout = "documents") -> CorpusFiles:
    """Find the files of one entry of the config key `key`, in a fixed order.

    Of files that are named after splits, only those of `corpus.split` are taken.
    """
    if corpus.path == "builtin://python-docs":
        return _python_docs(corpus)
    located = (_remote if "://" in corpus.path else _local)(corpus, key, layout)
    if located.files:
        return located
    if located.excluded:
        raise UserError(f"data.exclude leaves no data file of {corpus.path}. Narrow it.")
    extensions = [*(MEDIA[layout].extensions if layout in MEDIA else ()), *SUFFIXES]
    raise UserError(
        f"{key}: {corpus.path} holds no data files ({', '.join(extensions)}). "
        "For other extensions, set data.format or name the files with a glob."
    )


def for_split(corpora: Sequence[Corpus], split: str) -> list[Corpus]:
    """Ask for another split of files. A dataset of the Hub keeps the one that it has."""
    return [x if _DATASET.fullmatch(x.path) else x.replace(split=split) for x in corpora]


def own_test(located: CorpusFiles, layout: Layout) -> CorpusFiles | None:
    """Return a text corpus's test files, since its other files may hold copies of their records."""
    if "test" not in located.other_splits or layout in MEDIA or layout in TASK_LAYOUTS:
        return None
    keys = {"split": "test", "skip_records": 0, "max_records": None, "on_error": "skip"}
    with muted(True):
        return locate(located.corpus.replace(**keys), "data.train", layout)


def own_validation(located: CorpusFiles, layout: Layout) -> CorpusFiles | None:
    """Return the validation split of a corpus whose train split is used, if it has one."""
    if located.corpus.split != "train" or located.corpus.folds:
        return None
    whole = located.corpus.replace(split="validation", skip_records=0, max_records=None)
    if "validation" in located.other_splits:
        return locate(whole, "data.train", layout)
    if not (dataset := _DATASET.fullmatch(whole.path)):
        return None
    try:
        return _dataset(whole.replace(weight=None), dataset[1], dataset[2])
    except ValueError:  # it has no such split
        return None
