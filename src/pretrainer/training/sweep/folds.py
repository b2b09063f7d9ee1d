"""Cross-validation: trains each fold as a trial, and combines the folds' results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from pretrainer.core.cache_usage import releases_cache
from pretrainer.core.console import notice
from pretrainer.core.files import write_versioned
from pretrainer.evaluation.by_source import with_sources
from pretrainer.evaluation.stacking_features import save_features, stacking_features
from pretrainer.model_io.load.locate import SEARCH, SEARCH_VERSION
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.training.callbacks.base import Callback
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import prepare_data
from pretrainer.training.launch import launch
from pretrainer.training.sweep.publishing import require_uploadable
from pretrainer.training.sweep.runner import Sweep, open_sweep
from pretrainer.training.sweep.trial import Trial, TrialResult, failure

FEATURES = "train_features.npy"
Features = dict[tuple[int, int], list[float] | None]  # by the corpus's index and the record's row


def _has_folds(config: Config) -> bool:
    return bool(config.data.folds) and config.data.fold is None


def split_into_folds(trial: Trial) -> list[Trial]:
    """Return a trial for each fold, in a subfolder of `trial`, or `trial` if it has no folds."""
    config = trial.config
    if not _has_folds(config):
        return [trial]
    return [
        Trial(
            f"{trial.name}/fold-{fold}".lstrip("/"),
            config.replace(data=config.data.replace(fold=fold)),
            trial.settings,
        )
        for fold in range(config.data.folds or 0)
    ]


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


@releases_cache()
def _write_features(configs: Sequence[Config], path: Path) -> bool:
    """Write the folds' out-of-fold features, and return whether the task has any."""
    rows = Features()
    for config in configs:
        rows |= _out_of_fold_features(config)
    return save_features([rows[key] for key in sorted(rows)], path)


def _mean_metrics(folds: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Average the metrics that every fold has, and those of each source."""
    names = [name for name in folds[0] if all(isinstance(x.get(name), float) for x in folds)]
    sources = [x.get("sources", {}) for x in folds]
    shared = [name for name in sources[0] if all(name in x for x in sources)]
    return with_sources(
        {name: fmean(x[name] for x in folds) for name in names},
        {name: _mean_metrics([x[name] for x in sources]) for name in shared},
    )


def _combine(sweep: Sweep, trial: Trial, folds: Sequence[TrialResult]) -> TrialResult:
    """Return the last fold's result with the folds' mean metrics, if all have finished."""
    folder = sweep.folder / trial.name
    trial = replace(trial, config=trial.config.replace(out=str(folder)))
    for status in ("stopped", "waiting", "failed"):
        if fold := next((x for x in folds if x.status == status), None):
            return replace(fold, trial=trial)
    if sweep.interrupted:  # the features take time, and the next command writes them
        return TrialResult(trial, "stopped")
    results = [fold.result for fold in folds if fold.result]
    scores = [result["valid"] for result in results]
    trials = [fold.trial for fold in folds]
    features = folder / FEATURES
    written = sweep.call(partial(_write_features, [x.config for x in trials], features), trials)
    names = [f"fold-{fold}" for fold in range(len(folds))]
    if folder == sweep.folder:
        sweep.files.update(chosen=names, folds=scores)
    else:
        write_versioned(
            folder / SEARCH, "search", SEARCH_VERSION, {"chosen": names, "folds": scores}
        )
    combined = {
        "valid": _mean_metrics(scores),
        "baseline": None,
        "folds": scores,
        "features": str(features) if written else None,
        "model": str(folder),
    }
    return TrialResult(trial, "finished", results[-1] | combined)


def run_with_folds(
    sweep: Sweep, trials: Sequence[Trial], after_data: Callable[[], None]
) -> list[TrialResult]:
    """Run the trials, with all of their folds side by side. Return one result for each trial."""
    runs = [run for trial in trials for run in split_into_folds(trial)]
    by_name = {result.trial.name: result for result in sweep.run(runs, after_data)}
    results = []
    for trial in trials:
        own = [by_name[run.name] for run in split_into_folds(trial)]
        results.append(_combine(sweep, trial, own) if _has_folds(trial.config) else own[0])
    return results


def cross_validate(config: Config, callbacks: Sequence[Callback]) -> dict[str, Any]:
    """Train a run for each fold, and return the last one's result with the folds' mean metrics."""
    require_uploadable(config.hub, [config], resumed=False)
    whole = Trial("", config)
    with open_sweep(config, callbacks) as sweep:
        folds = sweep.run(split_into_folds(whole))
        combined = _combine(sweep, whole, folds)
    if combined.status == "failed":
        raise failure("The cross-validation lacks a fold.", folds)
    if combined.status != "finished":
        notice("The cross-validation has not finished. The same command resumes.")
        unfinished = {"finished": False, "interrupted": sweep.interrupted}
        return (combined.result or {"valid": None, "model": None}) | unfinished
    return combined.result or {}


def train_all_folds(config: Config, callbacks: Sequence[Callback]) -> dict[str, Any]:
    """Cross-validate if the config has folds and names none of them. Otherwise train one run."""
    return cross_validate(config, callbacks) if _has_folds(config) else launch(config, callbacks)
