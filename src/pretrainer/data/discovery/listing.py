"""The files that a path or a glob names, on a disk or on an object store."""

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
from pretrainer.core.storage import is_marker
from pretrainer.data.discovery.ignored_files import TOOL_FOLDERS, Leftovers


class Entry(NamedTuple):
    path: str
    relative: str  # from the listing's root, with `/`
    matched: bool  # whether the user's name or glob matches it, and not only a folder above it


@dataclass
class Listing:
    entries: list[Entry]
    leftovers: Leftovers | None = None  # None if the user has named one file


def _walk(folder: Path, version: int) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}. Check the folder.")

    found, seen = [], set()
    passed_over = (".", "__MACOSX") if version == 1 else (".", *TOOL_FOLDERS)
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if version == 1:
            ours = "pretrainer.json" in names or is_run_folder(names)
        else:
            ours = parent != str(folder) and is_cache_folder(real)
        if real in seen or ours:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(passed_over))
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)


def _missing(path: Path, key: str) -> UserError:
    hint = "Check the path; a Hugging Face dataset is written hf://OWNER/NAME."
    if glob.has_magic(str(path)):
        return UserError(f"{key}: no file matches {path}. Check the pattern.")
    if os.access(path.parent, os.R_OK) and path.parent.is_dir():
        hint = suggest(path.name, os.listdir(path.parent)[:1000], hint)
    return UserError(f"{key}: {path} does not exist. {hint}")


def local_matches(name: str, key: str) -> tuple[Path, list[Path]]:
    """Return the longest start of `name` that exists as it is written, and what `name` matches."""
    named = user_path(name)
    root = next((x for x in (named, *named.parents) if os.path.exists(x)), Path())
    if root == named:
        return root, [named]
    pattern = Path(glob.escape(str(root)), *named.parts[len(root.parts) :])
    if matches := sorted(map(Path, glob.glob(str(pattern), recursive=True))):
        return root, matches
    raise _missing(named, key)


def list_local(name: str, key: str, version: int) -> Listing:
    root, matches = local_matches(name, key)
    if matches == [root] and not root.is_dir():
        return Listing([Entry(str(root), root.name, True)])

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
    entries = [Entry(str(x), "/".join(x.parts[start:]), matched) for x, matched in paths.items()]
    return Listing(entries, Leftovers(str(root), names_in, lambda x: (root / x).read_bytes()))


def _ancestors(path: str) -> Iterator[tuple[str, str]]:
    while path:
        path, name = posixpath.split(path)
        yield path, name


def list_remote(system: Any, remote: str, version: int) -> Listing:
    """List through an fsspec file system."""
    system.invalidate_cache()  # one object serves the whole process, and remembers listings
    matched = glob.has_magic(remote) and not system.exists(remote)
    if matched:
        root = posixpath.dirname(re.split(r"[*?[]", remote)[0])
        matches = system.glob(remote, detail=True)  # `isfile` says no when a store fails
        paths = [path for path in sorted(matches) if matches[path]["type"] == "file"]
    elif system.info(remote)["type"] == "directory":
        root, paths = remote.rstrip("/"), sorted(system.find(remote))
    else:
        return Listing([Entry(remote, posixpath.basename(remote), True)])
    entries = [Entry(x, x.removeprefix(root).lstrip("/"), matched) for x in paths]
    entries = [entry for entry in entries if not is_marker(entry.path)]
    children: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        for folder, name in _ancestors(entry.relative):
            children[folder].add(name)
    if not matched or (version > 1 and "/." not in remote.removeprefix(root)):
        entries = [entry for entry in entries if "/." not in f"/{entry.relative}"]

    def names_in(folder: str) -> set[str]:
        if not matched:
            return children[folder]
        listed = system.ls(posixpath.join(root, folder).rstrip("/"), detail=False)
        return {posixpath.basename(path.rstrip("/")) for path in listed}

    def read(path: str) -> bytes:
        return system.cat_file(posixpath.join(root, path))

    return Listing(entries, Leftovers(system.unstrip_protocol(root), names_in, read))
