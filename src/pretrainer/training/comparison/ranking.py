"""Decides which runs' validation scores measure the same thing, and ranks only those."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pretrainer.evaluation.by_source import split_metric
from pretrainer.evaluation.config import lower_is_better
from pretrainer.objectives.config import TASKS, validation_options
from pretrainer.training.comparison.stored_runs import StoredRun
from pretrainer.training.report.history import score

# Both validate by the next token's cross-entropy, whatever their options are.
_LANGUAGE_MODELS = ("lm", "distill")


@dataclass(frozen=True)
class Group:
    """Runs whose values of `metric` can be compared."""

    runs: list[StoredRun]

    @cached_property
    def mixes_tokenizers(self) -> bool:
        return not all(_same_tokens(self.runs[0], run) for run in self.runs)

    @cached_property
    def metric(self) -> str:
        metric = _metric(self.runs[0])
        if _judges_answers(self.runs[0]):
            return metric
        if any(_metric(run) != metric for run in self.runs):
            metric = "loss"
        if self.mixes_tokenizers:
            return metric.removesuffix(split_metric(metric)[1]) + "bits_per_byte"
        return metric

    def value(self, run: StoredRun) -> float | None:
        """Return a finished run's score. Other runs have scored only a subset of the data."""
        return score(run.scores, *metric_path(self.metric)) if run.status == "finished" else None

    def rank(self, run: StoredRun) -> int | None:
        """Return a run's place from 1, or None if there is no other score to rank it against."""
        values = [value for other in self.runs if (value := self.value(other)) is not None]
        own = self.value(run)
        if own is None or len(values) < 2:
            return None
        if lower_is_better(self.metric):
            return 1 + sum(value < own for value in values)
        return 1 + sum(value > own for value in values)


def metric_path(metric: str) -> tuple[str, ...]:
    """Return where the scores hold a metric that is named as in `validation.metric`."""
    source, name = split_metric(metric)
    return ("sources", source, name) if source else (name,)


def _objective(run: StoredRun) -> str:
    name = run.config["objective"]["name"]
    return "lm" if name in _LANGUAGE_MODELS else name


def _metric(run: StoredRun) -> str:
    metric = run.config["validation"]["metric"]
    return "loss" if metric == "auto" else metric


def _judges_answers(run: StoredRun) -> bool:
    """Return whether a run is scored by its answers, which mean the same under any tokenizer."""
    per_token = ("loss", "perplexity", "acc") if _objective(run) == "text2text" else ("loss",)
    return _objective(run) in TASKS and not split_metric(_metric(run))[1].startswith(per_token)


def _options(run: StoredRun) -> dict[str, Any]:
    """Return the settings that decide what the objective's validation loss is."""
    options = run.config["objective"]
    if _objective(run) == "lm":
        return {}
    if _objective(run) == "dpo":  # its loss is relative to the model that it began from
        return options | {"reference": run.config["model"]["path"]}
    return validation_options(options)


def _same_tokens(first: StoredRun, second: StoredRun) -> bool:
    assert first.manifest and second.manifest
    if first.manifest.validation and second.manifest.validation:
        return first.manifest.validation.tokens == second.manifest.validation.tokens

    def fingerprints(run: StoredRun) -> list[str]:
        """Without data.valid, the validation data is a slice of the training corpora."""
        assert run.manifest
        splits = ["valid"] if run.config["data"]["valid"] else ["train", "valid"]
        return sorted(x["fingerprint"] for split in splits for x in run.manifest.data[split])

    return fingerprints(first) == fingerprints(second)


def _data_obstacle(first: StoredRun, second: StoredRun) -> str | None:
    assert first.manifest and second.manifest
    if _same_tokens(first, second):
        return None
    one, other = first.manifest.validation, second.manifest.validation
    if not (one and other and one.text and other.text):
        return "another tokenizer or other validation data"
    if one.text != other.text:
        return "other validation data"
    if _judges_answers(first):
        return None
    if _objective(first) != "lm":
        return "another tokenizer"
    return None if one.lossless and other.lossless else "a tokenizer that loses some of the text"


def obstacle(first: StoredRun, second: StoredRun) -> str | None:
    """Return what keeps two runs' scores from being compared, or None if nothing does."""
    if _objective(first) != _objective(second):
        return "another objective"
    if _judges_answers(first) != _judges_answers(second):
        return "another validation.metric"
    if found := _data_obstacle(first, second):
        return found
    if _judges_answers(first):
        return None
    if first.config["data"]["seq_len"] != second.config["data"]["seq_len"]:
        return "another data.seq_len"
    return None if _options(first) == _options(second) else "other options of the objective"


def group_runs(runs: Sequence[StoredRun]) -> list[Group]:
    """Divide the runs that have been validated into groups, within which all can be compared."""
    groups: list[list[StoredRun]] = []
    for run in runs:
        if run.manifest and run.scores:
            fitting = (x for x in groups if not any(obstacle(other, run) for other in x))
            if group := next(fitting, None):
                group.append(run)
            else:
                groups.append([run])
    return list(map(Group, groups))
