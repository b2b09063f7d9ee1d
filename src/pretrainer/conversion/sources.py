"""Listing the files of a command's source: one file, a folder, or a model on the Hub."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path
from pretrainer.core.hub import require_hub_name
from pretrainer.pickles.byte_sources import File, Source
from pretrainer.pickles.limits import Unreadable

_SKIPPED_FOLDERS = (".git", ".cache")  # git and the Hub client keep old pickles in these


@dataclass
class Origin:
    """The files of a checkpoint, each as a byte source or the reason that it cannot be opened."""

    name: str
    kind: str  # file, folder or hub
    files: dict[str, Source | Unreadable]  # by relative POSIX path
    left_out: list[str] = field(default_factory=list)

    def display_path(self, name: str) -> str:
        """Return the path by which messages refer to the file `name`."""
        return self.name if self.kind == "file" else f"{self.name.rstrip('/')}/{name}"


def is_inside_folder(name: object) -> bool:
    """Return whether `name` is a relative path that stays inside its folder on every system."""
    if not isinstance(name, str) or any(mark in name for mark in ("\\", "\0", ":")):
        return False
    return all(part not in ("", ".", "..") for part in name.split("/"))


def is_excluded(name: str, patterns: Sequence[str]) -> bool:
    """Return whether a glob pattern matches the path or name of the file or of a parent folder."""
    path = PurePosixPath(name)
    forms = [form for x in (path, *path.parents[:-1]) for form in (str(x), x.name)]
    return any(fnmatchcase(form, pattern.rstrip("/")) for pattern in patterns for form in forms)


def open_source(path: Path) -> Source | Unreadable:
    """Open a file as a byte source. If that fails, return the error instead of raising it."""
    try:
        return File(path)
    except Unreadable as error:
        return error
    except OSError as error:
        return Unreadable(f"it cannot be opened: {error.strerror}", "Restore it.")


def _stays_inside(link: Path, root: Path) -> bool:
    """Return whether a path, with its symbolic links resolved, stays inside `root`.

    The Hub cache's `blobs` folder counts as inside, since a snapshot's files are links into it.
    """
    target = Path(os.path.realpath(link))
    allowed = [root]
    for folder in root.parents:
        if folder.name == "snapshots":
            allowed += [cache / "blobs" for cache in folder.parents[:2]]
    return any(map(target.is_relative_to, allowed))


def _walk(root: Path, exclude: Sequence[str], left_out: list[str]) -> Iterator[tuple[str, Path]]:
    """Yield each file's relative name and path, and append the skipped names to `left_out`."""

    def fail(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be listed: {error.strerror}. Make it readable.")

    for folder, folders, files in os.walk(root, onerror=fail):
        for entry in [*folders, *files]:
            path = Path(folder, entry)
            name = path.relative_to(root).as_posix()
            inner_link = path.is_symlink() and entry in folders and _stays_inside(path, root)
            if entry in _SKIPPED_FOLDERS or inner_link or is_excluded(name, exclude):
                left_out.append(name)
                if entry in folders:
                    folders.remove(entry)
            elif entry not in folders or path.is_symlink():
                yield name, path


def _list_folder(name: str, root: Path, exclude: Sequence[str]) -> Origin:
    origin = Origin(name, "folder", {})
    root = root.resolve()
    outside = Unreadable(
        "it is a link that leaves the folder", "If you trust it, put a copy in its place."
    )
    for entry, path in sorted(_walk(root, exclude, origin.left_out)):
        origin.files[entry] = open_source(path) if _stays_inside(path, root) else outside
    return origin


def find_origin(name: str, exclude: Sequence[str] = ()) -> Origin:
    """List the files of `name`, which is a local path if that exists, and otherwise a Hub model."""
    path = user_path(name)
    if name and path.is_dir():
        return _list_folder(name, path, exclude)
    if name and os.path.lexists(path):
        return Origin(name, "file", {path.name: open_source(path)})
    require_hub_name(name)
    from pretrainer.conversion.hub import list_files

    files = list_files(name)
    left_out = [entry for entry in files if is_excluded(entry, exclude)]
    for entry in files:
        if not is_inside_folder(entry):
            raise UserError(f"{name} lists the file {entry!r}, whose path leaves its folder.")
    return Origin(name, "hub", {x: files[x] for x in sorted(files.keys() - left_out)}, left_out)
