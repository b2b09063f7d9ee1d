"""Manages a run's `checkpoints/` folder: atomic saves, verification and retention.

A file of frozen weights is written once, and later checkpoints reuse it. On a disk each checkpoint
has a hard link to it, and so stays complete wherever it is copied. An object store has no links, so
there the file lies in `checkpoints/frozen/`, under its checksum, until no manifest lists it.
"""

import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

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
    link_or_copy,
    read_versioned,
    remove_folder,
    remove_partial,
    value_digest,
    write_versioned,
)
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm

T = TypeVar("T")

VERSION = 1  # of state.json
MANIFEST_VERSION = 2
RUN_VERSION = 2
MANIFEST = "manifest.json"
RUN, STATE, TOKENIZER = "run.json", "state.json", "tokenizer"
REFERENCES = "references.safetensors"
WEIGHTS, OPTIMIZER = "model", "optimizer"  # the prefixes of the tensor files' names
FROZEN = f"{WEIGHTS}-frozen"  # the prefix of the files of weights that are not trained
SHARED_FOLDER = "frozen"  # beside the checkpoints

# A file's `size` and `sha256`. One of frozen weights also has a `fingerprint` of its tensors, and
# is `shared` if it lies in SHARED_FOLDER.
Entry = dict[str, Any]
# Creates a rank's files in a folder, and returns the entries that it knows without reading them.
Write = Callable[[Path], Mapping[str, Entry] | None]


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


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("size"), int):
        return False
    return bool(re.fullmatch(r"[0-9a-f]{64}", str(entry.get("sha256"))))


def _read_entries(folder: Path) -> dict[str, Entry]:
    files = read_versioned(folder / MANIFEST, "checkpoint", MANIFEST_VERSION).get("files")
    prefixes = (RUN, STATE, WEIGHTS, OPTIMIZER)
    entries = files if isinstance(files, dict) and all(map(_is_entry, files.values())) else {}
    if not all(any(name.startswith(prefix) for name in entries) for prefix in prefixes):
        raise DamagedFile(f"{folder / MANIFEST} does not list every file.")
    return entries


def read_entries(folder: Path, comm: Comm = SINGLE_PROCESS) -> dict[str, Entry]:
    """Return the manifest's entry for each file. Rank 0 reads it for all ranks of `comm`."""

    def entries_or_damage() -> dict[str, Entry] | str:
        try:
            return _read_entries(folder)
        except DamagedFile as damage:
            return str(damage)

    if isinstance(entries := comm.broadcast_object(entries_or_damage), str):
        raise DamagedFile(entries)
    return entries


def _shared_name(entry: Entry) -> str:
    return f"{entry['sha256']}.safetensors"


def locate_file(folder: Path, name: str, entry: Entry) -> Path:
    """Return the path of a checkpoint's file. A local copy may hold a shared file itself."""
    if not entry.get("shared"):
        return folder / name
    if storage.is_remote(folder):
        return folder.parent / SHARED_FOLDER / _shared_name(entry)
    if (folder / name).exists():
        return folder / name
    return folder.resolve().parent / SHARED_FOLDER / _shared_name(entry)


def tensor_files(folder: Path, kind: str, comm: Comm = SINGLE_PROCESS) -> list[Path]:
    entries = read_entries(folder, comm)
    return [locate_file(folder, name, x) for name, x in entries.items() if name.startswith(kind)]


def _find_damage(folder: Path, name: str, entry: Entry, checksums: bool) -> str | None:
    """Describe how a file differs from its manifest entry, or return None if it is intact."""
    path = locate_file(folder, name, entry)
    size = storage.file_size(path)
    if size is None and entry.get("shared"):
        return (
            f"{path} is missing. It holds frozen weights, so a copy of {folder.name} needs its "
            f"run's checkpoints/{SHARED_FOLDER} folder beside it."
        )
    if size is None:
        return f"{path} is missing."
    if size == entry["size"] and (not checksums or storage.sha256(path, size) == entry["sha256"]):
        return None
    damage = f"{path} does not match its recorded size and checksum."
    if name.startswith(FROZEN):  # older checkpoints have this very file, so they are no help
        damage += (
            " To repair it, run the same command with a new `out` and train.stop_at=1, and copy "
            "that run's file over this one."
        )
    return damage


def verify(
    folder: Path, comm: Comm = SINGLE_PROCESS, *, weights_only: bool = False, checksums: bool = True
) -> None:
    """Raise DamagedFile unless every file is as it was written. The ranks share the reading."""
    entries = read_entries(folder, comm)
    names = [name for name in entries if not (weights_only and name.startswith(OPTIMIZER))]
    # Each remote file is read in parallel already.
    for_each: Any = map if checksums and storage.is_remote(folder) else storage.in_parallel
    findings = for_each(
        lambda name: _find_damage(folder, name, entries[name], checksums),
        names[comm.rank :: comm.size],
    )
    damage = next(filter(None, findings), None)
    if reports := list(filter(None, comm.all_gather_object(damage))):
        raise DamagedFile(reports[0])


def fetch_weights(folder: Path) -> Path:
    """Verify a checkpoint apart from its optimizer state, and return it as a local folder.

    A remote one is verified after its download into the cache, so the store is read only once.
    """
    if not storage.is_remote(folder):
        verify(folder, weights_only=True)
        return folder
    verify(folder, weights_only=True, checksums=False)
    files = {
        name: locate_file(folder, name, entry)
        for name, entry in read_entries(folder).items()
        if not name.startswith(OPTIMIZER)
    }
    copy = storage.download(folder, files | {MANIFEST: folder / MANIFEST})
    try:
        verify(copy, weights_only=True)
    except DamagedFile as damage:
        remove_folder(copy)  # the next attempt downloads it again
        raise DamagedFile(str(damage).replace(str(copy), str(folder))) from None
    return copy


