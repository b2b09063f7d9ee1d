"""Chooses a metric by which a grid's trials can be compared, if there is one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.core.console import notice, warn
from pretrainer.core.errors import UserError, suggest
from pretrainer.core.files import value_digest
from pretrainer.evaluation.by_source import split_metric
from pretrainer.objectives.config import OBJECTIVES, validation_options
from pretrainer.training.callbacks.base import Callback, RunContext
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import PreparedData

BITS = "bits_per_byte"
AFTER_EXPORT = ("wer", "cer")  # a speech model gets these metrics only at its end


def loss_conditions(config: Config, data: PreparedData) -> dict[str, Any]:
    """Return what gives a run's validation loss its meaning, by the names that users know."""
    objective = OBJECTIVES[config.objective.name]
    options = validation_options(config.objective.options().model_dump(mode="json"))
    conditions = {"objective": config.objective.name}
    conditions |= {f"objective.{name}": value for name, value in options.items()}
    if objective.decoder or not objective.is_task:  # other tasks have a loss for each record
        processor = data.processor
        codebook = processor.image_tokenizer and processor.image_tokenizer.codebook.digest
        conditions["the tokenizer"] = value_digest(processor.fingerprints, codebook)
    return conditions


def differing(conditions: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the names of the conditions that are not the same for all trials."""
    names = [name for name in conditions[0] if all(name in other for other in conditions)]
    return [name for name in names if any(x[name] != conditions[0][name] for x in conditions)]


def require_one_metric(configs: Sequence[Config]) -> None:
    if len({config.validation.metric for config in configs}) > 1:
        raise UserError("validation.metric: it ranks the trials, so they must share it. Set one.")


def _require_metric(name: str, metrics: Mapping[str, Any]) -> None:
    if name not in metrics:
        choices = [other for other, value in metrics.items() if isinstance(value, float)]
        raise UserError(f"validation.metric: there is no {name}. {suggest(name, choices)}")


class MetricCheck(Callback):
    """Ends a trial at its validation of step 0, if the metric that is to rank it does not exist.

    This is for the objectives whose metrics the sweep's checks cannot foresee.
    """

    def on_validation(self, run: RunContext, step: int, metrics: Mapping[str, Any]) -> None:
        source, name = split_metric(run.config.validation.metric)
        if source is None and name not in AFTER_EXPORT:  # a run checks a source's metric itself
            _require_metric(name, metrics)


def _incomparable(differences: Sequence[str]) -> str:
    return (
        f"the trials differ in {' and '.join(differences)}, so their losses measure different "
        "things, and none is named the best. Compare their models on a task, or name a "
        "validation.metric that means the same for all."
    )


def warn_if_incomparable(configs: Sequence[Config], differences: Sequence[str]) -> None:
    """Say before the training that it will not name a best trial."""
    from pretrainer.objectives.lm import LanguageModeling

    objectives = [OBJECTIVES[config.objective.name] for config in configs]
    has_other_metric = all(x.is_task or issubclass(x, LanguageModeling) for x in objectives)
    if differences and configs[0].validation.metric == "auto" and not has_other_metric:
        warn(_incomparable(differences))


def _resolved_config(run: Path) -> dict[str, Any]:
    return store.read_run_json(run if (run / store.RUN).exists() else run / "fold-0")["config"]


def choose_metric(
    runs: Sequence[Path], scores: Sequence[Mapping[str, Any]], differences: Sequence[str]
) -> str | None:
    """Return the metric that ranks these finished runs, or warn and return None.

    `scores` are their validation metrics. Bits per byte take the place of a loss per token that
    the runs do not define alike, since they measure the same text whatever the tokenizer.
    """
    configs = [_resolved_config(run) for run in runs]
    metric = configs[0]["validation"]["metric"]
    if any(config["validation"]["metric"] != metric for config in configs):
        warn(_incomparable(["their metric"]))
        return None
    source, name = split_metric(metric)
    is_language_model = all(BITS in valid for valid in scores)
    if differences and name.startswith(("loss", "perplexity")):
        if not is_language_model:
            warn(_incomparable(differences))
            return None
        notice(f"The trials differ in {' and '.join(differences)}, so {BITS} ranks them.")
        return metric.removesuffix(name) + BITS
    for valid in scores if source is None else ():
        _require_metric(name, valid)
    if not is_language_model and not OBJECTIVES[configs[0]["objective"]["name"]].is_task:
        if len({config["data"]["seq_len"] for config in configs}) > 1:
            differences = [*differences, "data.seq_len"]
        if differences:
            warn(
                f"the trials differ in {' and '.join(differences)}, so each was validated on its "
                f"own examples from the same data. A small gap in {metric} may be due to that."
            )
    return metric
