"""Training, and the steps before it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pretrainer.core.errors import UserError, suggest

if TYPE_CHECKING:
    from pretrainer.training.config import Config, ConfigSource

USUAL_GRID: dict[str, Sequence[Any]] = {
    "train.batch_size": [32, 64],
    "optim.lr": [3e-5, 1e-4, 3e-4],
    "train.epochs": [3, 5, 8],
}


def _settings(config: "ConfigSource", overrides: Sequence[str]) -> "Config":
    from pretrainer.training.load_config import load_config

    return load_config(config, overrides)


def _with_out(settings: "Config") -> "Config":
    if settings.out is None:
        raise UserError("out: this key is required. Name the run's folder, as in out=runs/first")
    return settings


def train(config: "ConfigSource" = None, *overrides: str) -> dict[str, Any]:
    """Prepare the data, train, validate and export. Calling it again resumes.

    `config` is a Config, a mapping, a YAML file or a recipe's name; `overrides` are `key=value`.
    Under a launcher, every rank makes this call.
    """
    from pretrainer.parallel.launchers import told_once

    with told_once():
        settings = _with_out(_settings(config, overrides))
    from pretrainer.training.launch import launch

    return launch(settings)


def finetune(
    task: str,
    config: "ConfigSource" = None,
    *overrides: str,
    grid: Mapping[str, Sequence[Any]] | None = None,
) -> dict[str, Any]:
    """Like `train`, with `task` for the objective.

    `grid` gives values to try for some keys. With `data.folds`, every fold is run.
    """
    from pretrainer.objectives.config import ALIASES, OBJECTIVES, TASKS
    from pretrainer.parallel.launchers import told_once

    with told_once():
        if task in ("classifier_cv", "classifier_grid"):  # TencentPretrain's, with its defaults
            usual = ["data.folds=5"] * (task == "classifier_cv")
            grid = grid or (None if usual else USUAL_GRID)
            task, overrides = "classifier", (*usual, *overrides)
        if task not in (*ALIASES, *OBJECTIVES.names()):
            raise UserError(f"There is no task {task!r}. {suggest(task, TASKS)}")
        if any(not isinstance(x, list | tuple) or not x for x in (grid or {}).values()):
            raise UserError("--grid: give each key a list, as in 'optim.lr=[3e-5, 1e-4]'.")
        settings = _with_out(_settings(config, [*overrides, f"objective={task}"]))
    from pretrainer.training.sweep import run_all, search

    return search(settings, grid) if grid else run_all(settings)


def plan(config: "ConfigSource" = None, *overrides: str, **cluster: Any) -> dict[str, Any]:
    """Forecast a run's size, memory and time, without reading its data or allocating its model.

    `cluster` takes devices, gpu, per_node, memory (GB) and teraflops.
    """
    from pretrainer.training.load_config import load_config
    from pretrainer.training.planning.gpu_specs import Cluster

    settings, machines = load_config(config, overrides, data=False), Cluster.parse(cluster)
    from pretrainer.training.planning.estimate import estimate_run

    return estimate_run(settings, machines)


def doctor(config: "ConfigSource" = None, *overrides: str) -> dict[str, Any]:
    """Check that this machine or cluster can train, and give the fix for each failure.

    It takes a run's config, and reads no data. Under a launcher, every rank makes this call.
    """
    from pretrainer.parallel.launchers import told_once
    from pretrainer.training.load_config import load_config

    with told_once():
        settings = load_config(config, overrides, data=False)
    from pretrainer.diagnostics.run_checks import run_checks

    return run_checks(settings)


def prepare(config: "ConfigSource" = None, *overrides: str) -> dict[str, Any]:
    """Train or load the tokenizer and tokenize the data, into the cache that `train` uses."""
    settings = _settings(config, overrides)
    from pretrainer.training.inputs.corpora import prepare_data

    inputs = prepare_data(settings)
    inputs.with_options(settings)  # which checks what no length can mend
    return inputs.summary()


def preview(config: "ConfigSource" = None, *overrides: str, count: int = 3) -> dict[str, Any]:
    """Return the first `count` examples of the run."""
    if count < 1:
        raise UserError("--count: expected a number above 0.")
    settings = _settings(config, overrides)
    from pretrainer.training.inputs import preview

    return preview.preview(settings, count)
