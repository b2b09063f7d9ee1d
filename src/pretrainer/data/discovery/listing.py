"""Lists the files that a path or a glob names, on a disk or on an object store."""

import glob
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pretrainer.core.errors import UserError, suggest
from pretrainer.core.files import is_cache_folder, user_path
from pretrainer.core.run_files import is_run_folder
from pretrainer.core.storage import is_folder_marker, is_remote
from pretrainer.data.discovery.curated import KEPT, MANIFEST, CuratedFolders
from pretrainer.data.discovery.ignored_files import TOOL_FOLDERS, IgnoredFiles

CACHED_FOLDERS = 2**16
# A root folder's name, and functions that list a folder and read a file below it.
Folder = tuple[str, Callable[[str], Collection[str]], Callable[[str], bytes]]


class ListedFile(NamedTuple):
    """A file that a listing found, before it is known to be data."""

    path: str
    relative: str  # the path from the listing's root, with `/` as the separator
    matched: bool  # the user's name or glob matches this file itself, not only a parent folder


@dataclass
class Listing:
    """The files that a path names, and the test for which of them are not data."""

    entries: list[ListedFile]
    ignored_files: IgnoredFiles | None = None  # None if the user named a single file
    curated: CuratedFolders | None = None
    details: dict[str, Any] = field(default_factory=dict)  # what a store says of each path
    folder: Folder | None = None


def path_order(path: str) -> list[str]:
    """Return the key that sorts paths as `pathlib` does."""
    return os.path.normcase(path).split(os.sep)


def _walk(folder: Path, version: int) -> list[str]:
    """List the files below a folder, except hidden files, tool folders and Pretrainer's cache."""

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}. Check the folder.")

    paths = []
    seen = set()
    skipped_prefixes = (".", "__MACOSX") if version == 1 else (".", *TOOL_FOLDERS)
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if version == 1:
            is_own_output = "pretrainer.json" in names or is_run_folder(names)
        else:
            is_own_output = parent != str(folder) and is_cache_folder(real)
        if real in seen or is_own_output:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(skipped_prefixes))
        # Strings are much faster than `Path` objects, and a corpus may have a million files.
        prefix = str(Path(parent, "_"))[:-1]
        paths += [prefix + name for name in names if not name.startswith(".")]
    return sorted(paths, key=path_order)


def _missing_error(path: Path, key: str) -> UserError:
    hint = "Check the path; a Hugging Face dataset is written hf://OWNER/NAME."
    if glob.has_magic(str(path)):
        return UserError(f"{key}: no file matches {path}. Check the pattern.")
    if os.access(path.parent, os.R_OK) and path.parent.is_dir():
        hint = suggest(path.name, os.listdir(path.parent)[:1000], hint)
    return UserError(f"{key}: {path} does not exist. {hint}")


def local_matches(name: str, key: str) -> tuple[Path, list[Path]]:
    """Return the longest prefix of `name` that exists literally, and all that `name` matches."""
    path = user_path(name)
    root = next((prefix for prefix in (path, *path.parents) if os.path.exists(prefix)), Path())
    if root == path:
        return root, [path]
    pattern = Path(glob.escape(str(root)), *path.parts[len(root.parts) :])
    if matches := list(map(Path, glob.glob(str(pattern), recursive=True))):
        return root, sorted(matches, key=lambda match: path_order(str(match)))
    raise _missing_error(path, key)


def local_folder(root: Path) -> Folder:
    @lru_cache(CACHED_FOLDERS)
    def names_in(folder: str) -> list[str]:
        with suppress(OSError):
            return os.listdir(root / folder)
        return []

    return str(root), names_in, lambda path: (root / path).read_bytes()