def _new_entry(path: Path) -> Entry:
    return {"size": path.stat().st_size, "sha256": file_digest(path)}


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

    def newest_intact_step(self, comm: Comm = SINGLE_PROCESS) -> int | None:
        """Return the step of the newest intact checkpoint, if any. Warn of newer damaged ones."""

        def verified(step: int) -> int:
            verify(self.path(step), comm)
            return step

        return self._open_newest(comm.broadcast_object(self.steps), verified)

    def fetch_newest_weights(self) -> Path | None:
        """Return `fetch_weights` of the newest checkpoint whose weights are intact, if any."""
        return self._open_newest(self.steps(), lambda step: fetch_weights(self.path(step)))

    def _open_newest(self, steps: list[int], open_step: Callable[[int], T]) -> T | None:
        for step in reversed(steps):
            try:
                return open_step(step)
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

    def _write_files(self, write: Write, folder: Path, rank: int) -> dict[str, Entry]:
        """Let `write` create files, move them into `folder`, and return their manifest entries."""

        def deliver(name: str) -> Entry:
            path = files[name]
            entry = known.get(name) or _new_entry(path)
            if self.remote and name.startswith(FROZEN):
                entry = entry | {"shared": True}
            if self.remote:
                storage.upload(path, locate_file(folder, name, entry))
            else:
                fsync(path)
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                path.rename(folder / name)
            return entry

        with self._staging(folder, rank) as staging:
            known = write(Path(staging)) or {}
            files = storage.list_files(Path(staging))
            return dict(zip(files, storage.in_parallel(deliver, files), strict=True))

    def find_reusable(self, step: int, name: str, entry: Entry) -> Path | None:
        """Return the file `name` of a saved step, if a later checkpoint can reuse it."""
        if self.remote and not entry.get("shared"):
            return None
        path = locate_file(self.path(step), name, entry)
        return path if storage.file_size(path) == entry["size"] else None

    def _reuse(self, source: Path, entry: Entry, target: Path) -> Entry:
        if self.remote:
            return entry
        link_or_copy(source, target)
        return {key: value for key, value in entry.items() if key != "shared"}

    def save(
        self,
        step: int,
        write: Write,
        keep: int,
        comm: Comm,
        best: int = 0,
        reused: Mapping[str, tuple[Path, Entry]] | None = None,
        keep_every: int | None = None,
    ) -> dict[str, Entry]:
        """Let each rank `write` its files, publish them as one, and only then delete the oldest.

        `reused` has this rank's files from `find_reusable`, by name. All ranks fail together, so
        that none still writes while the folder is deleted. Returns the manifest's entries.
        """

        def add_files() -> dict[str, Entry]:
            entries = self._write_files(write, folder, comm.rank)
            for name, (source, entry) in (reused or {}).items():
                entries[name] = self._reuse(source, entry, folder / name)
            return entries

        def write_manifest(staging: Path) -> None:
            write_versioned(staging / MANIFEST, "checkpoint", MANIFEST_VERSION, {"files": files})

        def complete() -> None:
            self._require_owner()
            self._write_files(write_manifest, folder, comm.rank)
            publishing.close()
            self.prune(keep, best, keep_every)

        with storage.translate_errors(self.folder), ExitStack() as publishing:
            _run_on_all_ranks(self._require_owner, comm)
            folder = self.path(step)
            if comm.is_main and not self.remote:
                folder = publishing.enter_context(atomic_folder(folder))
            folder = self.folder / comm.broadcast_object(lambda: folder.name)
            by_rank = _run_on_all_ranks(add_files, comm)
            files = dict(sorted(item for entries in by_rank for item in entries.items()))
            _run_on_all_ranks(lambda: complete() if comm.is_main else None, comm)
        return files

    def prune(self, keep: int, best: int = 0, keep_every: int | None = None) -> None:
        """Delete all checkpoints but the newest `keep`, `best` and multiples of `keep_every`."""
        for old in set(self.steps()[:-keep]) - {best}:
            if not keep_every or old % keep_every:
                self._remove(self.path(old))
        self._prune_shared()

    def _prune_shared(self) -> None:
        """Delete the shared files that no folder lists, even a damaged or a renamed checkpoint."""
        shared = self.folder / SHARED_FOLDER
        names = storage.list_names(shared)
        unused = {name for name in names if re.fullmatch(r"[0-9a-f]{64}\.safetensors", name)}
        for name in storage.list_names(self.folder) if unused else ():
            if unused and storage.is_file(self.folder / name / MANIFEST):
                try:
                    unused -= set(map(_shared_name, _read_entries(self.folder / name).values()))
                except UserError:  # there is no telling which files it needs
                    return
        remove = storage.remove_file if self.remote else Path.unlink
        storage.in_parallel(remove, [shared / name for name in unused])


def link_weights(checkpoint: Path, folder: Path) -> Path:
    """Copy a checkpoint without its optimizer state to `folder`, by hard links where possible."""
    if folder.exists():
        remove_folder(folder)
    with atomic_folder(folder) as temporary:
        unneeded = shutil.ignore_patterns(f"{OPTIMIZER}*")
        shutil.copytree(checkpoint, temporary, False, unneeded, link_or_copy, dirs_exist_ok=True)
        entries = read_entries(checkpoint) if is_checkpoint(checkpoint) else {}  # or a model folder
        for name, entry in entries.items():
            if entry.get("shared") and not (temporary / name).exists():
                link_or_copy(locate_file(checkpoint, name, entry), temporary / name)
    return folder
