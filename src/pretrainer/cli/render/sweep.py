"""Formats a sweep's trials as a table."""

from collections.abc import Mapping
from typing import Any

from pretrainer.core.console import duration, one_line, parameter_count, quantity

MAX_CELL_CHARS = 40


def _setting(value: Any) -> str:
    from pretrainer.training.sweep.trial import as_text

    text = one_line(as_text(value).replace('"', ""))
    return text if len(text) <= MAX_CELL_CHARS else f"...{text[3 - MAX_CELL_CHARS :]}"


def _score(row: Mapping[str, Any], metric: str) -> str:
    score = row.get(metric, (row["valid"] or {}).get(metric))
    return "" if score is None else f"{score:.4f}"


def _sizes(row: Mapping[str, Any]) -> list[str]:
    if row["step"] is None:
        return [""] * 3
    return [parameter_count(row), quantity(row["tokens"]), duration(row["seconds"])]


def format_trials(result: Mapping[str, Any]) -> str:
    """Format a row for each trial, in the grid's order, and then the cause of each failure."""
    trials, best = result["trials"], result.get("best")
    keys = list(dict.fromkeys(key for row in trials for key in row["settings"]))
    metrics = list(dict.fromkeys([result.get("metric") or "loss", "loss"]))
    table = [[*(keys or ["trial"]), *map(one_line, metrics), "parameters", "tokens", "time", ""]]
    for row in trials:
        settings = [_setting(row["settings"].get(key, "")) for key in keys] or [row["run"]]
        status = "" if row["status"] == "finished" else row["status"]
        if best and row["run"] == best["run"]:
            status = "best"
        table.append([*settings, *(_score(row, x) for x in metrics), *_sizes(row), status])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    aligns = "<" * max(1, len(keys)) + ">" * (len(metrics) + 3) + "<"
    lines = ["  ".join(map("{:{}{}}".format, cells, aligns, widths)).rstrip() for cells in table]
    failures = [f"{row['run']}: {one_line(row['error'])}" for row in trials if row["error"]]
    return "\n".join([*lines, "", *failures]).rstrip()


def format_sweep(result: Mapping[str, Any]) -> str:
    """Format the table of trials, and say where the best one is."""
    table = format_trials(result)
    if not (best := result.get("best")):
        return table
    return f"{table}\n\nThe best {one_line(result['metric'])} is that of {one_line(best['out'])}"
