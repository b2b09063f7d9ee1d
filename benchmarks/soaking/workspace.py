"""The folder in which a scenario works: its small disks, its cache and its temporary files."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

RUNS, CACHE, TEMPORARY = Path("runs"), Path("cache"), Path("temporary")
OWN_MOUNTS = "SOAK_OWN_MOUNTS"


def has_own_mounts() -> bool:
    return OWN_MOUNTS in os.environ


def restart_with_own_mounts() -> None:
    """Start this program again in a mount namespace, where the system allows one."""
    if has_own_mounts() or not shutil.which("unshare"):
        return
    unshare = ["unshare", "--mount"]
    if os.getuid():
        unshare.append("--map-root-user")
    trial = [*unshare, "mount", "-t", "tmpfs", "soak", tempfile.gettempdir()]
    if not subprocess.run(trial, capture_output=True).returncode:
        os.execvpe("unshare", [*unshare, *sys.orig_argv], os.environ | {OWN_MOUNTS: "1"})


@contextmanager
def _small_disk(folder: Path, megabytes: int) -> Iterator[None]:
    folder.mkdir()
    if not has_own_mounts():
        yield
        return
    subprocess.check_call(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "soak", folder])
    try:
        yield
    finally:
        subprocess.check_call(["umount", "--lazy", folder])


def use_temporary_folder() -> None:
    """Send the temporary files of this process and its children to the current folder's own."""
    TEMPORARY.mkdir()
    tempfile.tempdir = os.environ["TMPDIR"] = str(TEMPORARY.absolute())


@contextmanager
def workspace(folder: Path, run_megabytes: int) -> Iterator[None]:
    """Work in a new folder, in which `RUNS` and `CACHE` are disks that can be filled."""
    folder.mkdir()
    with chdir(folder), _small_disk(RUNS, run_megabytes), _small_disk(CACHE, 8):
        use_temporary_folder()
        os.environ["PRETRAINER_CACHE"] = str(CACHE)
        # The prefix tells our commands' semaphores from those of other programs.
        multiprocessing.current_process()._config["semprefix"] = f"/soak{os.getpid()}"
        try:
            yield
        finally:
            for path in semaphores():
                path.unlink()


def semaphores() -> list[Path]:
    """Return the semaphores that multiprocessing has left, if its resource tracker was killed."""
    return list(Path("/dev/shm").glob(f"sem.soak{os.getpid()}-*"))


def forget(kind: str) -> None:
    """Delete what is whole in the cache. What a kill has left there is the product's to delete."""
    for entry in CACHE.glob(f"{kind}/[!.]*"):
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def partial_files() -> list[Path]:
    """Return the files and folders that Pretrainer has begun to write or to delete."""
    found = (path for disk in (RUNS, CACHE, TEMPORARY) for path in disk.rglob(".partial-*"))
    return [path for path in found if ".partial-" not in str(path.parent)]


def temporary_files() -> list[Path]:
    return [path for path in TEMPORARY.rglob("*") if not path.is_dir()]
