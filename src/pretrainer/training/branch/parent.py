"""Finds and reads the checkpoint that a branch starts from. Nothing here writes to the parent."""

import json
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import DamagedFile, read_versioned
from pretrainer.model_io.load.locate import selected_runs
from pretrainer.optim.lr_phases import lr_at
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.training.run_dir.directory import METRICS, read_manifest
from pretrainer.training.run_dir.manifest import RunManifest

T = TypeVar("T")

MAX_ATTEMPTS = 20  # at reading the newest checkpoint of a run that keeps replacing it
MAX_LISTED_STEPS = 10
_KEEP = "checkpoint.keep_every=N keeps every Nth step's checkpoint."


def locate(name: str) -> Path:
    """Return the absolute path that CHECKPOINT names. For a sweep, that is its best run."""
    runs = selected_runs(name)
    if len(runs) != 1:
        raise UserError(f"{name} holds several runs. Name the one to branch from.")
    path = storage.locate(runs[0])
    if not storage.is_remote(path):
        path = path.resolve()
    return path.parent if path.name == "checkpoints" and _is_run(path.parent) else path


def _is_run(folder: Path) -> bool:
    return storage.is_file(folder / store.RUN) and not storage.is_file(folder / store.STATE)


def run_of(path: Path) -> Path | None:
    """Return the run folder that `path` is, or whose checkpoint, weights or export it is."""
    folders = [path, path.parent]
    if path.parent.name in ("checkpoints", "weights"):
        folders.append(path.parent.parent)
    return next(filter(_is_run, folders), None)


def require_outside(out: str, path: Path) -> None:
    """Raise if the branch would be written into its parent."""
    target, parent = storage.locate(out), run_of(path) or path
    if not storage.is_remote(target):
        target = target.resolve()
    if f"{target}{os.sep}".startswith(f"{parent}{os.sep}") or f"{target}/".startswith(f"{parent}/"):
        raise UserError(
            f"out: {out} is {'' if target == parent else 'inside '}the parent, which a branch "
            "never changes. Name a folder beside it."
        )


def _describe_checkpoints(run: Path) -> str:
    checkpoints = store.Checkpoints(run)
    if not (steps := checkpoints.steps()):
        return f"{run} has no checkpoint."
    listed = ", ".join(f"step-{step}" for step in steps[-MAX_LISTED_STEPS:])
    more = "..., " if len(steps) > MAX_LISTED_STEPS else ""
    return f"Name one of the checkpoints in {checkpoints.folder}: {more}{listed}."


def not_a_checkpoint(path: Path) -> UserError:
    """Return the error that says what `path` is instead, and what to name."""
    run, quoted = run_of(path), shlex.quote(str(path))
    if not storage.exists(path):
        if run:
            return UserError(f"{path} does not exist. {_describe_checkpoints(run)} {_KEEP}")
        return UserError(f"{path} does not exist. Name a run's folder, or one of its checkpoints.")
    if storage.is_file(path / "trainer_state.json"):
        return UserError(
            f"{path} is a transformers Trainer's checkpoint. Take its run over first, with "
            f"`pretrainer train {quoted} ...`."
        )
    fix = _describe_checkpoints(run) if run else "Name a run's folder, or one of its checkpoints."
    if not (store.is_checkpoint(path) or storage.is_file(path / "config.json")):
        return UserError(f"{path} is not a checkpoint. {fix}")
    return UserError(
        f"{path} holds only weights, and a branch also needs the optimizer's state. {fix} To start "
        f"a new run from these weights, use `pretrainer train model.path={quoted} ...`."
    )


def _has_optimizer_state(folder: Path) -> bool:
    if not store.is_checkpoint(folder):
        return False
    return any(name.startswith(store.OPTIMIZER) for name in storage.list_names(folder))


def _use_newest(run: Path, use: Callable[[Path], T], comm: Comm) -> T:
    checkpoints = store.Checkpoints(run)
    damaged: dict[int, DamagedFile] = {}
    for _ in range(MAX_ATTEMPTS):
        steps = [step for step in comm.broadcast_object(checkpoints.steps) if step not in damaged]
        if not steps and damaged:
            raise UserError(
                f"Every checkpoint in {checkpoints.folder} is damaged: {damaged[min(damaged)]} "
                "Restore one from a copy."
            )
        if not steps:
            raise UserError(f"{run} has no checkpoint yet. Let it train until it saves one.")
        try:
            return use(checkpoints.path(steps[-1]))
        except DamagedFile as damage:
            if steps[-1] in comm.broadcast_object(checkpoints.steps):  # or it was just pruned
                notice(f"Checkpoint step-{steps[-1]} is damaged: {damage} Trying the one before.")
                damaged[steps[-1]] = damage
    raise UserError(f"{run} replaces its checkpoints faster than they can be read. {_KEEP}")


def use_checkpoint(path: Path, use: Callable[[Path], T], comm: Comm = SINGLE_PROCESS) -> T:
    """Return `use` of the checkpoint at `path`, or of the newest intact one if that is a run.

    `use` raises DamagedFile on all ranks if a file is damaged, or has been pruned meanwhile.
    """
    if comm.broadcast_object(lambda: _is_run(path)):
        return _use_newest(path, use, comm)
    if not comm.broadcast_object(lambda: _has_optimizer_state(path)):
        raise not_a_checkpoint(path)
    try:
        return use(path)
    except DamagedFile as damage:
        if not storage.is_file(path / store.MANIFEST) and not store.is_checkpoint(path):
            raise not_a_checkpoint(path) from None
        run = run_of(path)
        fix = _describe_checkpoints(run) if run else "Restore it from a copy."
        raise UserError(f"The checkpoint is damaged: {damage} {fix}") from None


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Return the fields of a checkpoint's `TrainerState`, without importing torch."""
    return read_versioned(checkpoint / store.STATE, "state", store.VERSION)


def parent_manifest(checkpoint: Path, step: int, run: Path | None) -> RunManifest:
    """Return the manifest that says how the parent went on from this checkpoint.

    The run's own is newer, and knows of a later extension. Release 0.2 stretched the schedule of
    an extended run backwards too, and then only the checkpoint's copy has its learning rate.
    """
    saved = read_manifest(checkpoint)
    if run:
        with suppress(DamagedFile):
            current = read_manifest(run)
            same_lr = lr_at(current.lr_history, step) == lr_at(saved.lr_history, step)
            if same_lr and current.architecture == saved.architecture:
                return current
    return saved


def read_history(run: Path | None, step: int) -> str:
    """Return the lines of a run's metrics.jsonl through `step`, or nothing if it has none."""
    if run is None or not storage.is_file(file := run / METRICS):
        return ""
    kept = []
    for line in storage.retry_remote(file, file.read_bytes).splitlines():
        with suppress(ValueError, KeyError, TypeError):  # the last line may be half written
            if json.loads(line)["step"] <= step:
                kept.append(f"{line.decode()}\n")
    return "".join(kept)
