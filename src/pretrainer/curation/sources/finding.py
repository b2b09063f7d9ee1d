"""Chooses the files of a folder or a glob that `curate` reads."""

import os
import posixpath
import re
from pathlib import Path
from urllib.parse import urlsplit

from pretrainer.core import storage
from pretrainer.core.errors import UserError
from pretrainer.curation.sources.kinds import (
    SourceFile,
    is_archive,
    is_code,
    is_never_source,
    is_secret,
    kind_by_name,
)
from pretrainer.curation.sources.source_tree import SourceTree
from pretrainer.data.config import Corpus
from pretrainer.data.discovery import locate
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.discovery.listing import (
    ListedFile,
    Listing,
    local_folder,
    outside_of,
    path_order,
)
from pretrainer.data.discovery.splits import group_by_split
from pretrainer.data.io.formats import File, extension_of

# Among source code, a `.txt` or `.json` file that is larger than this is a corpus.
MAX_SOURCE_BYTES = 2**20

_KEY = "data.train"
_TEMPLATE = re.compile(r"templates?[/.]|(^|/)_?(layouts|includes|partials|views)/")


def _is_bulk_data(name: str) -> bool:
    is_data = kind_by_name(name) in ("records", "warc")
    return is_data and extension_of(name) not in (".txt", ".json")


def _is_nested_json(path: str) -> bool:
    return path.endswith(".json") and "/_" in f"/{path}"


def _with_hidden(listing: Listing) -> list[ListedFile]:
    """Return a listing's entries together with the hidden files that a store's listing omits."""
    if not listing.details or not listing.entries or listing.entries[0].matched:
        return listing.entries
    root = listing.entries[0].path.removesuffix(listing.entries[0].relative)
    paths = (path for path in sorted(listing.details) if not storage.is_folder_marker(path))
    return [ListedFile(path, path.removeprefix(root), False) for path in paths]


