"""The run folder: claiming it, and finding out what it already holds."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import yaml

from pretrainer.checkpoint import store
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import (
    DamagedFile,
    locked,
    read_record,
    remove_partial,
    user_path,
    writable_folder,
    write_record,
    write_text,
)
from pretrainer.training.record import RunRecord

OURS = ("config.yaml", "metrics.jsonl", "report.html", "model", "checkpoints")


def write_run(folder: Path, record: RunRecord) -> None:
    write_record(folder / store.RUN, "run", store.VERSION, record.model_dump(mode="json"))


def read_run(folder: Path) -> RunRecord:
    return RunRecord.parse(read_record(folder / store.RUN, "run", store.VERSION), f"{store.RUN}: ")


class RunFolder:
    def __init__(self, out: str) -> None:
        self.path = user_path(out)
        self.checkpoints = store.Checkpoints(self.path)
        self.metrics = self.path / "metrics.jsonl"
        self.model = self.path / "model"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out. A folder made for a run that never began is removed again."""
        new, lock = not self.path.exists(), self.path / ".lock"
        writable_folder(self.path, "Set `out` to a folder that you can write to.")
        busy = f"{self.path} is in use by another run. Wait for it, stop it, or name a new `out`."
        with locked(lock, busy, wait=False):
            try:
                remove_partial(self.path)
                remove_partial(self.checkpoints.folder)
                yield
            finally:
                with suppress(OSError):
                    if new and list(self.path.iterdir()) == [lock]:
                        lock.unlink()
                        self.path.rmdir()

    def inspect(self) -> tuple[RunRecord | None, int]:
        """Return the run that is here, if any, and its newest whole checkpoint's step, or 0."""
        step = self.checkpoints.newest() or 0
        try:
            record = read_run(self.path)
        except DamagedFile as damage:
            if step:
                notice(f"{damage} Using the checkpoint's copy.")
                return read_run(self.checkpoints.path(step)), step
            for name in (store.RUN, *OURS):
                if (self.path / name).exists():
                    raise UserError(
                        f"out: {self.path} is not a run's folder, and its {name} would be "
                        "overwritten. Name another folder, or move that away."
                    ) from None
            return None, 0
        if record.checkpointed and not step:
            raise UserError(
                f"The run in {self.path} cannot be resumed: its checkpoints are gone. Restore "
                f"{self.checkpoints.folder}, or name a new `out`."
            )
        return record, step

    def set_model_aside(self, step: int | None) -> None:
        """Keep an earlier `model/`, with whatever its user has added, under another name."""
        if self.model.exists():
            stem = f"model-step-{step}" if step else "model-old"
            names = (self.path / (f"{stem}-{n}" if n else stem) for n in count())
            aside = self.model.rename(next(name for name in names if not name.exists()))
            notice(f"The earlier model is now in {aside}")

    def write(self, record: RunRecord) -> None:
        write_run(self.path, record)
        text = yaml.safe_dump(record.config, sort_keys=False, allow_unicode=True)
        write_text(self.path / "config.yaml", text)
