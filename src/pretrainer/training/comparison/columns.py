"""Turns the result of `compare` into columns of text, for the terminal and for the page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pretrainer.core.console import duration, parameter_count, quantity
from pretrainer.evaluation.by_source import split_metric
from pretrainer.training.comparison.differences import format_values
from pretrainer.training.report.history import score
from pretrainer.training.report.labels import map_paths, short_paths, suite_metrics

Result = Mapping[str, Any]
MISSING = "-"


@dataclass(frozen=True)
class Column:
    title: str
    cells: Sequence[str]
    is_text: bool = False  # text is aligned left, and numbers right


def shown_metrics(result: Result) -> list[str]:
    """Return the pooled validation metrics that are worth a column and a chart."""
    names = [split_metric(metric)[1] for metric in result["metrics"].values()]
    scores = [run["valid"] for run in result["runs"] if run["valid"]]
    if "bits_per_byte" in names and all("bits_per_byte" in x for x in scores):
        return ["bits_per_byte"]  # the tokenizers differ, so the losses would mislead
    names += [name for name in ("loss", "bits_per_byte") if any(name in x for x in scores)]
    return list(dict.fromkeys(names))


def source_metrics(result: Result) -> list[tuple[str, str]]:
    """Return each source of validation data with the metric to show for it."""
    found: dict[tuple[str, str], None] = {}
    for run in result["runs"]:
        for source, scores in (run["valid"] or {}).get("sources", {}).items():
            names = ["bits_per_byte", *shown_metrics(result)]
            found[source, next((name for name in names if name in scores), "loss")] = None
    for source, name in map(split_metric, result["metrics"].values()):
        if source is not None:
            found[source, name] = None
    return list(found)


def task_metrics(result: Result) -> list[tuple[str, str]]:
    """Return each suite that ran during training with each of its metrics."""
    suites = [suite for run in result["runs"] for suite in (run["tasks"] or {}).items()]
    return list({(name, x): None for name, scores in suites for x in suite_metrics(scores)})


def _short(metric: str) -> str:
    return "bits/byte" if metric == "bits_per_byte" else metric


def _format_score(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:.4f}" if abs(value) < 1000 else f"{value:.3g}"


def _scores(title: str, result: Result, *path: str) -> Column:
    return Column(title, [_format_score(score(run, *path)) for run in result["runs"]])


def score_columns(result: Result) -> list[Column]:
    """Return each run's rank and validation scores."""
    runs = result["runs"]
    columns = []
    if len(result["metrics"]) > 1:
        columns.append(Column("group", [run["group"] or MISSING for run in runs]))
    if any(run["rank"] for run in runs):
        columns.append(Column("rank", [str(run["rank"] or MISSING) for run in runs]))
    for name in shown_metrics(result):
        columns.append(_scores(_short(name), result, "valid", name))
    for source, name in source_metrics(result):
        title = f"{source}: {_short(name)}"
        columns.append(_scores(title, result, "valid", "sources", source, name))
    steps = [run["valid_step"] for run in runs]
    if any(run["valid_step"] not in (None, run["step"]) for run in runs):
        columns.append(Column("at step", [MISSING if x is None else f"{x:,}" for x in steps]))
    for suite, name in task_metrics(result):
        columns.append(_scores(f"{suite}: {name}", result, "tasks", suite, name))
    return columns


def _steps(run: Mapping[str, Any]) -> str:
    if run["steps"] is None:
        return MISSING
    return f"{run['step']:,}" + ("" if run["step"] == run["steps"] else f"/{run['steps']:,}")


def status_columns(result: Result) -> list[Column]:
    """Return the runs' status, unless all have finished."""
    statuses = [run["status"] for run in result["runs"]]
    return [] if set(statuses) == {"finished"} else [Column("status", statuses, is_text=True)]


def cost_columns(result: Result) -> list[Column]:
    """Return how large each run is, and how long it has trained."""
    runs = result["runs"]
    columns = [Column("steps", list(map(_steps, runs)))]
    for title, key, label in (
        ("tokens", "tokens", quantity),
        ("time", "seconds", duration),
        ("tokens/s", "tokens_per_second", quantity),
    ):
        columns.append(Column(title, [label(run[key]) if run[key] else MISSING for run in runs]))
    sizes = [parameter_count(run) if run["parameters"] else MISSING for run in runs]
    columns.append(Column("parameters", sizes))
    if any(run["skipped_steps"] for run in runs):
        columns.append(Column("skipped", [f"{run['skipped_steps']:,}" for run in runs]))
    return columns


def _with_short_paths(values: list[Any], key: str) -> list[Any]:
    paths: list[str] = []

    def remember(path: str) -> str:
        paths.append(path)
        return path

    map_paths(values, remember, key)
    return map_paths(values, short_paths(paths).__getitem__, key)


def key_columns(result: Result, derived: bool) -> list[Column]:
    """Return the keys that were set differently, or those that differ as a consequence."""
    columns = [
        Column(key, format_values(_with_short_paths(values, key.rpartition(".")[2])), is_text=True)
        for key, values in result["differences"].items()
        if (key in result["derived"]) == derived
    ]
    parents = [run["parent"] for run in result["runs"]]
    if any(parents) and not derived:
        short = short_paths([parent["run"] for parent in parents if parent])
        cells = [f"{short[x['run']]} at step {x['step']:,}" if x else MISSING for x in parents]
        columns.append(Column("branch of", cells, is_text=True))
    return columns
