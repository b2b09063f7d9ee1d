"""A run's `checkpoints/` folder: whole, verified steps, of which the newest few are kept."""

import re
from collections.abc import Callable
from pathlib import Path

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import (
    DamagedFile,
    atomic_folder,
    file_digest,
    read_record,
    remove_folder,
    write_record,
)

VERSION = 1
MANIFEST = "manifest.json"
RUN, STATE = "run.json", "state.json"
WEIGHTS, OPTIMIZER, TOKENIZER = "model.safetensors", "optimizer.safetensors", "tokenizer"


def is_checkpoint(folder: Path) -> bool:
    return (folder / WEIGHTS).exists() and (folder / STATE).exists()


def verify(folder: Path, *, weights_only: bool = False, checksums: bool = True) -> None:
    """Raise DamagedFile unless every file has the size and checksum that it was written with."""
    files = read_record(folder / MANIFEST, "checkpoint", VERSION).get("files")
    if not isinstance(files, dict) or not files.keys() >= {RUN, STATE, WEIGHTS, OPTIMIZER}:
        raise DamagedFile(f"{folder / MANIFEST} does not list every file.")
    for name, facts in files.items():
        path = folder / name
        if weights_only and name == OPTIMIZER:
            continue
        if not path.is_file():
            raise DamagedFile(f"{path} is missing.")
        size = facts.get("size") if isinstance(facts, dict) else None
        if size != path.stat().st_size or (checksums and facts != _facts(path)):
            raise DamagedFile(f"{path} does not match its recorded size and checksum.")


def _facts(path: Path) -> dict[str, int | str]:
    return {"size": path.stat().st_size, "sha256": file_digest(path)}


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def newest(self, *, weights_only: bool = False) -> int | None:
        """Return the newest whole step, if there is any, with a notice for each damaged one."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                verify(self.path(step), weights_only=weights_only)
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

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged steps after `step`, so that retention never counts them as good."""
        for later in (number for number in self.steps() if number > step):
            aside = self.folder / f"damaged-step-{later}"
            if aside.exists():
                remove_folder(aside)
            self.path(later).rename(aside)

    def save(self, step: int, write: Callable[[Path], None], keep: int) -> None:
        """Let `write` fill a folder, publish it whole, and only then delete the oldest."""
        with atomic_folder(self.path(step)) as folder:
            write(folder)
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
            files = {path.relative_to(folder).as_posix(): _facts(path) for path in paths}
            write_record(folder / MANIFEST, "checkpoint", VERSION, {"files": files})
        self.prune(keep)

    def prune(self, keep: int) -> None:
        for old in self.steps()[:-keep]:
            remove_folder(self.path(old))
