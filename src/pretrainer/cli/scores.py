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


def show_scores(result: Mapping[str, Any]) -> str:
    from pretrainer.core.config import flatten

    plain = show_values(flatten({k: v for k, v in result.items() if not k.startswith("by_")}))
    if "by_size" not in result:
        return plain
    depths = list(result["by_depth"])
    rows = ["".join(f"{name:>8} " for name in ("size", "tokens", "all", *depths))]
    for row in result["by_size"]:
        cells = [row, *map(row["by_depth"].get, depths)]
        rows.append(f"{row['size']:>8,} {row['tokens']:>8,} " + "".join(map(_cell, cells)))
    return "\n".join([*rows, "", plain])
