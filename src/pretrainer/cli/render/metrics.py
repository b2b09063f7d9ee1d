"""Formats metrics and other results as `name: value` lines and tables."""

import sys
from collections.abc import Mapping
from typing import Any

from pretrainer.core.console import one_line
from pretrainer.evaluation.by_source import numbers_of


def format_values(values: Mapping[str, Any]) -> str:
    """Format one `name: value` line for each entry, with floats to four decimal places."""
    return "\n".join(
        f"{name}: {value:.4f}" if isinstance(value, float) else f"{name}: {value}"
        for name, value in values.items()
    )


def _accuracy_cell(scores: Mapping[str, Any] | None) -> str:
    """Format an accuracy as a table cell, which on a terminal is coloured from red to green."""
    if not scores:
        return " " * 9
    text = f"{scores['acc']:>8.0%} "
    if not sys.stdout.isatty():
        return text
    colour = (210, 216, 222, 186, 150, 114)[round(5 * scores["acc"])]
    return f"\x1b[30;48;5;{colour}m{text}\x1b[0m"


def _label_table(scores: Mapping[str, Mapping[str, float]]) -> str:
    lines = ["precision  recall      f1  support  label"]
    for label, row in scores.items():
        numbers = "{precision:>9.4f}{recall:>8.4f}{f1:>8.4f}{support:>9,}".format_map(row)
        lines.append(f"{numbers}  {one_line(label)}")
    return "\n".join(lines)


def _source_table(sources: Mapping[str, Mapping[str, Any]]) -> str:
    """Format a row for each source. Its name comes last, since its width on screen is unknown."""
    numbers = [numbers_of(scores) for scores in sources.values()]
    columns = []
    for metric in dict.fromkeys(name for row in numbers for name in row):
        values = [row.get(metric, "") for row in numbers]
        cells = [metric, *(f"{x:.4f}" if isinstance(x, float) else str(x) for x in values)]
        columns.append([cell.rjust(max(map(len, cells))) for cell in cells])
    columns.append(["source", *sources])
    return "\n".join("  ".join(row) for row in zip(*columns, strict=True))


def format_scores(result: Mapping[str, Any]) -> str:
    """Format metrics, after a table by source, by label or by context size if they have one."""
    from pretrainer.core.config import flatten

    if "sources" in result:
        pooled = {key: value for key, value in result.items() if key != "sources"}
        return f"{_source_table(result['sources'])}\n\n{format_scores(pooled)}"
    tables = ("by_", "confusion")
    scalars = {key: value for key, value in result.items() if not key.startswith(tables)}
    plain = format_values(flatten(scalars))
    if "by_label" in result:
        return f"{_label_table(result['by_label'])}\n\n{plain}"
    if "by_size" not in result:
        return plain
    depths = list(result["by_depth"])
    rows = ["".join(f"{name:>8} " for name in ("size", "tokens", "all", *depths))]
    for row in result["by_size"]:
        cells = [row, *map(row["by_depth"].get, depths)]
        rows.append(f"{row['size']:>8,} {row['tokens']:>8,} " + "".join(map(_accuracy_cell, cells)))
    return "\n".join([*rows, "", plain])
