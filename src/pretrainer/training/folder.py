"""The run folder: claiming it, and finding out what it already holds."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path

import yaml

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import (
    PARTIAL,
    DamagedFile,
    cache_folder,
    locked,
    remove_leftovers,
    sync,
    value_digest,
    writable_folder,
    write_record,
    write_text,
)
from pretrainer.hf.stamp import STAMP
from pretrainer.parallel.team import ALONE, Team
from pretrainer.training.record import RunRecord

OURS = ("config.yaml", "metrics.jsonl", "report.html", "model", "checkpoints", "weights")
SLOWEST_DISK = 65.0  # seconds for which NFS may hide a new file from other machines


def write_run(folder: Path, record: RunRecord) -> None:
    write_record(folder / store.RUN, "run", store.RUN_VERSION, record.model_dump(mode="json"))


def read_run(folder: Path) -> RunRecord:
    return RunRecord.parse(store.stored_run(folder), f"{store.RUN}: ")


class RunFolder:
    """For a run on an object store, `path` is a working folder whose files are published there."""

    def __init__(self, out: str) -> None:
        self.home = self.path = storage.locate(out)
        self.remote = storage.is_remote(self.home)
        if self.remote:
            self.path = cache_folder("runs") / value_digest(str(self.home)) / self.home.name
        self.checkpoints = store.Checkpoints(self.home)
        self.metrics = self.path / "metrics.jsonl"
        self.model, self.weights = self.home / "model", self.path / "weights"

    def _fetch(self) -> None:
        try:
            with storage.reaching(self.home):
                (probe := self.home / f"{PARTIAL}probe").write_bytes(b"")
                storage.remove_file(probe)
                for name in (store.RUN, "config.yaml", self.metrics.name):
                    (self.path / name).unlink(missing_ok=True)
                    if storage.is_file(self.home / name):
                        (self.path / name).write_bytes((self.home / name).read_bytes())
        except OSError as error:
            raise UserError(
                f"out: cannot write to {self.home}: {error.strerror}. Check the bucket and your "
                "credentials."
            ) from None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other runs out. A folder made for a run that never began is removed again."""
        new, lock = not self.path.exists(), self.path / ".lock"
        writable_folder(self.path, "Set `out` to a folder that you can write to.")
        busy = f"{self.home} is in use by another run. Wait for it, stop it, or name a new `out`."
        with locked(lock, busy, wait=False):
            try:
                remove_leftovers(self.path)
                if self.remote:
                    self._fetch()
                else:
                    remove_leftovers(self.checkpoints.folder)
                    remove_leftovers(self.weights)
                yield
            finally:
                with suppress(OSError):
                    if new and list(self.path.iterdir()) == [lock]:
                        lock.unlink()
                        self.path.rmdir()

    def _require_shared(self, team: Team) -> None:
        mark = self.path / team.from_leader(lambda: f"{PARTIAL}{os.urandom(8).hex()}")
        team.from_leader(mark.touch)
        deadline = time.monotonic() + SLOWEST_DISK
        while not mark.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        seen = team.gather(mark.exists())
        team.from_leader(mark.unlink)
        if not all(seen):
            raise UserError(
                f"out: rank {seen.index(False)} does not see the {self.path} that rank 0 does. "
                "Name a folder on a disk that all machines share, or a URL such as s3://BUCKET/run."
            )

    @contextmanager
    def claimed(self, team: Team) -> Iterator[None]:
        with self._locked() if team.leads else nullcontext():
            if team.size > 1 and not self.remote:
                with team.patiently():
                    self._require_shared(team)
            yield

    def _record(self, step: int) -> RunRecord | None:
        try:
            record = read_run(self.home)
        except DamagedFile as damage:
            if step:
                notice(f"{damage} Using the checkpoint's copy.")
                return read_run(self.checkpoints.path(step))
            for name in (store.RUN, *OURS):
                if (self.home / name).exists():
                    raise UserError(
                        f"out: {self.home} is not a run's folder, and its {name} would be "
                        "overwritten. Name another folder, or move that away."
                    ) from None
            return None
        if record.checkpointed and not step:
            raise UserError(
                f"The run in {self.home} cannot be resumed: its checkpoints are gone. Restore "
                f"{self.checkpoints.folder}, or name a new `out`."
            )
        return record

    def inspect(self, team: Team = ALONE) -> tuple[RunRecord | None, int]:
        """Return the run that is here, if any, and its newest whole checkpoint's step, or 0."""
        with storage.reaching(self.home):
            step = self.checkpoints.newest(team) or 0
            found = team.from_leader(
                lambda: (x := self._record(step)) and x.model_dump(mode="json")
            )
        return found and RunRecord.parse(found), step

    def keep_weights(self, step: int, replace: bool = True) -> None:
        kept = self.weights / (checkpoint := self.checkpoints.path(step)).name
        if replace or not kept.exists():
            store.link_weights(checkpoint, kept)

    def set_model_aside(self, step: int | None) -> None:
        """Keep an earlier `model/`, with whatever its user has added, under another name."""
        if self.model.exists():
            stem = f"model-step-{step}" if step else "model-old"
            names = (self.home / (f"{stem}-{n}" if n else stem) for n in count())
            storage.rename(self.model, aside := next(x for x in names if not x.exists()), STAMP)
            notice(f"The earlier model is now in {aside}")

    def publish(self, *files: Path) -> None:
        """Make files of the working folder last, in this order."""
        for file in files:
            if self.remote:
                storage.upload(file, self.home / file.relative_to(self.path).as_posix())
            else:
                sync(file)

    def write(self, record: RunRecord) -> None:
        write_run(self.path, record)
        text = yaml.safe_dump(record.config, sort_keys=False, allow_unicode=True)
        write_text(self.path / "config.yaml", text)
        self.publish(self.path / store.RUN, self.path / "config.yaml")
