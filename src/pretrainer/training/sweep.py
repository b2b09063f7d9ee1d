"""Trains several runs in one folder: a grid search, or the folds of a cross-validation."""

import json
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote

from pretrainer.checkpoint import store
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path, write_versioned
from pretrainer.core.storage import is_remote
from pretrainer.evaluation.config import lower_is_better
from pretrainer.evaluation.stacking_features import save_features, stacking_features
from pretrainer.model_io.load.locate import SEARCH, SEARCH_VERSION
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.parallel.launchers import find_rank_info
from pretrainer.training.callbacks.base import Callback
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import prepare_data
from pretrainer.training.launch import launch
from pretrainer.training.load_config import load_config

FEATURES = "train_features.npy"
Features = dict[tuple[int, int], list[float] | None]  # by the corpus's index and the record's row
Grid = Mapping[str, Sequence[Any]]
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


def _sweep_folder(config: Config) -> Path:
    if find_rank_info() or is_remote(str(config.out)):
        raise UserError(
            "A grid or data.folds needs a local `out` and no launcher. Use parallel.processes, or "
            "start each run by itself, with data.fold or its own keys."
        )
    folder = user_path(str(config.out))
    if (folder / store.RUN).exists():
        raise UserError(f"out: {folder} holds a single run. Name another folder.")
    return folder


def _out_of_fold_features(config: Config) -> Features:
    """Return a finished fold's predictions for its validation records, as features for stacking."""
    from pretrainer.evaluation.load_objective import SavedObjective
    from pretrainer.evaluation.task_metrics import predict_dataset

    fold = SavedObjective(find_model(str(config.out)), config.data, {})
    device = config.train.device
    task: Any = fold.objective
    model = fold.load_model(device)
    data = prepare_data(config, task.processor, resumed=True, quiet=True)
    result = Features()
    for index, corpus in enumerate(data.train):
        dataset: Any = corpus.held_out
        predictions = predict_dataset(model, task, dataset, fold.batch_size(dataset, device))
        for row, prediction in zip(dataset.rows, predictions, strict=True):
            result[index, row] = stacking_features(prediction)
    return result


def cross_validate(config: Config, callbacks: Sequence[Callback]) -> dict[str, Any]:
    """Train a run for each fold, and return the last one's result with the folds' mean metrics."""
    folder = _sweep_folder(config)
    names = [f"fold-{fold}" for fold in range(config.data.folds or 0)]
    folds = []
    rows = Features()
    for fold, name in enumerate(names):
        notice(f"Fold {fold + 1} of {len(names)}")
        fold_config = config.replace(out=str(folder / name), data=config.data.replace(fold=fold))
        result = launch(fold_config, callbacks)
        if not result["finished"]:
            return result
        folds.append(result["valid"])
        rows |= _out_of_fold_features(fold_config)
    written = save_features([rows[key] for key in sorted(rows)], folder / FEATURES)
    write_versioned(folder / SEARCH, "search", SEARCH_VERSION, {"chosen": names, "folds": folds})
    metrics = [name for name, value in folds[0].items() if isinstance(value, float)]
    return result | {
        "valid": {name: fmean(scores[name] for scores in folds) for name in metrics},
        "folds": folds,
        "features": str(folder / FEATURES) if written else None,
        "model": str(folder),
    }


def train_all_folds(config: Config, callbacks: Sequence[Callback]) -> dict[str, Any]:
    """Cross-validate if the config has folds and names none of them. Otherwise train one run."""
    if config.data.folds and config.data.fold is None:
        return cross_validate(config, callbacks)
    return launch(config, callbacks)


def _validation_metric(run: Path) -> str:
    run = run if (run / store.RUN).exists() else run / "fold-0"
    return store.read_run_json(run)["config"]["validation"]["metric"]


def _overrides(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in settings.items()]


def grid_search(config: Config, grid: Grid, callbacks: Sequence[Callback]) -> dict[str, Any]:
    """Train every combination in `grid`. Return the best one's result, and each trial's score."""
    folder = _sweep_folder(config)
    combinations = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    # All configs are loaded first, so that a wrong value fails before any training.
    configs = [load_config(config, _overrides(settings)) for settings in combinations]
    trials = []
    results: list[dict[str, Any]] = []
    for settings, trial in zip(combinations, configs, strict=True):
        name = ",".join(f"{key}={quote(str(x), safe='')}" for key, x in settings.items())
        notice(f"Trial {len(results) + 1} of {len(combinations)}: {name}")
        result = train_all_folds(trial.replace(out=str(folder / name)), callbacks)
        if not result["finished"]:
            return result
        if not result["valid"]:
            raise UserError(
                "A grid is judged on validation data, and there is none. Set data.valid."
            )
        metric = _validation_metric(folder / name)
        results.append(result)
        trials.append({"run": name, "settings": settings, metric: result["valid"][metric]})
    sign = 1 if lower_is_better(metric) else -1
    best = min(
        range(len(trials)), key=lambda n: (sign * trials[n][metric], results[n]["valid"]["loss"])
    )
    content = {"chosen": [trials[best]["run"]], "trials": trials}
    write_versioned(folder / SEARCH, "search", SEARCH_VERSION, content)
    notice(f"The best {metric} is {trials[best][metric]:.4g}, with {trials[best]['run']}")
    return results[best] | {"settings": combinations[best], "trials": trials}
