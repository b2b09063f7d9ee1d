"""File operations that work on both local paths and object stores, such as S3.

An object store cannot rename folders and may fail to answer, so its requests are retried.
"""

import errno
import glob
import hashlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from pretrainer.core.cache_usage import use_entry
from pretrainer.core.errors import PretrainerError, UserError, first_line, missing_extra
from pretrainer.core.files import atomic_folder, cache_folder, file_digest, user_path, value_digest
from pretrainer.core.objects import is_reference, object_folder
from pretrainer.core.retries import is_transient, outage_error, with_retries

T = TypeVar("T")
R = TypeVar("R")

MAX_PARALLEL_REQUESTS = 10  # the size of botocore's connection pool
MAX_REQUEST_BYTES = 2**25


def is_remote(path: Path | str) -> bool:
    return "://" in str(path)


def locate(name: str) -> Path:
    """Return a `Path` for a local name or a stored object, or an fsspec `UPath` for a URL."""
    if not is_remote(name):
        return user_path(name)
    if is_reference(name):
        return object_folder(name)
    if name.startswith("file://"):
        return Path(name.removeprefix("file://"))
    from upath import UPath

    try:
        # Other ranks write there, so a cached listing would be stale.
        path = UPath(name.rstrip("/"), use_listings_cache=False)
        path.fs  # noqa: B018
    except (ImportError, ValueError) as error:
        if name.startswith("s3"):
            raise missing_extra(name, "s3") from None
        raise UserError(f"{name}: {first_line(error)}. Check the URL.") from None
    return cast(Path, path)


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Convert an object store client's errors to `Outage` if transient, or else to `OSError`."""
    try:
        yield
    except Exception as error:
        if not is_remote(path) or isinstance(error, PretrainerError):
            raise
        if is_transient(error):
            raise outage_error(path, error) from None
        missing = isinstance(error, FileNotFoundError)
        raise OSError(
            errno.ENOENT if missing else errno.EIO, first_line(error), str(path)
        ) from None


def retry_remote(path: Path, request: Callable[[], T]) -> T:
    """Return `request()`. If `path` is remote, retry transient failures and translate errors."""
    if not is_remote(path):
        return request()
    with translate_errors(path):
        return with_retries(path, request)


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `work` of each item, from several threads. After an error, no further item starts.

    Unlike those of a `ThreadPoolExecutor`, the threads do not keep a dying process alive.
    """
    pending = deque(enumerate(items))
    if len(pending) < 2:
        return [work(item) for _, item in pending]
    results: list[Any] = [None] * len(pending)
    errors: list[BaseException] = []

    def take_items() -> None:
        while not errors:
            try:
                index, item = pending.popleft()
            except IndexError:
                return
            try:
                results[index] = work(item)
            except BaseException as error:
                errors.append(error)

    count = min(len(pending), MAX_PARALLEL_REQUESTS)
    threads = [threading.Thread(target=take_items, daemon=True) for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        pending.clear()  # after Ctrl-C
    if errors:
        raise errors[0]
    return results


def _entry_type(path: Any) -> str | None:
    """Return "file", "directory" or None for a remote path.

    fsspec's own `isfile` and `exists` return False when the store fails to answer.
    """
    try:
        return retry_remote(path, partial(path.fs.info, path.path))["type"]
    except FileNotFoundError:
        return None


def is_file(path: Any) -> bool:
    return _entry_type(path) == "file" if is_remote(path) else path.is_file()


def is_folder(path: Any) -> bool:
    return _entry_type(path) == "directory" if is_remote(path) else path.is_dir()


def exists(path: Any) -> bool:
    return _entry_type(path) is not None if is_remote(path) else path.exists()


def file_size(path: Any) -> int | None:
    """Return a file's size, or None if there is no such file."""
    if not is_remote(path):
        return path.stat().st_size if path.is_file() else None
    try:
        info = retry_remote(path, partial(path.fs.info, path.path))
    except FileNotFoundError:
        return None
    return info["size"] if info["type"] == "file" else None


def list_names(folder: Any) -> list[str]:
    """Return the names of the files and folders in `folder`, which need not exist."""
    try:
        if not is_remote(folder):
            return sorted(entry.name for entry in folder.iterdir())
        paths = retry_remote(folder, partial(folder.fs.ls, folder.path, detail=False))
    except FileNotFoundError:
        return []
    names = (path.removeprefix(folder.path).strip("/") for path in paths)
    return sorted(filter(None, names))


def _read_range(path: Any, start: int, end: int) -> bytes:
    return retry_remote(path, partial(path.fs.cat_file, path.path, start=start, end=end))


