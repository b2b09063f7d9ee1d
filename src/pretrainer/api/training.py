"""The functions behind `train`, `finetune`, `plan`, `doctor`, `prepare` and `preview`."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pretrainer.api import Name
from pretrainer.core.cache_usage import releases_cache
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError, suggest

if TYPE_CHECKING:
    from pretrainer.training.callbacks.base import Callback
    from pretrainer.training.config import Config, ConfigSource


def load_run_config(
    config: "ConfigSource", overrides: Sequence[str], data: bool = True
) -> "Config":
    """Load a config that must have `out`, and with `data` also `data.train`."""
    from pretrainer.training.load_config import load_config

    settings = load_config(config, overrides, data=data)
    if settings.out is None:
        raise UserError("out: this key is required. Name the run's folder, as in out=runs/first")
    return settings


@releases_cache()
def train(
    config: "ConfigSource" = None, *overrides: str, callbacks: Sequence["Callback"] = ()
) -> dict[str, Any]:
    """Prepare the data, train, validate and export. Calling it again resumes.

    `config` is a Config, a mapping, a YAML file or a recipe's name; `overrides` are `key=value`.
    In a Config or a mapping, `data.train` may be a dataset, a DataFrame or a list, and `model.path`
    a model object. `callbacks` are instances of `Callback`. Under a launcher, every rank
    makes this call.
    """
    from pretrainer.parallel.launchers import report_error_once

    with report_error_once():
        settings = load_run_config(config, overrides)
    from pretrainer.training.launch import launch

    return launch(settings, callbacks)


@releases_cache()
def finetune(
    task: str,
    config: "ConfigSource" = None,
    *overrides: str,
    grid: Mapping[str, Sequence[Any]] | None = None,
    callbacks: Sequence["Callback"] = (),
) -> dict[str, Any]:
    """Fine-tune on a task. This is `train`, with `task` as the objective.

    `grid` maps config keys to the values to try. With `data.folds`, every fold is trained.
    """
    from pretrainer.objectives.config import ALIASES, OBJECTIVES, TASKS
    from pretrainer.parallel.launchers import report_error_once
    from pretrainer.training.load_config import is_override
    from pretrainer.training.sweep.folds import train_all_folds
    from pretrainer.training.sweep.grid import expand_task_alias, grid_search, plain_grid

    if is_override(config):  # it must come after the task's defaults
        config, overrides = None, (str(config), *overrides)
    with report_error_once():
        task, defaults, grid = expand_task_alias(task, grid)
        if task not in (*ALIASES, *OBJECTIVES.names()):
            raise UserError(f"There is no task {task!r}. {suggest(task, TASKS)}")
        grid = plain_grid(grid or {}, config)
        settings = load_run_config(config, [*defaults, *overrides, f"objective={task}"], not grid)
    if grid:
        return grid_search(settings, grid, callbacks)
    return train_all_folds(settings, callbacks)


@releases_cache()
def plan(
    config: "ConfigSource" = None, *overrides: str, fit: Name | None = None, **cluster: Any
) -> dict[str, Any]:
    """Estimate a run's size, memory and time, without reading its data or allocating its model.

    `cluster` takes devices, gpu, per_node, memory (GB) and teraflops. `fit` is the folder of a
    ladder, which then chooses the model's size and the learning rate, and predicts the loss.
    """
    from pretrainer.training.load_config import load_config
    from pretrainer.training.planning.gpu_specs import Cluster

    settings = load_config(config, overrides, data=False)
    machines = Cluster.parse(cluster)
    if fit is not None:
        from pretrainer.training.scaling_law.plan_with_fit import plan_with_fit

        return plan_with_fit(settings, machines, os.fspath(fit))
    from pretrainer.training.planning.estimate import estimate_run

    return estimate_run(settings, machines)


@releases_cache()
def doctor(config: "ConfigSource" = None, *overrides: str) -> dict[str, Any]:
    """Check that this machine or cluster can train, and give the fix for each failure.

    It takes a run's config, and reads no data. Under a launcher, every rank makes this call.
    """
    from pretrainer.parallel.launchers import report_error_once
    from pretrainer.training.load_config import load_config

    with report_error_once():
        settings = load_config(config, overrides, data=False)
    from pretrainer.diagnostics.run_checks import run_checks

    return run_checks(settings)


@releases_cache()
def prepare(
    config: "ConfigSource" = None, *overrides: str, save: Name | None = None
) -> dict[str, Any]:
    """Train or load the tokenizer and tokenize the data, into the cache that `train` uses.

    `save` is a folder or a URL at which to store both as a corpus, which `data.train` then takes.
    """
    from pretrainer.training.load_config import is_override, load_config

    settings = load_config(config, overrides)
    if save is not None:
        from pretrainer.training.inputs.save_corpus import save_corpus

        return save_corpus(settings, os.fspath(save))
    from pretrainer.training.inputs.corpora import prepare_data

    data = prepare_data(settings)
    data.with_options(settings)  # rejects data that the objective cannot use at any length
    # A config file may have `out` because `train` reads it too.
    given = [str(config), *overrides] if is_override(config) else overrides
    if settings.out and any(override.startswith("out=") for override in given):
        notice(
            "prepare writes nothing to `out`. The tokens are in the cache, where train finds "
            "them. To store them in a folder, use --save DIR."
        )
    return data.summary()


@releases_cache()
def preview(config: "ConfigSource" = None, *overrides: str, count: int = 3) -> dict[str, Any]:
    """Return the first `count` examples of the run."""
    if count < 1:
        raise UserError("--count: expected a number above 0.")
    from pretrainer.training.load_config import load_config

    settings = load_config(config, overrides)
    from pretrainer.training.inputs import preview

    return preview.preview(settings, count)
