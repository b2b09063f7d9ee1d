"""Training, and the steps before it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pretrainer.core.errors import UserError

if TYPE_CHECKING:
    from pretrainer.training.config import Config, ConfigSource


def _settings(config: "ConfigSource", overrides: Sequence[str]) -> "Config":
    from pretrainer.training.config import load_config

    return load_config(config, overrides)


def train(config: "ConfigSource" = None, *overrides: str) -> dict[str, Any]:
    """Prepare the data, train, validate and export. Calling it again resumes.

    `config` is a Config, a mapping, a YAML file or a recipe's name; `overrides` are `key=value`.
    Under a launcher, every rank makes this call.
    """
    from pretrainer.parallel.launchers import told_once

    with told_once():
        settings = _settings(config, overrides)
        if settings.out is None:
            raise UserError(
                "out: this key is required. Name the run's folder, as in out=runs/first"
            )
    from pretrainer.training.launch import launch

    return launch(settings)


def plan(config: "ConfigSource" = None, *overrides: str, **cluster: Any) -> dict[str, Any]:
    """Forecast a run's size, memory and time, without reading its data or allocating its model.

    `cluster` takes devices, gpu, per_node, memory (GB) and teraflops.
    """
    from pretrainer.training.clusters import Cluster
    from pretrainer.training.config import load_config

    settings, machines = load_config(config, overrides, data=False), Cluster.parse(cluster)
    from pretrainer.training.forecast import forecast

    return forecast(settings, machines)


def prepare(config: "ConfigSource" = None, *overrides: str) -> dict[str, Any]:
    """Train or load the tokenizer and tokenize the data, into the cache that `train` uses."""
    settings = _settings(config, overrides)
    from pretrainer.training.inputs import load_inputs

    inputs = load_inputs(settings)
    inputs.with_options(settings)  # which checks what no length can mend
    return inputs.summary()


def preview(config: "ConfigSource" = None, *overrides: str, count: int = 3) -> dict[str, Any]:
    """Return the first `count` examples of the run."""
    settings = _settings(config, overrides)
    from pretrainer.training import preview

    return preview.preview(settings, count)
