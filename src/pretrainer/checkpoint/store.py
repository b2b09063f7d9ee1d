"""A run's `checkpoints/` folder: whole, verified steps, of which the newest few are kept."""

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
    read_record,
    remove_folder,
    remove_partial,
    sync,
    value_digest,
    write_record,
)
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm

VERSION = 1
RUN_VERSION = 2
MANIFEST = "manifest.json"
RUN, STATE, TOKENIZER = "run.json", "state.json", "tokenizer"
REFERENCES = "references.safetensors"
WEIGHTS, OPTIMIZER = "model", "optimizer"  # how the names of their files begin


def stored_run(folder: Path) -> dict[str, Any]:
    """Read the run.json of a run or a checkpoint. `training.record` says what it holds."""
    record = read_record(folder / RUN, "run", RUN_VERSION)
    for name in ("requested", "config"):
        with suppress(KeyError, TypeError, AttributeError):  # parsing the record reports damage
            record[name]["data"].setdefault("version", 1)  # version 1 did not have this key
    return record


def is_checkpoint(folder: Path) -> bool:
    return storage.is_file(folder / STATE) and storage.is_file(folder / RUN)


def file_name(kind: str, rank: int | None) -> str:
    """`rank` is None where one rank has everything."""
    return f"{kind}.safetensors" if rank is None else f"{kind}-rank-{rank:05}.safetensors"


def _listed(folder: Path) -> dict[str, Any]:
    files = read_record(folder / MANIFEST, "checkpoint", VERSION).get("files")
    kinds = (RUN, STATE, WEIGHTS, OPTIMIZER)
    if not isinstance(files, dict) or not all(any(x.startswith(k) for x in files) for k in kinds):
        raise DamagedFile(f"{folder / MANIFEST} does not list every file.")
    return files


def tensor_files(folder: Path, kind: str) -> list[Path]:
    return [folder / name for name in _listed(folder) if name.startswith(kind)]


def _damage(path: Path, facts: Any, checksums: bool) -> str | None:
    if not storage.is_file(path):
        return f"{path} is missing."
    size = facts.get("size") if isinstance(facts, dict) else None
    if size != storage.ask(path, path.stat).st_size or (checksums and facts != _facts(path)):
        return f"{path} does not match its recorded size and checksum."
    return None


def verify(
    folder: Path, comm: Comm = SINGLE_PROCESS, *, weights_only: bool = False, checksums: bool = True
) -> None:
    """Raise DamagedFile unless every file is as it was written. The ranks share the reading."""
    try:
        files = [
            x for x in _listed(folder).items() if not (weights_only and x[0].startswith(OPTIMIZER))
        ]
        found = (_damage(folder / name, x, checksums) for name, x in files[comm.rank :: comm.size])
        damage = next(filter(None, found), None)
    except DamagedFile as error:
        damage = str(error)
    for damage in filter(None, comm.all_gather_object(damage)):  # noqa: B020
        raise DamagedFile(damage)


def _facts(path: Path) -> dict[str, int | str]:
    return storage.ask(path, lambda: {"size": path.stat().st_size, "sha256": file_digest(path)})


def _together(work: Callable[[], Any], comm: Comm) -> list[Any]:
    """Return each rank's result of `work`. If it fails on one rank, it fails on all."""
    result, fault = None, None
    try:
        result = work()
    except OSError as error:
        where = f" (rank {comm.rank})" * (comm.size > 1)
        fault = {"errno": error.errno, "message": f"{error.strerror or error}{where}"}
    except (Outage, UserError) as error:
        fault = {"outage": isinstance(error, Outage), "message": str(error)}
    each = comm.all_gather_object([result, fault])
    if faults := [fault for _, fault in each if fault]:
        if "errno" in faults[0]:
            raise OSError(faults[0]["errno"], faults[0]["message"])
        raise (Outage if faults[0]["outage"] else UserError)(faults[0]["message"])
    return [result for result, _ in each]


class Checkpoints:
    """On a disk, a step's folder gets its name when it is whole; on a store, its manifest."""

    def __init__(self, run: Path, require_owner: Callable[[], None] = lambda: None) -> None:
        """`require_owner` raises once the run has passed to another job. A save calls it."""
        self.folder, self.remote = run / "checkpoints", storage.is_remote(run)
        self._require_owner = require_owner

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        if self.remote:
            names = (x.removesuffix(f"/{MANIFEST}") for x in storage.files_in(self.folder))
        else:
            names = (path.name for path in self.folder.glob("step-*"))
        found = (re.fullmatch(r"step-([1-9]\d*)", name) for name in names)
        return sorted(int(name[1]) for name in found if name)

    def newest(self, comm: Comm = SINGLE_PROCESS, *, weights_only: bool = False) -> int | None:
        """Return the newest whole step, if there is any, with a notice for each damaged one."""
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
        """Rename the damaged steps after `step`, so that retention never counts them as good."""
        for later in (number for number in self.steps() if number > step):
            self._remove(aside := self.folder / f"damaged-step-{later}")
            storage.rename(self.path(later), aside, MANIFEST)
        if self.remote:
            whole = {f"step-{number}" for number in self.steps()}
            for name in storage.names_in(self.folder):
                if re.fullmatch(r"step-\d+", name) and name not in whole:
                    self._remove(self.folder / name)  # a save that never finished

    def _staging(self, folder: Path, rank: int) -> tempfile.TemporaryDirectory[str]:
        if not self.remote:
            return tempfile.TemporaryDirectory(None, PARTIAL, folder)
        name = value_digest(str(cache_folder("runs")), str(self.folder), rank)
        remove_partial(Path(tempfile.gettempdir()), name)  # of a save that was killed
        return tempfile.TemporaryDirectory(None, PARTIAL + name)

    def _deliver(self, write: Callable[[Path], None], folder: Path, rank: int) -> dict[str, Any]:
        """Let `write` make some files, move them into `folder`, and return their facts."""
        with self._staging(folder, rank) as own:
            write(Path(own))
            files = storage.files_in(Path(own))
            facts = {name: _facts(path) for name, path in files.items()}
            for name, path in files.items():
                if self.remote:
                    storage.upload(path, folder / name)
                else:
                    sync(path)
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    path.rename(folder / name)
        return facts

    def save(
        self, step: int, write: Callable[[Path], None], keep: int, comm: Comm, best: int = 0
    ) -> None:
        """Let each rank `write` its files, publish them as one, and only then delete the oldest.

        All ranks fail together, so that none still writes while the folder is deleted.
        """

        def complete(files: dict[str, Any]) -> None:
            self._require_owner()
            self._deliver(
                lambda own: write_record(own / MANIFEST, "checkpoint", VERSION, {"files": files}),
                folder,
                comm.rank,
            )
            publishing.close()
            self.prune(keep, best)

        with storage.reaching(self.folder), ExitStack() as publishing:
            _together(self._require_owner, comm)
            folder = self.path(step)
            if comm.is_main and not self.remote:
                folder = publishing.enter_context(atomic_folder(folder))
            folder = self.folder / comm.broadcast_object(lambda: folder.name)
            each = _together(lambda: self._deliver(write, folder, comm.rank), comm)
            files = dict(sorted(entry for facts in each for entry in facts.items()))
            _together(lambda: complete(files) if comm.is_main else None, comm)

    def prune(self, keep: int, best: int = 0) -> None:
        for old in set(self.steps()[:-keep]) - {best}:
            self._remove(self.path(old))


def link_weights(checkpoint: Path, folder: Path) -> Path:
    """Keep all of a checkpoint but its optimizer, in no more room if the disk has hard links."""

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
