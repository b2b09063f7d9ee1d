"""Checks of the cache and of `out`. They leave nothing behind, and do not disturb a running job."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from pretrainer.core import storage
from pretrainer.core.console import byte_size
from pretrainer.core.errors import UserError
from pretrainer.core.files import atomic, cache_folder, writable_folder
from pretrainer.diagnostics.results import Check, Context, Finding
from pretrainer.parallel.comm import Comm

MIN_FREE_BYTES = 1e9
PROBE_BYTES = 2**24
SECONDS_TO_APPEAR = 10.0
CACHE_FIX = "Set PRETRAINER_CACHE to a folder that you can write to."
OUT_FIX = "Set `out` to a folder or a bucket that you can write to."


def _probe_name(comm: Comm) -> str:
    return comm.broadcast_object(lambda: f".doctor-{os.urandom(8).hex()}")


@contextmanager
def _probe(path: Path) -> Iterator[float]:
    """Write a file as a checkpoint is written, and yield the bytes a second."""
    content, started = os.urandom(PROBE_BYTES), time.perf_counter()
    try:
        if storage.is_remote(path):
            with storage.reaching(path):
                path.write_bytes(content)
        else:
            with atomic(path) as temporary:
                temporary.write_bytes(content)
        yield PROBE_BYTES / (time.perf_counter() - started)
    finally:
        with suppress(Exception):
            (storage.remove_file if storage.is_remote(path) else Path.unlink)(path)


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not (seen := storage.is_file(path)) and time.monotonic() < deadline:
        time.sleep(0.2)
    return seen


def _room(folder: Path, fix: str) -> Finding:
    free = shutil.disk_usage(folder).free
    return Finding(f"{folder} has {byte_size(free)} free", fix if free < MIN_FREE_BYTES else None)


def _cache(context: Context) -> Finding:
    fix = "Free some space, or set PRETRAINER_CACHE to a folder on a larger disk."
    return _room(cache_folder("tokens").parent, fix)


@contextmanager
def usable_cache() -> Iterator[None]:
    """Lend the other checks a temporary cache, if need be, so that only the cache's own fails."""
    with ExitStack() as cleanup:
        try:
            cache_folder("machines")
        except UserError:
            lent = cleanup.enter_context(tempfile.TemporaryDirectory())
            cleanup.enter_context(patch.dict(os.environ, PRETRAINER_CACHE=lent))
        yield


def _folders_up_from(out: Path) -> list[Path]:
    """A run would create `out`. A check uses the nearest of these folders that exists."""
    return [out] if storage.is_remote(out) else [out.absolute(), *out.absolute().parents]


def _out(context: Context) -> Finding:
    comm, out = context.comm, context.config.out
    if out is None:
        return Finding("add out=FOLDER to check where a run is saved", skipped=True)
    name, folders = _probe_name(comm), _folders_up_from(storage.locate(out))
    remote = storage.is_remote(folders[0])
    with ExitStack() as cleanup:
        levels_up, speed = None, 0.0
        try:
            if comm.is_main:
                disk = next(folder for folder in folders if remote or folder.exists())
                speed = cleanup.enter_context(_probe(disk / name))
                levels_up = folders.index(disk)
        except OSError as error:
            return Finding(f"Cannot create files for {out}: {error.strerror}", OUT_FIX)
        finally:
            levels_up = comm.broadcast_object(lambda: levels_up)
        if levels_up is None:
            return Finding("rank 0 cannot write there", skipped=True)
        disk = folders[min(levels_up, len(folders) - 1)]  # as this rank resolves `out`
        try:
            seen = _appears(disk / name)
        finally:
            comm.all_reduce([0])  # rank 0 keeps the file until all have looked
    if not seen:
        return Finding(
            f"{folders[0]} is not the folder that rank 0 writes to",
            "Name a folder on a disk that all machines share, by its absolute path, or a URL such "
            "as s3://BUCKET/run.",
        )
    if remote:
        detail, fix, _ = _room(Path(tempfile.gettempdir()), "Set TMPDIR to a larger disk.")
        return Finding(f"{disk} takes {byte_size(speed)}/s; for staging, {detail}", fix)
    room = _room(writable_folder(disk, OUT_FIX), "Free some space, or set `out` to a larger disk.")
    return room if room.fix else Finding(f"{room.detail}, and takes {byte_size(speed)}/s")


CACHE = Check("cache", _cache, CACHE_FIX)
OUT = Check("out", _out, OUT_FIX)
