"""Checks of the cache and of `out`. They leave no files, and do not disturb a running job."""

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
def _write_probe(path: Path) -> Iterator[float]:
    """Write a temporary file in the way a checkpoint is written, and yield the bytes per second."""
    content = os.urandom(PROBE_BYTES)
    started = time.perf_counter()
    try:
        if storage.is_remote(path):
            with storage.translate_errors(path):
                path.write_bytes(content)
        else:
            with atomic(path) as temporary:
                temporary.write_bytes(content)
        yield PROBE_BYTES / (time.perf_counter() - started)
    finally:
        with suppress(Exception):
            if storage.is_remote(path):
                storage.remove_file(path)
            else:
                path.unlink()


def _wait_for_file(path: Path) -> bool:
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not (seen := storage.is_file(path)) and time.monotonic() < deadline:
        time.sleep(0.2)
    return seen


def _free_space(folder: Path, fix: str) -> Finding:
    free = shutil.disk_usage(folder).free
    return Finding(f"{folder} has {byte_size(free)} free", fix if free < MIN_FREE_BYTES else None)


def _check_cache(context: Context) -> Finding:
    fix = "Free some space, or set PRETRAINER_CACHE to a folder on a larger disk."
    return _free_space(cache_folder("tokens").parent, fix)


@contextmanager
def usable_cache() -> Iterator[None]:
    """Use a temporary cache if the real one is unusable, so that only the cache check fails."""
    with ExitStack() as cleanup:
        try:
            cache_folder("machines")
        except UserError:
            temporary = cleanup.enter_context(tempfile.TemporaryDirectory())
            cleanup.enter_context(patch.dict(os.environ, PRETRAINER_CACHE=temporary))
        yield


def _out_and_parents(out: Path) -> list[Path]:
    """Return `out` and its parents. The check uses the first that exists, and creates none."""
    return [out] if storage.is_remote(out) else [out.absolute(), *out.absolute().parents]


def _check_out(context: Context) -> Finding:
    """Check that rank 0 can write to `out`, and that every rank sees the file that it wrote."""
    comm, out = context.comm, context.config.out
    if out is None:
        return Finding("add out=FOLDER to check where a run is saved", skipped=True)
    name = _probe_name(comm)
    folders = _out_and_parents(storage.locate(out))
    remote = storage.is_remote(folders[0])
    with ExitStack() as cleanup:
        levels_up = None
        speed = 0.0
        try:
            if comm.is_main:
                disk = next(folder for folder in folders if remote or folder.exists())
                speed = cleanup.enter_context(_write_probe(disk / name))
                levels_up = folders.index(disk)
        except OSError as error:
            return Finding(f"Cannot create files for {out}: {error.strerror}", OUT_FIX)
        finally:
            levels_up = comm.broadcast_object(lambda: levels_up)
        if levels_up is None:
            return Finding("rank 0 cannot write there", skipped=True)
        disk = folders[min(levels_up, len(folders) - 1)]  # as this rank resolves `out`
        try:
            seen = _wait_for_file(disk / name)
        finally:
            comm.all_reduce([0])  # rank 0 keeps the file until all have looked
    if not seen:
        return Finding(
            f"{folders[0]} is not the folder that rank 0 writes to",
            "Name a folder on a disk that all machines share, by its absolute path, or a URL such "
            "as s3://BUCKET/run.",
        )
    if remote:
        detail, fix, _ = _free_space(Path(tempfile.gettempdir()), "Set TMPDIR to a larger disk.")
        return Finding(f"{disk} takes {byte_size(speed)}/s; for staging, {detail}", fix)
    writable_folder(disk, OUT_FIX)
    space = _free_space(disk, "Free some space, or set `out` to a larger disk.")
    return space if space.fix else Finding(f"{space.detail}, and takes {byte_size(speed)}/s")


CACHE = Check("cache", _check_cache, CACHE_FIX)
OUT = Check("out", _check_out, OUT_FIX)
