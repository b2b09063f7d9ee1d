"""Manages a run's `checkpoints/` folder: atomic saves, verification and retention."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from pretrainer.core import storage
from pretrainer.core.console import notice
from pretrainer.core.errors import Outage, UserError
from pretrainer.core.files import (
    PARTIAL,
    DamagedFile,
    atomic_folder,
    cache_folder,
    file_digest,
    fsync,
    read_versioned,
    remove_folder,
    remove_partial,
    value_digest,
    write_versioned,
)
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm

VERSION = 1
RUN_VERSION = 2
MANIFEST = "manifest.json"
RUN, STATE, TOKENIZER = "run.json", "state.json", "tokenizer"
REFERENCES = "references.safetensors"
WEIGHTS, OPTIMIZER = "model", "optimizer"  # the prefixes of the tensor files' names


def read_run_json(folder: Path) -> dict[str, Any]:
    """Read the `run.json` of a run or a checkpoint. `RunManifest` describes its fields."""
    manifest = read_versioned(folder / RUN, "run", RUN_VERSION)
    for name in ("requested", "config"):
        with suppress(KeyError, TypeError, AttributeError):  # parsing it later reports any damage
            manifest[name]["data"].setdefault("version", 1)  # version 1 did not have this key
    return manifest


def is_checkpoint(folder: Path) -> bool:
    return storage.is_file(folder / STATE) and storage.is_file(folder / RUN)


def file_name(kind: str, rank: int | None) -> str:
    """Return a tensor file's name. `rank` is None if one rank holds all the tensors."""
    return f"{kind}.safetensors" if rank is None else f"{kind}-rank-{rank:05}.safetensors"


def _read_manifest(folder: Path) -> dict[str, Any]:
    """Return the size and the checksum that the manifest lists for each file."""
    files = read_versioned(folder / MANIFEST, "checkpoint", VERSION).get("files")
    prefixes = (RUN, STATE, WEIGHTS, OPTIMIZER)
    names = files if isinstance(files, dict) else {}
    if not all(any(name.startswith(prefix) for name in names) for prefix in prefixes):
        raise DamagedFile(f"{folder / MANIFEST} does not list every file.")
    return names


def tensor_files(folder: Path, kind: str) -> list[Path]:
    return [folder / name for name in _read_manifest(folder) if name.startswith(kind)]


def _find_damage(path: Path, entry: Any, checksums: bool) -> str | None:
    """Describe how a file differs from its manifest entry, or return None if it is intact."""
    if not storage.is_file(path):
        return f"{path} is missing."
    size = entry.get("size") if isinstance(entry, dict) else None
    if size != storage.retry_remote(path, path.stat).st_size or (
        checksums and entry != _manifest_entry(path)
    ):
        return f"{path} does not match its recorded size and checksum."
    return None


def verify(
    folder: Path, comm: Comm = SINGLE_PROCESS, *, weights_only: bool = False, checksums: bool = True
) -> None:
    """Raise DamagedFile unless every file is as it was written. The ranks share the reading."""
    try:
        files = list(_read_manifest(folder).items())
        if weights_only:
            files = [(name, entry) for name, entry in files if not name.startswith(OPTIMIZER)]
        findings = (
            _find_damage(folder / name, x, checksums) for name, x in files[comm.rank :: comm.size]
        )
        damage = next(filter(None, findings), None)
    except DamagedFile as error:
        damage = str(error)
    if reports := list(filter(None, comm.all_gather_object(damage))):
        raise DamagedFile(reports[0])


def _manifest_entry(path: Path) -> dict[str, int | str]:
    return storage.retry_remote(
        path, lambda: {"size": path.stat().st_size, "sha256": file_digest(path)}
    )


def _run_on_all_ranks(work: Callable[[], Any], comm: Comm) -> list[Any]:
    """Run `work` on every rank and return all results. If one rank fails, all of them raise."""
    result = fault = None
    try:
        result = work()
    except OSError as error:
        where = f" (rank {comm.rank})" if comm.size > 1 else ""
        fault = {"errno": error.errno, "message": f"{error.strerror or error}{where}"}
    except (Outage, UserError) as error:
        fault = {"outage": isinstance(error, Outage), "message": str(error)}
    outcomes = comm.all_gather_object([result, fault])
    if faults := [fault for _, fault in outcomes if fault]:
        if "errno" in faults[0]:
            raise OSError(faults[0]["errno"], faults[0]["message"])
        raise (Outage if faults[0]["outage"] else UserError)(faults[0]["message"])
    return [result for result, _ in outcomes]


