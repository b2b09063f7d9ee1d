"""Paths that may lie on an object store, which has no folders to rename and may fail to answer."""

import errno
import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from pretrainer.core.errors import PretrainerError, UserError, first_line, missing_extra
from pretrainer.core.files import atomic_folder, cache_folder, user_path, value_digest
from pretrainer.core.retries import is_passing, outage, retried

T = TypeVar("T")


def is_remote(path: Path | str) -> bool:
    return "://" in str(path)


def locate(name: str) -> Path:
    """Return a local path or, for a URL, one with the same methods that goes through fsspec."""
    if not is_remote(name):
        return user_path(name)
    if name.startswith("file://"):
        return Path(name.removeprefix("file://"))
    from upath import UPath

    try:
        # Other ranks write there, so a remembered listing would be wrong.
        path = UPath(name.rstrip("/"), use_listings_cache=False)
        path.fs  # noqa: B018
    except (ImportError, ValueError) as error:
        if name.startswith("s3"):
            raise missing_extra(name, "s3") from None
        raise UserError(f"{name}: {first_line(error)}. Check the URL.") from None
    return cast(Path, path)


@contextmanager
def reaching(path: Path) -> Iterator[None]:
    """Turn whatever a store's client raises into an `Outage`, or else into an OSError."""
    try:
        yield
    except Exception as error:
        if not is_remote(path) or isinstance(error, PretrainerError):
            raise
        if is_passing(error):
            raise outage(path, error) from None
        missing = isinstance(error, FileNotFoundError)
        raise OSError(
            errno.ENOENT if missing else errno.EIO, first_line(error), str(path)
        ) from None


def ask(path: Path, request: Callable[[], T]) -> T:
    """Return `request()`. If `path` is on a store, it is repeated through an outage."""
    if not is_remote(path):
        return request()
    with reaching(path):
        return retried(path, request)


def _kind(path: Any) -> str | None:
    """Return "file" or "directory". fsspec's own tests say no when a store fails to answer."""
    try:
        return ask(path, partial(path.fs.info, path.path))["type"]
    except FileNotFoundError:
        return None


def is_file(path: Any) -> bool:
    return _kind(path) == "file" if is_remote(path) else path.is_file()


def is_folder(path: Any) -> bool:
    return _kind(path) == "directory" if is_remote(path) else path.is_dir()


def exists(path: Any) -> bool:
    return _kind(path) is not None if is_remote(path) else path.exists()


def names_in(folder: Any) -> list[str]:
    """Return the names of the files and folders in `folder`, which need not exist."""
    try:
        if not is_remote(folder):
            return sorted(entry.name for entry in folder.iterdir())
        paths = ask(folder, partial(folder.fs.ls, folder.path, detail=False))
    except FileNotFoundError:
        return []
    names = (path.removeprefix(folder.path).strip("/") for path in paths)
    return sorted(filter(None, names))


def read_into(buffer: memoryview, path: Any, start: int) -> int:
    """Fill `buffer` from byte `start` on, and return how many there were."""
    if is_remote(path):
        data = ask(path, partial(path.fs.cat_file, path.path, start=start, end=start + len(buffer)))
        buffer[: len(data)] = data
        return len(data)
    with path.open("rb") as file:
        file.seek(start)
        return file.readinto(buffer)


def is_marker(name: str) -> bool:
    """Consoles and mounts stand for a folder by an empty object, which fsspec lists as a file."""
    return not name.rpartition("/")[2]


def _find(folder: Any) -> list[str]:
    return folder.fs.find(folder.path)


def files_in(folder: Any) -> dict[str, Any]:
    """Return every file below `folder` by its path from there, with `/`."""
    if is_remote(folder):
        found = ask(folder, partial(_find, folder))
        names = [name.removeprefix(folder.path).lstrip("/") for name in found]
    else:
        names = [x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()]
    return {name: folder / name for name in sorted(names) if not is_marker(name)}


def upload(file: Path, target: Any) -> None:
    if file.stat().st_size < 2**28:  # read at once, since a log may grow meanwhile
        ask(target, partial(target.fs.pipe_file, target.path, file.read_bytes()))
    else:
        ask(target, partial(target.fs.put_file, str(file), target.path))


def remove_file(path: Any) -> None:
    """`unlink` would take a name with `[` or `*` for a pattern, and delete what that matches."""
    with suppress(FileNotFoundError):
        ask(path, partial(path.fs.rm_file, path.path))


def remove_remote(folder: Any, first: str) -> None:
    """Delete a folder, beginning with the file that says that it is whole."""

    def remove_the_rest() -> None:
        names = _find(folder)
        for name in filter(glob.has_magic, names):
            folder.fs.rm_file(name)
        if plain := [name for name in names if not glob.has_magic(name)]:
            folder.fs.rm(plain)  # in few requests

    remove_file(folder / first)
    ask(folder, remove_the_rest)


def local_copy(folder: Any, wanted: Callable[[str], bool] = bool) -> Path:
    """Return `folder`, or a copy in the cache of its `wanted` files."""
    if not is_remote(folder):
        return folder
    files = {name: path for name, path in files_in(folder).items() if wanted(name)}
    versions = {name: str(ask(x, partial(x.fs.checksum, x.path))) for name, x in files.items()}
    copy = cache_folder("downloads") / value_digest(str(folder), versions)
    if not copy.exists():
        with atomic_folder(copy) as temporary:
            for name, path in files.items():
                if ".." not in name.split("/"):
                    (temporary / name).parent.mkdir(parents=True, exist_ok=True)
                    ask(path, partial(path.fs.get_file, path.path, str(temporary / name)))
    return copy


def rename(folder: Any, target: Any, first: str) -> None:
    """On a store, `first` is the file that says that the folder is whole."""
    if not is_remote(folder):
        folder.rename(target)
        return
    for name, file in sorted(files_in(folder).items(), key=lambda item: item[0] == first):
        ask(file, partial(folder.fs.cp_file, file.path, (target / name).path))
    remove_remote(folder, first)
