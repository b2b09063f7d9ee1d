"""Trains every combination of some keys' values, and names the best."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from math import inf, isfinite, prod
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.evaluation.by_source import metric_value
from pretrainer.evaluation.config import lower_is_better
from pretrainer.training.callbacks.base import Callback
from pretrainer.training.config import Config
from pretrainer.training.objects import store_grid
from pretrainer.training.sweep import folds, ranking
from pretrainer.training.sweep.folder import SweepFolder
from pretrainer.training.sweep.publishing import require_uploadable, upload_best
from pretrainer.training.sweep.runner import Sweep, open_sweep
from pretrainer.training.sweep.trial import (
    Trial,
    TrialResult,
    make_trial,
    quoted_name,
    require_success,
)

Grid = Mapping[str, Sequence[Any]]
SHARED_SECTIONS = ("out", "engine", "hub")  # these belong to the sweep, and not to a trial
MAX_TRIALS = 10_000
# The defaults of TencentPretrain's `classifier_grid` and `classifier_cv`.
DEFAULT_GRID: Grid = {
    "train.batch_size": [32, 64],
    "optim.lr": [3e-5, 1e-4, 3e-4],
    "train.epochs": [3, 5, 8],
}
DEFAULT_FOLDS = 5


def expand_task_alias(task: str, grid: Grid | None) -> tuple[str, list[str], Grid | None]:
    """Return the task, the default overrides and the grid that a task's name stands for."""
    if task == "classifier_cv":
        return "classifier", [f"data.folds={DEFAULT_FOLDS}"], grid
    if task == "classifier_grid":
        return "classifier", [], grid or DEFAULT_GRID
    return task, [], grid


def _numpy_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise PydanticSerializationError(type(value).__name__)


def plain_grid(grid: Grid, config: object) -> dict[str, list[Any]]:
    """Check a user's grid, and return it with JSON-like values. `config` is the user's config."""
    example = "as in 'optim.lr=[3e-5, 1e-4]'"
    if not isinstance(grid, Mapping):
        raise UserError("grid: map each key to its values, as in {'optim.lr': [3e-5, 1e-4]}.")
    lists = {}
    for key, values in grid.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping | set)
        lists[key] = list(values) if is_list else []
        if not lists[key]:
            raise UserError(f"--grid: give {key} a list of values, {example}.")
        if str(key).partition(".")[0] in SHARED_SECTIONS:
            raise UserError(f"--grid: {key} is the same for the whole sweep. Set it outside.")
    plain = {}
    for key, values in store_grid(lists, config).items():
        try:
            plain[key] = to_jsonable_python(values, fallback=_numpy_value)
        except PydanticSerializationError as error:
            raise UserError(f"--grid: {key} does not take a Python object ({error}).") from None
    return plain


def _combinations(base: Config, grid: Grid) -> list[Trial]:
    """Return a trial for each combination of values, of which no two may be the same."""
    trials: dict[str, Trial] = {}
    for values in product(*grid.values()):
        trial = make_trial(base, dict(zip(grid, values, strict=True)))
        if (twin := trials.setdefault(trial.digest, trial)) is not trial:
            raise UserError(
                f"--grid: the trials {twin.name} and {trial.name} have the same config. Remove a "
                "value that is given twice, or a key that another one overrides."
            )
    return list(trials.values())


def _with_earlier_names(trials: Sequence[Trial], base: Config, files: SweepFolder) -> list[Trial]:
    """Find the trials that the folder has under other names, such as 0.001 in place of 1e-3."""
    names = {}
    for row in files.content.get("trials", ()):
        if settings := row.get("settings"):
            with suppress(UserError):
                names[make_trial(base, settings).digest] = row["run"].partition("/")[0]
    renamed = []
    for trial in trials:
        candidates = (trial.name, names.get(trial.digest), quoted_name(trial.settings))
        found = (x for x in candidates if x and os.path.isdir(files.path / x))
        renamed.append(replace(trial, name=next(found, trial.name)))
    return renamed


def _score(result: TrialResult, metric: str) -> float | None:
    """Return a trial's value of `metric`, or None if it has none that is finite."""
    with suppress(KeyError, TypeError):
        if isfinite(score := metric_value(result.row()["valid"], metric)):
            return score
    return None


def _best(finished: Sequence[TrialResult], metric: str) -> TrialResult:
    """Return the trial with the best score. The validation loss breaks a tie."""
    sign = 1 if lower_is_better(metric) else -1

    def rank(result: TrialResult) -> tuple[float, float | None]:
        score = _score(result, metric)
        return inf if score is None else sign * score, _score(result, "loss")

    return min(finished, key=rank)


def _differences(sweep: Sweep, trials: Sequence[Trial]) -> list[str]:
    """Return what makes the losses of these trials incomparable. Folds compare by their first."""
    names = [folds.split_into_folds(trial)[0].name for trial in trials]
    return ranking.differing([sweep.conditions[name] for name in names])


def _summarize(sweep: Sweep, results: Sequence[TrialResult]) -> dict[str, Any]:
    """Return the best trial's result with the sweep's own fields, and record them."""
    finished = [result for result in results if result.status == "finished"]
    is_complete = all(result.status in ("finished", "failed") for result in results)
    metric = best = None
    if finished:
        runs = [sweep.folder / result.trial.name for result in finished]
        scores = [result.row()["valid"] for result in finished]
        differences = _differences(sweep, [result.trial for result in finished])
        metric = ranking.choose_metric(runs, scores, differences)
    rows = [x.row() | ({metric: _score(x, metric)} if metric else {}) for x in results]
    if metric and is_complete:
        best = results.index(_best(finished, metric))
    chosen = [] if best is None else [results[best].trial.name]
    sweep.record(rows, chosen if is_complete else sweep.files.content["chosen"], metric=metric)
    require_success(results)
    summary: dict[str, Any] = {
        "finished": is_complete,
        "interrupted": sweep.interrupted,
        "metric": metric,
    }
    summary |= {"settings": None, "trials": rows, "best": None}
    if best is None:
        stopped = (x.result for x in results if x.status == "stopped" and x.result)
        return next(stopped, {"valid": None, "model": None}) | summary
    summary |= {"settings": rows[best]["settings"], "best": rows[best]}
    return (results[best].result or {}) | summary


def grid_search(base: Config, grid: Grid, callbacks: Sequence[Callback]) -> dict[str, Any]:
    """Train every combination in `grid`. Return the best one's result, with a row for each."""
    if (count := prod(map(len, grid.values()))) > MAX_TRIALS:
        raise UserError(f"--grid: that makes {count:,} trials. Keep it within {MAX_TRIALS:,}.")
    trials = _combinations(base, grid)
    configs = [trial.config for trial in trials]
    ranking.require_one_metric(configs)
    with open_sweep(base, callbacks, varied=list(grid)) as sweep:
        require_uploadable(base.hub, configs, resumed=bool(sweep.files.content.get("trials")))
        trials = _with_earlier_names(trials, base, sweep.files)

        def announce() -> None:
            ranking.warn_if_incomparable(configs, _differences(sweep, trials))

        result = _summarize(sweep, folds.run_with_folds(sweep, trials, announce))
        if not result["finished"]:
            without = " without train.stop_at" if base.train.stop_at else ""
            notice(f"The sweep has not finished. The same command{without} resumes.")
        elif result["best"]:
            result["url"] = upload_best(base.hub, result["best"]["out"])
    return result
