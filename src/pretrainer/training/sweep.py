"""Several runs in one folder: each setting of a grid, or each fold of a cross-validation."""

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
from pretrainer.core.files import user_path, write_record
from pretrainer.evaluation.config import better_low
from pretrainer.evaluation.load_objective import SavedObjective
from pretrainer.evaluation.stacking_features import features, save_features
from pretrainer.model_io.load.locate import SEARCH, SEARCH_VERSION
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.parallel.launchers import find_rank_info
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import prepare_data
from pretrainer.training.launch import launch
from pretrainer.training.load_config import load_config

FEATURES = "train_features.npy"
Rows = dict[tuple[int, int], list[float] | None]


def _folder(config: Config) -> Path:
    if find_rank_info() or "://" in str(config.out):
        raise UserError(
            "A grid or data.folds needs a local `out` and no launcher. Use parallel.processes, or "
            "start each run by itself, with data.fold or its own keys."
        )
    if ((folder := user_path(str(config.out))) / store.RUN).exists():
        raise UserError(f"out: {folder} holds a single run. Name another folder.")
    return folder


def _out_of_fold(config: Config) -> Rows:
    """Return the features of a finished fold's held-out records, by their corpus and row."""
    from pretrainer.evaluation.task_metrics import predictions_for

    fitted, device = (
        SavedObjective(find_model(str(config.out)), config.data, {}),
        config.train.device,
    )
    task: Any = fitted.objective
    found, placed = Rows(), fitted.placed(device)
    for number, part in enumerate(
        prepare_data(config, task.tokenizer, resumed=True, quiet=True).train
    ):
        records: Any = part.held_out
        answers = predictions_for(placed, task, records, fitted.batch_size(records, device))
        found |= {(number, x): features(y) for x, y in zip(records.rows, answers, strict=True)}
    return found


def cross_validate(config: Config) -> dict[str, Any]:
    folder, results, rows = _folder(config), [], Rows()
    names = [f"fold-{fold}" for fold in range(config.data.folds or 0)]
    for fold, name in enumerate(names):
        notice(f"Fold {fold + 1} of {len(names)}")
        own = config.replace(out=str(folder / name), data=config.data.replace(fold=fold))
        results.append(launch(own))
        if not results[-1]["finished"]:
            return results[-1]
        rows |= _out_of_fold(own)
    written = save_features([rows[key] for key in sorted(rows)], folder / FEATURES)
    each = [result["valid"] for result in results]
    mean = {key: fmean(x[key] for x in each) for key, x in each[0].items() if isinstance(x, float)}
    write_record(folder / SEARCH, "search", SEARCH_VERSION, {"chosen": names, "folds": each})
    found = {"valid": mean, "folds": each, "features": str(folder / FEATURES) if written else None}
    return results[-1] | found | {"model": str(folder)}


def run_all(config: Config) -> dict[str, Any]:
    return (
        cross_validate(config) if config.data.folds and config.data.fold is None else launch(config)
    )


def _metric(run: Path) -> str:
    run = run if (run / store.RUN).exists() else run / "fold-0"
    return store.stored_run(run)["config"]["validation"]["metric"]


def search(config: Config, grid: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Return the best trial's result, with a line for every trial."""
    folder, trials = _folder(config), []
    settings = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    configs = [
        load_config(
            config, [f"{k}={x if isinstance(x, str) else json.dumps(x)}" for k, x in own.items()]
        )
        for own in settings
    ]
    results: list[dict[str, Any]] = []
    for own, trial in zip(settings, configs, strict=True):
        name = ",".join(f"{key}={quote(str(x), safe='')}" for key, x in own.items())
        notice(f"Trial {len(results) + 1} of {len(settings)}: {name}")
        results.append(result := run_all(trial.replace(out=str(folder / name))))
        if not result["finished"]:
            return result
        if not result["valid"]:
            raise UserError("A grid is judged on held-out data, and there is none. Set data.valid.")
        metric = _metric(folder / name)
        trials.append({"run": name, "settings": own, metric: result["valid"][metric]})
    sign = 1 if better_low(metric) else -1
    best = min(
        range(len(trials)), key=lambda n: (sign * trials[n][metric], results[n]["valid"]["loss"])
    )
    content = {"chosen": [trials[best]["run"]], "trials": trials}
    write_record(folder / SEARCH, "search", SEARCH_VERSION, content)
    notice(f"The best {metric} is {trials[best][metric]:.4g}, with {trials[best]['run']}")
    return results[best] | {"settings": settings[best], "trials": trials}
