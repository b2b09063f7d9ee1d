"""The run folder: claiming it, and finding out what it already holds."""

import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path

import yaml

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import (
    DamagedFile,
    cache_folder,
    has_locks,
    locked,
    remove_leftovers,
    sync,
    temporary_name,
    value_digest,
    writable_folder,
    write_record,
    write_text,
)
from pretrainer.core.run_files import LOCK, is_owned
from pretrainer.model_io.training_metadata import METADATA_FILE
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.training.run_dir.lease import Lease
from pretrainer.training.run_dir.manifest import RunManifest

SLOWEST_DISK = 65.0  # seconds for which NFS may hide a new file from other machines
# What trackers write for later reading. W&B sends the rest to its own server.
TRACKER_FILES = ("tensorboard/events.*", "wandb/offline-run-*/*.wandb")


def write_run(folder: Path, record: RunManifest) -> None:
    write_record(folder / store.RUN, "run", store.RUN_VERSION, record.model_dump(mode="json"))


def read_run(folder: Path) -> RunManifest:
    return RunManifest.parse(store.stored_run(folder), f"{store.RUN}: ")


class RunDir:
    """For a run on an object store, `path` is a working folder whose files are published there."""

    def __init__(self, out: str) -> None:
        self.home = self.path = storage.locate(out)
        self.remote = storage.is_remote(self.home)
        if self.remote:
            self.path = cache_folder("runs") / value_digest(str(self.home)) / self.home.name
        self.checkpoints = store.Checkpoints(self.home, self.require_owner)
        self.metrics = self.path / "metrics.jsonl"
        self.model, self.weights = self.home / "model", self.path / "weights"
        self._lease: Lease | None = None
        self._published_sizes: dict[Path, int] = {}

    def require_owner(self) -> None:
        """Raise if another job has taken the run over. Only rank 0 can tell."""
        if self._lease:
            self._lease.require()

    def _seat(self) -> str:
        """Return a name for this machine's lock on the working folder."""
        if not (mark := self.path.with_name(f"{self.path.name}.seat")).exists():
            write_text(mark, os.urandom(16).hex())
        # A cache may be copied with a machine's image, or shared without its locks.
        return value_digest(mark.read_text(), socket.gethostname(), str(mark), mark.stat().st_ino)

    def _fetch(self) -> None:
        for name in (store.RUN, "config.yaml", self.metrics.name):
            (self.path / name).unlink(missing_ok=True)
            if storage.is_file(file := self.home / name):
                (self.path / name).write_bytes(storage.ask(file, file.read_bytes))
        if not (self.path / store.RUN).exists():  # those of a run that has been deleted since
            for pattern in TRACKER_FILES:
                shutil.rmtree(self.path / pattern.partition("/")[0], ignore_errors=True)

    @contextmanager
    def _leased(self) -> Iterator[None]:
        with ExitStack() as cleanup:
            try:
                cleanup.enter_context((lease := Lease(self.home, self._seat())).held())
                self._fetch()
            except OSError as error:
                if not storage.is_remote(error.filename):  # the fault is the cache's
                    raise
                raise UserError(
                    f"out: cannot write to {self.home}: {error.strerror}. Check the bucket and "
                    "your credentials."
                ) from None
            self._lease = lease
            yield

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other runs out. A folder made for a run that never began is removed again."""
        new, lock = not self.path.exists(), self.path / LOCK
        writable_folder(self.path, "Set `out` to a folder that you can write to.")
        if lock.exists() and lock.stat().st_size and has_locks(self.path):  # ours is then empty
            raise self._not_a_run(LOCK)
        busy = f"{self.home} is in use by another run. Wait for it, stop it, or name a new `out`."
        with locked(lock, busy, wait=False):
            try:
                for folder in (self.path, self.path / "checkpoints", self.weights):
                    remove_leftovers(folder)
                with self._leased() if self.remote else nullcontext():
                    yield
            finally:
                with suppress(OSError):
                    if new and list(self.path.iterdir()) == [lock]:
                        lock.unlink()
                        self.path.rmdir()

    def _not_a_run(self, name: str) -> UserError:
        return UserError(
            f"out: {self.home} is not a run's folder, and its {name} would be overwritten. Name "
            "another folder, or move that away."
        )

    def _require_shared(self, comm: Comm) -> None:
        mark = self.path / comm.broadcast_object(lambda: temporary_name("shared"))
        comm.broadcast_object(mark.touch)
        deadline = time.monotonic() + SLOWEST_DISK
        while not mark.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        seen = comm.all_gather_object(mark.exists())
        comm.broadcast_object(mark.unlink)
        if not all(seen):
            raise UserError(
                f"out: rank {seen.index(False)} does not see the {self.path} that rank 0 does. "
                "Name a folder on a disk that all machines share, or a URL such as s3://BUCKET/run."
            )

    @contextmanager
    def claimed(self, comm: Comm) -> Iterator[None]:
        with self._locked() if comm.is_main else nullcontext():
            if comm.size > 1 and not self.remote:
                with comm.extend_timeout():
                    self._require_shared(comm)
            yield

    def _record(self, step: int) -> RunManifest | None:
        try:
            record = read_run(self.home)
        except DamagedFile as damage:
            if step:
                notice(f"{damage} Using the checkpoint's copy.")
                return read_run(self.checkpoints.path(step))
            if taken := list(filter(is_owned, storage.names_in(self.home))):
                raise self._not_a_run(taken[0]) from None
            return None
        if record.checkpointed and not step:
            raise UserError(
                f"The run in {self.home} cannot be resumed: its checkpoints are gone. Restore "
                f"{self.checkpoints.folder}, or name a new `out`."
            )
        return record

    def inspect(self, comm: Comm = SINGLE_PROCESS) -> tuple[RunManifest | None, int]:
        """Return the run that is here, if any, and its newest whole checkpoint's step, or 0."""
        with storage.reaching(self.home):
            step = self.checkpoints.newest(comm) or 0
            found = comm.broadcast_object(
                lambda: (x := self._record(step)) and x.model_dump(mode="json")
            )
        return found and RunManifest.parse(found), step

    def keep_weights(self, step: int, replace: bool = True) -> None:
        kept = self.weights / (checkpoint := self.checkpoints.path(step)).name
        if replace or not kept.exists():
            store.link_weights(checkpoint, kept)

    def set_model_aside(self, step: int | None) -> None:
        """Keep an earlier `model/`, with whatever its user has added, under another name."""
        self.require_owner()
        if storage.exists(self.model):
            stem = f"model-step-{step}" if step else "model-old"
            names = (self.home / (f"{stem}-{n}" if n else stem) for n in count())
            aside = next(name for name in names if not storage.exists(name))
            storage.rename(self.model, aside, METADATA_FILE)
            notice(f"The earlier model is now in {aside}")

    def publish(self, *files: Path) -> None:
        """Make files of the working folder last, in this order."""
        self.require_owner()
        for file in files:
            if self.remote:
                storage.upload(file, self.home / file.relative_to(self.path).as_posix())
            else:
                sync(file)

    def publish_logs(self) -> None:
        """Publish metrics.jsonl and, on a store, the trackers' files that have grown."""
        patterns = TRACKER_FILES if self.remote else ()
        sizes = {file: file.stat().st_size for x in patterns for file in self.path.glob(x)}
        grown = [file for file, size in sizes.items() if size != self._published_sizes.get(file)]
        self.publish(self.metrics, *grown)
        self._published_sizes = sizes

    def write(self, record: RunManifest) -> None:
        """run.json comes first in a new folder, since it marks the folder as a run's.

        Later it comes last: an `out` in config.yaml that is not run.json's counts as edited, and
        must then be the newer of the two.
        """
        text = yaml.safe_dump(record.config, sort_keys=False, allow_unicode=True)
        if not (self.path / store.RUN).exists():
            write_run(self.path, record)
        write_text(self.path / "config.yaml", text)
        write_run(self.path, record)
        self.publish(self.path / store.RUN, self.path / "config.yaml")
