"""A sweep's folder, and its search.json: the base config, the trials and their stored results."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.core.config import flatten
from pretrainer.core.errors import UserError
from pretrainer.core.files import (
    DamagedFile,
    locked,
    read_versioned,
    remove_leftovers,
    remove_partial,
    user_path,
    writable_folder,
    write_versioned,
)
from pretrainer.core.objects import is_reference
from pretrainer.core.run_files import LOCK, TRIAL_LOGS
from pretrainer.core.secrets import without_url_secrets
from pretrainer.core.storage import is_remote
from pretrainer.model_io.load.locate import SEARCH, SEARCH_VERSION
from pretrainer.model_io.training_metadata import exported_step
from pretrainer.parallel.launchers import find_rank_info
from pretrainer.training.config import BUDGETS, Config
from pretrainer.training.run_dir.manifest import MAY_CHANGE
from pretrainer.training.sweep.trial import Trial, as_text

CHECKS = "checks"  # the name of the log of the checks that precede the trials


def _is_same_value(old: Any, new: Any) -> bool:
    if is_reference(old) and is_reference(new):
        return True  # each trial compares Python objects by their content
    if isinstance(old, str) and isinstance(new, str):
        return os.path.abspath(user_path(old)) == os.path.abspath(user_path(new))
    return bool(old == new)


def _differences(old: Config, new: Config, varied: Sequence[str]) -> list[str]:
    """Describe each key that would change the trials' results, unless the sweep sets it anyway."""
    ignored = [*varied]
    budgets = [f"train.{name}" for name in BUDGETS]
    if new.train.extend or {"train", *budgets} & {*varied}:
        ignored += budgets
    was, now = (flatten(without_url_secrets(config.plain())) for config in (old, new))
    return [
        f"{key} was {as_text(was.get(key))} and is {as_text(now.get(key))}"
        for key in sorted(was.keys() | now.keys())
        if not key.startswith(MAY_CHANGE)
        and not any(f"{key}.".startswith(f"{prefix}.") for prefix in ignored)
        and not _is_same_value(was.get(key), now.get(key))
    ]


def _run_state(trial: Trial, run: Path) -> list[Any]:
    """Return values that change if a trial's config does, or if its run is continued or removed."""
    try:
        run_id = store.read_run_json(run)["id"]
    except DamagedFile:
        return []
    last_step = max([exported_step(run / "model") or 0, *store.Checkpoints(run).steps()])
    return [trial.digest, run_id, last_step, (run / "model").is_dir()]


class SweepFolder:
    """The folder that a sweep's `out` names. `content` is that of its search.json."""

    def __init__(self, out: str) -> None:
        if find_rank_info() or is_remote(out):
            raise UserError(
                "A grid or data.folds needs a local `out` and no launcher. Use parallel.processes, "
                "or start each run by itself, with data.fold or its own keys."
            )
        self.path = user_path(out)
        self.tokenizers = self.path / "tokenizers"
        self.content: dict[str, Any] = {"chosen": []}
        self.is_in_use = False  # whether this command has got past its checks

    def log(self, name: str) -> Path:
        """Return the log file of a trial."""
        return self.path / TRIAL_LOGS / f"{name.replace('/', ',')}.log"

    def update(self, **fields: Any) -> None:
        """Set fields of search.json. JSON has no NaN, so such a metric is stored as null."""
        self.content |= json.loads(json.dumps(fields), parse_constant=lambda _: None)
        write_versioned(self.path / SEARCH, "search", SEARCH_VERSION, self.content)

    def store_result(self, trial: Trial, result: Mapping[str, Any]) -> None:
        entry = {"state": _run_state(trial, self.path / trial.name), "result": result}
        self.update(results=self.content.get("results", {}) | {trial.name: entry})

    def stored_result(self, trial: Trial) -> dict[str, Any] | None:
        """Return what `train` would for a finished trial, unless the trial has changed since."""
        entry = self.content.get("results", {}).get(trial.name)
        if not entry or entry["state"] != _run_state(trial, self.path / trial.name):
            return None
        result = entry["result"]
        model = str(self.path / trial.name / "model") if result["model"] else None
        return result | {"resumed_from": result["step"], "model": model}

    def _has_trained(self) -> bool:
        patterns = ("checkpoints/step-*", "model", "fold-*/checkpoints/step-*", "fold-*/model")
        return any(any(self.path.glob(f"*/{pattern}")) for pattern in patterns)

    def _remove_tokenizers(self) -> None:
        for tokenizer in self.tokenizers.glob("[0-9a-f]" * 8):
            shutil.rmtree(tokenizer)

    def _require_same_base(self, base: Config, varied: Sequence[str]) -> None:
        if not self._has_trained():  # nothing is lost by starting again
            self._remove_tokenizers()
            return
        stored = self.content.get("config")
        if stored and (changes := _differences(Config.parse(stored), base, varied)):
            raise UserError(
                f"{self.path} holds a sweep with another config: {'; '.join(changes)}. Undo the "
                "change, or name a new `out` to start another sweep."
            )

    def _remove_own_files(self, and_folder: bool) -> None:
        self._remove_tokenizers()
        for file in (self.log(CHECKS), self.path / SEARCH, self.path / LOCK):
            with suppress(OSError):
                file.unlink()
        folders = [self.tokenizers, self.path / TRIAL_LOGS]
        for folder in [*folders, self.path] if and_folder else folders:
            with suppress(OSError):
                folder.rmdir()

    @contextmanager
    def lock(self, base: Config, varied: Sequence[str]) -> Iterator[None]:
        """Hold the folder for a sweep of `base`. One that is refused leaves no files behind."""
        if (self.path / store.RUN).exists():
            raise UserError(f"out: {self.path} holds a single run. Name another folder.")
        is_new_folder = not self.path.exists()
        writable_folder(self.path, "Set `out` to a folder that you can write to.")
        busy = f"{self.path} is in use by another sweep. Wait for it, stop it, or name a new `out`."
        with locked(self.path / LOCK, busy, wait=False):
            remove_partial(self.path, SEARCH)
            remove_leftovers(self.path)
            is_new_sweep = not (self.path / SEARCH).exists()
            if is_new_sweep:
                self.update()  # it marks the folder, whose files are then not taken for data
            else:
                self.content = read_versioned(self.path / SEARCH, "search", SEARCH_VERSION)
                self._require_same_base(base, varied)
            try:
                yield
            except (UserError, KeyboardInterrupt):
                if is_new_sweep and not self.is_in_use:
                    self._remove_own_files(and_folder=is_new_folder)
                raise