class _Selector:
    """Applies the rules of `curate` to a listing. See `locate.Selector`."""

    def __init__(self, corpus: Corpus, leave_out: Path | None) -> None:
        self._corpus, self._leave_out = corpus, leave_out
        self._tree: SourceTree | None = None
        self._skipped: dict[str, str] = {}  # the reason for each path that is not read
        self._walked: set[str] = set()
        self.has_code = False
        self.project_files: dict[str, str] = {}  # the relative path of each file in a source tree

    def walk(self, root: Path, folder: Path) -> list[str]:
        tree = self._tree = self._tree or SourceTree(local_folder(root))
        prefix = str(root / "_")[:-1]
        is_local = self._leave_out and not storage.is_remote(self._leave_out)
        output = os.path.realpath(str(self._leave_out)) if is_local else None

        def refuse(error: OSError) -> None:
            raise UserError(f"Cannot list {error.filename}: {error.strerror}. Check the folder.")

        def enters(path: str) -> bool:
            real = os.path.realpath(path)
            if real == output:
                return False
            relative = "/".join(Path(path).parts[len(root.parts) :])
            # Git does not follow links, which in someone else's tree may lead anywhere.
            is_link = relative and os.path.islink(path)
            if is_link and (real in self._walked or tree.is_project(posixpath.dirname(relative))):
                self._skipped[f"{prefix}{relative}/"] = "symbolic link"
            elif skipped := tree.skipped_ancestor(relative):
                self._skipped[f"{prefix}{skipped}/"] = tree.reason_to_skip(skipped) or ""
            elif real not in self._walked:
                self._walked.add(real)
                return True
            return False

        paths: list[str] = []
        if enters(str(folder)):
            for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
                start = str(Path(parent, "_"))[:-1]
                folders[:] = [name for name in sorted(folders) if enters(start + name)]
                paths += [start + name for name in names]
        return sorted(paths, key=path_order)

    def _why_ignored(self, entry: ListedFile, listing: Listing, tree: SourceTree) -> str | None:
        """Return the reason why a file is not read, or None if it is read."""
        folder, _, name = entry.relative.rpartition("/")
        # A glob without `**` is the way to name files that a `.gitignore` lists.
        is_named = entry.matched and "**" not in self._corpus.path
        if is_secret(name):
            return "named like a secret"
        if ".git" in entry.relative.split("/"):
            return "hidden"
        if not is_named and (skipped := tree.skipped_ancestor(folder)):
            return tree.reason_to_skip(skipped)
        if not is_named and tree.git_ignores(entry.relative, False):
            return "in .gitignore"
        kind, in_project = kind_by_name(name), tree.is_project(folder)
        # In a source tree, `_locales/en.json` is not what a tool left behind.
        is_source = in_project and (kind != "records" or _is_nested_json(entry.relative))
        assert listing.ignored_files is not None
        if not is_source and entry.relative in listing.ignored_files:
            return "made by a tool"
        if in_project and not is_named and not listing.details and os.path.islink(entry.path):
            # git-annex stores data as links into `.git`. Other links may lead anywhere.
            target = os.path.realpath(entry.path)
            if "/.git/annex/" not in target and not _is_bulk_data(name):
                return "symbolic link"
        if entry.matched:
            return None
        if name.startswith((".", "~$")):
            return "hidden"
        is_unknown = kind is None and not in_project and self._corpus.format == "auto"
        if is_unknown or (kind != "records" and is_never_source(name)):
            return "archive" if is_archive(name) else "unknown kind"
        if not listing.details and not os.path.isfile(entry.path):
            return "broken link or special file"
        return None

    def _select_split(
        self, entries: list[ListedFile], corpus_files: CorpusFiles
    ) -> list[ListedFile]:
        """Apply the splits in the files' names. Beside code, `test/` is not a split by itself."""
        is_data = {x: kind_by_name(x.path) in ("records", "warc") for x in entries}
        marks = group_by_split([x.relative for x in entries if is_data[x]])
        has_train = "train" in marks

        def name_for_split(entry: ListedFile) -> str:
            in_project = entry.path in self.project_files
            if is_data[entry] and has_train:
                return entry.relative
            if not is_data[entry]:
                return "" if in_project else entry.relative
            if not (in_project or self.has_code):
                return entry.relative
            name = posixpath.basename(entry.relative)
            return "" if extension_of(name) in (".json", ".txt") else name

        # Equal names are in the same split, so they need not be told apart.
        renamed = [entry._replace(relative=name_for_split(entry) or "_") for entry in entries]
        paths_by_name: dict[str, list[str]] = {}
        for entry in renamed:
            paths_by_name.setdefault(entry.relative, []).append(entry.path)
        names = {paths[0]: name for name, paths in paths_by_name.items()}
        distinct = [ListedFile(path, name, False) for path, name in names.items()]
        kept = {x.relative for x in locate.select_split(distinct, corpus_files, "documents", _KEY)}
        for paths in (*corpus_files.other_splits.values(), corpus_files.ignored):
            paths[:] = [x for path in paths for x in paths_by_name.get(names.get(path, ""), [path])]
        return [x for x, other in zip(entries, renamed, strict=True) if other.relative in kept]

    def select(self, listing: Listing, corpus_files: CorpusFiles) -> list[ListedFile]:
        if listing.folder is None or listing.curated is None:
            return listing.entries
        tree = self._tree or SourceTree(listing.folder)
        entries = _with_hidden(listing)
        if self._leave_out:
            entries = outside_of(self._leave_out, entries, storage.is_remote(self._corpus.path))
        if self._corpus.exclude:
            entries = locate.without_excluded(entries, corpus_files)
        roles = {entry: listing.curated.role(entry.relative) for entry in entries}
        entries = [entry for entry in entries if roles[entry] != "output"]
        reasons = {x: self._why_ignored(x, listing, tree) for x in entries if not roles[x]}
        kept = [x for x in entries if roles[x] == "kept" or not (roles[x] or reasons[x])]
        self.has_code = any(is_code(entry.path) for entry in kept)
        self.project_files = {
            x.path: x.relative for x in kept if tree.is_project(x.relative.rpartition("/")[0])
        }
        others = [x for x in kept if kind_by_name(x.path) != "whole"]
        read = set(kept) - locate.redundant_workbooks(others, "documents")
        for entry in entries:
            if entry not in read:
                skipped = tree.skipped_ancestor(entry.relative.rpartition("/")[0])
                root = entry.path.removesuffix(entry.relative)
                reason = tree.reason_to_skip(skipped) if skipped else reasons.get(entry)
                self._skipped[f"{root}{skipped}/" if skipped else entry.path] = reason or ""
        kept = self._select_split([entry for entry in kept if entry in read], corpus_files)
        corpus_files.ignored = sorted([*corpus_files.ignored, *self._skipped])
        corpus_files.why_ignored = self._skipped
        if not kept and not corpus_files.excluded:
            shown = ", ".join(corpus_files.ignored[:3]) or "folders"
            raise UserError(
                f"{_KEY}: {self._corpus.path} holds no file that `curate` reads (only {shown}). "
                "Unpack any archives. To read files of other extensions, or files that a "
                ".gitignore lists, name them with a glob such as 'FOLDER/*.EXT'."
            )
        return kept


def _as_source(file: File, relative: str, has_code: bool) -> File:
    """Mark a file that would be a corpus by its name, but here is a part of a program.

    `relative` is its path below the corpus's root if it is in a source tree, and else is empty.
    """
    in_project = bool(relative)
    kind, extension = kind_by_name(file.name), extension_of(file.name)
    if kind is None:
        is_source = in_project
    elif kind == "html":
        is_source = in_project and bool(_TEMPLATE.search(relative))
    elif kind != "records" or file.size > MAX_SOURCE_BYTES:
        is_source = False
    elif extension == ".json":
        is_source = in_project or has_code
    else:
        is_text = in_project and file.name.lower().endswith(".txt")
        is_source = is_text and None in group_by_split([posixpath.basename(file.name)])
    return SourceFile(**vars(file)) if is_source else file


def find_sources(corpus: Corpus, leave_out: Path | None = None) -> CorpusFiles:
    """List the files to read, in a fixed order, without downloading those on an object store.

    Nothing below the folder `leave_out` is listed. A folder that is not entered is one entry of
    `ignored`, which ends in a slash.
    """
    if corpus.path.startswith(("http://", "https://")):
        expects_data = kind_by_name(urlsplit(corpus.path).path)
        if not expects_data:  # then a web page is what the user wants, and not a login page
            return CorpusFiles(corpus, locate.locate(corpus.replace(format="text"), _KEY).files)
    selector = _Selector(corpus, leave_out)
    found = locate.locate(corpus, _KEY, selector=selector)
    projects = {path.lstrip("/"): relative for path, relative in selector.project_files.items()}
    found.files = [
        _as_source(x, projects.get(x.name.split("://")[-1].lstrip("/"), ""), selector.has_code)
        for x in found.files
    ]
    return found
