"""Lists the files that a path or a glob names, on a disk or on an object store."""

import glob
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pretrainer.core.errors import UserError, suggest
from pretrainer.core.files import is_cache_folder, user_path
from pretrainer.core.run_files import is_run_folder
from pretrainer.core.storage import is_folder_marker
from pretrainer.data.discovery.ignored_files import TOOL_FOLDERS, IgnoredFiles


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


def _walk(folder: Path, version: int) -> list[Path]:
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
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(paths)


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
    if matches := sorted(map(Path, glob.glob(str(pattern), recursive=True))):
        return root, matches
    raise _missing_error(path, key)


def list_local(name: str, key: str, version: int) -> Listing:
    """List a local file, folder or glob. `key` is the config key, for error messages."""
    root, matches = local_matches(name, key)
    if matches == [root] and not root.is_dir():
        return Listing([ListedFile(str(root), root.name, True)])

    @cache
    def in_our_cache(folder: Path) -> bool:
        below_root = len(folder.parts) > len(root.parts)
        return below_root and (is_cache_folder(folder) or in_our_cache(folder.parent))

    def names_in(folder: str) -> list[str]:
        with suppress(OSError):
            return os.listdir(root / folder)
        return []

    paths: dict[Path, bool] = {}
    for match in matches:
        if version > 1 and in_our_cache(match if match.is_dir() else match.parent):
            continue
        if match.is_dir():
            paths |= dict.fromkeys(_walk(match, version), False)
        else:
            paths[match] = True
    start = len(root.parts)
    entries = [
        ListedFile(str(x), "/".join(x.parts[start:]), matched) for x, matched in paths.items()
    ]
    return Listing(entries, IgnoredFiles(str(root), names_in, lambda x: (root / x).read_bytes()))


def _ancestors(path: str) -> Iterator[tuple[str, str]]:
    while path:
        path, name = posixpath.split(path)
        yield path, name


def list_remote(filesystem: Any, remote: str, version: int) -> Listing:
    """List a file, folder or glob on an fsspec file system."""
    filesystem.invalidate_cache()  # fsspec shares one instance per process, which caches listings
    matched = glob.has_magic(remote) and not filesystem.exists(remote)
    if matched:
        root = posixpath.dirname(re.split(r"[*?[]", remote)[0])
        matches = filesystem.glob(remote, detail=True)  # `isfile` would hide a failure as False
        paths = [path for path in sorted(matches) if matches[path]["type"] == "file"]
    elif filesystem.info(remote)["type"] == "directory":
        root, paths = remote.rstrip("/"), sorted(filesystem.find(remote))
    else:
        return Listing([ListedFile(remote, posixpath.basename(remote), True)])
    entries = [ListedFile(x, x.removeprefix(root).lstrip("/"), matched) for x in paths]
    entries = [entry for entry in entries if not is_folder_marker(entry.path)]
    children: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        for folder, name in _ancestors(entry.relative):
            children[folder].add(name)
    if not matched or (version > 1 and "/." not in remote.removeprefix(root)):
        entries = [entry for entry in entries if "/." not in f"/{entry.relative}"]

    def names_in(folder: str) -> set[str]:
        if not matched:
            return children[folder]
        parse_list = filesystem.ls(posixpath.join(root, folder).rstrip("/"), detail=False)
        return {posixpath.basename(path.rstrip("/")) for path in parse_list}

    def read(path: str) -> bytes:
        return filesystem.cat_file(posixpath.join(root, path))

    return Listing(entries, IgnoredFiles(filesystem.unstrip_protocol(root), names_in, read))