def sha256(path: Any, size: int) -> str:
    """Return the checksum of a file of `size` bytes. A remote one is read by parallel requests."""
    if not is_remote(path):
        return file_digest(path)

    def read(start: int) -> bytes:
        return _read_range(path, start, min(size, start + MAX_REQUEST_BYTES))

    digest = hashlib.sha256()
    starts = range(0, size, MAX_REQUEST_BYTES)
    for first in range(0, len(starts), MAX_PARALLEL_REQUESTS):
        for chunk in in_parallel(read, starts[first : first + MAX_PARALLEL_REQUESTS]):
            digest.update(chunk)
    return digest.hexdigest()


def read_into(buffer: memoryview, path: Any, start: int) -> int:
    """Fill `buffer` from the file's byte `start` onwards, and return the number of bytes read."""
    if is_remote(path):
        data = _read_range(path, start, start + len(buffer))
        buffer[: len(data)] = data
        return len(data)
    with path.open("rb") as file:
        file.seek(start)
        return file.readinto(buffer)


def is_folder_marker(name: str) -> bool:
    """Return whether `name` is an empty object that stands for a folder.

    Web consoles and mounts create such objects, and fsspec lists them as files.
    """
    return not name.rpartition("/")[2]


def _list_objects(folder: Any) -> list[str]:
    return folder.fs.find(folder.path)


def list_files(folder: Any) -> dict[str, Any]:
    """Return all files below `folder`, keyed by their relative paths with `/` as the separator."""
    if is_remote(folder):
        objects = retry_remote(folder, partial(_list_objects, folder))
        names = [name.removeprefix(folder.path).lstrip("/") for name in objects]
    else:
        names = [
            path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
        ]
    return {name: folder / name for name in sorted(names) if not is_folder_marker(name)}


def upload(file: Path, target: Any) -> None:
    """Copy a local file to an object store."""
    if file.stat().st_size < 2**28:  # read at once, since a log may grow meanwhile
        retry_remote(target, partial(target.fs.pipe_file, target.path, file.read_bytes()))
    else:
        retry_remote(target, partial(target.fs.put_file, str(file), target.path))


def remove_file(path: Any) -> None:
    """Delete a file if it exists, on a disk or an object store."""
    if not is_remote(path):
        path.unlink(missing_ok=True)
        return
    with suppress(FileNotFoundError):  # `unlink` would treat a name with `[` or `*` as a glob
        retry_remote(path, partial(path.fs.rm_file, path.path))


def remove_remote(folder: Any, commit_file: str | None = None) -> None:
    """Delete a remote folder, starting with `commit_file`, which marks the folder as complete."""

    def remove_the_rest() -> None:
        names = _list_objects(folder)
        for name in filter(glob.has_magic, names):
            folder.fs.rm_file(name)
        if plain := [name for name in names if not glob.has_magic(name)]:
            folder.fs.rm(plain)  # a bulk delete needs few requests

    if commit_file:
        remove_file(folder / commit_file)
    retry_remote(folder, remove_the_rest)


def local_copy(folder: Any, include: Callable[[str], bool] = bool) -> Path:
    """Return a local `folder` unchanged, or cache the remote files that pass `include`."""
    if not is_remote(folder):
        return folder
    return download(folder, {name: x for name, x in list_files(folder).items() if include(name)})


def download(folder: Any, files: Mapping[str, Any]) -> Path:
    """Return a cached copy of the remote `folder`, which holds `files` under their keys."""

    def version(path: Any) -> str:
        return str(retry_remote(path, partial(path.fs.checksum, path.path)))

    def fetch(name: str) -> None:
        path = files[name]
        (temporary / name).parent.mkdir(parents=True, exist_ok=True)
        retry_remote(path, partial(path.fs.get_file, path.path, str(temporary / name)))

    versions = dict(zip(files, in_parallel(version, files.values()), strict=True))
    copy = cache_folder("downloads") / value_digest(str(folder), versions)
    use_entry(copy, f"downloading {folder}")
    if not copy.exists():
        with atomic_folder(copy) as temporary:
            in_parallel(fetch, [name for name in files if ".." not in name.split("/")])
    return copy


def rename(folder: Any, target: Any, commit_file: str) -> None:
    """Rename a folder. On an object store, copy its files and delete the originals.

    `commit_file` marks a folder as complete, so it is copied last and deleted first.
    """
    if not is_remote(folder):
        folder.rename(target)
        return
    for name, file in sorted(list_files(folder).items(), key=lambda item: item[0] == commit_file):
        retry_remote(file, partial(folder.fs.cp_file, file.path, (target / name).path))
    remove_remote(folder, commit_file)
