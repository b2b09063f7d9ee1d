"""The files that a command is pointed at: one file, a folder, or a model on the Hub."""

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

_BOOKKEEPING = (".git", ".cache")  # of git and of the Hub's client, which keep old pickles there


@dataclass
class Origin:
    name: str
    kind: str  # file, folder or hub
    files: dict[str, Source | Unreadable]  # by path, with `/`
    left_out: list[str] = field(default_factory=list)

    def place(self, name: str) -> str:
        return self.name if self.kind == "file" else f"{self.name.rstrip('/')}/{name}"


def is_inner(name: object) -> bool:
    """Say whether `name` is a path that stays inside its folder, on any system."""
    if not isinstance(name, str) or any(mark in name for mark in ("\\", "\0", ":")):
        return False
    return all(part not in ("", ".", "..") for part in name.split("/"))


def is_excluded(name: str, patterns: Sequence[str]) -> bool:
    """A pattern may match a file's path or name, or those of a folder that holds it."""
    path = PurePosixPath(name)
    forms = [form for x in (path, *path.parents[:-1]) for form in (str(x), x.name)]
    return any(fnmatchcase(form, pattern.rstrip("/")) for pattern in patterns for form in forms)


def opened(path: Path) -> Source | Unreadable:
    try:
        return File(path)
    except Unreadable as error:
        return error
    except OSError as error:
        return Unreadable(f"it cannot be opened: {error.strerror}", "Restore it.")


def _stays(link: Path, root: Path) -> bool:
    """The Hub's cache is the exception: its snapshots are links to its blobs."""
    target = Path(os.path.realpath(link))
    homes = (home for x in root.parents if x.name == "snapshots" for home in x.parents[:2])
    cached = (home / "blobs" for home in homes)
    return any(target.is_relative_to(home) for home in (root, *cached))


def _walk(root: Path, exclude: Sequence[str], left_out: list[str]) -> Iterator[tuple[str, Path]]:
    def fail(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be listed: {error.strerror}. Make it readable.")

    for folder, folders, files in os.walk(root, onerror=fail):
        for entry in [*folders, *files]:
            path = Path(folder, entry)
            name, inner_link = path.relative_to(root).as_posix(), path.is_symlink()
            inner_link = inner_link and entry in folders and _stays(path, root)
            if entry in _BOOKKEEPING or inner_link or is_excluded(name, exclude):
                left_out.append(name)
                if entry in folders:
                    folders.remove(entry)
            elif entry not in folders or path.is_symlink():
                yield name, path


def _folder(name: str, root: Path, exclude: Sequence[str]) -> Origin:
    origin, root = Origin(name, "folder", {}), root.resolve()
    outside = Unreadable(
        "it is a link that leaves the folder", "If you trust it, put a copy in its place."
    )
    for entry, path in sorted(_walk(root, exclude, origin.left_out)):
        origin.files[entry] = opened(path) if _stays(path, root) else outside
    return origin


def find_origin(name: str, exclude: Sequence[str] = ()) -> Origin:
    path = user_path(name)
    if name and path.is_dir():
        return _folder(name, path, exclude)
    if name and os.path.lexists(path):
        return Origin(name, "file", {path.name: opened(path)})
    require_hub_name(name)
    from pretrainer.conversion.hub import list_files

    files = list_files(name)
    left_out = [entry for entry in files if is_excluded(entry, exclude)]
    for entry in files:
        if not is_inner(entry):
            raise UserError(f"{name} lists the file {entry!r}, whose path leaves its folder.")
    return Origin(name, "hub", {x: files[x] for x in sorted(files.keys() - left_out)}, left_out)
