"""Finds the runs that `compare` is given, and reads what each has stored."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.config import flatten
from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError, suggest
from pretrainer.core.files import DamagedFile, read_versioned
from pretrainer.model_io.load.locate import SEARCH, SEARCH_VERSION
from pretrainer.model_io.training_metadata import read_metadata
from pretrainer.models.costs import count_inactive_parameters, count_parameters
from pretrainer.training.report.history import History, Line, finite_scores
from pretrainer.training.report.labels import short_paths
from pretrainer.training.run_dir.directory import read_manifest
from pretrainer.training.run_dir.manifest import RunManifest

POINTS_OF_ALL_RUNS = 2400  # in one chart, which bounds the size of the page
MIN_POINTS, MAX_POINTS = 60, 200  # of one run; more points are noisier, and hide the other runs
DIVERGED_STEPS = 2  # a run does not end on this many steps in a row that are not finite
_NEEDED_KEYS = {
    *("objective.name", "data.valid", "data.seq_len"),
    *("model.path", "train.steps", "validation.metric"),
}


@dataclass(eq=False)
class StoredRun:
    """A run's folder. A sweep's trial that never began has no manifest."""

    name: str
    path: Path
    manifest: RunManifest | None = None
    history: History = field(default_factory=History)
    trial: Line = field(default_factory=dict)  # its row in the sweep's search.json
    export: Line = field(default_factory=dict)  # how `model/` was trained, if that is up to date
    exported_step: int = 0  # the last step before `model/` was written

    @property
    def config(self) -> dict[str, Any]:
        return self.manifest.config if self.manifest else {}

    @property
    def step(self) -> int:
        return self.history.last["step"]

    @property
    def parameters(self) -> int | None:
        if not self.manifest:
            return None
        return self.manifest.parameters or count_parameters(self.manifest.architecture)

    @property
    def active_parameters(self) -> int | None:
        if not self.manifest or not self.parameters:
            return None
        return self.parameters - count_inactive_parameters(self.manifest.architecture)

    @cached_property
    def status(self) -> str:
        """`unfinished` covers a run that is still training, was stopped, or was killed."""
        history = self.history
        if self.export:
            return "finished"
        if self.trial.get("status") == "failed":
            return "failed"
        if not self.manifest:
            return "waiting"
        not_finite = {line["step"] for line in history.skipped if _has_failed(line)}
        if not_finite >= set(range(self.step - DIVERGED_STEPS + 1, self.step + 1)):
            return "diverged"
        # The last validation comes after the last step, and may be cut short.
        is_scored = self.step in history.validations or not history.validations
        return (
            "finished" if self.step == self.config["train"]["steps"] and is_scored else "unfinished"
        )

    @property
    def scores(self) -> Line:
        """The exported model's validation metrics, or else those that were logged last."""
        if self.export.get("valid"):
            exported = finite_scores(self.export["valid"])
            return {name: x for name, x in exported.items() if not name.startswith("by_")}
        return self.history.last_validation

    @property
    def scored_step(self) -> int | None:
        if self.export.get("valid"):
            return self.export["step"]
        return max(self.history.validations, default=None)


def _has_failed(line: Line) -> bool:
    """Return whether a step's loss or gradient was not finite, other than by fp16's scaling."""
    return line.get("skip_reason") == "not_finite" or line["loss"] is None


def _is_trial(row: Any) -> bool:
    name = row.get("run") if isinstance(row, dict) else None
    return isinstance(name, str) and name not in ("", ".", "..") and "/" not in name


def _trials(folder: Path) -> dict[str, Line]:
    if not storage.is_file(folder / SEARCH):
        return {}
    rows = read_versioned(folder / SEARCH, "search", SEARCH_VERSION).get("trials", [])
    if not isinstance(rows, list) or not all(map(_is_trial, rows)):
        raise DamagedFile(f"{folder / SEARCH} is damaged. Name the trials' folders instead.")
    return {row["run"]: row for row in rows}


def _is_run(folder: Path) -> bool:
    return storage.is_file(folder / store.RUN) and not store.is_checkpoint(folder)


def _runs_within(folder: Path) -> Iterator[tuple[Path, Line]]:
    """Yield the runs in a folder, and those of any sweep in it, each with its row as a trial."""
    trials = _trials(folder)
    for name in dict.fromkeys([*trials, *storage.list_names(folder)]):
        child, trial = folder / name, trials.get(name, {})
        if _is_run(child):
            yield child, trial
            continue
        is_sweep = storage.is_folder(child) and (trial or storage.is_file(child / SEARCH))
        if is_sweep and (inner := list(_runs_within(child))):
            yield from inner
        elif trial.get("status", "finished") != "finished":
            yield child, trial


def _not_a_run(name: str, path: Path) -> UserError:
    fix = "Name the `out` of a run or of a sweep."
    if not storage.exists(path):
        if storage.is_folder(path.parent):
            siblings = [str(path.with_name(x)) for x in storage.list_names(path.parent)]
            fix = suggest(path, siblings, fix)
        return UserError(f"{name} does not exist. {fix}")
    for parent in list(path.absolute().parents)[:2]:
        if _is_run(parent):
            return UserError(f"{name} is only a part of a run, without its log. Name {parent}.")
    return UserError(f"{name} is not a run's folder, and holds no runs. {fix}")


def _find(name: str) -> list[tuple[Path, Line]]:
    if not name:
        raise UserError("A run's name is empty. Name the `out` of a run or of a sweep.")
    path = storage.locate(name)
    if _is_run(path):
        return [(path, {})]
    if storage.is_folder(path) and (runs := list(_runs_within(path))):
        return runs
    raise _not_a_run(name, path)


def _read(run: StoredRun, max_points: int) -> None:
    """Fill in a run from its folder."""
    if run.trial and not _is_run(run.path):
        return
    try:
        run.manifest = read_manifest(run.path)
    except UserError as error:
        raise UserError(f"Cannot read the run {run.path}: {error}") from None
    if missing := _NEEDED_KEYS - flatten(run.config).keys():
        raise DamagedFile(f"{run.path / store.RUN} lacks {min(missing)}. Restore it.")
    run.history = History.read(run.path / "metrics.jsonl", max_points)
    try:
        training = read_metadata(run.path / "model")["training"]
    except (DamagedFile, KeyError):
        return
    # An export before the last step is that of an early stop, unless the run has been extended.
    steps = run.config["train"]["steps"]
    can_stop_early = run.config["validation"].get("patience") is not None
    run.exported_step = training.get("last_step", training["step"])
    if run.exported_step == run.step and (run.step == steps or can_stop_early):
        run.export = training


def read_runs(names: Sequence[str]) -> list[StoredRun]:
    """Read each run once, in the order given. A sweep's folder stands for its trials."""
    found: dict[str, tuple[Path, Line]] = {}
    for name in names:
        for path, trial in _find(name):
            key = str(path) if storage.is_remote(path) else os.path.realpath(path)
            if trial or key not in found:
                found[key] = path, trial
    short = short_paths([str(path) for path, _ in found.values()])
    runs = [StoredRun(short[str(path)], path, trial=trial) for path, trial in found.values()]
    max_points = min(MAX_POINTS, max(MIN_POINTS, math.ceil(POINTS_OF_ALL_RUNS / len(runs))))
    with Progress("Reading", len(runs)) as progress:
        for done, run in enumerate(runs, 1):
            _read(run, max_points)
            progress.update(done)
    return runs
