"""Downloads remote files into the cache, and again only when they change or the copy is damaged."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

from pretrainer.core.cache_usage import use_entry
from pretrainer.core.console import Progress, byte_size, notice
from pretrainer.core.errors import Outage, UserError
from pretrainer.core.files import DamagedFile, atomic, cache_folder, locked, value_digest
from pretrainer.core.retries import with_retries
from pretrainer.core.secrets import strip_signature
from pretrainer.core.storage import translate_errors
from pretrainer.data.io.formats import File
from pretrainer.data.store.checksums import checksummed_files, verify_checksums, write_checksums


def display_name(url: str) -> str:
    """Return the URL without its login and query."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _checksum_file(url: str) -> Path:
    """Return the checksum file that names a URL's latest copy. URL signatures are ignored."""
    return cache_folder("downloads") / f"{value_digest(strip_signature(url))}.seal"


def _last_copy(url: str) -> Path | None:
    """Return the latest cached copy of a URL, or None if it is missing or damaged."""
    with suppress(DamagedFile, FileNotFoundError):  # the cache may be pruned meanwhile
        checksums = _checksum_file(url)
        verify_checksums(checksums)
        return checksummed_files(checksums)[0]
    return None


def _ensure_copy(
    url: str, version: Sequence[str], size: int | None, connect: Callable[[], Any]
) -> Path:
    """Return the cached copy of this version of a file, downloading it first if needed."""
    path = cache_folder("downloads") / value_digest(strip_signature(url), version, size)
    name = display_name(url)
    use_entry(path, f"downloading {name}")
    with locked(path.with_suffix(".lock"), f"Waiting for another download of {name}", wait=True):
        if not version or _last_copy(url) != path:
            _copy(connect, path, name, size)
            write_checksums(_checksum_file(url), [path])
    return path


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


def _download_or_use_cache(url: str, download: Callable[[], Path]) -> Path:
    """Download with retries, and fall back on the cached copy if the server stays down."""
    try:
        return with_retries(display_name(url), download)
    except Outage:
        if copy := _last_copy(url):
            use_entry(copy, f"downloading {display_name(url)}")
        if not (copy and copy.exists()):
            raise
        notice(f"{display_name(url)} does not answer, so its copy in the cache is used.")
        return copy


def download_url(url: str, allow_page: bool) -> Path:
    """Download an HTTP URL and return the local path. A web page is refused unless `allow_page`."""
    from urllib.request import Request, urlopen

    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = Request(parts._replace(netloc=host).geturl(), headers={"User-Agent": "pretrainer"})
    if login:  # credentials must not follow a redirect to another host
        credentials = unquote_to_bytes(login if ":" in login else f"{login}:")
        request.add_unredirected_header("Authorization", f"Basic {b64encode(credentials).decode()}")

    def download() -> Path:
        with urlopen(request, timeout=60) as response:
            headers = response.headers
            # Some servers call everything HTML, so the content must look like it too.
            is_page = headers.get_content_type() in ("text/html", "application/xhtml+xml")
            start = response.peek(1024).lstrip(b"\xef\xbb\xbf \t\r\n")
            if is_page and start.startswith(b"<") and not allow_page:
                raise UserError(
                    f"{display_name(url)} answers with a web page, such as a login or a preview, "
                    "and not with the data. Use the link to the raw file, or set data.format=text "
                    "to train on the page's source."
                )
            version = [headers[name] for name in ("ETag", "Last-Modified") if name in headers]
            return _ensure_copy(url, version, response.length, lambda: response)

    return _download_or_use_cache(url, download)


def download_file(filesystem: Any, remote: str) -> Path:
    """Download a file from an fsspec file system and return the local path."""
    url = filesystem.unstrip_protocol(remote)

    def download() -> Path:
        info = {key.lower(): value for key, value in filesystem.info(remote).items()}
        version_keys = ("etag", "blob_id", "md5hash", "lastmodified", "mtime")
        version = [str(info[key]) for key in version_keys if key in info]
        return _ensure_copy(url, version, info.get("size"), lambda: filesystem.open(remote, "rb"))

    return _download_or_use_cache(url, download)


def cached_copy(file: File) -> File:
    """Return a local file as it is, and for a remote one its lasting copy in the cache."""
    if not file.is_remote:
        return file
    remote: Any = file.path
    with translate_errors(remote):
        return File(download_file(remote.fs, remote.path), file.name, file.format, file.version)