class Checkpoints:
    """A run's checkpoints, one folder for each saved step.

    A checkpoint counts only once it is complete. On a disk its folder is then renamed into place.
    On an object store, which cannot rename, its manifest is uploaded last.
    """

    def __init__(self, run: Path, require_owner: Callable[[], None] = lambda: None) -> None:
        """Each save calls `require_owner`, which raises if another job has taken over the run."""
        self.folder = run / "checkpoints"
        self.remote = storage.is_remote(run)
        self._require_owner = require_owner

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """Return the steps of the complete checkpoints in order, without verifying them."""
        if self.remote:
            names = (x.removesuffix(f"/{MANIFEST}") for x in storage.list_files(self.folder))
        else:
            names = (path.name for path in self.folder.glob("step-*"))
        matches = (re.fullmatch(r"step-([1-9]\d*)", name) for name in names)
        return sorted(int(match[1]) for match in matches if match)

    def newest_intact_step(
        self, comm: Comm = SINGLE_PROCESS, *, weights_only: bool = False
    ) -> int | None:
        """Return the step of the newest intact checkpoint, if any. Warn of newer damaged ones."""
        steps = comm.broadcast_object(self.steps)
        for step in reversed(steps):
            try:
                verify(self.path(step), comm, weights_only=weights_only)
                return step
            except DamagedFile as damage:
                if step == steps[0]:
                    raise UserError(
                        f"Every checkpoint in {self.folder} is damaged: {damage} "
                        "Restore one from a copy, or train again in a new folder."
                    ) from None
                notice(
                    f"Checkpoint step-{step} is damaged: {damage} Falling back to the one before."
                )
        return None

    def _remove(self, folder: Path) -> None:
        if self.remote:
            storage.remove_remote(folder, MANIFEST)
        elif folder.exists():
            remove_folder(folder)

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints after `step`, so retention never counts them as good."""
        for later in (number for number in self.steps() if number > step):
            aside = self.folder / f"damaged-step-{later}"
            self._remove(aside)
            storage.rename(self.path(later), aside, MANIFEST)
        if self.remote:
            complete = {f"step-{number}" for number in self.steps()}
            for name in storage.list_names(self.folder):
                if re.fullmatch(r"step-\d+", name) and name not in complete:
                    self._remove(self.folder / name)  # a save that never finished

    def _staging(self, folder: Path, rank: int) -> tempfile.TemporaryDirectory[str]:
        """Return a local temporary folder for one rank's files."""
        if not self.remote:
            return tempfile.TemporaryDirectory(None, PARTIAL, folder)
        name = value_digest(str(cache_folder("runs")), str(self.folder), rank)
        remove_partial(Path(tempfile.gettempdir()), name)  # left by a save that was killed
        return tempfile.TemporaryDirectory(None, PARTIAL + name)

    def _write_files(
        self, write: Callable[[Path], None], folder: Path, rank: int
    ) -> dict[str, Any]:
        """Let `write` create files, move them into `folder`, and return their manifest entries."""
        with self._staging(folder, rank) as staging:
            write(Path(staging))
            files = storage.list_files(Path(staging))
            entries = {name: _manifest_entry(path) for name, path in files.items()}
            for name, path in files.items():
                if self.remote:
                    storage.upload(path, folder / name)
                else:
                    fsync(path)
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    path.rename(folder / name)
        return entries

    def save(
        self, step: int, write: Callable[[Path], None], keep: int, comm: Comm, best: int = 0
    ) -> None:
        """Let each rank `write` its files, publish them as one, and only then delete the oldest.

        All ranks fail together, so that none still writes while the folder is deleted.
        """

        def complete(files: dict[str, Any]) -> None:
            self._require_owner()
            self._write_files(
                lambda staging: write_versioned(
                    staging / MANIFEST, "checkpoint", VERSION, {"files": files}
                ),
                folder,
                comm.rank,
            )
            publishing.close()
            self.prune(keep, best)

        with storage.translate_errors(self.folder), ExitStack() as publishing:
            _run_on_all_ranks(self._require_owner, comm)
            folder = self.path(step)
            if comm.is_main and not self.remote:
                folder = publishing.enter_context(atomic_folder(folder))
            folder = self.folder / comm.broadcast_object(lambda: folder.name)
            by_rank = _run_on_all_ranks(lambda: self._write_files(write, folder, comm.rank), comm)
            files = dict(sorted(item for entries in by_rank for item in entries.items()))
            _run_on_all_ranks(lambda: complete(files) if comm.is_main else None, comm)

    def prune(self, keep: int, best: int = 0) -> None:
        """Delete all checkpoints but the newest `keep` and the one of step `best`."""
        for old in set(self.steps()[:-keep]) - {best}:
            self._remove(self.path(old))


def link_weights(checkpoint: Path, folder: Path) -> Path:
    """Copy a checkpoint without its optimizer state to `folder`, by hard links where possible."""

    def link(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError:
            shutil.copyfile(source, target)

    if folder.exists():
        remove_folder(folder)
    with atomic_folder(folder) as temporary:
        unneeded = shutil.ignore_patterns(f"{OPTIMIZER}*")
        shutil.copytree(checkpoint, temporary, False, unneeded, link, dirs_exist_ok=True)
    return folder
