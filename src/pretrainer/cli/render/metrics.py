"""A task's result as a person reads it."""

import sys
from collections.abc import Mapping
from typing import Any


def show_values(values: Mapping[str, Any]) -> str:
    shown = {name: f"{v:.4f}" if isinstance(v, float) else v for name, v in values.items()}
    return "\n".join(f"{name}: {value}" for name, value in shown.items())


def _cell(found: Mapping[str, Any] | None) -> str:
    text = f"{found['acc']:>8.0%} " if found else f"{'':>9}"
    if found and sys.stdout.isatty():
        return (
            f"\x1b[30;48;5;{(210, 216, 222, 186, 150, 114)[round(5 * found['acc'])]}m{text}\x1b[0m"
        )
    return text


def _by_label(scores: Mapping[str, Mapping[str, float]]) -> str:
    from pretrainer.core.console import one_line

    lines = ["precision  recall      f1  support  label"]
    for label, x in scores.items():
        figures = f"{x['precision']:>9.4f}{x['recall']:>8.4f}{x['f1']:>8.4f}{x['support']:>9,}"
        lines.append(f"{figures}  {one_line(label)}")
    return "\n".join(lines)


def show_scores(result: Mapping[str, Any]) -> str:
    from pretrainer.core.config import flatten

    tables = ("by_", "confusion")
    plain = show_values(flatten({k: v for k, v in result.items() if not k.startswith(tables)}))
    if "by_label" in result:
        return f"{_by_label(result['by_label'])}\n\n{plain}"
    if "by_size" not in result:
        return plain
    depths = list(result["by_depth"])
    rows = ["".join(f"{name:>8} " for name in ("size", "tokens", "all", *depths))]
    for row in result["by_size"]:
        cells = [row, *map(row["by_depth"].get, depths)]
        rows.append(f"{row['size']:>8,} {row['tokens']:>8,} " + "".join(map(_cell, cells)))
    return "\n".join([*rows, "", plain])
