"""The run's folder: locking it, finding the run that it holds, and writing to it."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path

import yaml

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.cache_usage import use_entry
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import (
    DamagedFile,
    cache_folder,
    fsync,
    has_locks,
    locked,
    remove_leftovers,
    temporary_name,
    value_digest,
    writable_folder,
    write_text,
    write_versioned,
)
from pretrainer.core.run_files import LOCK, is_owned
from pretrainer.model_io.training_metadata import METADATA_FILE
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.training.run_dir.lease import Lease, holder_id
from pretrainer.training.run_dir.manifest import RunManifest
from pretrainer.training.run_dir.previous import PreviousRun

METRICS = "metrics.jsonl"
MAX_NFS_DELAY = 65.0  # seconds for which NFS may hide a new file from other machines
# The trackers' files that are read later. W&B sends everything else to its own server.
TRACKER_FILES = ("tensorboard/events.*", "wandb/offline-run-*/*.wandb")


def write_manifest(folder: Path, manifest: RunManifest) -> None:
    write_versioned(folder / store.RUN, "run", store.RUN_VERSION, manifest.model_dump(mode="json"))


def read_manifest(folder: Path) -> RunManifest:
    return RunManifest.parse(store.read_run_json(folder), f"{store.RUN}: ")


def may_hold_run(out: str) -> bool:
    """Return False if `out` surely holds no run, without a lock or a request to a store."""
    return storage.is_remote(out) or os.path.exists(os.path.expanduser(f"{out}/{store.RUN}"))


class RunDir:
    """The folder that `out` names, which is `home`. The run writes its files to `path`.

    The two are the same on a local disk. For an object store, `path` is a working folder in the
    cache, whose files `publish` uploads.
    """

    def __init__(self, out: str) -> None:
        self.home = self.path = storage.locate(out)
        self.remote = storage.is_remote(self.home)
        if self.remote:
            self.path = cache_folder("runs") / value_digest(str(self.home)) / self.home.name
            use_entry(self.path.parent, f"training into {self.home}")
        self.checkpoints = store.Checkpoints(self.home, self.require_owner)
        self.metrics = self.path / METRICS
        self.model = self.home / "model"
        self.weights = self.path / "weights"
        self._lease: Lease | None = None
        self._published_sizes: dict[Path, int] = {}

    def require_owner(self) -> None:
        """Raise if another job has taken the run over. Only rank 0 can tell."""
        if self._lease:
            self._lease.require()

    def _fetch(self) -> None:
        """Replace the working folder's manifest, config and metrics by the store's."""
        for name in (store.RUN, "config.yaml", self.metrics.name):
            (self.path / name).unlink(missing_ok=True)
            if storage.is_file(file := self.home / name):
                (self.path / name).write_bytes(storage.retry_remote(file, file.read_bytes))
        if not (self.path / store.RUN).exists():  # any tracker files are a deleted run's
            for pattern in TRACKER_FILES:
                shutil.rmtree(self.path / pattern.partition("/")[0], ignore_errors=True)

    @contextmanager
    def _leased(self) -> Iterator[None]:
        with ExitStack() as cleanup:
            try:
                marker = self.path.with_name(f"{self.path.name}.seat")
                lease = Lease(self.home, holder_id(marker))
                cleanup.enter_context(lease.held())
                self._fetch()
            except OSError as error:
                if not storage.is_remote(error.filename):  # the local cache has failed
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
        new = not self.path.exists()
        lock = self.path / LOCK
        writable_folder(self.path, "Set `out` to a folder that you can write to.")
        if lock.exists() and lock.stat().st_size and has_locks(self.path):  # our own file is empty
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
        """Raise unless every rank sees a file that rank 0 creates in the folder."""
        marker = self.path / comm.broadcast_object(lambda: temporary_name("shared"))
        comm.broadcast_object(marker.touch)
        deadline = time.monotonic() + MAX_NFS_DELAY
        while not marker.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        seen = comm.all_gather_object(marker.exists())
        comm.broadcast_object(marker.unlink)
        if not all(seen):
            raise UserError(
                f"out: rank {seen.index(False)} does not see the {self.path} that rank 0 does. "
                "Name a folder on a disk that all machines share, or a URL such as s3://BUCKET/run."
            )

    @contextmanager
    def lock(self, comm: Comm) -> Iterator[None]:
        """Hold the folder for this job, and check that all ranks share it."""
        with self._locked() if comm.is_main else nullcontext():
            if comm.size > 1 and not self.remote:
                with comm.extend_timeout():
                    self._require_shared(comm)
            yield

    def find_manifest(self, step: int) -> RunManifest | None:
        """Read run.json, or else the copy in the checkpoint of `step`. A new folder has none."""
        try:
            manifest = read_manifest(self.home)
        except DamagedFile as damage:
            if step:
                notice(f"{damage} Using the checkpoint's copy.")
                return read_manifest(self.checkpoints.path(step))
            if taken := list(filter(is_owned, storage.list_names(self.home))):
                raise self._not_a_run(taken[0]) from None
            return None
        if manifest.checkpointed and not step:
            raise UserError(
                f"The run in {self.home} cannot be resumed: its checkpoints are gone. Restore "
                f"{self.checkpoints.folder}, or name a new `out`."
            )
        return manifest

    def latest(self, comm: Comm = SINGLE_PROCESS) -> PreviousRun:
        """Find the run that the folder holds, if any, and its newest intact checkpoint."""

        def manifest_json() -> object:
            manifest = self.find_manifest(step)
            return manifest and manifest.model_dump(mode="json")

        with storage.translate_errors(self.home):
            step = self.checkpoints.newest_intact_step(comm) or 0
            values = comm.broadcast_object(manifest_json)
        return PreviousRun(values and RunManifest.parse(values), step, self.checkpoints.path(step))

    def keep_weights(self, step: int, replace: bool = True) -> None:
        """Hard-link a checkpoint's weights into `weights/`, where pruning leaves them alone."""
        checkpoint = self.checkpoints.path(step)
        kept = self.weights / checkpoint.name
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
        """Make files of the working folder durable, in this order, by an upload or an fsync."""
        self.require_owner()
        for file in files:
            if self.remote:
                storage.upload(file, self.home / file.relative_to(self.path).as_posix())
            else:
                fsync(file)

    def publish_logs(self) -> None:
        """Publish metrics.jsonl and, on a store, the trackers' files that have grown."""
        patterns = TRACKER_FILES if self.remote else ()
        sizes = {file: file.stat().st_size for x in patterns for file in self.path.glob(x)}
        grown = [file for file, size in sizes.items() if size != self._published_sizes.get(file)]
        self.publish(self.metrics, *grown)
        self._published_sizes = sizes

    def write(self, manifest: RunManifest) -> None:
        """Write run.json and config.yaml.

        In a new folder run.json comes first, since it marks the folder as a run's. Otherwise it
        comes last: if the two name different values of `out`, config.yaml is taken to be newer.
        """
        text = yaml.safe_dump(manifest.config, sort_keys=False, allow_unicode=True)
        if not (self.path / store.RUN).exists():
            write_manifest(self.path, manifest)
        write_text(self.path / "config.yaml", text)
        write_manifest(self.path, manifest)
        self.publish(self.path / store.RUN, self.path / "config.yaml")
