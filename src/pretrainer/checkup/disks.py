"""Checks of the cache and of `out`. They leave nothing behind, and do not disturb a running job."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pretrainer.checkup.findings import Check, Context, Finding
from pretrainer.core import storage
from pretrainer.core.console import byte_size
from pretrainer.core.files import atomic, cache_folder, writable_folder
from pretrainer.parallel.team import Team

MIN_FREE_BYTES = 1e9
PROBE_BYTES = 2**24
SECONDS_TO_APPEAR = 10.0
CACHE_FIX = "Set PRETRAINER_CACHE to a folder that you can write to, on a disk with more room."
OUT_FIX = "Set `out` to a folder or a bucket that you can write to, with more room."


def _probe_name(team: Team) -> str:
    return team.from_leader(lambda: f".doctor-{os.urandom(8).hex()}")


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
    return _room(writable_folder(cache_folder("tokens").parent, CACHE_FIX), CACHE_FIX)


def _nearest_existing(folder: Path) -> Path:
    """A run would create `out`. A check writes to the disk that it would be on."""
    folder = folder.absolute()
    return next(path for path in (folder, *folder.parents) if path.exists())


def _out(context: Context) -> Finding:
    team, out = context.team, context.config.out
    if out is None:
        return Finding("add out=FOLDER to check where a run is saved", skipped=True)
    name, folder = _probe_name(team), storage.locate(out)
    remote = storage.is_remote(folder)
    with ExitStack() as cleanup:
        place, speed = None, 0.0
        try:
            if team.leads:
                disk = folder if remote else writable_folder(_nearest_existing(folder), OUT_FIX)
                speed = cleanup.enter_context(_probe(disk / name))
                place = str(disk)
        finally:
            place = team.from_leader(lambda: place)
        if place is None:
            return Finding("rank 0 cannot write there", skipped=True)
        try:
            seen = _appears((disk := storage.locate(place)) / name)
        finally:
            team.add([0])  # rank 0 keeps the file until all have looked
    if not seen:
        return Finding(
            f"A file that rank 0 wrote to {place} is not there on every machine",
            "Name a folder on a disk that all machines share, or a URL such as s3://BUCKET/run.",
        )
    written = f"{place} takes {byte_size(speed)}/s"
    if remote:
        detail, fix, _ = _room(Path(tempfile.gettempdir()), "Set TMPDIR to a larger disk.")
        return Finding(f"{written}; for staging, {detail}", fix)
    room = _room(writable_folder(disk, OUT_FIX), OUT_FIX)
    return room if room.fix else Finding(f"{room.detail}, and takes {byte_size(speed)}/s")


CACHE = Check("cache", _cache, CACHE_FIX)
OUT = Check("out", _out, OUT_FIX)