def list_local(
    name: str, key: str, version: int, walk: Callable[[Path, Path], list[str]] | None = None
) -> Listing:
    """List a local file, folder or glob. `key` is the config key, for error messages.

    `walk(root, folder)` replaces the usual way to list the files below a folder.
    """
    root, matches = local_matches(name, key)
    if matches == [root] and not root.is_dir():
        return Listing([ListedFile(str(root), root.name, True)])

    @cache
    def in_our_cache(folder: Path) -> bool:
        below_root = len(folder.parts) > len(root.parts)
        return below_root and (is_cache_folder(folder) or in_our_cache(folder.parent))

    paths: dict[str, bool] = {}
    for match in matches:
        is_folder = match.is_dir()
        if version > 1 and in_our_cache(match if is_folder else match.parent):
            continue
        if is_folder:
            paths |= dict.fromkeys(walk(root, match) if walk else _walk(match, version), False)
        else:
            paths[str(match)] = True
    start = len(str(root / "_")) - 1
    entries = [
        ListedFile(x, x[start:].replace(os.sep, "/"), matched) for x, matched in paths.items()
    ]
    if (
        root.absolute().name == KEPT
        and (parent := root.absolute().parent).joinpath(MANIFEST).exists()
    ):
        CuratedFolders(*local_folder(parent)).check("")
    folder = local_folder(root)
    return Listing(entries, IgnoredFiles(*folder), CuratedFolders(*folder), folder=folder)


def _ancestors(path: str) -> Iterator[tuple[str, str]]:
    while path:
        path, name = posixpath.split(path)
        yield path, name


def _remote_folder(
    filesystem: Any, root: str, known: Mapping[str, set[str]] | None = None
) -> Folder:
    """`known` has the names in every folder below `root`, which saves a request for each."""

    @cache
    def names_in(folder: str) -> set[str]:
        if known is not None:
            return known.get(folder, set())
        listed = posixpath.join(root, folder).rstrip("/")
        return {
            posixpath.basename(path.rstrip("/")) for path in filesystem.ls(listed, detail=False)
        }

    def read(path: str) -> bytes:
        return filesystem.cat_file(posixpath.join(root, path))

    return filesystem.unstrip_protocol(root), names_in, read


def list_remote(filesystem: Any, remote: str, version: int) -> Listing:
    """List a file, folder or glob on an fsspec file system."""
    filesystem.invalidate_cache()  # fsspec shares one instance per process, which caches listings
    matched = glob.has_magic(remote) and not filesystem.exists(remote)
    if matched:
        root = posixpath.dirname(re.split(r"[*?[]", remote)[0])
        details = filesystem.glob(remote, detail=True)  # `isfile` would hide a failure as False
        paths = [path for path in sorted(details) if details[path]["type"] == "file"]
    elif (info := filesystem.info(remote))["type"] == "directory":
        root, details = remote.rstrip("/"), filesystem.find(remote, detail=True)
        paths = sorted(details)
    else:
        return Listing(
            [ListedFile(remote, posixpath.basename(remote), True)], details={remote: info}
        )
    entries = [ListedFile(x, x.removeprefix(root).lstrip("/"), matched) for x in paths]
    entries = [entry for entry in entries if not is_folder_marker(entry.path)]
    children: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        for parent, name in _ancestors(entry.relative):
            children[parent].add(name)
    if not matched or (version > 1 and "/." not in remote.removeprefix(root)):
        entries = [entry for entry in entries if "/." not in f"/{entry.relative}"]
    parent, name = posixpath.split(root)
    if name == KEPT and filesystem.exists(f"{parent}/{MANIFEST}"):
        CuratedFolders(*_remote_folder(filesystem, parent)).check("")
    folder = _remote_folder(filesystem, root, None if matched else children)
    return Listing(entries, IgnoredFiles(*folder), CuratedFolders(*folder), details, folder)


def outside_of(folder: Any, entries: list[ListedFile], are_remote: bool) -> list[ListedFile]:
    """Return the entries that do not lie below `folder`."""
    if is_remote(folder) != are_remote:
        return entries
    if are_remote:
        prefix = f"{folder.path.strip('/')}/"
        return [entry for entry in entries if not entry.path.lstrip("/").startswith(prefix)]
    real_folder = folder.resolve()
    is_inside = cache(lambda parent: Path(parent).resolve().is_relative_to(real_folder))
    return [entry for entry in entries if not is_inside(os.path.dirname(entry.path))]
