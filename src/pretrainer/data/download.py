"""Copies of remote files in the cache, fetched again only when the server reports a change."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pretrainer.core.console import Progress, byte_size
from pretrainer.core.files import atomic, cache_folder, locked, value_digest


def _cached(
    url: str, version: Sequence[str], size: int | None, connect: Callable[[], Any]
) -> tuple[Path, str]:
    """Return the copy, and a name for messages that leaves credentials out."""
    parts = urlsplit(url)
    name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    path = cache_folder("downloads") / value_digest(url, version, size)
    with locked(path.with_suffix(".lock"), f"Waiting for another download of {name}", wait=True):
        if not (version and path.exists()):
            _copy(connect, path, name, size)
    return path, name


def _copy(connect: Callable[[], Any], path: Path, name: str, size: int | None) -> None:
    with (
        atomic(path) as temporary,
        connect() as source,
        temporary.open("wb") as target,
        Progress(f"Downloading {name}", size or float("inf")) as progress,
    ):
        while block := source.read(2**20):
            target.write(block)
            progress.update(target.tell(), byte_size(target.tell()))
        if size is not None and target.tell() != size:
            raise ConnectionError(f"only {target.tell():,} of {size:,} bytes arrived")


def download_url(url: str) -> tuple[Path, str]:
    from urllib.request import Request, urlopen

    with urlopen(Request(url, headers={"User-Agent": "pretrainer"}), timeout=60) as response:
        headers = response.headers
        version = [headers[mark] for mark in ("ETag", "Last-Modified") if mark in headers]
        return _cached(url, version, response.length, lambda: response)


def download_file(system: Any, remote: str) -> tuple[Path, str]:
    """Copy a file from an fsspec file system."""
    info = {key.lower(): value for key, value in system.info(remote).items()}
    marks = ("etag", "blob_id", "md5hash", "lastmodified", "mtime")
    version = [str(info[mark]) for mark in marks if mark in info]
    url = system.unstrip_protocol(remote)
    return _cached(url, version, info.get("size"), lambda: system.open(remote, "rb"))
